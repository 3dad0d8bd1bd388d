"""Reads MSTAR under standard operating conditions: ten vehicles, 17° train and 15° test."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import attrs
from torch import Tensor

from cilcore import Catalog, Copies, Picture, Reader, Sample, Side, copies_option
from cilcore.files import ScanLog, find_files
from cilcore.layouts import find_pictures, report_unused_files, side_of
from cilcore.names import make_alphanumeric_key
from cilcore.pictures import SUFFIXES
from cilcore_boxes.reader import infer_directory_splits
from cilcore_sar.phoenix import UNIT, read_header, read_magnitudes

VEHICLES = {
    "BTR70": ("btr70_transport", "c71"),
    "2S1": ("2s1_gun", "b01"),
    "BRDM2": ("brdm2_truck", "E-71"),
    "BMP2": ("bmp2_tank", "9563"),
    "ZIL131": ("zil131_truck", "E12"),
    "T62": ("t62_tank", "A51"),
    "D7": ("d7_bulldozer", "92v13015"),
    "BTR60": ("btr60_transport", "k10yt7532"),
    "T72": ("t72_tank", "132"),
    "ZSU234": ("zsu23-4_gun", "d08"),
}
"""Each class's TargetType and standard TargetSerNum, in the order of DILHyFS's setup 2."""
WINDOW = 88

_CLASSES = {
    make_alphanumeric_key(spelling): name
    for name, (target_type, _) in VEHICLES.items()
    for spelling in (name, target_type)
}
_CLASSES["zsu23"] = "ZSU234"
_SPLITS_BY_ANGLE: dict[str, Literal["train", "test"]] = {"17": "train", "15": "test"}
_SERIAL_PATTERN = re.compile(r"sn(\w+)|(a\d\d)")
_NON_PHOENIX_SUFFIXES = SUFFIXES | {".xml", ".txt", ".json"}
_NONSTANDARD_NOTE = "chips left out, as they are not of the standard {}"


class Mstar(Reader):
    """Reads MSTAR from Phoenix files at any depth, or else from images in class directories.

    Only the standard serial numbers and depression angles are kept. The chip size differs by class,
    which would leak the label, so every chip is center-cropped to the same window.
    """

    @attrs.frozen(kw_only=True)
    class Options(Reader.Options):
        # Each vehicle was imaged at one location, so adjacent aspect angles share their clutter.
        copies: Copies = copies_option("duplicates")

    specificity = 20
    window = WINDOW

    @classmethod
    def recognises(cls, path: Path) -> bool:
        if not path.is_dir():
            return False
        if next(_find_phoenix_files(path), None):
            return True
        directories = {file.parent.relative_to(path) for file in find_files(path, SUFFIXES)}
        match_count = sum(bool(_find_class_name(directory.parts)) for directory in directories)
        return 2 * match_count > len(directories)

    def scan(self) -> Catalog:
        scan_log = ScanLog()
        phoenix_files = list(_find_phoenix_files(self.root))
        if phoenix_files:
            self._count_other_files({file for file, _ in phoenix_files}, scan_log)
            samples = list(self._scan_headers(phoenix_files, scan_log))
        else:
            samples = list(self._scan_directories(scan_log))
        order = list(VEHICLES)
        return Catalog(samples, [order[:4], *([name] for name in order[4:])], scan_log.notes())

    def read(self, picture: str) -> Tensor:
        phoenix_image = self.read_one(self.root / picture)
        return phoenix_image.pixels if phoenix_image else super().read(picture)

    @classmethod
    def read_one(cls, file: Path) -> Picture | None:
        header = read_header(file)
        return Picture(read_magnitudes(file, header), unit=UNIT) if header else None

    def get_unit(self, picture: str) -> str | None:
        return UNIT if read_header(self.root / picture) else None

    def _count_other_files(self, phoenix_files: set[Path], scan_log: ScanLog) -> None:
        unused = []
        for file in find_files(self.root, None, scan_log):
            name = file.relative_to(self.root).as_posix()
            if file.suffix.lower() in SUFFIXES:
                scan_log.add("images left out, as they are previews beside Phoenix files", name)
            elif file not in phoenix_files:
                unused.append(name)
        report_unused_files(unused, scan_log)

    def _scan_headers(
        self, files: Iterable[tuple[Path, dict[str, str]]], scan_log: ScanLog
    ) -> Iterator[Sample]:
        names_by_checksum: dict[str, str] = {}
        for file, header in files:
            name = file.relative_to(self.root).as_posix()
            label = _CLASSES.get(make_alphanumeric_key(header.get("TargetType", "")))
            split = _SPLITS_BY_ANGLE.get(header.get("DesiredDepression", "").partition(".")[0])
            checksum = header.get("Chip_MD5_CheckSum") or name
            if not label:
                scan_log.add(_NONSTANDARD_NOTE.format("ten vehicles"), name)
            elif make_alphanumeric_key(header.get("TargetSerNum", "")) != _get_serial_key(label):
                scan_log.add(_NONSTANDARD_NOTE.format("serial numbers"), name)
            elif not split:
                scan_log.add(_NONSTANDARD_NOTE.format("angles"), name)
            elif names_by_checksum.setdefault(checksum, name) != name:
                scan_log.add("chips left out, as they duplicate another", name)
            else:
                yield Sample(id=name, label=label, picture=name, side=split)

    def _scan_directories(self, scan_log: ScanLog) -> Iterator[Sample]:
        """Yield the samples in class directories. A name that MSTAR lacks is a custom class."""
        images = find_pictures(self.root, scan_log)
        splits = infer_directory_splits([*images, *map(posixpath.dirname, images)])
        for path in map(Path, images):
            name = path.as_posix()
            directory_names = [make_alphanumeric_key(part) for part in path.parent.parts]
            directory = posixpath.dirname(name)
            label = _find_class_name(directory_names)
            angle = _find_depression_angle(directory_names, splits[directory])
            is_split_root = splits[directory] != splits[posixpath.dirname(directory)]
            own_split = splits[directory] if is_split_root else side_of(path.parent.name)
            serials = [m[1] or m[2] for m in map(_SERIAL_PATTERN.fullmatch, directory_names) if m]
            if "slicey" in directory_names or "slicy" in directory_names:
                scan_log.add(_NONSTANDARD_NOTE.format("ten vehicles"), name)
            elif label and any(serial != _get_serial_key(label) for serial in serials):
                scan_log.add(_NONSTANDARD_NOTE.format("serial numbers"), name)
            elif angle and angle not in _SPLITS_BY_ANGLE:
                scan_log.add(_NONSTANDARD_NOTE.format("angles"), name)
            elif not label and (
                not directory_names or _find_depression_angle(directory_names[-1:], own_split)
            ):
                scan_log.add("images left out, as they are in no class directory", name)
            else:
                split = _SPLITS_BY_ANGLE.get(angle or "")
                yield Sample(id=name, label=label or path.parent.name, picture=name, side=split)


def _find_phoenix_files(root: Path) -> Iterator[tuple[Path, dict[str, str]]]:
    for file in find_files(root):
        # Annotations and images are skipped without being opened: other data sets have many.
        if file.suffix.lower() not in _NON_PHOENIX_SUFFIXES and (header := read_header(file)):
            yield file, header


def _get_serial_key(label: str) -> str:
    return make_alphanumeric_key(VEHICLES[label][1])


def _find_class_name(directory_names: Iterable[str]) -> str | None:
    labels = (_CLASSES.get(make_alphanumeric_key(name)) for name in directory_names)
    return next(filter(None, labels), None)


def _find_depression_angle(directory_names: list[str], split: Side | None) -> str | None:
    """Return the depression angle in `directory_names`, or else the one that `split` implies."""
    for name in reversed(directory_names):
        if match := re.search(r"(\d\d)deg", name):
            return match[1]
    return split and ("17" if split == "train" else "15")

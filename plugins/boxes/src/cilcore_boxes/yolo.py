"""Reads YOLO annotations, which have one text file per image and one line per object."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from cilcore import InputError, Picture, Side
from cilcore.errors import format_truncated_list
from cilcore.files import ScanLog, find_files
from cilcore.layouts import PictureIndex, find_pictures, side_of
from cilcore.limits import LARGE_FILE, SMALL_FILE, read_text
from cilcore.pictures import SUFFIXES
from cilcore_boxes.annotations import Annotation
from cilcore_boxes.directories import get_stem, strip_role_words
from cilcore_boxes.reader import (
    MAX_FILES_FOR_DETECTION,
    BoxReader,
    find_annotation_file,
    make_absolute,
    read_image_with_boxes,
)
from cilcore_boxes.yolo_config import YAML_SUFFIXES, Config, find_keypoint_value_count, read_config
from cilcore_boxes.yolo_labels import (
    Row,
    check_rows_are_not_poses,
    convert_rows,
    is_label_file,
    read_rows,
)

_CLASS_NAME_FILES = ("classes.txt", "labels.txt", "_darknet.labels")
_DETECTOR_OUTPUT_PATTERN = re.compile(
    r"(^|/)runs/(detect|segment|pose|obb|predict)[^/]*/", re.IGNORECASE
)
_SPLITS_BY_PRECEDENCE: Sequence[Side] = ("test", "val", "train")
"""A later split overrides an earlier one, so that a training image is never tested."""


class Yolo(BoxReader):
    """Reads YOLO rows of `class x y width height`, with optional keypoints, or of a polygon.

    `path` is the data set's directory or its data.yaml. If data.yaml lists train, val or test
    locations, only those are read. Otherwise directories or lists of those names determine the
    split. Class names come from data.yaml, classes.txt or a .names file, or else are the indices.
    """

    specificity = 10

    def __init__(self, options: BoxReader.Options) -> None:
        super().__init__(options)
        self._config_file = self.root if self.root.is_file() else None
        self.root = self.root.parent if self._config_file else self.root
        self._configs = _read_configs(self._config_file or self.root)
        self._directories = _list_data_directories(make_absolute(self.root), self._configs)
        if self._directories != [make_absolute(self.root)]:
            self.root = Path(os.path.commonpath(self._directories))

    @classmethod
    def recognises(cls, path: Path) -> bool:
        if path.is_file():
            if path.suffix.lower() not in YAML_SUFFIXES:
                return False
            with contextlib.suppress(InputError):
                if (config := read_config(path)) and config.locations:
                    return True
            return cls.recognises(path.parent)
        stems = {get_stem(file.name) for file in find_files(path, SUFFIXES)}
        files = (file for file in find_files(path, {".txt"}) if get_stem(file.stem) in stems)
        non_empty_files = (file for file in files if file.stat().st_size)
        if any(map(is_label_file, itertools.islice(non_empty_files, MAX_FILES_FOR_DETECTION))):
            return True
        with contextlib.suppress(InputError):
            return not stems and any(config.existing_paths for config in _read_configs(path))
        return False

    def find_images(self, scan_log: ScanLog) -> list[str]:
        return [
            self.get_relative_path(directory / name) if len(self._directories) > 1 else name
            for directory in self._directories
            for name in find_pictures(directory, scan_log)
        ]

    def read_annotations(
        self, image_names: Sequence[str], scan_log: ScanLog
    ) -> Iterator[tuple[str, Annotation | None, Side | None]]:
        names = self._read_class_names()
        labels, lists = self._classify_text_files(image_names, scan_log)
        has_locations = any(config.locations for config in self._configs)
        splits = self._assign_splits(image_names, lists, scan_log)
        files = {
            image_name: file for file, image_name in self.pair_files(labels, image_names, scan_log)
        }
        excluded = {
            p for p in image_names if p not in splits and _DETECTOR_OUTPUT_PATTERN.search(p)
        }
        unlisted = set(image_names) - splits.keys() - excluded if has_locations else set()
        self._check_locations(sorted(unlisted & files.keys()), scan_log)
        for images, reason in (
            (excluded, "they are a detector's output under runs/"),
            (unlisted, "data.yaml does not list them"),
        ):
            for image_name in sorted(images):
                scan_log.add(f"images left out, as {reason}", image_name)
                files.pop(image_name, None)
                yield image_name, None, None

        rows_without_shape: list[Row] = []
        get_value_count = functools.cache(self._find_keypoint_value_count)
        for image_name, file in files.items():
            with scan_log.reading(self.get_relative_path(file)):
                rows = read_rows(file)
                count = get_value_count(os.path.dirname(image_name)) if _has_points(rows) else 0
                rows_without_shape += [] if count else rows[:1]
                yield image_name, convert_rows(rows, names, count), splits.get(image_name)
        check_rows_are_not_poses(rows_without_shape)

    @classmethod
    def read_one(cls, file: Path) -> Picture | None:
        if (source := find_annotation_file(file, ".txt", is_label_file)) is None:
            return None
        rows = read_rows(source)
        count = find_keypoint_value_count(make_absolute(file).parent) if _has_points(rows) else 0
        return read_image_with_boxes(file, convert_rows(rows, {}, count))

    def _find_files(self, suffixes: Collection[str]) -> Iterator[Path]:
        for directory in self._directories:
            yield from find_files(directory, suffixes)

    def _find_keypoint_value_count(self, directory: str) -> int:
        if len(counts := {config.keypoint_value_count for config in self._configs}) == 1:
            return counts.pop()
        return find_keypoint_value_count(make_absolute(self.root / directory))

    def _classify_text_files(
        self, image_names: Sequence[str], scan_log: ScanLog
    ) -> tuple[list[Path], list[tuple[Side, Path]]]:
        """Return the label files, and the image lists that give the split. Count the rest."""
        stems = {get_stem(os.path.basename(image_name)) for image_name in image_names}
        locations = [location for config in self._configs for location in config.locations]
        lists = [(item.split, item.path) for item in locations if item.path and item.path.is_file()]
        labels, others = list[Path](), list[Path]()
        for file in self._find_files({".txt"}):
            if file.name.casefold() not in _CLASS_NAME_FILES and all(file != f for _, f in lists):
                (labels if is_label_file(file) else others).append(file)
        labeled_stems = {get_stem(file.stem) for file in labels}
        label_directories = {file.parent for file in labels}
        for file in others:
            stem = get_stem(file.stem)
            if stem in stems and (stem not in labeled_stems or file.parent in label_directories):
                labels.append(file)  # Reading it reports the malformed line.
            elif not locations and (split := side_of(file.stem)):
                lists.append((split, file))
            else:
                scan_log.add(
                    "text files left out, as they are not labels", self.get_relative_path(file)
                )
        return labels, lists

    def _assign_splits(
        self, image_names: Sequence[str], lists: Sequence[tuple[Side, Path]], scan_log: ScanLog
    ) -> dict[str, Side]:
        root, splits = make_absolute(self.root), dict[str, Side]()

        @functools.cache
        def list_ancestors(directory: str) -> set[Path]:
            paths = (root / directory, (root / directory).resolve())
            return {ancestor for path in paths for ancestor in (path, *path.parents)}

        locations = [location for config in self._configs for location in config.locations]
        for split in _SPLITS_BY_PRECEDENCE:
            paths = {item.path for item in locations if item.path and item.split == split}
            paths |= {path.resolve() for path in paths}
            for image_name in image_names if paths else ():
                if not paths.isdisjoint(list_ancestors(os.path.dirname(image_name))):
                    splits[image_name] = split
            for file in (file for list_split, file in lists if list_split == split):
                splits |= dict.fromkeys(_read_image_list(file, root, image_names, scan_log), split)
        return splits

    def _check_locations(self, unlisted: Sequence[str], scan_log: ScanLog) -> None:
        """Count the missing locations.

        Raises:
            InputError: No location of a config exists, or a train or val location is missing
                while the annotated images in `unlisted` belong to no location.
        """
        for config in self._configs:
            for location in config.locations:
                if location.path:
                    continue
                entry = f"{location.split}: {location.stated}"
                if not config.existing_paths or (unlisted and location.split != "test"):
                    hint = (
                        f"; it does not list {format_truncated_list(unlisted)}" if unlisted else ""
                    )
                    raise InputError(
                        f"{config.file}: `{entry}` does not exist under `path` or beside the "
                        f"file{hint}"
                    )
                scan_log.add(f"locations in {config.file.name} that do not exist", entry)

    def _read_class_names(self) -> Mapping[int, str]:
        names_by_file = {config.file: config.names for config in self._configs if config.names}
        if not (names_by_file and self._config_file):
            for file in self._find_files({".txt", ".names", ".labels"}):
                is_list = (
                    file.suffix.lower() == ".names" or file.name.casefold() in _CLASS_NAME_FILES
                )
                if is_list and (names := dict(enumerate(_read_lines(file, SMALL_FILE)))):
                    names_by_file[file] = names
        first = next(iter(names_by_file), None)
        for file, other_names in names_by_file.items():
            if first and other_names != names_by_file[first]:
                raise InputError(
                    f"{first} and {file} name the classes differently; remove one, or set the "
                    "data path to the correct .yaml file"
                )
        return names_by_file[first] if first else {}


def _has_points(rows: Iterable[Row]) -> bool:
    return any(len(row.values) > 5 for row in rows)


def _read_lines(file: Path, limit: int = LARGE_FILE) -> list[str]:
    return list(filter(None, map(str.strip, read_text(file, limit).splitlines())))


def _read_image_list(
    file: Path, root: Path, image_names: Sequence[str], scan_log: ScanLog
) -> Iterator[str]:
    """Yield the images, relative to `root`, that the lines of `file` name."""
    # CVAT prefixes each line with "data/", which stands for the list's own directory.
    prefix = f"{Path(os.path.relpath(file.parent, root)).as_posix()}/"
    local_names = [name.removeprefix(prefix) for name in image_names if name.startswith(prefix)]
    index, local_index = PictureIndex(root, image_names), PictureIndex(file.parent, local_names)
    for line in _read_lines(file):
        matches = index.find(line, file.parent)
        matches = matches or [prefix + name for name in local_index.find(line, file.parent)]
        if len(matches) > 1:
            raise InputError(f"{file}: {line!r} could be any of {format_truncated_list(matches)}")
        if not matches:
            scan_log.add(f"lines of {file.name} that name no image", line)
        yield from matches


def _read_configs(path: Path) -> list[Config]:
    """Return the config at `path`, or those under it, except those of missing data sets."""
    is_file = path.is_file()
    files = [path] if is_file else find_files(path, YAML_SUFFIXES)
    configs = [c for file in files if (c := read_config(file, prefers_local=not is_file))]
    if any(config.existing_paths for config in configs):
        return [config for config in configs if config.existing_paths or not config.locations]
    return configs


def _list_data_directories(root: Path, configs: Sequence[Config]) -> list[Path]:
    """Return disjoint directories that hold all listed images and their labels."""
    directories = set()
    for config in configs:
        for path in config.existing_paths:
            for directory in _list_image_directories(path, config.base):
                inside = (base for base in (root, config.base) if directory.is_relative_to(base))
                directories.add(next(inside, None) or _get_parent_of_images(directory))
    outermost = (d for d in directories if directories.isdisjoint(d.parents))
    return sorted(outermost) or [root]


def _list_image_directories(location: Path, base: Path) -> set[Path]:
    if location.is_dir():
        return {location}
    stated = {os.path.dirname(line.replace("\\", "/")) for line in _read_lines(location)}
    paths = (make_absolute(location.parent / directory) for directory in stated)
    return {path if os.path.isdir(path) else base for path in paths}


def _get_parent_of_images(directory: Path) -> Path:
    """Return the directory that holds both images/ and labels/, for one at or below images/."""
    roles = (p for p in (directory, *directory.parents[:2]) if not strip_role_words(p.name))
    return next((path.parent for path in roles if path.name), directory)

"""Reads OpenSARShip, whose file names contain the class."""

import re
from collections.abc import Iterator
from pathlib import Path

from cilcore import Catalog, Reader, Sample
from cilcore.files import ScanLog, find_files
from cilcore.layouts import find_pictures
from cilcore.pictures import SUFFIXES

_CHIP_PATTERN = re.compile(
    r"Visual_(?P<label>.+)_(?P<position>x\d+_y\d+)(_[vh]{2})?", re.IGNORECASE
)
_BASE_CLASSES = ("Cargo", "Tanker", "Other Type")
"""The three most frequent classes."""


class OpenSarShip(Reader):
    """Reads the 8-bit chips in each scene's Patch_Uint8 directory.

    The other Patch directories show the same ships, and are excluded. The polarizations of one ship
    form one group, which stays in one split.
    """

    specificity = 20

    @classmethod
    def recognises(cls, path: Path) -> bool:
        return path.is_dir() and any(_find_chips(path))

    def scan(self) -> Catalog:
        scan_log, samples = ScanLog(), []
        chips = dict(_find_chips(self.root))
        for name in find_pictures(self.root, scan_log):
            file = self.root / name
            if chip := chips.get(file):
                ship = f"{file.parent.parent.name}/{chip['position']}"
                samples.append(Sample(id=name, label=chip["label"], picture=name, group=ship))
            else:
                scan_log.add("images left out, as they are not chips of Patch_Uint8", name)
        return Catalog(samples, [_BASE_CLASSES], scan_log.notes())


def _find_chips(root: Path) -> Iterator[tuple[Path, re.Match[str]]]:
    for file in find_files(root, SUFFIXES):
        if file.parent.name.casefold() == "patch_uint8" and (
            chip := _CHIP_PATTERN.fullmatch(file.stem)
        ):
            yield file, chip

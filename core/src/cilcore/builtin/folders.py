"""Reads images from one directory per class, as torchvision's ImageFolder does."""

import contextlib
import re
from pathlib import Path

from cilcore import Catalog, Reader
from cilcore.builtin.class_directories import label_by_directory
from cilcore.builtin.lists.discovery import ListDirectory
from cilcore.files import ScanLog, find_files
from cilcore.layouts import report_unused_files, scan_directory
from cilcore.pictures import SUFFIXES


class Folders(Reader):
    """CLASS/image, optionally under train/, val/ and test/. Without test/, val/ is the test split.

    Images may be in subdirectories of any name, and one directory may enclose all the classes. An
    image outside the class directories has no label, and is skipped.
    """

    @classmethod
    def recognises(cls, path: Path) -> bool:
        if not path.is_dir():
            return False
        # The directories of a detection data set are not classes, whichever readers are installed.
        stems = {file.stem for file in find_files(path, SUFFIXES) if file.parent != path}
        sidecars = [file for file in find_files(path, {".xml", ".txt"}) if file.stem in stems]
        annotated = {file.stem for file in sidecars} if any(map(_has_boxes, sidecars[:20])) else ()
        return 2 * len(annotated) < len(stems) and not ListDirectory(path).has_lists()

    def scan(self) -> Catalog:
        scan_log = ScanLog()
        images, others = scan_directory(self.root, scan_log)
        report_unused_files(others, scan_log)
        samples = label_by_directory(images)
        for name in sorted(set(images) - samples.keys()):
            scan_log.add("images left out, as they are in no class directory that is used", name)
        return Catalog(list(samples.values()), notes=scan_log.notes())


def _has_boxes(file: Path) -> bool:
    """Return whether `file` is a VOC or YOLO annotation, and not a caption or camera metadata."""
    with contextlib.suppress(OSError), file.open("rb") as stream:
        return bool(re.search(rb"(?i)<annotation|\d(\s+[\d.]+){4}", stream.read(1024)))
    return False

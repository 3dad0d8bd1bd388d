"""Reads the split of a Pascal VOC data set from its ImageSets directory."""

import functools
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import attrs

from cilcore import InputError, Side
from cilcore.errors import format_truncated_list
from cilcore.files import ScanLog, find_files
from cilcore.layouts import PictureIndex
from cilcore.limits import SMALL_FILE, read_text
from cilcore_boxes.directories import get_stem, split_path, strip_role_words

_LIST_NAMES = ("train", "trainval", "val", "test")


@attrs.frozen
class ImageSets:
    """The split of each listed image, by its path relative to the data root."""

    splits: dict[str, Side]
    unlisted: set[str]
    """The images in no list, where there is a list of training images."""


def read_image_sets(root: Path, files: Mapping[str, Path], scan_log: ScanLog) -> ImageSets:
    """Read every ImageSets directory under `root`. Each applies to the images under its parent.

    test.txt is the test set, or val.txt if test.txt names no annotated image. The other lists are
    the training set.

    Args:
        root: The data root.
        files: The annotation file of each image, by the image's path relative to `root`.
        scan_log: Counts the lines that name no annotated image.
    """
    lists: dict[Path, dict[str, Path]] = defaultdict(dict)
    for file in find_files(root, {".txt"}):
        parts = split_path(file.relative_to(root).parent.as_posix())
        if (name := strip_role_words(file.stem)) in _LIST_NAMES:
            if parts[-2:] == ("imagesets", "main"):
                lists[file.parents[2]][name] = file
            elif parts[-1:] == ("imagesets",):
                lists[file.parents[1]].setdefault(name, file)
    result = ImageSets({}, set())
    for directory, by_name in lists.items():
        prefix = "".join(f"{part}/" for part in directory.relative_to(root).parts)
        own_files = {image: file for image, file in files.items() if image.startswith(prefix)}
        resolver = _ListResolver(root, directory, own_files)
        listed = {name: resolver.read_list(file, scan_log) for name, file in by_name.items()}
        test_images = listed.get("test") or listed.get("val") or set()
        if listed.get("train") or listed.get("trainval"):
            all_listed = set[str]().union(*listed.values())
            result.splits.update(dict.fromkeys(all_listed, "train"))
            result.unlisted.update(own_files.keys() - all_listed)
        result.splits.update(dict.fromkeys(test_images, "test"))
    return result


class _ListResolver:
    def __init__(self, root: Path, directory: Path, files: Mapping[str, Path]) -> None:
        self._root, self._directory, self._files = root, directory, files
        self._by_stem = defaultdict(list)
        for image, file in files.items():
            for stem in {get_stem(os.path.basename(image)), get_stem(file.stem)}:
                self._by_stem[stem].append(image)

    @functools.cached_property
    def _index(self) -> PictureIndex:
        return PictureIndex(self._root, self._files)

    def read_list(self, file: Path, scan_log: ScanLog) -> set[str]:
        images = set()
        for line in filter(None, map(str.strip, read_text(file, SMALL_FILE).splitlines())):
            # Some lists have the annotation's path in a second column.
            if matches := self._find_images(line, file) or self._find_images(line.split()[0], file):
                images.update(matches)
            else:
                scan_log.add(f"lines of {file.name} that name no annotated image", line)
        return images

    def _find_images(self, entry: str, file: Path) -> list[str]:
        if len(parts := split_path(entry)) == 1:
            return self._by_stem.get(get_stem(parts[0].removesuffix(".xml")), [])
        if len(matches := self._index.find(entry, self._directory)) > 1:
            raise InputError(f"{file}: {entry!r} could be any of {format_truncated_list(matches)}")
        return matches

"""Resolves the paths of one list to image files."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from cilcore import InputError
from cilcore.builtin.lists.entries import Entry, ImageList
from cilcore.errors import format_truncated_list
from cilcore.layouts import PictureIndex, has_image_suffix, make_path_key, side_among
from cilcore.names import make_casefold_key

_LOCAL_FILE_URL = re.compile(r".*/data/local-files/?\?d=(.+)")
_UPLOAD_URL = re.compile(r".*/data/upload/(?:\d+/)?((?:[0-9a-f]{8}-)?(.+))")
_URL = re.compile(r"[a-z][a-z0-9]+://([^?]*).*")


class PathResolver:
    """Finds the images under `root`, or outside it, that listed paths denote."""

    def __init__(self, root: Path, images: Sequence[str]) -> None:
        self._root, self._images, self._index = root, images, PictureIndex(root, images)

    def find(self, path: str, list_file: Path) -> list[str]:
        """Return the images that `path` could denote, relative to the root."""
        for variant in _expand_url(path) if path else ():
            if matches := self._index.find(variant, list_file.parent):
                return matches
        # A list in a directory without images, such as meta/, is relative to the one above.
        bases = [list_file.parent]
        if not self._images:
            bases += [self._root / "..", self._root / ".." / "images"]
        for base in bases:
            if os.path.isfile(file := base / path.replace("\\", "/")):
                return [Path(os.path.relpath(file, self._root)).as_posix()]
        return []

    def is_image(self, path: str, list_file: Path) -> bool:
        """Return whether `path` denotes at least one image."""
        return any(map(has_image_suffix, self.find(path, list_file)))

    def resolve(self, image_list: ImageList) -> list[str | None]:
        """Return each entry's image, or None where it is missing.

        Raises:
            InputError: If a path is ambiguous, or paths in different directories give one image.
        """
        entries = image_list.entries
        images = [self._resolve_entry(entry, image_list.file) for entry in entries]
        for index in list(self._find_outliers(entries, images)):
            images[index] = None
        first_entries: dict[str, Entry] = {}
        for entry, image in zip(entries, images, strict=True):
            if image and (first := first_entries.setdefault(image, entry)) is not entry:
                parts = (_get_directories(e.path)[::-1] for e in (first, entry))
                if any(a != b for a, b in zip(*parts, strict=False)):
                    raise InputError(
                        f"{entry.location}: {entry.path!r} and {first.path!r} are in different "
                        f"directories, but only {image} exists"
                    )
        return images

    def _resolve_entry(self, entry: Entry, list_file: Path) -> str | None:
        matches = self.find(entry.path, list_file)
        if len(matches) > 1:
            matches = [
                n for n in matches if side_among(n.split("/")[:-1]) == entry.split
            ] or matches
        if len(matches) > 1:
            labels = set(map(make_casefold_key, entry.labels))
            matches = [
                n for n in matches if labels & set(map(make_casefold_key, n.split("/")[:-1]))
            ] or matches
        if len(matches) > 1:
            raise InputError(
                f"{entry.location}: {entry.path!r} could be {format_truncated_list(matches)}"
            )
        return matches[0] if matches else None

    def _find_outliers(
        self, entries: Sequence[Entry], images: Sequence[str | None]
    ) -> Iterator[int]:
        """Yield the indices of entries whose file is missing, but whose name matched another file.

        Such an entry needs a different base directory than the other entries of its split.
        """
        rows = defaultdict[object, dict[str, list[int]]](lambda: defaultdict(list))
        for index, (entry, image) in enumerate(zip(entries, images, strict=True)):
            if image:
                parts = image.split("/")[: -1 - len(_get_directories(entry.path))]
                rows[entry.split]["".join(f"{part}/" for part in parts)].append(index)
        sizes = Counter(
            image[: match.end()] for image in self._images for match in re.finditer("^|/", image)
        )
        for split, by_base in rows.items():
            dominant_base = max(by_base, key=lambda base: len(by_base[base]))
            labels = {label for index in by_base[dominant_base] for label in entries[index].labels}
            is_dominant = len(by_base[dominant_base]) >= 0.8 * sum(map(len, by_base.values()))
            splits = {base: side_among(base.split("/")) for base in by_base}
            for base, indices in by_base.items():
                is_other_split = split == splits[dominant_base] and splits[base] not in (
                    None,
                    split,
                )
                is_unlisted = 2 * len(indices) <= sizes[base]
                is_outlier = is_dominant and 2 * len(by_base[dominant_base]) > sizes[dominant_base]
                if base and base != dominant_base and is_unlisted:
                    for index in indices:
                        has_dominant_label = not labels.isdisjoint(entries[index].labels)
                        if (split and is_other_split) or (is_outlier and has_dominant_label):
                            yield index


def _get_directories(path: str) -> list[str]:
    return [part for part in posixpath.dirname(make_path_key(path)).split("/") if part]


def _expand_url(path: str) -> list[str]:
    """Return the file paths that a URL may denote. Label Studio prefixes uploads with a hash."""
    if match := _LOCAL_FILE_URL.fullmatch(path) or _UPLOAD_URL.fullmatch(path):
        return [unquote(group) for group in match.groups()]
    if match := _URL.fullmatch(path):
        return [f"/{unquote(match[1])}"]
    return [path]

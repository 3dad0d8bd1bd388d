"""Lists the directories around one image, for prediction, where the data's root is unknown."""

import contextlib
import functools
import itertools
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import attrs

from cilcore.files import ScanLog
from cilcore.layouts import find_pictures, side_of
from cilcore.pictures import SUFFIXES
from cilcore_boxes.directories import (
    get_identifying_names,
    get_stem,
    has_role_word,
    relate_directories,
    strip_role_words,
)

_MAX_ANCESTORS = 5
_MAX_DEPTH = 5
_MAX_UNRELATED_SIBLINGS = 32
_MAX_DIRECTORIES = 2048


@attrs.frozen(eq=False)
class Listing:
    """A directory's visible entries. A changed directory gets a new instance."""

    path: Path
    modified_ns: int | None
    subdirectories: Sequence[str]
    image_names: Sequence[str]
    other_names: Mapping[str, Mapping[str, Sequence[str]]]
    """The names of the other files, by lower-case suffix and then by `get_stem`."""

    def list_files(self, suffix: str) -> list[Path]:
        """Return the files that have the lower-case `suffix`."""
        by_stem = self.other_names.get(suffix, {})
        return [self.path / name for names in by_stem.values() for name in names]


def get_modified_ns(path: Path) -> int | None:
    """Return a path's modification time, or None if it is inaccessible."""
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


def list_directory(path: Path) -> Listing:
    """Return the cached listing of `path`. An unreadable directory is empty."""
    return _list_directory(path, get_modified_ns(path))


@functools.lru_cache(2 * _MAX_DIRECTORIES)
def _list_directory(path: Path, modified_ns: int | None) -> Listing:
    subdirectories, image_names = [], []
    other_names: dict[str, dict[str, list[str]]] = defaultdict(dict)
    with contextlib.suppress(OSError), os.scandir(path) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            stem, suffix = os.path.splitext(entry.name)
            if entry.name.startswith((".", "__MACOSX", "@eaDir")):
                continue
            if entry.is_dir():
                subdirectories.append(entry.name)
            elif suffix.lower() in SUFFIXES:
                image_names.append(entry.name)
            else:
                other_names[suffix.lower()].setdefault(get_stem(stem), []).append(entry.name)
    return Listing(path, modified_ns, subdirectories, image_names, dict(other_names))


def list_nearby_directories(directory: Path, *, is_thorough: bool = False) -> Sequence[Listing]:
    """Return the directories in which a layout could put the counterparts of `directory`'s files.

    The search starts at each nearby ancestor. It enters directories that are named after a role, a
    split or a component of `directory`, and shallow ones of any name, more if `is_thorough`.
    """
    listings = _walk_nearby_directories(directory, is_thorough)
    if any(get_modified_ns(listing.path) != listing.modified_ns for listing in listings):
        _walk_nearby_directories.cache_clear()
        return _walk_nearby_directories(directory, is_thorough)
    return listings


@functools.lru_cache(256)
def _walk_nearby_directories(directory: Path, is_thorough: bool) -> Sequence[Listing]:
    ancestors = [directory, *itertools.islice(directory.parents, _MAX_ANCESTORS)]
    own_names = get_identifying_names([ancestor.name for ancestor in ancestors[:-1]])
    # Each entry has a path, its depth below an ancestor, and how many levels may have any name.
    queue = deque((path, 0, (1 + is_thorough) * (i < 2)) for i, path in enumerate(ancestors))
    listings: list[Listing] = []
    while queue and len(listings) < _MAX_DIRECTORIES:
        path, depth, free_levels = queue.popleft()
        listings.append(listing := list_directory(path))
        is_small = is_thorough or len(listing.subdirectories) <= _MAX_UNRELATED_SIBLINGS
        for name in listing.subdirectories if depth < _MAX_DEPTH else ():
            identity = strip_role_words(name)
            is_related = not identity or identity in own_names or side_of(identity)
            if (is_related or (free_levels > 0 and is_small)) and path / name not in ancestors:
                is_role = is_related and has_role_word(name)
                levels = 1 + is_thorough if is_role else free_levels - 1
                queue.append((path / name, depth + 1, levels))
    return listings


def list_candidate_directories(directory: Path, sources: Iterable[Path]) -> tuple[Listing, ...]:
    """Return `directory` and the other image directories that `sources` may annotate."""
    listings = {directory: list_directory(directory)}
    for source in sources:
        relation = relate_directories(source, directory)
        nearby = list_nearby_directories(source, is_thorough=relation.similarity < 2)
        listings |= {listing.path: listing for listing in nearby if listing.image_names}
    return tuple(listings.values())


def list_images(listings: Iterable[Listing]) -> Iterator[Path]:
    """Yield the images of `listings`, without the masks that share an image's stem."""
    for listing in listings:
        names = listing.image_names
        if len(set(map(get_stem, names))) < len(names):
            names = [name for name in find_pictures(listing.path, ScanLog()) if "/" not in name]
        yield from (listing.path / name for name in names)

"""Finds and parses the files in a directory that list its images."""

import contextlib
import functools
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

import attrs

from cilcore import InputError, Sample, Side
from cilcore.builtin.class_directories import are_shards, label_by_directory
from cilcore.builtin.lists.class_names import is_class_names_file
from cilcore.builtin.lists.columns import COLUMN_HINT, LABEL_COLUMNS, PATH_COLUMNS, parse_table
from cilcore.builtin.lists.entries import ImageList, NotAListError, UnclearListError, select_probe
from cilcore.builtin.lists.records import CSV_SUFFIXES, JSON_SUFFIXES, Table, read_records
from cilcore.builtin.lists.resolution import PathResolver
from cilcore.builtin.lists.text import CUB_FILES, TEXT_SUFFIXES, parse_cub_list, parse_text_list
from cilcore.files import ScanLog
from cilcore.layouts import (
    find_mentioned_split,
    find_split_names,
    has_image_suffix,
    scan_directory,
    side_of,
)
from cilcore.names import make_alphanumeric_key

LIST_SUFFIXES = (*CSV_SUFFIXES, *JSON_SUFFIXES, *TEXT_SUFFIXES)
_NOT_A_LIST = re.compile(
    r"(?i).*(submission|predict|result|error|misclass|readme|licen[cs]e|box|attribut|caption).*"
)
_LIST_STEM = re.compile(r"(?i)_classes|metadata|(val_)?annotations|labels|list")
_DIRECTORY_COLUMN = re.compile(r"(img|image|sub)?(dir|directory|folder)")
_UNSUPPORTED_SUFFIXES = (".parquet", ".xlsx", ".xls", ".ods", ".mat")


class ListDirectory:
    """The images under `root`, and the files there that may list them."""

    def __init__(
        self, root: Path, path_column: str | None = None, label_column: str | None = None
    ) -> None:
        self.root, self.scan_log = root, ScanLog()
        self._path_columns = (make_alphanumeric_key(path_column),) if path_column else PATH_COLUMNS
        self._label_column = label_column
        self.images, self.other_files = scan_directory(root, self.scan_log)
        self.errors: list[InputError] = []
        """Why the tables that `find_lists` skipped are not lists."""

    @functools.cached_property
    def resolver(self) -> PathResolver:
        """The index of the images."""
        return PathResolver(self.root, self.images)

    @functools.cached_property
    def directory_samples(self) -> dict[str, Sample]:
        """The samples that class directories give: none if their layout is unclear."""
        try:
            return label_by_directory(self.images)
        except InputError:
            return {}

    def has_lists(self) -> bool:
        """Return whether a file lists the images, even one that cannot be read correctly."""
        try:
            return any(self.find_lists())
        except UnclearListError:
            return True

    @functools.cached_property
    def _candidates(self) -> list[Path]:
        """The files that could be lists. One with an image's name is that image's sidecar."""
        names = set(map(posixpath.basename, self.images))
        names |= {posixpath.splitext(name)[0] for name in names}
        files = (self.root / n for n in self.other_files if n.lower().endswith(LIST_SUFFIXES))
        return [
            file
            for file in files
            if _is_named_as_list(file)
            or not (file.stem in names or _NOT_A_LIST.fullmatch(file.stem))
            if file.name not in CUB_FILES or not file.with_name("images.txt").is_file()
        ]

    def find_lists(self) -> Iterator[ImageList]:
        """Yield each list that gives labels, splits or groups to the images.

        Raises:
            UnclearListError: If a file holds the images' labels but cannot be interpreted.
        """
        has_list = False
        for file in self._candidates:
            try:
                image_list = self.read_list(file)
            except InputError as error:
                if self._is_fatal(file, error):
                    raise UnclearListError(str(error)) from error
                if file.suffix.lower() in CSV_SUFFIXES:
                    self.errors.append(error)
            else:
                if _is_informative(image_list):
                    has_list = True
                    yield image_list
        tables = [name for name in self.other_files if name.lower().endswith(_UNSUPPORTED_SUFFIXES)]
        if tables and self.images and not has_list and not self._has_class_directories:
            raise UnclearListError(
                f"{self.root} has no class directories, and its labels may be in {tables[0]}, "
                "whose format is not supported. Save it as CSV with the columns path and label"
            )

    @functools.cached_property
    def _has_class_directories(self) -> bool:
        return not are_shards({sample.label for sample in self.directory_samples.values()})

    def _is_fatal(self, file: Path, error: InputError) -> bool:
        """Return whether `file` holds labels, so that skipping it would misread the data."""
        if isinstance(error, NotAListError):
            return False
        if _is_named_as_list(file) or file.name == "images.txt":
            return True
        is_table = file.suffix.lower() not in TEXT_SUFFIXES
        if isinstance(error, UnclearListError):
            return is_table or not self._has_class_directories
        return file.suffix.lower() in CSV_SUFFIXES and not self._has_class_directories

    def read_list(self, file: Path) -> ImageList:
        """Parse one list. Rows without a split take that of the file's name or directory.

        Raises:
            InputError: If `file` is not a list of the images, or cannot be interpreted.
        """
        name = file.relative_to(self.root).as_posix()
        image_list = parse_cub_list(file, name) or self._parse_table(file, name)
        if not image_list and file.suffix.lower() not in JSON_SUFFIXES:
            image_list = parse_text_list(file, name, lambda p: self.resolver.is_image(p, file))
        if not image_list:
            raise NotAListError(
                f"{file} needs a header with the columns path and label, or lines of `path label`, "
                f"whose paths are images in {self.root}. {COLUMN_HINT}"
            )
        # test_hard.txt is a test list, but test_tube.txt may list the class of that name.
        labels = {
            make_alphanumeric_key(label) for entry in image_list.entries for label in entry.labels
        }
        split = (
            None
            if labels == {make_alphanumeric_key(file.stem)}
            else find_mentioned_split(file.stem)
        )
        directory_splits = map(self._splits_by_directory.get, name.split("/")[-2::-1])
        if not (split := split or next(filter(None, directory_splits), None)):
            return image_list
        entries = [e if e.split else attrs.evolve(e, split=split) for e in image_list.entries]
        return attrs.evolve(image_list, entries=entries)

    @functools.cached_property
    def _splits_by_directory(self) -> dict[str, Side]:
        return find_split_names(part for name in self.other_files for part in name.split("/")[:-1])

    def _read_table(self, file: Path) -> Table | None:
        """Read from the first row that has a known column name, or else from the first row."""
        known_columns = {*self._path_columns, *LABEL_COLUMNS}
        table = read_records(
            file, lambda keys: len(keys) > 1 and not known_columns.isdisjoint(keys)
        )
        if not table:
            with contextlib.suppress(InputError):
                table = read_records(file, lambda keys: len(keys) > 1)
        is_data = table and any(
            has_image_suffix(word) or self.resolver.is_image(word, file)
            for cell in table.header
            if make_alphanumeric_key(cell) not in known_columns
            for word in (cell, *cell.split())
        )
        return None if is_data else table

    def _parse_table(self, file: Path, name: str) -> ImageList | None:
        if not (table := self._read_table(file)) or not table.rows:
            return None
        keys, probe = (
            [make_alphanumeric_key(cell) for cell in table.header],
            select_probe(table.rows),
        )
        indices = [
            i for column in self._path_columns for i, key in enumerate(keys) if key == column
        ]
        with_suffix = [
            i for i in range(len(keys)) if any(has_image_suffix(row[i]) for row in probe)
        ]
        if self._path_columns is PATH_COLUMNS:
            # Row numbers in an id column must not be taken for the names of numbered images.
            indices = (
                [i for i in indices if keys[i] != "id" or i in with_suffix] + with_suffix + indices
            )

        def get_directory_label(path: str) -> str | None:
            samples = [self.directory_samples.get(i) for i in self.resolver.find(path, file)]
            return samples[0].label if samples and samples[0] else None

        for index in indices:
            for column in (i for i, key in enumerate(keys) if _DIRECTORY_COLUMN.fullmatch(key)):
                if any(self.resolver.find(f"{row[column]}/{row[index]}", file) for row in probe):
                    table = table.join_paths(column, index)
                    probe = select_probe(table.rows)
                    break
            if any(self.resolver.find(row[index], file) for row in probe):
                return parse_table(
                    file, name, table, index, self._label_column, get_directory_label
                )
            if index in with_suffix and not set(keys).isdisjoint(LABEL_COLUMNS):
                location, path = table.locations[0], table.rows[0][index]
                raise InputError(f"{name}, {location}: image {path!r} does not exist")
        if with_suffix:
            raise NotAListError(f"no path in {file} is an image in {self.root}")
        return None


def _is_named_as_list(file: Path) -> bool:
    is_list = side_of(file.stem) and not _NOT_A_LIST.fullmatch(file.stem)
    return bool(is_list or _LIST_STEM.fullmatch(file.stem))


def _is_informative(image_list: ImageList) -> bool:
    """Reject a bare file listing, and a file of captions, checksums or numbered class names."""
    entries, file = image_list.entries, image_list.file
    if not image_list.has_labels:
        return any(entry.split or entry.groups for entry in entries)
    label_count = len({tuple(entry.labels) for entry in entries})
    is_numbered = all(entry.path.isdecimal() for entry in entries[1:] or entries)
    if is_numbered and label_count == len(entries) and is_class_names_file(file):
        return False
    if image_list.is_table or _is_named_as_list(file):
        return True
    return 2 * label_count <= max(4, len(entries))

"""Parses lists that have no header: `path label` lines, and CUB-200's files."""

import re
from collections.abc import Callable
from pathlib import Path

import attrs

from cilcore import Side
from cilcore.builtin.lists.entries import (
    Entry,
    ImageList,
    UnclearListError,
    normalize_integer,
    select_probe,
)
from cilcore.layouts import find_split_names
from cilcore.limits import LARGE_FILE, read_text
from cilcore.pictures import SUFFIXES

TEXT_SUFFIXES = (".txt", ".lst", ".list")
CUB_FILES = ("image_class_labels.txt", "train_test_split.txt")
_SUFFIX = "|".join(re.escape(suffix) for suffix in sorted(SUFFIXES))
_PATH_FIRST = re.compile(rf'(?i)"?(.+?(?:{_SUFFIX}))"?(?:\s*[\s,;|]\s*(.*))?')
_NUMBERS = re.compile(r"-?[\d.]+([\s,;]+-?[\d.]+)*")
_SEPARATOR = r"\s*[\t,;|]\s*"
Row = tuple[str, list[str]]
"""A path and the other fields of its line."""


def read_lines(file: Path) -> list[tuple[int, str]]:
    """Return the number and text of each line that is neither blank nor a `#` comment."""
    lines = enumerate(map(str.strip, read_text(file, LARGE_FILE).splitlines()), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def parse_text_list(file: Path, name: str, is_image: Callable[[str], bool]) -> ImageList | None:
    """Parse lines of `path`, `path label` or `label path`, with an optional split at the end.

    Returns:
        The list, or None if `file` has no `path label` line and `is_image` accepts no path in it.

    Raises:
        UnclearListError: If several fields could be the label, or no listed image exists.
    """
    lines = read_lines(file)
    probe = [line for _, line in select_probe(lines)]
    parsers = (_parse_path_first, _parse_path_only, _parse_path_last)
    scores = [sum(is_image(parse(line)[0]) for line in probe) for parse in parsers]
    if not max(scores):
        for number, line in lines[:2]:
            if (match := _PATH_FIRST.fullmatch(line)) and match[2]:
                raise UnclearListError(f"{name}, line {number}: image {match[1]!r} does not exist")
        return None
    parse = parsers[scores.index(max(scores))]
    rows = [(number, *parse(line)) for number, line in lines]
    # Titles and headers precede the first path.
    has_suffixes = any(_PATH_FIRST.fullmatch(path) for _, path, _ in rows)
    while rows and not is_image(rows[0][1]):
        if _PATH_FIRST.fullmatch(rows[0][1]) or not has_suffixes:
            break
        del rows[0]
    endings = [re.sub(r".*\s", "", fields[-1]) if fields else "" for _, _, fields in rows]
    splits = find_split_names(endings)
    if splits.keys() != set(endings) or len(set(splits.values())) < 2:
        splits = {}
    entries, unused_columns = [], []
    for (number, path, fields), ending in zip(rows, endings, strict=True):
        if splits:
            fields = [*fields[:-1], fields[-1].removesuffix(ending).strip()]
        location = f"{name}, line {number}"
        fields = [field for field in fields if field]
        labels = [field for field in fields if not _NUMBERS.fullmatch(field)] or fields
        if len(labels) > 1 or (
            labels and _NUMBERS.fullmatch(labels[0]) and len(labels[0].split()) > 1
        ):
            raise UnclearListError(
                f"{location}: expected `path label`, got several values: {' '.join(fields)!r:.60}. "
                "Save the list as CSV, with a header that names the path and label columns"
            )
        if len(fields) > 1:
            unused_columns = [f"the numbers beside each label in {name}"]
        labels = [normalize_integer(label) for label in labels]
        entries.append(Entry(location=location, path=path, labels=labels, split=splits.get(ending)))
    has_labels = any(entry.labels for entry in entries)
    return ImageList(
        file=file, entries=entries, has_labels=has_labels, unused_columns=unused_columns
    )


def _parse_path_first(line: str) -> Row:
    if match := _PATH_FIRST.fullmatch(line):
        path, rest = match[1], match[2] or ""
    else:
        path, rest = [*re.split(rf"{_SEPARATOR}|\s+", line, maxsplit=1), ""][:2]
    # A label may contain any separator but the one that follows the path.
    delimiter = re.match(r'"? *([\t,;|])', line[line.index(path) + len(path) :])
    fields = rest.split(delimiter[1]) if delimiter and '"' not in rest else [rest]
    if not delimiter and (box_match := re.fullmatch(r"(\S+)((?: +\d+){4})", rest)):
        fields = list(box_match.groups())  # Tiny ImageNet's `label left top right bottom`.
    return path, [field.strip(' "') for field in fields if field]


def _parse_path_only(line: str) -> Row:
    return line, []


def _parse_path_last(line: str) -> Row:
    """Parse `label path`, or MXNet's tab-separated `index label path`."""
    *fields, path = line.split("\t") if "\t" in line else re.split(r"[\s,;]+", line, maxsplit=1)
    return path, fields[1:] if len(fields) == 2 and fields[0].isdecimal() else fields


def parse_cub_list(file: Path, name: str) -> ImageList | None:
    """Join CUB-200's `images.txt` with the labels and the split beside it, by image id.

    Returns:
        The list, or None if `file` is not such a file.
    """
    label_file, split_file = map(file.with_name, CUB_FILES)
    companions = [path for path in (label_file, split_file) if path.is_file()]
    if file.name != "images.txt" or not companions:
        return None
    paths = _read_values_by_id(file)
    values = {path: _read_values_by_id(path) for path in companions}
    splits: dict[str, Side] = {"1": "train", "0": "test"}
    entries = []
    for image_id, path in paths.items():
        entry = Entry(location=f"{name}, image {image_id}", path=path)
        if incomplete_files := [
            companion for companion in companions if image_id not in values[companion]
        ]:
            raise UnclearListError(
                f"{incomplete_files[0]} has no line for image {image_id} of {name}"
            )
        if label_file in values:
            entry = attrs.evolve(entry, labels=[values[label_file][image_id]])
        if split_file in values:
            if (flag := values[split_file][image_id]) not in splits:
                raise UnclearListError(f"{split_file}: image {image_id} needs 0 or 1, got {flag!r}")
            entry = attrs.evolve(entry, split=splits[flag])
        entries.append(entry)
    has_labels = label_file in values
    return ImageList(file=file, entries=entries, has_labels=has_labels, companion_files=companions)


def _read_values_by_id(file: Path) -> dict[str, str]:
    values: dict[str, str] = {}
    for number, line in read_lines(file):
        image_id, *value = line.split(maxsplit=1)
        if not value or values.setdefault(image_id, value[0]) != value[0]:
            raise UnclearListError(f"{file}, line {number}: expected a new image id and a value")
    return values

"""Determines which columns of a table hold the path, the label, the split and the groups."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from cilcore import Side
from cilcore.builtin.class_directories import are_shards
from cilcore.builtin.lists.entries import (
    Entry,
    ImageList,
    NotAListError,
    UnclearListError,
    normalize_integer,
    select_probe,
)
from cilcore.builtin.lists.records import Table, split_labels
from cilcore.errors import format_truncated_list
from cilcore.layouts import find_split_names, side_of
from cilcore.names import make_alphanumeric_key, make_casefold_key

PATH_COLUMNS = (
    *("path", "filepath", "filepaths", "imagepath", "imgpath", "file", "filename", "image"),
    *("images", "imagename", "imagefile", "img", "picture", "photo", "imgname", "fname"),
    *("filenames", "imagefilename", "relativepath", "imageurl", "url", "imageid", "imgid"),
    *("idcode", "id"),
)
LABEL_COLUMNS = ("label", "labels", "class", "classname", "category", "target", "species", "breed")
COLUMN_HINT = "If yours have other names, give them as data.path_column and data.label_column"
_SECONDARY_LABEL_COLUMNS = (
    *("labelname", "categoryname", "choice", "choices", "diagnosis", "dx", "classid"),
    *("labelid", "categoryid", "classindex", "classlabel"),
)
_OTHER_TASK_COLUMNS = {"prediction", "xmin", "bbox", "x1", "objects"}
_SPLIT_COLUMN = re.compile(r"(data)?(split|subset|partition|set)(name)?|phase|stage|mode|usage")
_GROUP_COLUMN = re.compile(
    r"(patient|subject|participant|person|individual|case|lesion|study|series|slide|specimen|"
    r"video|clip|sequence|seq|scene|flight|session)(id|uid|no|number|name)?|(group|site)id|group|pid"
)
_GROUP_OR_ATTRIBUTE = ("scene", "sequence", "series", "study", "lesion", "case", "specimen")
"""With only a few values, such as indoor and outdoor, these columns describe an image."""
_MIN_GROUP_COUNT = 5
_METADATA_COLUMN = re.compile(
    r"|unnamed\d*|index|(annotation)?id|annotator|(created|updated)at|leadtime|agreement|text|"
    r"caption|prompt|description|notes?|comments?|(image|img|file)?(width|height|size)|channels|"
    r"format|date|time(stamp)?|licen[cs]e|author|source|md5|sha\d*|hash|k?fold"
)
_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
_MISSING = ("", "nan", "na", "n/a", "none", "null", "unknown", "-", "-1", "?")


def parse_table(
    file: Path,
    name: str,
    table: Table,
    path_index: int,
    label_column: str | None,
    get_directory_label: Callable[[str], str | None],
) -> ImageList:
    """Convert a table to a list.

    Args:
        file: The table's file.
        name: The file's name in messages.
        table: The file's content.
        path_index: The column of paths.
        label_column: The value of `data.label_column`.
        get_directory_label: Returns the label that directories give to a listed path, if any.

    Raises:
        NotAListError: If the table holds boxes or predictions.
        UnclearListError: If its label column or a split value is ambiguous.
    """
    keys = [make_alphanumeric_key(cell) for cell in table.header]
    remaining = {i: table.get_column(i) for i in range(len(keys)) if i != path_index}
    paths = table.get_column(path_index)
    is_roboflow = file.name.casefold() == "_classes.csv"
    if not is_roboflow and (other_task_columns := _OTHER_TASK_COLUMNS.intersection(keys)):
        raise NotAListError(
            f"{file} is not an image list, as it has the column {min(other_task_columns)}"
        )

    label_indices = []
    if is_roboflow and not label_column:
        label_indices = [index for index, cells in remaining.items() if _is_indicator(cells)]
    is_one_hot = bool(label_indices)
    label_indices = label_indices or _find_named_label(file, table, remaining, label_column)
    label_cells = {index: remaining.pop(index) for index in label_indices}
    other_indices = set(remaining)
    splits = _pop_splits(name, table, remaining)
    roles = dict.fromkeys(other_indices - remaining.keys(), "split")
    if not label_cells:
        directory_labels = [get_directory_label(path) for path in select_probe(paths)]
        label_indices = _infer_label(file, table, remaining, directory_labels)
        label_cells = {index: remaining.pop(index) for index in label_indices}
    labels = _decode_labels(name, table, label_cells, is_one_hot=is_one_hot or len(label_cells) > 1)
    other_indices = set(remaining)
    groups = _pop_groups(keys, remaining, labels)
    roles |= dict.fromkeys(sorted(other_indices - remaining.keys()), "group")
    if len(label_cells) == 1 and not label_column and not is_one_hot:
        roles |= {index: "label" for index in label_cells if keys[index] not in LABEL_COLUMNS}
    rows = zip(table.locations, paths, labels, splits, groups, strict=True)
    return ImageList(
        file=file,
        entries=[
            Entry(
                location=f"{name}, {location}", path=path, labels=label, split=split, groups=group
            )
            for location, path, label, split, group in rows
        ],
        has_labels=bool(label_cells),
        is_table=True,
        notes=[
            f"read the column {table.header[i]} as the {role}"
            for i, role in roles.items()
            if keys[i] != role
        ],
        unused_columns=[
            table.header[i] or f"column {i + 1}" for i in remaining if any(remaining[i])
        ],
    )


def _find_named_label(
    file: Path, table: Table, columns: Mapping[int, list[str]], label_column: str | None
) -> list[int]:
    keys = {index: make_alphanumeric_key(table.header[index]) for index in columns}
    names = [make_alphanumeric_key(label_column)] if label_column else LABEL_COLUMNS
    indices = [index for name in names for index, key in keys.items() if key == name]
    if label_column and not indices:
        raise UnclearListError(
            f"data.label_column: {file} has no column {label_column!r}, "
            f"only {format_truncated_list(table.header, 12)}"
        )
    if not indices:
        return [i for name in _SECONDARY_LABEL_COLUMNS for i in keys if keys[i] == name][:1]
    if len(indices) > 1 and (keys[indices[0]] != "label" or keys[indices[1]] == "label"):
        candidates = format_truncated_list([keys[index] for index in indices])
        raise UnclearListError(f"{file}: set data.label_column to one of: {candidates}")
    return indices[:1]


def _infer_label(
    file: Path,
    table: Table,
    columns: Mapping[int, list[str]],
    directory_labels: Sequence[str | None],
) -> list[int]:
    """Return the label column, several one-hot columns, or none if directories give the labels."""
    keys = {index: make_alphanumeric_key(table.header[index]) for index in columns}
    candidates = [
        index
        for index, key in keys.items()
        if any(columns[index]) and not _METADATA_COLUMN.fullmatch(key) and key not in PATH_COLUMNS
    ]
    binary = [index for index in candidates if _is_indicator(columns[index])]
    candidates = [index for index in candidates if not _GROUP_COLUMN.fullmatch(keys[index])]
    classes = set(filter(None, directory_labels))
    if len(binary) > 1:
        sums = [sum(bool(_parse_flag(row[index])) for index in binary) for row in table.rows]
        is_multi_hot = are_shards(classes) and set(candidates) <= set(binary)
        if sums.count(1) >= 0.9 * len(sums) or is_multi_hot:
            return binary
    if are_shards(classes):
        if len(candidates) > 1:
            names = format_truncated_list([table.header[index] for index in candidates], 12)
            raise UnclearListError(
                f"{file} has no column called label, and any of these could be one: {names}. "
                f"{COLUMN_HINT}"
            )
        return candidates
    categorical = [i for i in candidates if 2 * len(set(columns[i])) <= max(4, len(table.rows))]
    for index in categorical:
        pairs = set(zip(select_probe(columns[index]), directory_labels, strict=True))
        if len(pairs) == len(classes) == len({cell for cell, _ in pairs}) > 1:
            # The column restates the directories, whose names are more informative than numbers.
            is_numeric = all(cell.isdecimal() for cell, _ in pairs)
            return [] if is_numeric and len(table.header) > 2 else [index]
    if len(table.header) == 2 and len(classes) > 1:
        return categorical
    is_label_file = side_of(file.stem) or re.search(r"(?i)metadata|label|annotation", file.stem)
    if categorical and is_label_file:
        names = format_truncated_list([table.header[index] for index in categorical], 12)
        raise UnclearListError(
            f"{file}: set data.label_column to one of ({names}), or set data.use to "
            f'"folders" if the classes are {format_truncated_list(sorted(classes))}'
        )
    return []


@functools.lru_cache(maxsize=256)
def _parse_flag(cell: str) -> bool | None:
    try:
        return {0.0: False, 1.0: True}.get(float(cell))
    except ValueError:
        return _BOOLEANS.get(cell.casefold())


def _is_indicator(cells: Sequence[str]) -> bool:
    """Return whether most non-empty cells are 0 or 1, and none is a larger integer."""
    if any(re.fullmatch(r"[2-9]|\d\d+", cell) for cell in set(cells)):
        return False
    flags = [_parse_flag(cell) for cell in cells if cell]
    return 2 * flags.count(None) < len(flags)


def _decode_labels(
    name: str, table: Table, columns: Mapping[int, list[str]], *, is_one_hot: bool
) -> list[list[str]]:
    if not is_one_hot:
        cells = next(iter(columns.values()), [""] * len(table.rows))
        return [split_labels(cell) for cell in cells]
    for index, cells in columns.items():
        if invalid := [cell for cell in set(cells) if cell and _parse_flag(cell) is None]:
            raise UnclearListError(
                f"{name}, {table.locations[cells.index(min(invalid))]}: the one-hot column "
                f"{table.header[index]} must be 0 or 1, got {min(invalid)!r}"
            )
    names = {
        i: table.header[i] for i in columns if make_alphanumeric_key(table.header[i]) != "unlabeled"
    }
    return [[names[i] for i in names if _parse_flag(row[i])] for row in table.rows]


def _pop_splits(name: str, table: Table, columns: dict[int, list[str]]) -> Sequence[Side | None]:
    """Remove the split column from `columns`, and return each row's split."""
    splits_by_column = {
        index: splits
        for index, cells in columns.items()
        if any(splits := _parse_split_column(name, table, table.header[index], cells))
    }
    if not splits_by_column:
        return [None] * len(table.rows)
    named = [
        index for index in splits_by_column if make_alphanumeric_key(table.header[index]) == "split"
    ]
    if not named and len({tuple(splits) for splits in splits_by_column.values()}) > 1:
        headers = format_truncated_list([table.header[index] for index in splits_by_column])
        raise UnclearListError(f"{name}: {headers} give different splits; rename one to split")
    index = (named or list(splits_by_column))[0]
    del columns[index]
    return splits_by_column[index]


def _parse_split_column(
    name: str, table: Table, header: str, cells: Sequence[str]
) -> list[Side | None]:
    values = set(cells) - {""}
    flagged = side_of(re.sub(r"(?i)^is[\W_]*", "", header))
    flags = {value: _parse_flag(value) for value in values} if flagged else {}
    if flagged and None not in flags.values():
        opposite: Side = "test" if flagged == "train" else "train"
        return [(flagged if flags[cell] else opposite) if cell else None for cell in cells]
    is_named = _SPLIT_COLUMN.fullmatch(make_alphanumeric_key(header))
    if not is_named and len(values) > 8:
        return []
    splits = find_split_names(values)
    if make_alphanumeric_key(header) == "split":
        splits |= {value: split for value in values if (split := side_of(value))}
    if make_alphanumeric_key(header) == "split" or (is_named and splits):
        for location, cell in zip(table.locations, cells, strict=True):
            if cell and cell not in splits:
                raise UnclearListError(
                    f"{name}, {location}: the split must be train, val or test, got {cell!r} "
                    f"(column {header})"
                )
    elif splits.keys() != values or len(set(splits.values())) < 2:
        return []
    return [splits.get(cell) for cell in cells]


def _pop_groups(
    keys: Sequence[str], columns: dict[int, list[str]], labels: Sequence[Sequence[str]]
) -> Iterator[list[str]]:
    """Remove the group columns from `columns`, and return each row's group keys."""
    groups = []
    for index in [index for index in columns if _GROUP_COLUMN.fullmatch(keys[index])]:
        values = [make_casefold_key(normalize_integer(cell)) for cell in columns[index]]
        values_by_label = defaultdict(set)
        for label, value in zip(labels, values, strict=True):
            values_by_label[tuple(label)].add(value)
        # A column that only restates the label would leave nothing to test.
        is_group = any(len(label_values) > 1 for label_values in values_by_label.values())
        is_attribute = keys[index] in _GROUP_OR_ATTRIBUTE and len(set(values)) < _MIN_GROUP_COUNT
        if keys[index] == "group" or (is_group and not is_attribute):
            missing = ("",) if keys[index] == "group" else _MISSING
            groups.append([f"{keys[index]}={v}" if v not in missing else "" for v in values])
            del columns[index]
    return ([column[row] for column in groups if column[row]] for row in range(len(labels)))

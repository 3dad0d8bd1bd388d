"""Replaces numeric labels with the names in a class-names file."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Set
from pathlib import Path

from cilcore import InputError
from cilcore.builtin.lists.records import CSV_SUFFIXES, parse_json
from cilcore.builtin.lists.text import read_lines
from cilcore.errors import format_truncated_list
from cilcore.layouts import has_image_suffix
from cilcore.limits import SMALL_FILE, read_text
from cilcore.names import make_alphanumeric_key

_FILE_STEM = re.compile(
    r"\w*(classes|categories|synsets?|synsetwords|names|wnids)|labels?|"
    r"\w*(class|label|cat|category|id)\w*(name|list|map|mapping|index|ind|indices|dict|idx)|id2label"
)
_SUFFIXES = (".txt", ".json", ".csv", ".tsv")
_HEADERS = ("name", "names", "class", "classes", "classname", "label", "labels", "category")
_INDEX_FIRST = re.compile(r"(?P<index>\d+)[\s,;:]+(?P<name>.+)")
_INDEX_LAST = re.compile(r"(?P<name>.+?)[\s,;:]+(?P<index>\d+)")


def is_class_names_file(file: Path) -> bool:
    """Return whether the name of `file` is a usual one for a list of class names."""
    suffix = file.suffix.lower()
    return suffix == ".names" or (
        suffix in _SUFFIXES and bool(_FILE_STEM.fullmatch(make_alphanumeric_key(file.stem)))
    )


def find_class_names(files: Iterable[Path], indices: Set[int]) -> tuple[dict[int, str], list[Path]]:
    """Read the name of each label in `indices`.

    Returns:
        The names by label, empty if no file has any, and the files that gave them.

    Raises:
        InputError: If the files disagree, lack a label, or could count from either 0 or 1.
    """
    names_by_file = {file: names for file in files if (names := _read_names(file, indices))}
    if not names_by_file:
        return {}, []
    (first, names), *others = names_by_file.items()
    if missing := sorted(indices - names.keys()):
        raise InputError(
            f"{first} has no name for the labels {format_truncated_list([*map(str, missing)])}"
        )
    for file, other_names in others:
        if any(other_names.get(index) != names[index] for index in indices):
            raise InputError(f"{first} and {file} name the classes differently; remove one")
    counts = Counter(names.values())
    unique = {i: name if counts[name] == 1 else f"{name} ({i})" for i, name in names.items()}
    return unique, list(names_by_file)


def _get_first_cell(text: str) -> str:
    return text.split('"')[1] if text.startswith('"') else re.split(r"[,;\t]", text)[0].strip()


def _read_names(file: Path, indices: Set[int]) -> dict[int, str]:
    if file.suffix.lower() == ".json":
        content = parse_json(read_text(file, SMALL_FILE), file)
        if isinstance(content, dict):
            for pairs in (content.items(), zip(content.values(), content, strict=True)):
                with contextlib.suppress(ValueError, TypeError):
                    return {int(index): name for index, name in pairs if isinstance(name, str)}
        names = [n for n in content if isinstance(n, str)] if isinstance(content, list) else []
    else:
        names = [line for _, line in read_lines(file)]
        if any(map(has_image_suffix, re.split(r"[\s,;|]+", " ".join(names[:3])))):
            return {}  # Another list of images.
        if names and make_alphanumeric_key(names[0]) in _HEADERS:
            del names[0]
        for pattern in (_INDEX_FIRST, _INDEX_LAST):
            matches = [pattern.fullmatch(line) for line in names]
            numbered = {int(match["index"]): match["name"] for match in matches if match}
            # The first line may be a header. "Boeing 737" is a name, not a name and a label.
            is_numbered = all(matches[1:]) and len(numbered) >= max(1, len(names) - 1)
            if is_numbered and (min(numbered) <= 1 or indices <= numbered.keys()):
                is_table = file.suffix.lower() in CSV_SUFFIXES
                return {i: _get_first_cell(n) if is_table else n for i, n in numbered.items()}
        if {str(index) for index in indices} <= set(names):
            return {index: str(index) for index in indices}
    if not names or 0 in indices:
        return dict(enumerate(names))
    if max(indices) < len(names):
        raise InputError(
            f"the labels {min(indices)} to {max(indices)} could count the {len(names)} names in "
            f"{file} from 0 or from 1; put each name's label before it, as in `0 {names[0]}`"
        )
    return dict(enumerate(names, 1))

"""The format-independent content of an image list."""

import re
from collections.abc import Sequence
from pathlib import Path

import attrs

from cilcore import InputError, Side

PROBE_ROW_COUNT = 200
"""How many rows are resolved to decide whether a file lists the data's images."""


class UnclearListError(InputError):
    """A file lists the data's images, but its labels or splits cannot be determined."""


class NotAListError(InputError):
    """A file is readable, but does not list the data's images."""


def select_probe[Item](rows: Sequence[Item]) -> Sequence[Item]:
    """Return about `PROBE_ROW_COUNT` evenly spaced rows."""
    return rows[:: max(1, len(rows) // PROBE_ROW_COUNT)]


@attrs.frozen(kw_only=True)
class Entry:
    """One row of a list."""

    location: str
    """The file and line, for messages."""
    path: str
    labels: Sequence[str] = ()
    split: Side | None = None
    groups: Sequence[str] = ()


@attrs.frozen(kw_only=True)
class ImageList:
    """A parsed list. One without labels gives only splits or groups."""

    file: Path
    entries: Sequence[Entry]
    has_labels: bool
    is_table: bool = False
    unused_columns: Sequence[str] = ()
    notes: Sequence[str] = ()
    """Which columns with nonstandard names were taken as the label, the split or groups."""
    companion_files: Sequence[Path] = ()
    """The other files that were read to build the list."""


def normalize_integer(text: str) -> str:
    """Return "3" for "3.0", which is how pandas saves an integer column that has gaps."""
    return match[1] if (match := re.fullmatch(r"(-?\d+)\.0+", text)) else text

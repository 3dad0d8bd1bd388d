"""Reads CSV in common dialects, writes CSV without formula injection, and prints tables."""

import contextlib
import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import click
from rich.cells import cell_len

from cilcore.errors import InputError
from cilcore.limits import LARGE_FILE, read_text
from cilcore.names import make_alphanumeric_key

HEADER_WITHIN_LINES = 20
"""The number of lines at the start of a file that are searched for its header."""


def read_columns(path: Path, names: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """Read the required columns of a delimited file.

    Args:
        path: The file.
        names: The column names, as `make_alphanumeric_key` normalizes them.

    Yields:
        Each row's line number, and its cells in the order of `names`.

    Raises:
        InputError: The file is unreadable or malformed, no header contains each of `names` once, or
            one of their cells is empty.
    """
    table = read_table(path, lambda header: all(header.count(name) == 1 for name in names))
    if not table:
        raise InputError(f"{path} needs a header that names each of these once: {', '.join(names)}")
    for line, cells in table[1]:
        if empty_columns := [name for name in names if not cells[name]]:
            raise InputError(f"{path}, line {line}: column {empty_columns[0]} is empty")
        yield line, [cells[name] for name in names]


def read_table(
    path: Path, is_header: Callable[[list[str]], object]
) -> tuple[list[str], Iterator[tuple[int, dict[str, str]]]] | None:
    """Read a delimited file as `read_rows` does, with each row as a dictionary.

    Args:
        path: The file.
        is_header: Tests a row's cells, as `make_alphanumeric_key` normalizes them.

    Returns:
        The normalized header, and each later row's line number and cells by normalized column name.
        None if no header is found.

    Raises:
        InputError: The file is unreadable or, during iteration, a row is malformed.
    """
    if not (table := read_rows(path, is_header)):
        return None
    header = [make_alphanumeric_key(cell) for cell in table[0]]
    return header, ((line, dict(zip(header, row, strict=True))) for line, row in table[1])


def read_rows(
    path: Path, is_header: Callable[[list[str]], object]
) -> tuple[list[str], Iterator[tuple[int, list[str]]]] | None:
    """Read a delimited file, keeping the header's original spelling.

    Blank rows and repetitions of the header are skipped, and cells are stripped of whitespace.

    Args:
        path: The file. Its delimiter is the first of `,`, `;`, tab and `|` that gives a header.
        is_header: Tests a row's cells, as `make_alphanumeric_key` normalizes them.

    Returns:
        The header, and each later row's line number and cells, padded to the header's length. None
        if no header is found.

    Raises:
        InputError: The file is unreadable or, during iteration, a row is malformed.
    """
    lines = io.StringIO(read_text(path, LARGE_FILE), newline="")
    for line_number in range(1, HEADER_WITHIN_LINES + 1):
        line = lines.readline()
        for delimiter in ",;\t|":
            with contextlib.suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if is_header(header := [make_alphanumeric_key(cell) for cell in cells]):
                    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
                    numbered_rows = _iterate_rows(path, rows, header, line_number)
                    return [cell.strip() for cell in cells], numbered_rows
    return None


def _iterate_rows(
    path: Path, rows: Any, header: list[str], header_line: int
) -> Iterator[tuple[int, list[str]]]:
    try:
        for row in rows:
            line, cells = header_line + rows.line_num, [cell.strip() for cell in row]
            if not any(cells) or (
                make_alphanumeric_key(cells[0]) == header[0]
                and [*map(make_alphanumeric_key, cells)] == header
            ):
                continue
            if any(cells[len(header) :]):
                raise InputError(f"{path}, line {line}: there are more cells than in the header")
            yield line, [*cells, *[""] * len(header)][: len(header)]
    except csv.Error as error:
        raise InputError(f"{path}, line {header_line + rows.line_num}: {error}") from error


def write_rows(file: TextIO, rows: Iterable[Sequence[str | float | None]]) -> None:
    """Write `rows` to `file` as CSV, escaping each string with `as_text`. None is an empty cell."""
    cells = ([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(file, lineterminator="\n").writerows(cells)


def as_text(cell: str) -> str:
    """Escape `cell` with a leading apostrophe if a spreadsheet would evaluate it as a formula."""
    is_formula = cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula and not re.fullmatch(r"-\d+", cell) else cell


def print_table(rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> None:
    """Print `rows` to standard output, in columns that are aligned by terminal display width.

    Args:
        rows: Rows of equal length, including any header. Cells are escaped with `printable`, and
            are neither wrapped nor parsed as markup.
        text_columns: The number of leading columns to align left. The rest are aligned right.
    """
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        paddings = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        aligned = (
            cell + padding if column < text_columns else padding + cell
            for column, (cell, padding) in enumerate(zip(row, paddings, strict=True))
        )
        click.echo("  ".join(aligned).rstrip())


def printable(text: str) -> str:
    """Escape the non-printable characters of `text`, such as line breaks and terminal escapes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)

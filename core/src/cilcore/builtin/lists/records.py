"""Reads CSV, JSON Lines and JSON files as tables of text."""

import json
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from cilcore import InputError
from cilcore.layouts import has_image_suffix
from cilcore.limits import LARGE_FILE, read_text
from cilcore.names import make_alphanumeric_key
from cilcore.tables import read_rows

CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


@attrs.frozen
class Table:
    """A header, and rows of the same length, each with its location such as "line 3"."""

    header: Sequence[str]
    locations: Sequence[str]
    rows: Sequence[Sequence[str]]

    def get_column(self, index: int) -> list[str]:
        """Return the cells of one column."""
        return [row[index] for row in self.rows]

    def join_paths(self, directory_index: int, path_index: int) -> "Table":
        """Return a copy with one column's directories prefixed to another's paths, and cleared."""
        rows = [list(row) for row in self.rows]
        for row in rows:
            row[path_index] = posixpath.join(row[directory_index], row[path_index])
            row[directory_index] = ""
        return attrs.evolve(self, rows=rows)


def read_records(file: Path, is_header: Callable[[list[str]], object]) -> Table | None:
    """Read `file` as a table, or return None if `is_header` accepts none of its first rows."""
    if file.suffix.lower() not in JSON_SUFFIXES:
        if not (table := read_rows(file, is_header)):
            return None
        rows = list(table[1])
        return Table(table[0], [f"line {line}" for line, _ in rows], [row for _, row in rows])
    records = list(_iterate_json_records(file))
    header = list(dict.fromkeys(key for _, record in records for key in record))
    if not is_header([make_alphanumeric_key(key) for key in header]):
        return None
    cells = [[_format_cell(record.get(key)) for key in header] for _, record in records]
    return Table(header, [location for location, _ in records], cells)


def parse_json(text: str, location: object) -> Any:
    """Parse JSON, raising an InputError that names `location` if it is invalid."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot read {location} as JSON: {error}") from error


def split_labels(cell: str) -> list[str]:
    """Return the labels in a cell: its text, a JSON array's items or Label Studio's choices."""
    if re.fullmatch(r'\[\s*("[^"]*"[\s,]*|\d+[\s,]*)*\]|\{\s*"choices".*\}', cell):
        try:
            value = json.loads(cell)
        except (ValueError, RecursionError):
            return [cell]
        items = value["choices"] if isinstance(value, dict) else value
        return [str(item) for item in items] if isinstance(items, list) else [cell]
    return [cell] if cell else []


def _iterate_json_records(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    text = read_text(file, LARGE_FILE)
    if file.suffix.lower() != ".json":
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip() and isinstance(
                record := parse_json(line, f"{file}, line {number}"), dict
            ):
                yield f"line {number}", record
        return
    content = parse_json(text, file)
    if isinstance(content, dict):
        content = [
            {"path": key, **(value if isinstance(value, dict) else {"label": value})}
            for key, value in content.items()
            if has_image_suffix(key)
        ]
    for number, record in enumerate(content if isinstance(content, list) else (), 1):
        if isinstance(record, dict):
            yield f"record {number}", _flatten_label_studio_task(record)


def _flatten_label_studio_task(record: dict[str, Any]) -> dict[str, Any]:
    """Convert a task of Label Studio's full JSON export to the columns of its CSV export."""
    try:
        results = [
            result
            for annotation in record["annotations"]
            if not annotation.get("was_cancelled")
            for result in annotation["result"]
            if result["type"] == "choices"
        ]
        choices: dict[str, list[str]] = {}
        for result in results:
            choices.setdefault(result["from_name"], []).extend(result["value"]["choices"])
        return {**record["data"], **{name: sorted(set(labels)) for name, labels in choices.items()}}
    except (KeyError, TypeError, AttributeError):
        return record


def _format_cell(value: object) -> str:
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else json.dumps(value, ensure_ascii=False)

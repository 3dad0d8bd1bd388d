"""Lists, hashes and atomically writes files."""

import contextlib
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NoReturn

from cilcore.errors import CilcoreError, InputError, format_truncated_list


def escape_undecodable(name: str) -> str:
    """Replace each byte of a file name that is not valid UTF-8 with a hexadecimal escape."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


class ScanLog:
    """Collects the files and rows that a scan of a data set skipped, repaired or could not read."""

    def __init__(self) -> None:
        self._names: dict[str, list[str]] = defaultdict(list)
        self.unreadable: dict[str, str] = {}
        """The error message for each unreadable file, by name, for `Catalog.unreadable`."""

    def add(self, what: str, name: str) -> None:
        """Record one occurrence.

        Args:
            what: The category, such as "rows left out, as they have no label". It begins the note.
            name: The affected file or row.
        """
        self._names[escape_undecodable(what)].append(escape_undecodable(name))

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Suppress an `InputError` from the `with` block, and record `name` as unreadable."""
        try:
            yield
        except InputError as error:
            self.unreadable[name] = str(error)

    def notes(self) -> list[str]:
        """Return one line per category, with its count and first names, for `Catalog.notes`."""
        return [
            f"{category}: {len(names)} ({format_truncated_list(names)})"
            for category, names in self._names.items()
        ]


def find_files(
    root: Path, suffixes: Collection[str] | None = None, findings: ScanLog | None = None
) -> Iterator[Path]:
    """Yield the files under `root` recursively, in a deterministic order.

    Hidden files and directories are skipped. Symbolic links are followed, and each directory is
    visited once.

    Args:
        root: The directory to search.
        suffixes: The lower-case suffixes to include, such as ".png". None includes all files.
        findings: A log that records the skipped paths.

    Raises:
        InputError: A directory cannot be read.
    """

    def raise_input_error(error: OSError) -> NoReturn:
        raise InputError(f"cannot read the directory {error.filename}: {error.strerror}")

    def filter_visible(directory: str, names: Iterable[str]) -> Iterator[str]:
        for name in sorted(names):
            if not name.startswith((".", "__MACOSX", "@eaDir")):
                yield name
            elif findings:
                hidden_path = Path(directory, name).relative_to(root).as_posix()
                findings.add("hidden files and directories left out", hidden_path)

    def has_included_suffix(name: str) -> bool:
        return suffixes is None or os.path.splitext(name)[1].lower() in suffixes

    visited = set()
    for directory, subdirectories, names in os.walk(
        root, onerror=raise_input_error, followlinks=True
    ):
        if (real_path := os.path.realpath(directory)) in visited:
            subdirectories.clear()
            if findings:
                link = Path(directory).relative_to(root).as_posix()
                findings.add("directories left out, as they link to one that was read", link)
            continue
        visited.add(real_path)
        subdirectories[:] = filter_visible(directory, subdirectories)
        visible_names = filter_visible(directory, filter(has_included_suffix, names))
        yield from (Path(directory, name) for name in visible_names)


def sha256_of(content: bytes | Path) -> str:
    """Compute the hexadecimal SHA-256 digest of `content`: bytes, or the file at a path."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def refuse_unless_free(folder: Path, remedy: str = "choose another --out") -> None:
    """Check that an output directory is absent or empty, so that no file is overwritten.

    Args:
        folder: The output directory.
        remedy: The advice that ends the error message.

    Raises:
        InputError: `folder` is a file or a non-empty directory.
    """
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists, and is not an empty directory; {remedy}")


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically: after a failure it holds the old or the new content.

    Raises:
        CilcoreError: The file cannot be written.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise CilcoreError(f"cannot write {path}: {error.strerror}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    """Write `content` to `path` atomically, as indented JSON.

    Raises:
        CilcoreError: The file cannot be written.
        ValueError: `content` contains NaN or infinity.
    """
    write_atomically(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())

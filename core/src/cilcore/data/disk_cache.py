"""A size-bounded LRU disk cache. Any entry may be evicted at any time."""

import contextlib
import json
import math
import os
import threading
import zlib
from pathlib import Path

import platformdirs

from cilcore.errors import InputError
from cilcore.files import sha256_of

DEFAULT_GIGABYTES = 10
HEADROOM_FRACTION = 0.1
"""The fraction of the size limit that a process may write between two calls of `trim`."""


def make_cache_key(*dependencies: object) -> str:
    """Hash the JSON-serializable values that an entry depends on."""
    return sha256_of(json.dumps(dependencies, sort_keys=True).encode())


class DiskCache:
    """Stores one file per entry, under `CILCORE_CACHE`, up to `CILCORE_CACHE_GB` in total.

    A partially written file fails its checksum, so processes need no file lock.
    """

    def __init__(self) -> None:
        self._max_bytes = _parse_gigabytes(os.environ.get("CILCORE_CACHE_GB")) * 1e9
        cache_root = os.environ.get("CILCORE_CACHE") or platformdirs.user_cache_dir("cilcore")
        self._target_bytes = (1 - HEADROOM_FRACTION) * self._max_bytes
        self.directory: Path | None = None
        """None if the cache is disabled or not writable."""
        if self._max_bytes:
            with contextlib.suppress(OSError):
                (directory := Path(cache_root, "decoded-1")).mkdir(parents=True, exist_ok=True)
                self.directory = directory if os.access(directory, os.W_OK) else None
        self._written_bytes, self._untrimmed_bytes, self._lock = 0, 0, threading.Lock()

    def get(self, key: str) -> bytes | None:
        """Return the entry `key`, or None if it is missing or corrupt."""
        with contextlib.suppress(OSError):
            if self.directory:
                content = (file := self.directory / key[:2] / key).read_bytes()
                os.utime(file)
                if len(content) > 4 and content[:4] == _compute_checksum(content[4:]):
                    return content[4:]
        return None

    def put(self, key: str, content: bytes) -> None:
        """Add an entry, unless this instance has already filled the cache.

        Data larger than the cache therefore keeps its first entries, instead of evicting them.
        """
        with self._lock:
            if not self.directory or self._written_bytes + len(content) > self._target_bytes:
                return
            self._written_bytes += len(content)
        with contextlib.suppress(OSError):
            (directory := self.directory / key[:2]).mkdir(exist_ok=True)
            (directory / key).write_bytes(_compute_checksum(content) + content)
        with self._lock:
            self._untrimmed_bytes += len(content)
            if self._untrimmed_bytes > HEADROOM_FRACTION * self._max_bytes:
                self.trim()

    def trim(self) -> None:
        """Evict the least recently used entries to fit the limit, if anything was written."""
        if not self.directory or not self._untrimmed_bytes:
            return
        entries, self._untrimmed_bytes, total_bytes = [], 0, 0
        for file in self.directory.glob("*/*"):
            with contextlib.suppress(OSError):
                status = file.stat()
                entries.append((status.st_mtime_ns, status.st_size, os.fspath(file)))
        for _, size, name in sorted(entries, reverse=True):
            if (total_bytes := total_bytes + size) > self._target_bytes:
                with contextlib.suppress(OSError):
                    os.unlink(name)


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)


def _parse_gigabytes(text: str | None) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (gigabytes := float(text or DEFAULT_GIGABYTES)) < math.inf:
            return gigabytes
    raise InputError(f"CILCORE_CACHE_GB must be a finite number >= 0, got {text!r}")

"""Stores tensors in memory up to a budget, and spills the rest to a temporary file."""

import functools
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from cilcore.errors import CilcoreError

MAX_MEMORY_BYTES = 2**29
SLAB_BYTES = 2**25


class TensorStore:
    """A thread-safe store. Its spill file is unlinked, so it is freed however the process exits."""

    def __init__(self, directory: Path | None) -> None:
        self._directory, self._lock = directory, threading.Lock()
        self._free_bytes = MAX_MEMORY_BYTES
        self._slab = torch.empty(0, dtype=torch.uint8)

    def put(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Store a copy of a contiguous tensor, and return a function that loads it.

        Raises:
            CilcoreError: The spill file cannot be written.
        """
        with self._lock:
            self._free_bytes -= tensor.nbytes
            if self._free_bytes >= 0:
                stored = self._allocate_block(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
                return stored.copy_(tensor).detach
            try:
                offset = self._file.seek(0, 2)
                self._file.write(tensor.numpy().data)
                self._file.flush()
            except OSError as error:
                directory = self._directory or tempfile.gettempdir()
                message = f"cannot write temporary data to {directory}: {error.strerror}"
                raise CilcoreError(message) from error
        return functools.partial(self._read_tensor, offset, tensor.shape, tensor.dtype)

    def _allocate_block(self, size: int) -> Tensor:
        """Allocate `size` bytes from a slab.

        Small long-lived allocations between large temporary ones would fragment the heap.
        """
        if len(self._slab) < size:
            self._slab = torch.empty(max(size, SLAB_BYTES), dtype=torch.uint8)
        block, self._slab = self._slab[:size], self._slab[size + -size % 8 :]
        return block

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _read_tensor(self, offset: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        with self._lock:
            self._file.seek(offset)
            content = bytearray(self._file.read(shape.numel() * dtype.itemsize))
        return torch.frombuffer(content, dtype=dtype).view(shape)

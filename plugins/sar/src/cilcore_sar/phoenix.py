"""Reads MSTAR Phoenix files: a text header, big-endian float32 magnitudes, then phases."""

import hashlib
import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cilcore import InputError

UNIT = "Phoenix magnitude"
_MAX_HEADER_BYTES = 8192


def read_header(path: Path) -> dict[str, str] | None:
    """Return a Phoenix file's header fields, or None for any other file. The suffix is ignored.

    Raises:
        InputError: The file is unreadable, or its header is truncated.
    """
    try:
        with path.open("rb") as file:
            start = file.read(_MAX_HEADER_BYTES).decode("latin-1")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if not start.lstrip().startswith("[PhoenixHeaderVer"):
        return None
    text, end, _ = start.partition("[EndofPhoenixHeader]")
    if not end:
        raise InputError(f"the Phoenix file {path} is truncated: [EndofPhoenixHeader] is missing")
    return {name: value.strip() for name, value in re.findall(r"(?m)^(\w+)=(.*)$", text)}


def read_magnitudes(path: Path, header: dict[str, str]) -> Tensor:
    """Return the magnitudes as float32 [1, rows, columns], in the file's own units.

    Raises:
        InputError: A size in `header` is invalid, the data is truncated, or the checksum differs.
    """

    def parse_size(field: str, default: str = "") -> int:
        if not (text := header.get(field, default)).isdecimal():
            raise InputError(
                f"the Phoenix file {path} has {field}= {text!r}; expected a non-negative integer"
            )
        return int(text)

    row_count, column_count = parse_size("NumberOfRows"), parse_size("NumberOfColumns")
    after_header = path.read_bytes()[parse_size("PhoenixHeaderLength") :]
    data = after_header[parse_size("native_header_length", "0") :]
    if not 0 < 8 * row_count * column_count <= len(data):
        raise InputError(
            f"the Phoenix file {path} is truncated or empty: {row_count} x {column_count} pixels "
            f"need {8 * row_count * column_count} bytes, got {len(data)}"
        )
    # No available file has a native header, so it is unknown whether the checksum covers one.
    # Both forms are accepted.
    digests = (
        hashlib.md5(content, usedforsecurity=False).hexdigest() for content in (data, after_header)
    )
    if (checksum := header.get("Chip_MD5_CheckSum")) and checksum.lower() not in digests:
        raise InputError(f"the Phoenix file {path} does not match its Chip_MD5_CheckSum")
    magnitudes = np.frombuffer(data, ">f4", row_count * column_count).astype(np.float32)
    return torch.from_numpy(magnitudes).view(1, row_count, column_count)

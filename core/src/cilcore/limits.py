"""Defines the input size limits. Input that exceeds one is rejected before it is parsed.

Images have Pillow's own limit of 178,956,970 pixels.
"""

from pathlib import Path

from cilcore.errors import InputError

MOST_CLASSES = 25_000
"""The maximum number of classes."""
DEEPEST_NESTING = 32
"""The maximum nesting depth of the elements in an XML annotation."""
SMALL_FILE = 16 * 2**20
"""The maximum size in bytes of a recipe, a class list or one image's annotation."""
LARGE_FILE = 2**30
"""The maximum size in bytes of a file that describes a whole data set, such as COCO's JSON."""


def read_bytes(file: Path, limit: int) -> bytes:
    """Read `file`, if its size is at most `limit` bytes.

    Raises:
        InputError: `file` is larger than `limit`, or cannot be read.
    """
    try:
        if file.stat().st_size > limit:
            raise InputError(f"{file} exceeds the size limit of {limit // 2**20:,} MiB")
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error


def read_text(file: Path, limit: int) -> str:
    """Read `file` as UTF-8 without any byte order mark, if its size is at most `limit` bytes.

    Raises:
        InputError: `file` is larger than `limit`, cannot be read, or is not valid UTF-8.
    """
    try:
        return read_bytes(file, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"cannot read {file}; save it as UTF-8 ({error})") from error

"""Lists and decodes inference inputs: files, directories, Pillow images, arrays and tensors."""

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from cilcore.components.data_interfaces import Reader
from cilcore.errors import InputError
from cilcore.files import find_files
from cilcore.pictures import SUFFIXES, from_memory, read_picture
from cilcore.structures import Picture

Input = str | PathLike[str] | Image.Image | NDArray[Any] | Tensor


@attrs.frozen
class Query:
    """One input, not yet decoded."""

    id: str
    content: Path | Image.Image | NDArray[Any] | Tensor
    is_from_directory: bool = False
    """Whether it was found by listing a directory, and so may not be an image."""


def list_queries(inputs: Input | Iterable[Input]) -> Iterator[Query]:
    """Yield one query for each image in `inputs`, expanding directories and 4-D batches.

    A query's id is its path, relative to the directory if that is the only input. An in-memory
    image has its index as id.
    """
    is_batch = isinstance(inputs, np.ndarray | Tensor) and inputs.ndim == 4
    is_single = isinstance(inputs, str | np.ndarray | Tensor) or not isinstance(inputs, Iterable)
    items: list[Any] = [inputs] if is_single and not is_batch else list(inputs)  # type: ignore[arg-type]
    for index, item in enumerate(items):
        if not isinstance(item, str | PathLike):
            yield Query(str(index), item)
        elif not (path := Path(item)).is_dir():
            yield Query(path.as_posix(), path)
        else:
            for file in find_files(path):
                name = file.relative_to(path) if len(items) == 1 else file
                yield Query(name.as_posix(), file, is_from_directory=True)


def read_query(query: Query, readers: Iterable[type[Reader]]) -> Picture | None:
    """Decode a query, with any bounding boxes that one of `readers` finds for it.

    Returns:
        None for a non-image file that was found in a directory.

    Raises:
        InputError: The input does not exist or cannot be decoded.
    """
    content = query.content
    if not isinstance(content, Path):
        return Picture(from_memory(content, f"input {query.id}"))
    if not content.exists():
        raise InputError(f"{content} does not exist")
    # An inherited static method is called once; a class method is bound to each subclass.
    for read_one in dict.fromkeys(reader.read_one for reader in readers):
        if image := read_one(content):
            return image
    if query.is_from_directory and content.suffix.lower() not in SUFFIXES:
        return None
    return Picture(read_picture(content))

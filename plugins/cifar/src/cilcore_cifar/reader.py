"""Reads the Python and binary versions of CIFAR, from a tar archive or a directory."""

import codecs
import io
import pickle
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cilcore import Catalog, InputError, Reader, Sample, Side
from cilcore.files import ScanLog, find_files, sha256_of
from cilcore.limits import LARGE_FILE, read_bytes

IMAGE_BYTES = 3 * 32 * 32
_BATCH_PATTERN = re.compile(r"(data_batch_\d|test_batch|train|test)(\.bin)?")
_CLASS_NAMES_PATTERN = re.compile(r"(batches\.)?meta|batches\.meta\.txt|fine_label_names\.txt")
_ARCHIVE_PATTERN = re.compile(r"cifar-?100?.*\.(tar\.gz|tgz|tar)")
_UNUSED_FILE_NOTE = "files left out, as they are not CIFAR batches or class names"


class Cifar(Reader):
    """Reads the official CIFAR files and their split. CIFAR-100 uses its 100 fine labels.

    `path` is the archive, the extracted directory, or a directory that contains one of them.
    """

    specificity = 20

    def __init__(self, options: Reader.Options) -> None:
        super().__init__(options)
        self._batches: dict[str, NDArray[np.uint8]] = {}

    @classmethod
    def recognises(cls, path: Path) -> bool:
        return bool(_find_dataset_paths(path))

    def scan(self) -> Catalog:
        if len(dataset_paths := _find_dataset_paths(self.root)) != 1:
            raise InputError(
                f"{self.root} contains {len(dataset_paths)} versions of CIFAR; "
                "the data path must select one"
            )
        samples, scan_log = [], ScanLog()
        try:
            files = dict(_read_files(dataset_paths[0], scan_log))
            names = _parse_class_names(files)
            for name in sorted(filter(_BATCH_PATTERN.fullmatch, files)):
                batch = name.removesuffix(".bin")
                self._batches[batch], labels = _parse_batch(name, files.pop(name))
                split: Side = "test" if batch.startswith("test") else "train"
                for row, label in zip(range(len(self._batches[batch])), labels, strict=True):
                    id_ = f"{batch}/{row:05}"
                    samples.append(Sample(id=id_, label=names[label], picture=id_, side=split))
        except Exception as error:  # A corrupt archive or pickle raises many exception types.
            raise InputError(f"cannot read {dataset_paths[0]} as CIFAR: {error!r}") from error
        return Catalog(samples, (), scan_log.notes())

    def read(self, picture: str) -> Tensor:
        batch, row = picture.split("/")
        return torch.from_numpy(self._batches[batch][int(row)].copy())

    def fingerprint(self, picture: str) -> str:
        return sha256_of(self.read(picture).numpy().tobytes())


def _find_dataset_paths(path: Path) -> list[Path]:
    """Return the CIFAR directories at or directly under `path`, or else the archives.

    Directories take precedence, because torchvision keeps the archive after extracting it.
    """
    candidates = [path, *(sorted(path.iterdir()) if path.is_dir() else ())]
    directories = [
        candidate
        for candidate in candidates
        if candidate.is_dir()
        and (candidate == path or candidate.name.casefold().startswith("cifar"))
        if all(
            any(p.fullmatch(f.name) and f.is_file() for f in candidate.iterdir())
            for p in (_CLASS_NAMES_PATTERN, _BATCH_PATTERN)
        )
    ]
    return directories or [
        p for p in candidates if p.is_file() and _ARCHIVE_PATTERN.fullmatch(p.name.casefold())
    ]


def _read_files(location: Path, scan_log: ScanLog) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each batch and class name file. Count the other files.

    An archive is read in memory, without extracting it to disk.
    """

    def is_cifar_file(name: str) -> bool:
        return bool(_BATCH_PATTERN.fullmatch(name) or _CLASS_NAMES_PATTERN.fullmatch(name))

    if location.is_dir():
        yield from (
            (f.name, read_bytes(f, LARGE_FILE)) for f in location.iterdir() if is_cifar_file(f.name)
        )
        for path in find_files(location, None, scan_log):
            if not is_cifar_file(relative := path.relative_to(location).as_posix()):
                scan_log.add(_UNUSED_FILE_NOTE, relative)
        return
    total_bytes = 0
    with tarfile.open(location) as archive:
        for member in archive:
            if (total_bytes := total_bytes + member.size) > LARGE_FILE:
                raise ValueError(
                    f"its extracted size exceeds the limit of {LARGE_FILE // 2**20:,} MiB"
                )
            name = PurePosixPath(member.name).name
            if member.isfile() and is_cifar_file(name) and (file := archive.extractfile(member)):
                yield name, file.read()
            elif member.isfile():
                scan_log.add(_UNUSED_FILE_NOTE, member.name)


def _parse_class_names(files: dict[str, bytes]) -> list[str]:
    name = sorted(filter(_CLASS_NAMES_PATTERN.fullmatch, files))[0]
    if name.endswith(".txt"):
        return files[name].decode().split()
    meta = _unpickle_dict(files[name])
    return [_decode_text(label) for label in meta.get("fine_label_names") or meta["label_names"]]


def _parse_batch(name: str, content: bytes) -> tuple[NDArray[np.uint8], list[int]]:
    """Return a batch file's [N, 3, 32, 32] images and N class indices."""
    if not name.endswith(".bin"):
        batch = _unpickle_dict(content)
        pixels, labels = batch["data"], batch["fine_labels" if "fine_labels" in batch else "labels"]
    else:
        label_bytes = 1 if "batch" in name else 2  # CIFAR-100 has the coarse class first.
        records = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + IMAGE_BYTES)
        pixels, labels = records[:, label_bytes:], records[:, label_bytes - 1]
    return np.asarray(pixels, np.uint8).reshape(-1, 3, 32, 32), [int(label) for label in labels]


class _ArrayUnpickler(pickle.Unpickler):
    """Allows only NumPy's array constructors, since a pickle can call any function."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _: codecs.encode(text, "latin1")
        constructors = ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if name in constructors and re.fullmatch(r"numpy(\._?core\.(multiarray|numeric))?", module):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"global {module}.{name} is not allowed in a CIFAR pickle")


def _unpickle_dict(content: bytes) -> dict[str, Any]:
    loaded = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
    return {_decode_text(key): value for key, value in loaded.items()}


def _decode_text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)

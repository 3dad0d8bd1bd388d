"""Tests the CIFAR reader."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from cilcore import InputError
from support import generate_noise, scan_data

PIXELS = {"train": generate_noise("train", 4, 3072), "test": generate_noise("test", 2, 3072)}
LABELS = {"train": [1, 0, 0, 1], "test": [0, 1]}


def write_cifar(class_count, version):
    directory = Path(f"data/cifar-{class_count}-{version}")
    directory.mkdir(parents=True)
    label_prefix = "fine_" if class_count == 100 else ""
    files = (
        {"train": "train", "test": "test"}
        if label_prefix
        else {"train": "data_batch_1", "test": "test_batch"}
    )
    for split, name in files.items():
        if version == "binary":
            columns = [
                *([[9] * len(LABELS[split])] if label_prefix else []),
                LABELS[split],
                PIXELS[split],
            ]
            (directory / f"{name}.bin").write_bytes(
                np.column_stack(columns).astype(np.uint8).tobytes()
            )
        else:
            batch = {b"data": PIXELS[split], f"{label_prefix}labels".encode(): LABELS[split]}
            (directory / name).write_bytes(pickle.dumps(batch, protocol=2))
    if version == "binary":
        (directory / ("fine_label_names.txt" if label_prefix else "batches.meta.txt")).write_text(
            "cat\ndog\n\n"
        )
    else:
        meta = {f"{label_prefix}label_names": ["cat", "dog"]}
        (directory / ("meta" if label_prefix else "batches.meta")).write_bytes(
            pickle.dumps(meta, protocol=2)
        )
    return directory


@pytest.mark.parametrize("class_count", [10, 100])
@pytest.mark.parametrize("version", ["python", "binary"])
def test_reads_each_version_archived_and_extracted(class_count, version):
    directory = write_cifar(class_count, version)
    archive = shutil.make_archive(str(directory), "gztar", "data", directory.name)
    expected = sorted(
        (split, ["cat", "dog"][label], row.tolist())
        for split in PIXELS
        for label, row in zip(LABELS[split], PIXELS[split], strict=True)
    )
    for path in (directory, archive, "data"):
        source = scan_data(path)
        images = [source.reader.read(sample.picture) for sample in source.samples]
        assert {image.shape for image in images} == {(3, 32, 32)}
        rows = zip(source.samples, images, strict=True)
        assert sorted((s.side, s.label, p.flatten().tolist()) for s, p in rows) == expected


def test_pickle_cannot_execute_code():
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    (write_cifar(10, "python") / "test_batch").write_bytes(pickle.dumps(MkdirOnUnpickle()))
    with pytest.raises(InputError, match="mkdir is not allowed in a CIFAR pickle"):
        scan_data("data")
    assert not Path("executed").exists()


def test_truncated_archive_error_names_file():
    directory = write_cifar(10, "binary")
    archive = Path(shutil.make_archive(directory.name, "gztar", "data"))
    archive.write_bytes(archive.read_bytes()[:9000])
    with pytest.raises(InputError, match=r"cifar-10-binary\.tar\.gz as CIFAR"):
        scan_data(archive)


def test_other_files_are_counted():
    directory = write_cifar(10, "binary")
    assert not scan_data(directory).catalog.notes
    (directory / "readme.html").write_text("text")
    for path in (directory, shutil.make_archive(directory.name, "gztar", "data")):
        (note,) = scan_data(path).catalog.notes
        assert ": 1 (" in note
        assert "readme.html" in note

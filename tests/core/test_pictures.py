from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cilcore import Batch, Box
from cilcore.builtin.folders import Folders
from cilcore.builtin.square import Square
from cilcore.pictures import read_picture, stack
from support import CPU, write_class_directories


def preprocess_image(image, box=None, **options):
    return stack([Square(Square.Options(**options)).prepare(image, box)], CPU)[0]


@pytest.mark.parametrize(
    ("name", "white_level", "dtype"), [("a.png", 65535, "uint16"), ("a.tif", 1, "float32")]
)
def test_high_bit_depth_gradient_is_preserved(name, white_level, dtype):
    ramp = np.linspace(0, 1, 400).reshape(20, 20)
    Image.fromarray((ramp * white_level).astype(dtype)).save(name)
    assert preprocess_image(read_picture(Path(name)), size=20)[2].numpy() == pytest.approx(
        ramp, abs=2e-5
    )


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"])
def test_color_mode_is_decoded(mode):
    checkerboard = np.indices((4, 4)).sum(axis=0) % 2
    Image.fromarray(checkerboard.astype(np.uint8) * 255).convert("RGB").convert(mode).save("a.tif")
    assert (
        preprocess_image(read_picture(Path("a.tif")), size=4).tolist()
        == [checkerboard.tolist()] * 3
    )


def test_square_pads_boxes_and_stretches_images():
    white = torch.full((3, 50, 100), 255, dtype=torch.uint8)
    expected = torch.zeros(3, 8, 8)
    expected[:, 3:5] = 1
    assert torch.equal(preprocess_image(white, Box(10, 10, 90, 30), size=8), expected)
    assert torch.equal(preprocess_image(white, size=8), torch.ones(3, 8, 8))
    assert preprocess_image(white, Box(0, 0, 100, 1), size=8).sum() == 3 * 8


@pytest.mark.parametrize(
    ("flip", "corners"),
    [("none", {0}), ("horizontal", {0, 1}), ("vertical", {0, 2}), ("both", {0, 1, 2, 3})],
)
def test_flip_is_drawn_per_sample(flip, corners):
    torch.manual_seed(0)
    batch = Batch(torch.arange(4.0).view(2, 2).expand(64, 3, 2, 2), None, None)
    flipped = Square(Square.Options(flip=flip)).augment(batch).images
    assert set(flipped[:, 0, 0, 0].tolist()) == corners


def test_scan_handles_splits_nesting_and_unlabeled_images():
    write_class_directories("data/Train", {"a/serial 1": 1, "b": 1, ".hidden": 1})
    write_class_directories("data/val", {"a": 1})
    write_class_directories("data", {"test": 1})
    catalog = Folders(Folders.Options(path=Path("data"))).scan()
    assert [(sample.id, sample.label, sample.side) for sample in catalog.samples] == [
        ("Train/a/serial 1/0.png", "a", "train"),
        ("Train/b/0.png", "b", "train"),
        ("val/a/0.png", "a", "val"),
    ]
    assert "test/0.png" in catalog.notes[-1]

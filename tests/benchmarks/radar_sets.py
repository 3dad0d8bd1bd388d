"""Writes variants of MSTAR for hyperparameter selection and for background clutter checks.

    python tests/benchmarks/radar_sets.py MSTAR OUT

- validation: 17° chips only. The test split has 130 per class, or 40 for a base class.
- masked: each test chip's own clutter, with no target.
- swapped: each test target on the clutter of a chip of another class.
- replaced: each target composited onto its own clutter, as a control for compositing artifacts.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

CROP_SIZE = 88
BASE_CLASSES = ["BTR70", "2S1", "BRDM2", "BMP2"]


def crop_center(chip):
    top, left = ((length - CROP_SIZE) // 2 for length in chip.shape)
    return chip[top : top + CROP_SIZE, left : left + CROP_SIZE]


def extract_clutter(chip):
    """Return a clutter-only image, concatenated from the right and left strips of a full chip."""
    top, strip = (len(chip) - CROP_SIZE) // 2, 44 if chip.shape[1] > 135 else 40
    rows = chip[top : top + CROP_SIZE]
    joined = np.hstack([rows[:, -strip:], rows[:, :strip]])
    return np.pad(joined, [(0, 0), (CROP_SIZE // 2 - strip,) * 2], "reflect")


def segment_target(window):
    """Return the mask of the target and its shadow, dilated by 3 px."""
    local_mean, kernel = ndimage.uniform_filter(window.astype(float), 7), np.ones((7, 7))
    is_salient = (local_mean > 1.8 * np.median(local_mean)) | (
        local_mean < 0.65 * np.median(local_mean)
    )
    seed_region = np.zeros_like(is_salient)
    seed_region[34:58, 34:54] = True
    connected = ndimage.binary_dilation(seed_region & is_salient, kernel, 10, is_salient)
    return ndimage.binary_dilation(connected, kernel)


def read_chips(directory):
    files = sorted(Path(directory).glob("*/*"))
    return {file: np.asarray(Image.open(file).convert("L")) for file in files}


def write_chip(directory, file, pixels):
    (directory / file.parent.name).mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(directory / file.parent.name / f"{file.stem}.png")


def write_variants(chips, output_directory):
    files, rng = list(chips), np.random.default_rng(0)
    for file, chip in chips.items():
        others = [other for other in rng.choice(files, 50) if other.parent != file.parent]
        window, target = crop_center(chip), segment_target(crop_center(chip))
        write_chip(output_directory / "untouched", file, window)
        write_chip(output_directory / "masked", file, extract_clutter(chip))
        write_chip(
            output_directory / "swapped",
            file,
            np.where(target, window, extract_clutter(chips[others[0]])),
        )
        write_chip(
            output_directory / "replaced", file, np.where(target, window, extract_clutter(chip))
        )


def main(mstar, output_directory):
    chips, rng, held_out = read_chips(Path(mstar, "train")), np.random.default_rng(0), {}
    for directory in sorted({file.parent for file in chips}):
        files = rng.permutation([file for file in chips if file.parent == directory])
        held_out |= {
            file: chips[file] for file in files[: 40 if directory.name in BASE_CLASSES else 130]
        }
    for file, chip in chips.items():
        write_chip(
            Path(output_directory, "validation", "test" if file in held_out else "train"),
            file,
            crop_center(chip),
        )
    write_variants(held_out, Path(output_directory, "of-validation"))
    write_variants(read_chips(Path(mstar, "test")), Path(output_directory, "of-test"))


if __name__ == "__main__":
    main(*sys.argv[1:])

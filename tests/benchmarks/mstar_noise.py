"""Checks that every recipe scores at chance on pure noise with MSTAR's layout and chip sizes.

python tests/benchmarks/mstar_noise.py OUT [jpeg|png] [RECIPE...]
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

import cilcore

CHIP_SIZES = {
    **dict.fromkeys(["BTR70", "BMP2", "BTR60", "T72"], (128, 128)),
    **dict.fromkeys(["2S1", "ZSU234"], (158, 158)),
    "BRDM2": (129, 128),
    "ZIL131": (193, 192),
    "T62": (173, 172),
    "D7": (178, 177),
}
CHIP_COUNTS = {"train": 50, "test": 50}


def write_noise(root, suffix):
    rng = np.random.default_rng(0)
    for split, count in CHIP_COUNTS.items():
        for name, size in CHIP_SIZES.items():
            (directory := root / split / name).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                speckle = rng.rayleigh(40, size).clip(0, 255).astype(np.uint8)
                Image.fromarray(speckle).save(directory / f"{index}.{suffix}")
    return root


def main(output_directory, suffix="jpeg", *recipes):
    data = write_noise(Path(output_directory, suffix), suffix)
    for recipe in recipes or [name for name in cilcore.Registry().recipes if "/" not in name]:
        directory, overrides = Path(output_directory, f"{recipe}-{suffix}"), {"calibrate": False}
        results = cilcore.run(recipe, data=data, out=directory, overrides=overrides).results
        first, *_, last = results["accuracy_after_task"]
        print(f"{recipe}, {suffix}: {first:.1f} on 4 classes (25 ± 3), {last:.1f} on 10 (10 ± 1.3)")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Simulates SAR chips of vehicles."""

import attrs
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from cilcore import Catalog, DataSource, Sample, option
from cilcore_sar.mstar import WINDOW

CLASSES = tuple(f"vehicle-{letter}" for letter in "abcdefghij")
IMAGE_SIZE = 96
SCATTERER_COUNT = 14


@attrs.frozen
class Vehicle:
    """A rectangular hull with N point scatterers."""

    half_size: NDArray[np.float64]
    """[2]: half its length and half its width, in pixels."""
    positions: NDArray[np.float64]
    """[N, 2]: each scatterer's offset along and across the hull, in pixels."""
    strengths: NDArray[np.float64]
    peak_angles: NDArray[np.float64]
    """[N]: the aspect angle, in radians, at which each scatterer's return is strongest."""


class GeneratedSar(DataSource):
    """Simulates ten vehicles as hulls with point scatterers, at random aspects and in speckle.

    The task schedule is that of MSTAR: four base classes, then one class per task.
    """

    @attrs.frozen(kw_only=True)
    class Options(DataSource.Options):
        samples: int = option(700, "The total number of samples.", minimum=20, maximum=1_000_000)
        variant: int = option(0, "The seed of the vehicles and their chips.", minimum=0)

    generated = True
    window = WINDOW
    options: Options

    def scan(self) -> Catalog:
        samples = []
        for index in range(self.options.samples):
            label = CLASSES[index % len(CLASSES)]
            name = f"{label}/{index // len(CLASSES):06}"
            samples.append(Sample(id=name, label=label, picture=name))
        return Catalog(samples, [CLASSES[:4], *([name] for name in CLASSES[4:])])

    def read(self, picture: str) -> Tensor:
        label, index = picture.split("/")
        seed = [self.options.variant, CLASSES.index(label)]
        vehicle = generate_vehicle(np.random.default_rng(seed))
        generator = np.random.default_rng([*seed, 1 + int(index)])
        amplitude = apply_speckle(
            compute_reflectivity(vehicle, generator.uniform(0, 2 * np.pi)), generator
        )
        return torch.from_numpy((255 * amplitude.clip(0, 1)).astype(np.uint8))[None]


def generate_vehicle(generator: Generator) -> Vehicle:
    """Return a vehicle with a random size and randomly positioned scatterers."""
    half_size = generator.uniform([13, 5], [24, 11])
    positions = generator.uniform(-1, 1, (SCATTERER_COUNT, 2)) * half_size
    strengths = generator.uniform(0.3, 1, SCATTERER_COUNT)
    return Vehicle(
        half_size, positions, strengths, generator.uniform(0, 2 * np.pi, SCATTERER_COUNT)
    )


def compute_reflectivity(vehicle: Vehicle, aspect: float) -> tuple[NDArray[np.float64], ...]:
    """Render `vehicle` at the angle `aspect`, in radians.

    Returns:
        Two [IMAGE_SIZE, IMAGE_SIZE] amplitudes: the diffuse return of the clutter and the hull,
        which is subject to speckle, and the return of the point scatterers.
    """
    rows, columns = np.indices((IMAGE_SIZE, IMAGE_SIZE)) - (IMAGE_SIZE - 1) / 2
    cos, sin = np.cos(aspect), np.sin(aspect)

    def compute_vehicle_coordinates(shift: float = 0) -> NDArray[np.float64]:
        return np.stack(
            [cos * columns + sin * (rows + shift), cos * (rows + shift) - sin * columns], -1
        )

    def compute_hull_mask(shift: float = 0) -> NDArray[np.bool_]:
        return np.asarray(
            (abs(compute_vehicle_coordinates(shift)) < vehicle.half_size).all(axis=-1)
        )

    # The radar is below the image, so the shadow extends upward.
    diffuse = np.select(
        [compute_hull_mask(), compute_hull_mask(6) | compute_hull_mask(12) | compute_hull_mask(18)],
        [0.22, 0.03],
        0.1,
    )
    peak_amplitudes = vehicle.strengths * (0.65 + 0.35 * np.cos(aspect - vehicle.peak_angles))
    squared_distances = np.square(
        compute_vehicle_coordinates()[..., None, :] - vehicle.positions
    ).sum(axis=-1)
    return diffuse, np.exp(-squared_distances / 3) @ peak_amplitudes


def apply_speckle(
    amplitudes: tuple[NDArray[np.float64], ...], generator: Generator
) -> NDArray[np.float64]:
    """Return the magnitude of the point return plus a diffuse return with Rayleigh speckle."""
    diffuse, points = amplitudes
    real, imaginary = generator.standard_normal((2, IMAGE_SIZE, IMAGE_SIZE)) * diffuse / np.sqrt(2)
    return np.asarray(np.hypot(points + real, imaginary))

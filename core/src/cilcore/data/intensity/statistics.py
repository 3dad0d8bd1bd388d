"""Measures the values of a decoded image, and maps a range of them to [0, 1]."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cilcore.components.data_interfaces import check_intensity_range
from cilcore.errors import InputError, format_truncated_list
from cilcore.image_decoding import UINT16_MAXIMUM

UINT8, INTEGER, FLOAT = "8-bit", "integer", "float"
"""The encodings that the values themselves show. A reader can name a physical unit instead."""
_DIVISORS = {UINT8: 255, INTEGER: UINT16_MAXIMUM}
"""For each encoding, the stored value that a decoded float of 1 stands for."""
_SAMPLES_PER_AXIS = 64


@attrs.frozen
class PixelStatistics:
    """One image's values, as its file stores them: 4095 for the white of a 12-bit image."""

    encoding: str
    minimum: float
    peak: float
    mean: float
    dropped: str = ""
    """The features, such as "transparency", that legacy decoding dropped."""

    @property
    def is_blank(self) -> bool:
        """Whether every value is 0, which does not depend on the encoding."""
        return self.minimum == self.peak == 0

    @property
    def is_signed(self) -> bool:
        """Whether the negative values are more than the undershoot of noise or resampling."""
        undershoot = -self.minimum / max(self.peak, 1)
        return undershoot > (0.25 if self.mean >= -self.minimum else 0.05)


@attrs.frozen
class IntensityRange:
    """The stored values that become 0 and 1."""

    low: float
    high: float
    is_stated: bool = False
    """Whether the user gave the range. Only then are values outside it clipped."""

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}"

    def normalize(self, value: float) -> float:
        """Map a stored value to the scale on which this range is [0, 1]."""
        return (value - self.low) / (self.high - self.low)

    def apply(self, pixels: Tensor, encoding: str) -> Tensor:
        """Map decoded `pixels` to [0, 1]. An 8-bit image is returned as it is."""
        if self == get_default_range(encoding):
            return pixels
        scaled = (pixels * _DIVISORS.get(encoding, 1) - self.low) / (self.high - self.low)
        return scaled.clamp_(0, 1) if self.is_stated else scaled


def parse_stated_range(values: Sequence[float] | None) -> IntensityRange | None:
    """Convert the user's `intensity_range`, or raise InputError if it is not [LOW, HIGH]."""
    if values is None:
        return None
    try:
        check_intensity_range(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"intensity_range {error}") from error
    return IntensityRange(float(values[0]), float(values[1]), is_stated=True)


def get_default_range(encoding: str) -> IntensityRange:
    """Return the range that leaves decoded pixels of `encoding` unchanged."""
    return IntensityRange(0, _DIVISORS.get(encoding, 1))


def measure_pixels(pixels: Tensor, unit: str | None, dropped: Collection[str]) -> PixelStatistics:
    """Measure a decoded image of shape [channels, height, width].

    Floats that are all multiples of 1/255 count as 8-bit, and those of 1/65,535 as integers.

    Args:
        pixels: uint8 or float32, as `DataSource.read` returns them.
        unit: The physical unit of float pixels, if their reader names one.
        dropped: What `use_legacy_decoding` yielded for this image.
    """
    values = pixels.detach().numpy()
    minimum, peak = float(values.min()), float(values.max())
    row_step, column_step = (max(1, length // _SAMPLES_PER_AXIS) for length in values.shape[1:])
    mean = float(values[:, ::row_step, ::column_step].mean(dtype=np.float64))
    create = functools.partial(PixelStatistics, dropped=" and ".join(sorted(dropped)))
    if pixels.dtype == torch.uint8:
        return create(UINT8, minimum, peak, mean)
    if not unit and max(peak, -minimum) <= 1:
        for encoding, divisor in _DIVISORS.items():
            if _is_integral(values * divisor):
                if encoding == UINT8 and minimum < 0:  # 8-bit data that was normalized.
                    break
                extremes = round(minimum * divisor), round(peak * divisor)
                return create(encoding, *extremes, mean * divisor)
    return create(unit or FLOAT, minimum, peak, mean)


def _is_integral(values: NDArray[Any]) -> bool:
    return bool((np.abs(values - values.round()) <= 2e-7 * np.abs(values)).all())


def describe_images(images: Mapping[str, PixelStatistics]) -> str:
    """Name some images of one encoding, with the extremes of their values, for a message."""
    rows = list(images.values())
    minimum, peak = min(row.minimum for row in rows), max(row.peak for row in rows)
    names = format_truncated_list(sorted(images))
    return f"{names} ({rows[0].encoding} values from {minimum:g} to {peak:g})"

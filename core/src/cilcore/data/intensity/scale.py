"""Defines the intensity scale that a model stores."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from cilcore.data.intensity.statistics import (
    UINT8,
    IntensityRange,
    PixelStatistics,
    get_default_range,
    measure_pixels,
)

BRIGHTNESS_MARGIN = 1.5
"""The factor by which a plausible image can be darker or brighter than the training images."""


@attrs.frozen
class Quantiles:
    """The extremes, and the 1st and 99th percentiles, of a statistic over the training images."""

    minimum: float = 0
    low: float = 0
    high: float = 0
    maximum: float = 0

    def is_typical(self, value: float) -> bool:
        """Return whether `value` is between the percentiles, widened by `BRIGHTNESS_MARGIN`."""
        return self.low / BRIGHTNESS_MARGIN <= value <= self.high * BRIGHTNESS_MARGIN

    def is_possible(self, value: float) -> bool:
        """Return whether `value` is within a factor of 2 of the extremes."""
        return self.minimum - abs(self.minimum) / 2 <= value <= self.maximum * 2

    def extend(self, values: Sequence[float]) -> "Quantiles":
        """Return quantiles that are widened to cover `values`."""
        if not values:
            return self
        new = Quantiles(*np.quantile(values, [0, 0.01, 0.99, 1]).round(6).tolist())
        if self == Quantiles():
            return new
        lows = min(self.minimum, new.minimum), min(self.low, new.low)
        return Quantiles(*lows, max(self.high, new.high), max(self.maximum, new.maximum))


@attrs.frozen
class IntensityScale:
    """How a data source's training images were encoded, and how bright they were on [0, 1]."""

    encoding: str
    range: IntensityRange
    is_display_referred: bool = True
    """Whether the range is black to white, as in an 8-bit file, rather than in a physical unit."""
    means: Quantiles = Quantiles()
    peaks: Quantiles = Quantiles()
    is_legacy: bool = False
    """Whether the model records no scale. Its inputs are decoded as its training images were."""

    def __str__(self) -> str:
        return f"{self.encoding} values in the range {self.range}"

    def to_table(self) -> dict[str, Any]:
        """Return the scale as JSON values."""
        return attrs.asdict(self, filter=attrs.filters.exclude("is_legacy"))

    @classmethod
    def from_table(cls, table: Mapping[str, Any]) -> "IntensityScale":
        """Invert `to_table`."""
        return cls(
            table["encoding"],
            IntensityRange(**table["range"]),
            table["is_display_referred"],
            Quantiles(**table["means"]),
            Quantiles(**table["peaks"]),
        )

    def extend(self, images: Iterable[tuple[PixelStatistics, IntensityRange]]) -> "IntensityScale":
        """Return the scale with the brightness of more training images. The range stays."""
        rows = [(image, range_) for image, range_ in images if not image.is_blank]
        if self == UNRECORDED:
            return self
        return attrs.evolve(
            self,
            means=self.means.extend([range_.normalize(image.mean) for image, range_ in rows]),
            peaks=self.peaks.extend([range_.normalize(image.peak) for image, range_ in rows]),
        )


UNRECORDED = IntensityScale("unrecorded", IntensityRange(0, 1), is_legacy=True)
"""The scale of a model whose manifest has none, and whose exemplars do not determine one."""


def infer_legacy_scale(exemplars: Sequence[Tensor]) -> IntensityScale:
    """Return the scale of a model that records none: 8-bit if its exemplars are, else unknown."""
    if not exemplars or any(image.dtype != torch.uint8 for image in exemplars):
        return UNRECORDED
    scale = IntensityScale(UINT8, get_default_range(UINT8), is_legacy=True)
    return scale.extend((measure_pixels(image, None, ()), scale.range) for image in exemplars)

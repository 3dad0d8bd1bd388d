"""Chooses the range that converts images to an intensity scale, or rejects them by name."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from cilcore.data.intensity.scale import BRIGHTNESS_MARGIN, UNRECORDED, IntensityScale
from cilcore.data.intensity.statistics import (
    FLOAT,
    INTEGER,
    UINT8,
    IntensityRange,
    PixelStatistics,
    describe_images,
    get_default_range,
)
from cilcore.errors import InputError, format_truncated_list
from cilcore.image_decoding import INTEGER_MAXIMA

OVERSHOOT = 1.25
"""The factor by which noise or resampling can raise a float above its white level."""
RANGE_ADVICE = (
    "Give the values of black and white as data.intensity_range = [LOW, HIGH], or to predict as "
    "--intensity-range LOW,HIGH"
)
Images = Mapping[str, PixelStatistics]
_MIN_TYPICAL_MEAN = 0.1
"""High-bit-depth data with a lower mean is usually contrast-stretched when saved in 8 bits."""


def list_white_levels(encoding: str, peak: float) -> list[float]:
    """Return the conventional white levels, ascending, that can hold the value `peak`."""
    if encoding == INTEGER:
        return [level for level in INTEGER_MAXIMA if peak <= level]
    return [level for level in (1, *INTEGER_MAXIMA) if peak <= level * OVERSHOOT]


def check_stated_range(images: Images, stated: IntensityRange) -> IntensityRange:
    """Return `stated`, or raise InputError if it would clip most of `images` to one value."""
    if not 0 <= stated.normalize(np.median([i.mean for i in images.values()]).item()) <= 1:
        raise InputError(f"the intensity range {stated} does not fit {describe_images(images)}")
    return stated


def choose_range(
    images: Images, scale: IntensityScale, stated: IntensityRange | None = None
) -> IntensityRange:
    """Choose the range that puts `images` on the scale of the training images.

    Args:
        images: One image, or a set that shares one encoding and one bit depth, by name.
        scale: The intensity scale of the training images.
        stated: The user's range for images that are not 8-bit.

    Raises:
        InputError: No range fits, or several do.
    """
    statistics = list(images.values())
    encoding = statistics[0].encoding
    if stated and encoding != UINT8:
        return check_stated_range(images, stated)
    if scale == UNRECORDED or all(image.is_blank for image in statistics):
        return get_default_range(encoding)
    if encoding == scale.encoding and encoding not in (INTEGER, FLOAT):
        return scale.range

    if encoding == UINT8:
        default, fills_range = get_default_range(UINT8), scale.means.high >= _MIN_TYPICAL_MEAN
        if scale.is_display_referred and (
            fills_range or _has_possible_mean(statistics, default, scale)
        ):
            return default
        raise _create_error(images, scale, "these values are on another intensity scale")
    if scale.is_display_referred and encoding in (INTEGER, FLOAT):
        return _choose_bit_depth(images, scale)
    if _is_in_physical_unit(statistics, scale):
        return scale.range
    raise _create_error(images, scale, "these values are on another intensity scale")


def _is_in_physical_unit(images: Sequence[PixelStatistics], scale: IntensityScale) -> bool:
    """Return whether `images` look like the training images, where either has a physical unit."""
    encodings = {images[0].encoding, scale.encoding}
    # Floats in an array or a TIFF can be in a unit that only the other images' reader declares.
    if len(encodings) > 1 and (FLOAT not in encodings or encodings & {UINT8, INTEGER}):
        return False
    if scale.range.low < 0 and not any(image.is_signed for image in images):
        # Values from 0 to 1 lie inside a range of decibels, but are flat or bright on it.
        span = scale.range.high - scale.range.low
        is_flat = all(image.peak - image.minimum < span / 10 for image in images)
        darkest_mean = scale.range.normalize(min(image.mean for image in images))
        if is_flat or darkest_mean > scale.means.maximum + 0.05:
            return False
    return _has_possible_mean(images, scale.range, scale)


def _choose_bit_depth(images: Images, scale: IntensityScale) -> IntensityRange:
    """Choose among the conventional ranges, for integers or floats that run from black to white."""
    if signed := {name: image for name, image in images.items() if image.is_signed}:
        reason = "negative values, such as decibels, are on another intensity scale"
        raise _create_error(signed, scale, reason)
    statistics = list(images.values())
    encoding, peak = statistics[0].encoding, max(image.peak for image in statistics)
    candidates = [IntensityRange(0, level) for level in list_white_levels(encoding, peak)]
    plausible = _select_plausible(statistics, candidates, scale)
    if encoding == scale.encoding:
        own_peak = scale.range.normalize(peak)
        if own_peak <= OVERSHOOT * max(1, scale.peaks.maximum):
            is_dark = own_peak < scale.peaks.minimum / BRIGHTNESS_MARGIN
            if is_dark and plausible and scale.range not in plausible:
                raise _create_error(images, scale, "either very dark, or of a lower bit depth")
            return scale.range
        if not plausible and _has_possible_mean(statistics, scale.range, scale):  # Outlying pixels.
            return scale.range
    # Floats up to 1, and integers above 14 bits, have one conventional meaning.
    if candidates[:1] == [default := get_default_range(encoding)]:
        return default
    if len(plausible) == 1:
        return plausible[0]
    reason = "no usual intensity range gives the brightness of the training images"
    if plausible:
        reason = f"the intensity range could be {' or '.join(map(str, plausible))}"
    raise _create_error(images, scale, reason)


def _create_error(images: Images, scale: IntensityScale, reason: str) -> InputError:
    is_8_bit = next(iter(images.values())).encoding == UINT8
    advice = "Use images with that encoding" if is_8_bit else RANGE_ADVICE
    return InputError(
        f"{describe_images(images)}: {reason}. The training images have {scale}. {advice}"
    )


def _has_possible_mean(
    images: Sequence[PixelStatistics], range_: IntensityRange, scale: IntensityScale
) -> bool:
    fraction = _compute_fraction(
        images, lambda image: scale.means.is_possible(range_.normalize(image.mean))
    )
    return fraction >= 0.5


def _select_plausible(
    images: Sequence[PixelStatistics], candidates: Sequence[IntensityRange], scale: IntensityScale
) -> list[IntensityRange]:
    """Return the ranges under which the most images are as bright as training images."""

    def compute_typical_fraction(range_: IntensityRange) -> float:
        return _compute_fraction(
            images,
            lambda image: (
                scale.means.is_typical(range_.normalize(image.mean))
                and scale.peaks.is_typical(range_.normalize(image.peak))
            ),
        )

    fractions = {range_: compute_typical_fraction(range_) for range_ in candidates}
    threshold = max(0.5, 0.9 * max(fractions.values(), default=0))
    return [range_ for range_, fraction in fractions.items() if fraction >= threshold]


def _compute_fraction(
    images: Sequence[PixelStatistics], predicate: Callable[[PixelStatistics], bool]
) -> float:
    return sum(map(predicate, images)) / len(images)


def describe_conversion(
    images: Images, range_: IntensityRange, scale: IntensityScale
) -> str | None:
    """Return a note if `range_` is an assumption about `images` that the user should know."""
    encoding = next(iter(images.values())).encoding
    if reduced_names := sorted(name for name, image in images.items() if image.dropped):
        return (
            f"this model was trained without {images[reduced_names[0]].dropped}, which is dropped "
            f"from {format_truncated_list(reduced_names)}. If its training images had none, "
            "flatten these to 8-bit files"
        )
    if encoding == UINT8 or range_.is_stated:
        return None
    if scale == UNRECORDED:
        return (
            f"this model records no intensity scale, so the range {range_} is used for "
            f"{describe_images(images)}. That is right if it was trained on such files. If it was "
            f"trained on 8-bit files: {RANGE_ADVICE}"
        )
    if (encoding, range_) in [(scale.encoding, scale.range), (FLOAT, get_default_range(FLOAT))]:
        return None
    return f"converted from the intensity range {range_}: {describe_images(images)}"

"""Estimates the intensity scale of a set of images, and each image's range on it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import numpy as np

from cilcore.data.intensity.conversion import (
    RANGE_ADVICE,
    Images,
    check_stated_range,
    choose_range,
    describe_conversion,
    list_white_levels,
)
from cilcore.data.intensity.scale import UNRECORDED, IntensityScale
from cilcore.data.intensity.statistics import (
    FLOAT,
    INTEGER,
    UINT8,
    IntensityRange,
    PixelStatistics,
    describe_images,
    get_default_range,
)
from cilcore.errors import InputError

DEPTH_GAP = 2.5
"""The ratio between consecutive peaks that suggests two bit depths. Two more bits give 4."""
Labels = Mapping[str, Collection[str]]
Ranges = dict[str, IntensityRange]


def estimate_scale(images: Collection[PixelStatistics]) -> IntensityScale:
    """Estimate the range of images of one encoding, from their values alone.

    The range is that of the lowest bit depth that holds every value, so no image is normalized
    individually. Values that fit no bit depth, such as decibels, get the range of their extremes.
    """
    encoding = next(iter(images)).encoding
    default = get_default_range(encoding)
    if encoding not in (INTEGER, FLOAT):
        return IntensityScale(encoding, default, is_display_referred=encoding == UINT8)
    minimum, peak = min(image.minimum for image in images), max(image.peak for image in images)
    if any(image.is_signed for image in images):
        extremes = IntensityRange(minimum, peak if peak > minimum else 0)
        return IntensityScale(encoding, extremes, is_display_referred=False)
    levels = list_white_levels(encoding, peak)
    if encoding == FLOAT and levels[:1] != [1] and np.median([i.mean for i in images]) <= 1:
        # Magnitudes with a long tail, which dividing by the peak would make black.
        return IntensityScale(encoding, default, is_display_referred=False)
    if levels and (encoding == INTEGER or peak >= levels[0] / 16):
        return IntensityScale(encoding, IntensityRange(0, levels[0]))
    return IntensityScale(encoding, IntensityRange(0, peak or 1), is_display_referred=False)


def resolve_scale(
    images: Images,
    labels: Labels,
    stated: IntensityRange | None,
    emit_note: Callable[[str], None],
    test_fold: Images | None = None,
) -> tuple[IntensityScale, Ranges]:
    """Return the scale of the training `images`, and each image's range.

    The most common encoding sets the scale, and the others are converted to it. The images of
    `test_fold` get ranges and are checked for mixed depths, but do not influence the scale.

    Raises:
        InputError: The images are on several scales that cannot be reconciled.
    """
    groups, test_fold = _group_by_encoding(images), test_fold or {}
    if not groups:
        return IntensityScale(UINT8, get_default_range(UINT8)), _get_default_ranges(
            {**images, **test_fold}
        )
    primary = max(groups, key=len)
    scale = estimate_scale(primary.values())
    same_encoding = {
        n: i for n, i in test_fold.items() if i.encoding == scale.encoding and not i.is_blank
    }
    if stated and scale.encoding != UINT8:
        range_ = check_stated_range(primary, stated)
        scale = IntensityScale(scale.encoding, range_, scale.is_display_referred)
    elif scale.encoding in (INTEGER, FLOAT):
        _check_one_depth({**primary, **same_encoding}, labels, emit_note)
        if scale.range != get_default_range(scale.encoding):
            emit_note(f"using the intensity range {scale.range} for {describe_images(primary)}")
    scale = scale.extend((image, scale.range) for image in primary.values())
    others = {name: image for name, image in images.items() if name not in primary}
    ranges = choose_ranges(others, labels, scale, stated, emit_note)
    scale = scale.extend((others[name], range_) for name, range_ in ranges.items())
    other_encodings = {
        name: image for name, image in test_fold.items() if name not in same_encoding
    }
    ranges |= choose_ranges(other_encodings, labels, scale, stated, emit_note)
    return scale, ranges | dict.fromkeys([*primary, *same_encoding], scale.range)


def choose_ranges(
    images: Images,
    labels: Labels,
    scale: IntensityScale,
    stated: IntensityRange | None,
    emit_note: Callable[[str], None],
) -> Ranges:
    """Return each image's range on `scale`. Images of one encoding share one range.

    Raises:
        InputError: Some images cannot be converted.
    """
    ranges = _get_default_ranges(images)
    for group in _group_by_encoding(images):
        range_ = choose_range(group, scale, stated)
        if not range_.is_stated and scale != UNRECORDED:
            _check_one_depth(group, labels, emit_note)
        if text := describe_conversion(group, range_, scale):
            emit_note(text)
        ranges |= dict.fromkeys(group, range_)
    return ranges


def _get_default_ranges(images: Images) -> Ranges:
    return {name: get_default_range(image.encoding) for name, image in images.items()}


def _group_by_encoding(images: Images) -> list[Images]:
    groups: dict[str, dict[str, PixelStatistics]] = defaultdict(dict)
    for name, image in images.items():
        if not image.is_blank:
            groups[image.encoding][name] = image
    return [groups[encoding] for encoding in sorted(groups)]


def _check_one_depth(images: Images, labels: Labels, emit_note: Callable[[str], None]) -> None:
    """Raise InputError if images of one encoding fall into two clusters of different depths.

    A few dark images, or a dark class, look the same as a lower depth, so they get a note.
    """
    encoding = next(iter(images.values())).encoding
    if encoding not in (INTEGER, FLOAT):
        return

    def describe_clusters(first: Images) -> str:
        second = {name: image for name, image in images.items() if name not in first}
        return f"{describe_images(first)} and {describe_images(second)}"

    advice = f"Save all images at one depth. If they already are: {RANGE_ADVICE}"
    if signed := {name: image for name, image in images.items() if image.is_signed}:
        unsigned_peaks = [image.peak for image in images.values() if not image.is_signed]
        if 2 * len(signed) < len(images) or 0 < max(unsigned_peaks, default=0) <= 1:
            raise InputError(f"mixed intensity scales: {describe_clusters(signed)}. {advice}")
        return
    for below, above in itertools.pairwise(sorted({image.peak for image in images.values()})):
        levels = list_white_levels(encoding, below)
        if not levels or not levels[0] / 4 < below <= above / DEPTH_GAP or above <= levels[0]:
            continue
        darker = {name: image for name, image in images.items() if image.peak <= below}
        brighter_labels = {label for name in images.keys() - darker for label in labels[name]}
        shared_count = sum(not brighter_labels.isdisjoint(labels[name]) for name in darker)
        # Exposure cannot explain a mixture of the ranges [0, 1] and [0, 255].
        if (levels[0] == 1 and above > 16 * below) or shared_count >= max(3, len(images) / 10):
            raise InputError(f"mixed bit depths: {describe_clusters(darker)}. {advice}")
        emit_note(
            f"one intensity range is used, but bit depths may differ: {describe_clusters(darker)}"
        )

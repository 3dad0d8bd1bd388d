"""Measures shortcut learning by image size: how well the size alone predicts the class."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import attrs
import torch

LabeledSize = tuple[Sequence[int], str]
"""An image's (height, width), and its label."""
MIN_ACCURACY_GAIN = 0.1
LOG_SIZE_STEP = 0.005
"""The bin width for log(side length), which is a relative tolerance."""


@attrs.frozen
class SizeShortcut:
    """The accuracy of the size classifier and of the majority-class baseline, in percent."""

    accuracy: float
    commonest_class: float
    """The accuracy of always predicting the test set's majority class."""


def measure_size_shortcut(
    train: Sequence[LabeledSize], test: Sequence[LabeledSize]
) -> SizeShortcut | None:
    """Classify each test image as the majority class of the nearest training size.

    Returns:
        None if the gain over the majority-class baseline is below `MIN_ACCURACY_GAIN`, or below
        2.5 standard errors.
    """
    if not train or not test:
        return None
    votes: dict[tuple[int, ...], Counter[str]] = defaultdict(Counter)
    for size, label in train:
        votes[_quantize_size(size)][label] += 1
    bin_labels = [counts.most_common(1)[0][0] for counts in votes.values()]
    train_bins = torch.tensor(list(votes)).float()
    test_bins = list({_quantize_size(size) for size, _ in test})
    blocks = torch.tensor(test_bins).float().split(256)
    nearest = torch.cat([torch.cdist(block, train_bins, p=1).argmin(dim=1) for block in blocks])
    predictions = dict(zip(test_bins, (bin_labels[i] for i in nearest.tolist()), strict=True))
    accuracy = sum(predictions[_quantize_size(size)] == label for size, label in test) / len(test)
    baseline = max(Counter(label for _, label in test).values()) / len(test)
    chance_margin = 2.5 * math.sqrt(baseline * (1 - baseline) / len(test))
    if accuracy - baseline < max(MIN_ACCURACY_GAIN, chance_margin):
        return None
    return SizeShortcut(100 * accuracy, 100 * baseline)


def _quantize_size(size: Sequence[int]) -> tuple[int, ...]:
    return tuple(round(math.log(length) / LOG_SIZE_STEP) for length in size)

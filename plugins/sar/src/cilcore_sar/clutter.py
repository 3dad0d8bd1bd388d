"""Segments a SAR target from the background clutter, and generates synthetic clutter.

Chips are amplitudes of shape [B, 1, S, S].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore import sent

TARGET_THRESHOLD, SHADOW_THRESHOLD = 1.8, 0.65
"""As multiples of the clutter level: a target is above the first, a shadow below the second."""
FILTER_RADIUS = 1 / 20
"""The box filter's radius, as a fraction of S."""
GROWTH_STEPS = 10
SPECKLE_SIGMA_RANGE = (0.45, 0.85)
"""The range of the standard deviation of the speckle's Gaussian blur, in pixels."""


def estimate_clutter_level(chips: Tensor) -> Tensor:
    """Return each chip's clutter amplitude, the median of its local means, as [B, 1, 1, 1]."""
    subsampled = _compute_local_means(chips)[..., ::4, ::4]
    return subsampled.flatten(1).median(dim=1).values.view(-1, 1, 1, 1)


def compute_target_mask(chips: Tensor) -> Tensor:
    """Segment the target and its shadow by region growing from the chip's center.

    Returns:
        [B, 1, S, S]: 1 on and near the bright or dark pixels connected to the center, else 0.
    """
    size = chips.shape[-1]
    local_means, level = _compute_local_means(chips), estimate_clutter_level(chips)
    is_salient = (local_means > TARGET_THRESHOLD * level) | (local_means < SHADOW_THRESHOLD * level)
    center, box_filter = slice(3 * size // 8, size - 3 * size // 8), _make_box_filter(chips)
    mask = torch.zeros_like(is_salient)
    mask[..., center, center] = True
    for _ in range(GROWTH_STEPS + 1):
        mask = box_filter @ (mask & is_salient).float() @ box_filter > 0
    return mask.float()


def generate_clutter(chips: Tensor) -> Tensor:
    """Return Rayleigh speckle with a mean of about 1, on a smoothly varying reflectivity.

    The result has the shape and device of `chips`, whose values are not used.
    """
    count, _, size, _ = chips.shape
    sigma = sent(torch.empty(count, 1, 1, 1).uniform_(*SPECKLE_SIGMA_RANGE), chips.device)
    blur = (-(_compute_pixel_offsets(chips) / sigma).square() / 2).exp()
    field = blur @ sent(torch.randn(count, 2, size, size), chips.device) @ blur
    speckle = field.square().sum(dim=1, keepdim=True).sqrt()
    log_reflectivity = F.interpolate(
        0.15 * sent(torch.randn(count, 1, 7, 7), chips.device), size, mode="bilinear"
    )
    return speckle / speckle.mean(dim=(2, 3), keepdim=True) * log_reflectivity.exp()


def _compute_pixel_offsets(chips: Tensor) -> Tensor:
    """Return the [S, S] differences between pixel indices."""
    indices = torch.arange(chips.shape[-1], device=chips.device)
    return indices[:, None] - indices


def _make_box_filter(chips: Tensor) -> Tensor:
    """Return an [S, S] band matrix M, such that M @ image @ M is an unnormalized box filter."""
    radius = max(1, round(FILTER_RADIUS * chips.shape[-1]))
    return (_compute_pixel_offsets(chips).abs() <= radius).float()


def _compute_local_means(chips: Tensor) -> Tensor:
    box_filter = _make_box_filter(chips)
    box_filter = box_filter / box_filter.sum(dim=1, keepdim=True)
    return box_filter @ chips @ box_filter.T

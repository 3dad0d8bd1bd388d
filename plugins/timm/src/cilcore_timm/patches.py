"""Rejects an image size that a network's patches do not cover."""

import bisect
from typing import Any

import torch
from torch import nn

from cilcore import InputError


def check_patch_coverage(network: Any, image_size: int, model: str) -> None:
    """Raise InputError if a patch model would ignore the bottom and right edges of its input.

    Some architectures pad or resize their input to fit, so the network itself is probed.
    """
    patch_sizes = [module.stride[0] for module in network.modules() if _is_patch_stem(module)]
    if not patch_sizes and not hasattr(network, "patch_embed"):
        return
    if not _is_ignored_from_row(network, image_size, image_size - 1):
        return
    covered = bisect.bisect(
        range(image_size), False, key=lambda row: _is_ignored_from_row(network, image_size, row)
    )
    advice = f"{covered}"
    if patch_sizes:
        advice = f"a multiple of {patch_sizes[0]}, such as {covered} or {covered + patch_sizes[0]}"
    raise InputError(
        f"view.size: the patches of {model} cover only {covered} of {image_size} pixels in each "
        f"direction, so it would ignore {1 - (covered / image_size) ** 2:.0%} of every image; "
        f"set view.size to {advice}"
    )


def _is_patch_stem(module: nn.Module) -> bool:
    is_stem = isinstance(module, nn.Conv2d) and module.in_channels == 3
    return is_stem and module.kernel_size == module.stride != (1, 1)


@torch.no_grad()
def _is_ignored_from_row(network: nn.Module, image_size: int, first_row: int) -> bool:
    """Return whether the features are independent of the image rows from `first_row` on.

    The rows are filled with NaN, which propagates even through a zero weight.
    """
    images = torch.zeros(1, 3, image_size, image_size, device=next(network.parameters()).device)
    images[:, :, first_row:] = torch.nan
    return not network(images).isnan().any()

"""Reads, crops, resizes, flips and batches images.

An image is a tensor of shape [1 or 3, height, width], in uint8 or float32. Batch shapes use B for
the batch size and S for the view's side length.
"""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore.image_decoding import SUFFIXES as SUFFIXES
from cilcore.image_decoding import from_memory as from_memory
from cilcore.image_decoding import from_pillow as from_pillow
from cilcore.image_decoding import get_orientation as get_orientation
from cilcore.image_decoding import open_picture as open_picture
from cilcore.image_decoding import read_picture as read_picture
from cilcore.runtime.devices import sent
from cilcore.structures import Box

Flip = Literal["none", "horizontal", "vertical", "both"]
"""The directions in which random flip augmentation may mirror an image."""


def crop(picture: Tensor, box: Box | None) -> Tensor:
    """Crop an image to a bounding box.

    Args:
        picture: The image, [channels, height, width].
        box: The region to keep. None keeps the whole image.

    Returns:
        A tensor that shares memory with `picture`.
    """
    return picture[:, box.top : box.bottom, box.left : box.right] if box else picture


def centre(picture: Tensor, side: int) -> Tensor:
    """Center-crop an image to a square.

    Args:
        picture: The image, [channels, height, width].
        side: The square's side length in pixels.

    Returns:
        [channels, min(height, side), min(width, side)]. A smaller image is not padded.
    """
    top, left = (max(0, length - side) // 2 for length in picture.shape[1:])
    return picture[:, top : top + side, left : left + side]


def flip_at_random(images: Tensor, flip: Flip) -> Tensor:
    """Augment a batch by flipping each image with probability 0.5 in each allowed direction.

    Args:
        images: The batch, [B, 3, S, S].
        flip: The allowed directions.

    Returns:
        The augmented batch, [B, 3, S, S]. The draws come from torch's CPU generator.
    """
    for direction, dimension in (("horizontal", 3), ("vertical", 2)):
        if flip in (direction, "both"):
            is_flipped = sent(torch.rand(len(images), 1, 1, 1) < 0.5, images.device)
            images = torch.where(is_flipped, images.flip(dimension), images)
    return images


def resize(picture: Tensor, height: int, width: int) -> Tensor:
    """Resize [channels, h, w] to [channels, height, width], bilinearly with antialiasing."""
    return F.interpolate(picture[None], (height, width), mode="bilinear", antialias=True)[0]


def stack(images: Sequence[Tensor], device: torch.device) -> Tensor:
    """Collate preprocessed images into a batch on `device`.

    Args:
        images: B images, each [1 or 3, S, S], in uint8 or float32.
        device: The target device.

    Returns:
        [B, 3, S, S], float32 in [0, 1].
    """
    return unpacked(sent(packed(images), device))


def packed(images: Sequence[Tensor]) -> Tensor:
    """Stack preprocessed images compactly, for transfer to a device. See `unpacked`.

    Args:
        images: B images, each [1 or 3, S, S], in uint8 or float32.

    Returns:
        [B, 1 or 3, S, S]: one channel if all are grayscale, and uint8 if all are, else float32.
    """
    if any(image.dtype != torch.uint8 for image in images):
        images = [unit_scale(image) for image in images]
    channel_count = max(len(image) for image in images)
    return torch.stack([image.expand(channel_count, -1, -1) for image in images])


def unpacked(images: Tensor) -> Tensor:
    """Convert the result of `packed` to a contiguous [B, 3, S, S] float32 batch in [0, 1]."""
    return unit_scale(images).expand(-1, 3, -1, -1).contiguous()


def unit_scale(picture: Tensor) -> Tensor:
    """Convert uint8 pixels to float32 in [0, 1]. A float tensor is returned unchanged."""
    return picture / 255 if picture.dtype == torch.uint8 else picture

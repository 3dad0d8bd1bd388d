"""Defines the basic views of SAR chips."""

import attrs
import torch.nn.functional as F
from torch import Tensor

from cilcore import Batch, Box, View, option
from cilcore.pictures import Flip, crop, flip_at_random, resize, unit_scale
from cilcore_sar.mstar import WINDOW


class Chip(View):
    """Resizes one amplitude channel, without padding.

    A box is expanded to a square of the surrounding pixels, to keep the target's aspect ratio.
    """

    @attrs.frozen(kw_only=True)
    class Options(View.Options):
        power: float = option(
            1.0, "The exponent applied to the amplitude; 0.5 brightens shadows.", minimum=0.01
        )
        flip: Flip = option(
            "horizontal", "The random flip. Only a horizontal one preserves the shadow direction."
        )

    options: Options

    def prepare(self, picture: Tensor, box: Box | None) -> Tensor:
        chip = crop(picture, box and _expand_to_square(box, *picture.shape[1:]))
        amplitude = unit_scale(chip).mean(dim=0, keepdim=True)
        scaled = amplitude.sign() * amplitude.abs().pow(self.options.power)
        return resize(scaled, self.options.size, self.options.size)

    def vary(self, images: Tensor) -> Tensor:
        return flip_at_random(images, self.options.flip)


def _expand_to_square(box: Box, height: int, width: int) -> Box:
    side_length = max(box.right - box.left, box.bottom - box.top)
    left = max(0, min((box.left + box.right - side_length) // 2, width - side_length))
    top = max(0, min((box.top + box.bottom - side_length) // 2, height - side_length))
    return Box(left, top, left + side_length, top + side_length)


class LeakyPaddedChip(View):
    """Reproduces the preprocessing of DILHyFS's published code, which leaks the label.

    Training uses an enlarged center crop. Prototypes and evaluation use the whole chip, zero-padded
    to `size`. The padding width identifies an MSTAR chip's class, so the accuracy is biased upward.
    Set `window` to 0.
    """

    @attrs.frozen(kw_only=True)
    class Options(View.Options):
        training_crop: int = option(
            WINDOW, "The side length of the center crop in training, in pixels.", minimum=1
        )

    options: Options

    def prepare(self, picture: Tensor, box: Box | None) -> Tensor:
        chip = crop(picture, box)
        pad_height, pad_width = (self.options.size - length for length in chip.shape[1:])
        return F.pad(
            chip,
            (
                pad_width // 2,
                pad_width - pad_width // 2,
                pad_height // 2,
                pad_height - pad_height // 2,
            ),
        )

    def augment(self, batch: Batch) -> Batch:
        size, side_length = self.options.size, self.options.training_crop
        start = max(0, size - side_length) // 2
        center_crop = batch.images[..., start : start + side_length, start : start + side_length]
        enlarged = F.interpolate(center_crop, size, mode="bilinear")
        return attrs.evolve(batch, images=flip_at_random(enlarged, "horizontal"))

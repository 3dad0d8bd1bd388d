"""Implements the default view: resizing to a square, and flip augmentation."""

from typing import Literal

import attrs
import torch.nn.functional as F
from torch import Tensor

from cilcore import Box, View, option
from cilcore.pictures import Flip, crop, flip_at_random, resize


class Square(View):
    """Resizes each sample to a square, with optional random flip augmentation in training."""

    @attrs.frozen(kw_only=True)
    class Options(View.Options):
        fit: Literal["auto", "pad", "stretch"] = option(
            "auto",
            "'pad' keeps the aspect ratio, with black borders. 'auto' pads boxes and stretches "
            "whole images.",
        )
        flip: Flip = option("none", "The random flips. They must preserve the class.")

    options: Options

    def prepare(self, picture: Tensor, box: Box | None) -> Tensor:
        picture, size = crop(picture, box), self.options.size
        if self.options.fit == "stretch" or (self.options.fit == "auto" and box is None):
            return resize(picture, size, size)
        max_length = max(picture.shape[1:])
        height, width = (max(1, round(length * size / max_length)) for length in picture.shape[1:])
        left, top = (size - width) // 2, (size - height) // 2
        padding = (left, size - width - left, top, size - height - top)
        return F.pad(resize(picture, height, width), padding)

    def vary(self, images: Tensor) -> Tensor:
        return flip_at_random(images, self.options.flip)

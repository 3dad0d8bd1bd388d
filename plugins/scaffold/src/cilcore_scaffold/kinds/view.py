"""Defines a view, which preprocesses and augments the backbone's input."""

import attrs
import torch
from torch import Tensor

from cilcore import Box, View, option
from cilcore.pictures import crop, resize


class TemplateComponent(View):
    """Resizes each sample to a square, and adds Gaussian noise in training."""

    @attrs.frozen(kw_only=True)
    class Options(View.Options):
        noise: float = option(0.05, "The noise's standard deviation.", minimum=0)

    options: Options

    def prepare(self, picture: Tensor, box: Box | None) -> Tensor:
        """Return the image as [1 or 3, S, S]. It runs once per sample, so it must not be random."""
        return resize(crop(picture, box), self.options.size, self.options.size)

    def vary(self, images: Tensor) -> Tensor:
        """Apply random augmentation to [B, 3, S, S] images in [0, 1]."""
        return images + self.options.noise * torch.randn_like(images)

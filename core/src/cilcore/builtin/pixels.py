"""Implements a parameter-free backbone whose features are raw pixels."""

import attrs
import torch.nn.functional as F
from torch import Tensor

from cilcore import Backbone, Features, option


class Pixels(Backbone):
    """The downsampled image, scaled to [-1, 1] and flattened. A baseline for other backbones."""

    @attrs.frozen(kw_only=True)
    class Options(Backbone.Options):
        side: int = option(8, "The side length after average pooling.", minimum=1, maximum=64)

    options: Options

    def __init__(self, options: Options, image_size: int) -> None:
        super().__init__(options, image_size)
        self.width = 3 * options.side**2

    @classmethod
    def has_parameters(cls, options: Options) -> bool:
        return False

    def forward(self, images: Tensor) -> Features:
        downsampled = F.interpolate(images, self.options.side, mode="area")
        return Features(2 * downsampled.flatten(1) - 1)

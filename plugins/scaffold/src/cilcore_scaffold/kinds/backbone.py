"""Defines a backbone, which extracts features from images."""

import attrs
from torch import Tensor, nn

from cilcore import Backbone, Features, option


class TemplateComponent(Backbone):
    """Applies one convolution, and average-pools it to a 4 x 4 grid."""

    @attrs.frozen(kw_only=True)
    class Options(Backbone.Options):
        channels: int = option(16, "The convolution's output channel count.", minimum=1)

    def __init__(self, options: Options, image_size: int) -> None:
        super().__init__(options, image_size)
        self.convolution = nn.Conv2d(3, options.channels, 5, stride=2, padding=2)
        self.pool = nn.AdaptiveAvgPool2d(4)
        self.width = 16 * options.channels

    def forward(self, images: Tensor) -> Features:
        """Map [B, 3, S, S] images in [0, 1] to [B, width] features; `width` is feature_dim."""
        maps = self.convolution(2 * images - 1).relu()
        return Features(self.pool(maps).flatten(1), stages=[maps])

"""Defines a head, which maps features to logits and grows with each task's classes."""

import attrs
import torch
from torch import nn

from cilcore import Features, Head, Outputs, option
from cilcore.numerics import grown


class TemplateComponent(Head):
    """Computes logits as negative squared distances to learned class centers."""

    @attrs.frozen(kw_only=True)
    class Options(Head.Options):
        scale: float = option(0.5, "The multiplier of the squared distances.", minimum=0)

    options: Options

    def __init__(self, options: Options, width: int, aligned: bool) -> None:
        super().__init__(options, width, aligned)
        self.centres = nn.Parameter(torch.empty(0, width))

    def grow(self, classes: int) -> None:
        self.centres = grown(self.centres, 0.01 * torch.randn(classes, self.centres.shape[1]))

    def forward(self, features: Features) -> Outputs:
        """Map [B, d] pooled features to [B, C] logits."""
        distances = (features.pooled[:, None] - self.centres).square().sum(dim=2)
        return Outputs(features, -self.options.scale * distances, features.pooled)

"""Implements the cosine classifier head."""

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilcore import Features, Head, Outputs, option
from cilcore.numerics import grown


class CosineHead(Head):
    """A cosine classifier with learned class prototypes and a learned logit scale."""

    @attrs.frozen(kw_only=True)
    class Options(Head.Options):
        scale: float = option(1.0, "The initial logit scale.", minimum=1e-3)

    provides = frozenset({"prototypes", "learned-prototypes", "alignment"})

    def __init__(self, options: Options, width: int, aligned: bool) -> None:
        super().__init__(options, width, aligned)
        self.weight = nn.Parameter(torch.empty(0, width))
        self.scale = nn.Parameter(torch.tensor(float(options.scale)))

    def grow(self, classes: int) -> None:
        feature_dim = self.weight.shape[1]
        bound = feature_dim**-0.5
        initial_weight = torch.empty(classes, feature_dim).uniform_(-bound, bound)
        self.weight = grown(self.weight, initial_weight)

    def forward(self, features: Features) -> Outputs:
        """Return the logits s · cos(f, w) [B, C], for features f [B, d] and weights w [C, d]."""
        prototypes = F.normalize(self.weight, dim=1)
        cosines = F.normalize(features.pooled, dim=1) @ prototypes.T
        return Outputs(features, self.scale * cosines, features.pooled, prototypes)

    @torch.no_grad()
    def align(self, linear_map: Tensor) -> None:
        self.weight.copy_(F.normalize(linear_map, dim=1).float())

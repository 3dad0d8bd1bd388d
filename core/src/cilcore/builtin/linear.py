"""Implements the linear classification head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilcore import Features, Head, Outputs
from cilcore.numerics import grown


class LinearHead(Head):
    """A linear layer with a bias, which gains a row for each new class."""

    provides = frozenset({"alignment"})

    def __init__(self, options: Head.Options, width: int, aligned: bool) -> None:
        super().__init__(options, width, aligned)
        self.weight = nn.Parameter(torch.empty(0, width))
        self.bias = nn.Parameter(torch.empty(0))

    def grow(self, classes: int) -> None:
        new_layer = nn.Linear(self.weight.shape[1], classes).requires_grad_(False)
        self.weight, self.bias = (
            grown(self.weight, new_layer.weight),
            grown(self.bias, new_layer.bias),
        )

    def forward(self, features: Features) -> Outputs:
        return Outputs(features, F.linear(features.pooled, self.weight, self.bias), features.pooled)

    @torch.no_grad()
    def align(self, linear_map: Tensor) -> None:
        self.weight.copy_(linear_map.float())
        self.bias.zero_()

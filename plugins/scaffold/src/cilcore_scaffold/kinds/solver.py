"""Defines a solver, which fits a classifier in closed form."""

import attrs
import torch
from torch import Tensor

from cilcore import AnalyticSolver, FitOn, fit_on_option, option
from cilcore.numerics import ClassMoments


class TemplateComponent(AnalyticSolver):
    """Classifies by the nearest class mean under a p-norm."""

    @attrs.frozen(kw_only=True)
    class Options(AnalyticSolver.Options):
        fit_on: FitOn = fit_on_option("task")
        norm: float = option(2.0, "The order p of the norm.", minimum=1)

    options: Options

    def __init__(self, options: Options, width: int) -> None:
        super().__init__(options, width)
        self.moments = ClassMoments(width, torch.float64)

    def reset(self) -> None:
        self.moments.grow(0)

    def fit(self, features: Tensor, labels: Tensor, classes: int) -> None:
        """Update the class means with [N, d] features and their [N] labels."""
        self.moments.grow(classes)
        self.moments.add(features, labels)

    def forward(self, features: Tensor) -> Tensor:
        """Map [B, d] features to [B, C] scores."""
        differences = (features[:, None] - self.moments.means).abs()
        return -differences.pow(self.options.norm).sum(dim=2)

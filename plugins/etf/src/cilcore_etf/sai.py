"""Implements subspace-aware analytic initialization (SAI), from the AGA paper."""

import attrs
import torch
from torch import Tensor

from cilcore import AnalyticSolver, option
from cilcore.numerics import (
    add_gram,
    class_sums,
    left_out_ridge_scores,
    score_held_out_ridge_groups,
    solve_ridge,
    with_rows,
)


class Sai(AnalyticSolver):
    """A float64 ridge regression from features to classes.

    Under [align], the etf head turns it into equation 4's P. Under [classifier], it predicts.

    Attributes:
        gram: The Gram matrix H Hᵀ [d, d] of all fitted features.
        sums: The class sums Y Hᵀ [C, d].
        weight: The solution, [C, d].
    """

    @attrs.frozen(kw_only=True)
    class Options(AnalyticSolver.Options):
        ridge: float = option(
            1e-3, "The L2 penalty λ. 0 gives minimum-norm least squares.", minimum=0
        )

    provides = frozenset({"linear-map", "leave-one-out", "leave-group-out"})
    options: Options
    gram: Tensor
    sums: Tensor
    weight: Tensor

    def __init__(self, options: Options, width: int) -> None:
        super().__init__(options, width)
        self.register_buffer("gram", torch.zeros(width, width, dtype=torch.float64))
        self.register_buffer("sums", torch.zeros(0, width, dtype=torch.float64))
        self.register_buffer("weight", torch.zeros(0, width, dtype=torch.float64))

    def reset(self) -> None:
        self.gram.zero_()
        self.sums.zero_()

    def fit(self, features: Tensor, labels: Tensor, classes: int) -> None:
        """Add samples, and solve for `weight` = Y Hᵀ (H Hᵀ + λI)⁻¹ [C, d] (equations 3 and 4).

        H [d, N] is `features` transposed, and Y [C, N] is `labels` in one-hot form.
        """
        add_gram(self.gram, features)
        self.sums = with_rows(self.sums, classes) + class_sums(features, labels, classes)
        self.weight = solve_ridge(self.gram, self.sums.T, self.options.ridge).T.contiguous()

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.weight.T

    def left_out(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the [N, C] leave-one-out scores of [N, d] fitted features."""
        leverages = (features * solve_ridge(self.gram, features.T, self.options.ridge).T).sum(dim=1)
        return left_out_ridge_scores(self(features), labels, leverages)

    def score_held_out_groups(self, features: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
        ridge = self.options.ridge
        return score_held_out_ridge_groups(self.gram, self.sums, ridge, features, labels, groups)

    def linear_map(self) -> Tensor:
        return self.weight

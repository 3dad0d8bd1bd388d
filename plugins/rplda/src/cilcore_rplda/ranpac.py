"""Implements the classifier of RanPAC (McDonnell et al., NeurIPS 2023)."""

import attrs
import torch
from torch import Tensor

from cilcore import option
from cilcore_rplda.solver import RpLda, check_not_empty


class RanPac(RpLda):
    """Scores H · (G + λI)⁻¹ Q, where Q [M, C] holds the class sums of H = ReLU(F · W) [N, M].

    λ is selected again for every task, using only that task's samples. A single-class task cannot
    measure discrimination, so it keeps the previous λ.
    """

    @attrs.frozen(kw_only=True)
    class Options(RpLda.Options):
        ridges: tuple[float, ...] = option(
            tuple(10.0**power for power in range(-8, 9)),
            "The candidate values of the L2 penalty λ.",
            minimum=1e-12,
            check=check_not_empty,
        )
        unit_columns: bool = option(False, "L2-normalize each class's weight column.")

    def fit(self, features: Tensor, labels: Tensor, classes: int) -> None:
        if len(labels.unique()) > 1:
            self._set_ridge(self._select_ridge(features, labels, classes))
        super().fit(features, labels, classes)

    def _compute_column_divisors(self) -> Tensor:
        if self.options.unit_columns:
            return super()._compute_column_divisors()
        return torch.ones_like(self.counts, dtype=torch.float64)

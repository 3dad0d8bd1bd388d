"""Implements random-projection LDA, the classifier of DILHyFS (section 3.2)."""

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore import AnalyticSolver, FitOn, fit_on_option, option
from cilcore.numerics import left_out_ridge_scores, with_rows
from cilcore_rplda.ridge import IncrementalRidge, compute_holdout_errors

PROJECTION_BATCH_SIZE = 2048


def check_not_empty(ridges: tuple[float, ...]) -> None:
    """Raise ValueError if `ridges` is empty."""
    if not ridges:
        raise ValueError("must contain at least one value, got []")


class RpLda(AnalyticSolver):
    """Scores H · P, with H = ReLU(F · W) for a fixed random W, and P = (G + λI)⁻¹ C.

    G [M, M] is the Gram matrix of all fitted H, and C holds the class means as columns. λ is
    selected once, on a holdout split of the first task's training data, unless `retune` is set.

    Attributes:
        projection: W [d, M].
        ridge: λ, a scalar. It is 0 until the first `fit`.
        counts: [C], the number of fitted samples per class.
        solution: (G + λI)⁻¹ HᵀY [M, C], for one-hot Y.
        column_scales: [C], the factors that turn the columns of `solution` into those of P.
    """

    @attrs.frozen(kw_only=True)
    class Options(AnalyticSolver.Options):
        fit_on: FitOn = fit_on_option("task")
        projection: int = option(
            10_000, "The projection's output dimension M.", minimum=1, maximum=50_000
        )
        ridges: tuple[float, ...] = option(
            (100.0, 1000.0, 10_000.0),
            "The candidate values of the L2 penalty λ.",
            minimum=1e-6,
            check=check_not_empty,
        )
        holdout: float = option(
            0.2, "The fraction of samples held out to select λ.", minimum=0.01, maximum=0.9
        )
        unit_columns: bool = option(True, "L2-normalize each class's column of P.")
        retune: bool = option(
            False, "Select λ again after each task, by leave-group-out error on all seen classes."
        )

    provides = frozenset({"leave-one-out", "leave-group-out"})
    options: Options
    projection: Tensor
    ridge: Tensor
    counts: Tensor
    solution: Tensor
    column_scales: Tensor

    def __init__(self, options: Options, width: int) -> None:
        super().__init__(options, width)
        self.register_buffer("projection", torch.randn(width, options.projection))
        self.register_buffer("ridge", torch.zeros((), dtype=torch.float64))
        self.register_buffer("counts", torch.zeros(0, dtype=torch.long))
        self.register_buffer("solution", torch.zeros(options.projection, 0, dtype=torch.float64))
        self.register_buffer("column_scales", torch.zeros(0, dtype=torch.float64))
        self.regression = IncrementalRidge(options.projection)

    def reset(self) -> None:
        self.counts = self.counts.new_zeros(0)
        self.regression = IncrementalRidge(self.options.projection).to(self.projection.device)

    def fit(self, features: Tensor, labels: Tensor, classes: int) -> None:
        if not self.ridge:
            self.ridge.fill_(self._select_ridge(features, labels, classes))
        blocks = features.split(PROJECTION_BATCH_SIZE)
        for block, block_labels in zip(blocks, labels.split(PROJECTION_BATCH_SIZE), strict=True):
            self.regression.add_rows(self.project_features(block), block_labels, classes)
        self.counts = with_rows(self.counts, classes) + labels.bincount(minlength=classes)
        self._update_solution()

    def tune_on_groups(self, features: Tensor, labels: Tensor, groups: Tensor) -> None:
        """With `retune`, switch to the λ with the minimum leave-group-out squared error."""
        if not self.options.retune:
            return
        min_ridge, current_ridge = self.regression.get_min_ridge(), self.ridge.item()
        ridges = sorted({max(ridge, min_ridge) for ridge in self.options.ridges}, reverse=True)
        rows, targets = (
            self.project_features(features).double(),
            F.one_hot(labels, len(self.counts)),
        )
        # Each class is subsampled at its own rate, so rows are weighted by the inverse rate.
        weights = self.counts[labels].double() / labels.bincount()[labels]
        all_scores = self.regression.score_held_out_groups(
            rows, labels, groups, ridges, current_ridge
        )
        errors = [weights @ (scores - targets).square().sum(dim=1) for scores in all_scores]
        if self._set_ridge(ridges[int(torch.stack(errors).argmin())]):
            self._update_solution()

    def _set_ridge(self, ridge: float) -> bool:
        """Set λ for the next solve, and return whether it changed."""
        has_changed = ridge != self.ridge.item()
        if has_changed:
            self.ridge.fill_(ridge)
            self.regression.invalidate_factor()
        return has_changed

    def _update_solution(self) -> None:
        self.solution = self.regression.solve(self.ridge.item()).contiguous()
        divisors = self._compute_column_divisors()
        self.column_scales = torch.where(divisors > 0, 1 / divisors, 0)

    @property
    def prototypes(self) -> Tensor:
        """The classifier weights P [M, C]."""
        return self.solution * self.column_scales

    def forward(self, features: Tensor) -> Tensor:
        """Return the scores H · P [B, C] of [B, d] features."""
        return self.project_features(features).to(features.dtype) @ self.prototypes

    def left_out(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return [N, C] leave-one-out scores. `column_scales` stays as fitted on all samples."""
        rows = self.project_features(features).double()
        leverages = self.regression.compute_leverages(rows, self.ridge.item())
        return left_out_ridge_scores(rows @ self.solution, labels, leverages) * self.column_scales

    def score_held_out_groups(self, features: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
        """Return [N, C] leave-group-out scores. `column_scales` stays as fitted on all samples."""
        rows, ridge = self.project_features(features).double(), self.ridge.item()
        (scores,) = self.regression.score_held_out_groups(rows, labels, groups, [ridge], ridge)
        return scores * self.column_scales

    def project_features(self, features: Tensor) -> Tensor:
        """Return H = ReLU(F · W) [B, M], for features F [B, d].

        H is rounded to float32, which halves the memory of the regression's stored rows.
        """
        return (features @ self.projection.to(features.dtype)).float().relu()

    def _compute_column_divisors(self) -> Tensor:
        norms: Tensor = self.solution.norm(dim=0)
        return norms if self.options.unit_columns else self.counts.double()

    def _select_ridge(self, features: Tensor, labels: Tensor, class_count: int) -> float:
        """Return the λ with the minimum squared error on a random holdout split."""
        ridges, holdout_count = self.options.ridges, round(self.options.holdout * len(labels))
        if len(ridges) == 1 or holdout_count in (0, len(labels)):
            return ridges[len(ridges) // 2]
        permutation = torch.randperm(len(labels)).to(labels.device)
        holdout_indices, train_indices = permutation.tensor_split([holdout_count])
        errors = compute_holdout_errors(
            self.project_features(features[train_indices]),
            F.one_hot(labels[train_indices], class_count).double(),
            self.project_features(features[holdout_indices]),
            F.one_hot(labels[holdout_indices], class_count).double(),
            ridges,
        )
        return min(errors, key=errors.__getitem__)

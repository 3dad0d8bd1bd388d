"""Implements incremental ridge regression to one-hot labels, and its holdout error."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from cilcore.numerics import (
    add_gram,
    batch_groups,
    class_sums,
    gram_of,
    score_held_out_ridge_groups,
    solve_ridge,
    with_rows,
)

ROW_BLOCK_SIZE = 128
"""The number of rows cast to float64 at a time, so that they stay in the CPU cache."""
MIN_RELATIVE_RIDGE = 1e-12
"""A λ below this fraction of the Gram matrix's trace is lost in the rounding of a factorization."""


class IncrementalRidge(nn.Module):
    """Solves (HᵀH + λI)⁻¹ HᵀY for rows H [N, M] and one-hot Y [N, C], as rows are added.

    While N < M it stores H and the Cholesky factor of HHᵀ + λI, and uses the dual form
    Hᵀ (HHᵀ + λI)⁻¹ Y: adding n rows then costs O(n·N·M), where a full solve costs O(M³). From
    N = M on it stores HᵀH instead (the primal form). Rows are float32, and all arithmetic is
    float64.

    Attributes:
        rows: H [N, M]. Empty in the primal form.
        labels: [N] class indices. Empty in the primal form.
        factor: The lower Cholesky factor of HHᵀ + λI, [N, N]. Empty in the primal form.
        gram: HᵀH [M, M]. Empty in the dual form.
        sums: The class sums YᵀH [C, M].
    """

    rows: Tensor
    labels: Tensor
    factor: Tensor
    gram: Tensor
    sums: Tensor

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(0, feature_dim))
        self.register_buffer("labels", torch.zeros(0, dtype=torch.long))
        self.register_buffer("factor", torch.zeros(0, 0, dtype=torch.float64))
        self.register_buffer("gram", torch.zeros(0, 0, dtype=torch.float64))
        self.register_buffer("sums", torch.zeros(0, feature_dim, dtype=torch.float64))

    def add_rows(self, rows: Tensor, labels: Tensor, class_count: int) -> None:
        """Add [n, M] rows, with [n] labels below `class_count`."""
        new_sums = class_sums(rows.double(), labels, class_count)
        self.sums = with_rows(self.sums, class_count) + new_sums
        self.rows, self.labels = torch.cat([self.rows, rows]), torch.cat([self.labels, labels])
        feature_dim = rows.shape[1]
        if len(self.gram) or len(self.rows) >= feature_dim:
            if not len(self.gram):
                self.gram = self.gram.new_zeros(feature_dim, feature_dim)
            add_gram(self.gram, self.rows)
            self.rows, self.labels = rows.new_zeros(0, feature_dim), labels.new_zeros(0)
            self.invalidate_factor()

    def invalidate_factor(self) -> None:
        """Discard the Cholesky factor. Call this before solving with a different λ."""
        self.factor = self.factor.new_zeros(0, 0)

    def solve(self, ridge: float) -> Tensor:
        """Return the weights (HᵀH + λI)⁻¹ HᵀY [M, C], for λ = `ridge`."""
        if len(self.gram):
            return solve_ridge(self.gram, self.sums.T, ridge)
        self._extend_factor(ridge)
        targets = F.one_hot(self.labels, len(self.sums)).double()
        duals = torch.cholesky_solve(targets, self.factor)
        solution = torch.zeros_like(self.sums)
        for block, weights in zip(
            self._iterate_row_blocks(), duals.split(ROW_BLOCK_SIZE), strict=True
        ):
            solution.addmm_(weights.T, block)
        return solution.T

    def compute_leverages(self, rows: Tensor, ridge: float) -> Tensor:
        """Return hᵀ (HᵀH + λI)⁻¹ h [n] for [n, M] float64 rows h. Call `solve` first."""
        if len(self.gram):
            return (rows * solve_ridge(self.gram, rows.T, ridge).T).sum(dim=1)
        kernel = self._compute_kernel(rows)
        whitened: Tensor = torch.linalg.solve_triangular(self.factor, kernel, upper=False)
        return (rows.square().sum(dim=1) - whitened.square().sum(dim=0)) / ridge

    def get_min_ridge(self) -> float:
        """Return the smallest λ that is not lost in the rounding of a factorization."""
        trace = self.gram.trace() if len(self.gram) else self.rows.square().sum()
        return MIN_RELATIVE_RIDGE * trace.item()

    def score_held_out_groups(
        self, rows: Tensor, labels: Tensor, groups: Tensor, ridges: Sequence[float], ridge: float
    ) -> Iterator[Tensor]:
        """Yield the [n, C] leave-group-out scores of fitted rows, for each λ in `ridges`.

        Args:
            rows: [n, M] in float64, with every member of each group.
            labels: [n] class indices.
            groups: [n] group keys.
            ridges: The values of λ to score with.
            ridge: The λ of the last `solve`.
        """
        if len(self.gram):
            for candidate in ridges:
                yield score_held_out_ridge_groups(
                    self.gram, self.sums, candidate, rows, labels, groups
                )
            return
        # With K = HHᵀ + λI, a group g has the residuals ((K⁻¹)_gg)⁻¹ (K⁻¹ Y)_g. Unlike the
        # leverages, these keep their precision when λ is small.
        targets = F.one_hot(self.labels, len(self.sums)).double()
        stored_indices = self._find_stored_indices(rows, labels)
        selector = F.one_hot(stored_indices, len(self.rows)).double().T
        kernel = self._compute_kernel(self.rows.double()) if set(ridges) != {ridge} else None
        for candidate in ridges:
            factor = self.factor
            if kernel is not None:
                factor = torch.linalg.cholesky(
                    kernel.diagonal_scatter(kernel.diagonal() + candidate)
                )
            duals = torch.cholesky_solve(targets, factor)[stored_indices]
            inverse_factor_rows = torch.linalg.solve_triangular(factor, selector, upper=False).T
            scores = targets[stored_indices]
            for indices in batch_groups(groups):
                block = inverse_factor_rows[indices]
                scores[indices] -= torch.linalg.solve(block @ block.mT, duals[indices])
            yield scores

    def _find_stored_indices(self, rows: Tensor, labels: Tensor) -> Tensor:
        """Match [n, M] rows one-to-one to stored rows of their classes, even if some are equal."""
        indices = torch.empty_like(labels)
        for label in labels.unique():
            (candidates,) = torch.where(self.labels == label)
            distances = torch.cdist(rows[labels == label], self.rows[candidates].double())
            indices[labels == label] = candidates[linear_sum_assignment(distances.cpu())[1]]
        return indices

    def _compute_kernel(self, rows: Tensor) -> Tensor:
        """Return the [N, n] inner products of the stored rows with [n, M] float64 rows."""
        return torch.cat([block @ rows.T for block in self._iterate_row_blocks()])

    def _extend_factor(self, ridge: float) -> None:
        """Extend the Cholesky factor L to the new rows: [[L, 0], [B, chol(K - B Bᵀ)]].

        K [n, n] is the regularized kernel of the n new rows. B Lᵀ is their kernel with the old.
        """
        old_count, total_count = len(self.factor), len(self.rows)
        kernel = self._compute_kernel(self.rows[old_count:].double())
        kernel[old_count:].diagonal().add_(ridge)
        border = torch.linalg.solve_triangular(self.factor, kernel[:old_count], upper=False).T
        schur_complement = kernel[old_count:] - border @ border.T
        factor = self.factor.new_zeros(total_count, total_count)
        factor[:old_count, :old_count] = self.factor
        factor[old_count:, :old_count] = border
        factor[old_count:, old_count:] = torch.linalg.cholesky(schur_complement)
        self.factor = factor

    def _iterate_row_blocks(self) -> Iterator[Tensor]:
        return (block.double() for block in self.rows.split(ROW_BLOCK_SIZE))


def compute_holdout_errors(
    rows: Tensor,
    targets: Tensor,
    holdout_rows: Tensor,
    holdout_targets: Tensor,
    ridges: Sequence[float],
) -> dict[float, float]:
    """Return the holdout mean squared error of a ridge regression, for each λ.

    It solves with HHᵀ [N, N] or HᵀH [M, M], whichever is smaller. One eigendecomposition for all λ
    would cost as much as about twenty of these solves.

    Args:
        rows: The training rows H [N, M].
        targets: Their one-hot labels, [N, C] in float64.
        holdout_rows: [n, M].
        holdout_targets: [n, C] in float64.
        ridges: The candidate values of λ. Each is clamped to at least `MIN_RELATIVE_RIDGE` times
            the trace of the Gram matrix, and the result's keys are the clamped values.
    """
    if len(rows) < rows.shape[1]:
        gram, right_side = gram_of(rows.T), targets
        holdout_inputs = holdout_rows.double() @ rows.double().T
    else:
        gram, holdout_inputs = gram_of(rows), holdout_rows.double()
        right_side = targets.new_zeros(rows.shape[1], targets.shape[1])
        for block, block_targets in zip(rows.split(1024), targets.split(1024), strict=True):
            right_side.addmm_(block.double().T, block_targets)
    min_ridge = MIN_RELATIVE_RIDGE * gram.trace().item()
    errors = {}
    for ridge in dict.fromkeys(max(ridge, min_ridge) for ridge in ridges):
        predictions = holdout_inputs @ solve_ridge(gram, right_side, ridge)
        errors[ridge] = F.mse_loss(predictions, holdout_targets).item()
    return errors

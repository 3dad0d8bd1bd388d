"""Implements FeCAM (Goswami et al., NeurIPS 2023), in its authors' variant for ViT features."""

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore import AnalyticSolver, FitOn, fit_on_option, option
from cilcore.numerics import ClassMoments, with_rows


def compute_shrunk_correlation(
    covariance: Tensor, on_diagonal: float, off_diagonal: float
) -> Tensor:
    """Apply shrinkage to a covariance matrix, and normalize it to a correlation matrix.

    Args:
        covariance: [d, d].
        on_diagonal: γ₁. The mean variance times γ₁ is added to each diagonal entry.
        off_diagonal: γ₂. The mean off-diagonal entry times γ₂ is added to each other entry.

    Returns:
        R [d, d]. It is the identity if all variances are zero.
    """
    is_diagonal = torch.eye(len(covariance), dtype=torch.bool, device=covariance.device)
    mean_variance = covariance[is_diagonal].mean()
    mean_covariance = covariance[~is_diagonal].mean().nan_to_num()
    if not mean_variance:
        return is_diagonal.to(covariance)
    shrunk = covariance + torch.where(
        is_diagonal, on_diagonal * mean_variance, off_diagonal * mean_covariance
    )
    standard_deviations = shrunk.diagonal().sqrt()
    return shrunk / standard_deviations.outer(standard_deviations)


def compute_squared_mahalanobis(features: Tensor, mean: Tensor, precision: Tensor) -> Tensor:
    """Return (f - μ)ᵀ R⁻¹ (f - μ) [B], for features f [B, d], mean μ [d] and R⁻¹ [d, d]."""
    return ((features - mean) @ precision * (features - mean)).sum(dim=1)


class Fecam(AnalyticSolver):
    """Scores the negative squared Mahalanobis distance of L2-normalized features to each class.

    Attributes:
        precisions: R⁻¹ [C, d, d], the inverse of each class's correlation matrix.
    """

    @attrs.frozen(kw_only=True)
    class Options(AnalyticSolver.Options):
        fit_on: FitOn = fit_on_option("task")
        on_diagonal: float = option(1.0, "The diagonal shrinkage γ₁.", minimum=1e-6)
        off_diagonal: float = option(0.0, "The off-diagonal shrinkage γ₂.", minimum=0)

    options: Options
    precisions: Tensor

    def __init__(self, options: Options, width: int) -> None:
        super().__init__(options, width)
        self.moments = ClassMoments(width, torch.float64, with_covariances=True)
        self.register_buffer("precisions", torch.zeros(0, width, width, dtype=torch.float64))

    def reset(self) -> None:
        self.moments.grow(0)
        self.precisions = self.precisions[:0]

    def fit(self, features: Tensor, labels: Tensor, classes: int) -> None:
        self.moments.grow(classes)
        self.moments.add(F.normalize(features, dim=1), labels)
        self.precisions = with_rows(self.precisions, classes)
        covariances = self.moments.covariances()
        shrinkage = self.options.on_diagonal, self.options.off_diagonal
        for label in labels.unique().tolist():
            correlation = compute_shrunk_correlation(covariances[label], *shrinkage)
            self.precisions[label] = torch.linalg.pinv(correlation, hermitian=True)

    def forward(self, features: Tensor) -> Tensor:
        normalized = F.normalize(features, dim=1)
        distances = [
            compute_squared_mahalanobis(normalized, mean, precision)
            for mean, precision in zip(self.moments.means, self.precisions, strict=True)
        ]
        # A class with no fitted samples (it has no exemplars) must never be predicted.
        return -torch.stack(distances, dim=1) - 1e6 * (self.moments.counts == 0)

"""Implements temperature scaling, and out-of-distribution detection by Mahalanobis distance."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore.engine.reference_set import ReferenceSet
from cilcore.numerics import batch_groups, factor_downdate

SHRINKAGE = 1e-5
"""The ridge added to the features' scatter matrix, as a fraction of its trace."""
_FITTED_BUFFER_NAMES = ("sharpness", "centre", "axes", "spreads", "known_distances", "known_shares")


class Confidence(ReferenceSet):
    """Calibrates a model's scores, and measures how close features are to the training data.

    Both are fitted from the reference set: the features of a few training samples per class.
    """

    state_version = 1
    sharpness: Tensor
    """[1]: the inverse temperature."""
    centre: Tensor
    """[d]: the mean of the reference features."""
    axes: Tensor
    """[r, d]: their principal axes."""
    spreads: Tensor
    """[r]: the eigenvalues of their scatter matrix along `axes`."""
    known_distances: Tensor
    """[N]: the logarithm of each reference sample's leave-group-out distance."""
    known_shares: Tensor
    """[N]: each reference sample's class-balanced weight."""

    def __init__(self, feature_dim: int) -> None:
        super().__init__(feature_dim)
        self.reset_calibration()

    @property
    def is_calibrated(self) -> bool:
        """Whether `calibrate` has fitted a temperature to the model in its current state."""
        return len(self.sharpness) > 0

    @property
    def knows_familiarity(self) -> bool:
        """Whether `fit_familiarity` has fitted distances to the model in its current state."""
        return len(self.known_distances) > 0

    def reset_calibration(self) -> None:
        """Discard the fitted temperature and distances, which a change to the model invalidates."""
        for name in _FITTED_BUFFER_NAMES:
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64))

    def calibrate(self, scores: Tensor, labels: Tensor, groups: Tensor | None = None) -> None:
        """Fit a temperature to [N, C] held-out scores, with equal weight for each class.

        Rows with the same key in `groups` [N] count as one observation. Default: all differ.
        """
        if len(labels):
            scores, labels = scores.cpu().double(), labels.cpu()
            groups = torch.arange(len(labels)) if groups is None else groups.cpu()
            self.sharpness = scores.new_tensor([_fit_inverse_temperature(scores, labels, groups)])

    def probabilities(self, scores: Tensor) -> Tensor:
        """Convert [B, C] scores to [B, C] probabilities, with any fitted temperature."""
        return (self.sharpness * scores if self.is_calibrated else scores).softmax(dim=1)

    def fit_familiarity(self) -> None:
        """Compute each reference sample's Mahalanobis distance from all other groups' samples."""
        features = self.features.double()
        mean = features.mean(dim=0)
        _, singular_values, axes = torch.linalg.svd(features - mean, full_matrices=False)
        if not singular_values.any() or len(self.groups.unique()) < 2:
            return
        self.centre, self.axes, self.spreads = mean, axes.contiguous(), singular_values.square()
        sample_count, ridge = len(features), SHRINKAGE * self.spreads.sum()
        whitened = (features - mean) @ axes.T / (self.spreads + ridge).sqrt()
        # The constant column also removes the held-out group from the mean.
        whitened = F.pad(whitened, (0, 1), value=sample_count**-0.5)
        distances = features.new_empty(sample_count)
        for indices in batch_groups(self.groups):
            # The scatter is a sum, so it is rescaled to the size that it has without one sample.
            scale = (sample_count - indices.shape[1]) / (sample_count - 1)
            distances[indices] = scale * factor_downdate(whitened[indices].mT).square().sum(dim=2)
        self.known_distances = distances.log()
        self.known_shares = _compute_balanced_weights(self.labels)

    def familiarity(self, pooled: Tensor) -> Tensor:
        """Return [B] in-distribution scores in [0, 1], for [B, d] float64 features.

        A score is the class-balanced fraction of reference samples with a larger distance. A
        sigmoid smooths the comparison, so that inputs beyond all of them are still ranked.
        """
        margins = self.known_distances - self._compute_leverages(pooled).log()[:, None]
        bandwidth = 0.1 * self.known_distances.std() + 1e-6
        return (margins / bandwidth).sigmoid() @ self.known_shares

    def _compute_leverages(self, features: Tensor) -> Tensor:
        """Return the [B] ridge leverages of [B, d] features: scaled Mahalanobis distances."""
        offsets, ridge = features - self.centre, SHRINKAGE * self.spreads.sum()
        projections = offsets @ self.axes.T
        squared_residuals = (offsets - projections @ self.axes).square().sum(dim=1)
        return (
            projections.square() @ (1 / (self.spreads + ridge))
            + squared_residuals / ridge
            + 1 / len(self.labels)
        )


def _compute_balanced_weights(labels: Tensor) -> Tensor:
    """Return [N] weights that sum to 1, with an equal total for each class."""
    weights = 1 / labels.bincount()[labels].double()
    return weights / weights.sum()


def _fit_inverse_temperature(scores: Tensor, labels: Tensor, groups: Tensor) -> float:
    """Return the inverse temperature that minimizes the log loss, by bisection on its slope."""
    weights = _compute_balanced_weights(labels)
    # Platt's correction: N correctly classified groups justify at most 1 - 1/(N + 2) confidence.
    group_weights = groups.unique(return_inverse=True)[1].bincount(weights)
    smoothing = 1 / (1 / group_weights.square().sum() + 2)
    targets = F.one_hot(labels, scores.shape[1]) * (1 - smoothing) + smoothing / scores.shape[1]
    score_std = scores.std().clamp(min=1e-30).item()
    low, high = 1e-3 / score_std, 1e3 / score_std
    for _ in range(50):
        middle: float = (low * high) ** 0.5
        slope = weights @ (((middle * scores).softmax(dim=1) - targets) * scores).sum(dim=1)
        low, high = (low, middle) if slope > 0 else (middle, high)
    return low

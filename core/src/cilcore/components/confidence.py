"""Defines the interface of `Model.confidence`."""

from typing import Protocol

from torch import Tensor


class ConfidenceEstimator(Protocol):
    """Calibrates a model's scores, and detects out-of-distribution features."""

    features: Tensor
    """[N, d]: the features of the reference samples, a subset of the training samples."""
    labels: Tensor
    """[N]: their class indices."""

    @property
    def is_calibrated(self) -> bool:
        """Whether a temperature has been fitted to the model in its current state."""

    @property
    def knows_familiarity(self) -> bool:
        """Whether `familiarity` has been fitted to the model in its current state."""

    def probabilities(self, scores: Tensor) -> Tensor:
        """Convert [B, C] scores to [B, C] probabilities, with any fitted temperature."""

    def familiarity(self, pooled: Tensor) -> Tensor:
        """Return [B] in-distribution scores in [0, 1], for [B, d] float64 features."""

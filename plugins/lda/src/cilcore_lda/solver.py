"""Implements incremental linear discriminant analysis (LDA)."""

import itertools
from typing import Literal

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore import AnalyticSolver, FitOn, fit_on_option, option
from cilcore.numerics import (
    batch_groups,
    class_sums,
    factor_downdate,
    gram_of,
    update_running_means,
    with_rows,
)


class Lda(AnalyticSolver):
    """Scores -½ (f - μ)ᵀ Σ⁻¹ (f - μ) / (1 + κ/n), for a class of n samples with mean μ.

    Σ is the within-class covariance, plus the covariance of the feature changes that augmentation
    (`View.vary`) causes. The mean of a few samples is further from unseen samples than the true
    mean is, and κ/n corrects for that. The state is the means, the counts and Σ, with no samples.
    """

    @attrs.frozen(kw_only=True)
    class Options(AnalyticSolver.Options):
        fit_on: FitOn = fit_on_option("task")
        shrinkage: float = option(
            0.1, "Fraction of the mean variance added to the diagonal of Σ.", minimum=1e-6
        )
        doubt: float = option(
            0.5, "κ, the small-class correction. 0 gives standard LDA.", minimum=0
        )
        weigh: Literal["samples", "classes"] = option(
            "samples", "Whether samples or classes have equal weight in Σ."
        )
        variations: int = option(
            0, "Augmented copies per class, whose feature changes are added to Σ.", minimum=0
        )

    provides = frozenset({"leave-one-out", "leave-group-out"})
    options: Options
    counts: Tensor
    means: Tensor
    scatter: Tensor
    """The upper triangle of the weighted scatter matrix, in row-major order."""
    total_weight: Tensor
    whitening: Tensor
    white_means: Tensor

    def __init__(self, options: Options, width: int) -> None:
        super().__init__(options, width)
        self.variations = options.variations
        shapes = {"counts": [0], "means": [0, width], "scatter": [width * (width + 1) // 2]}
        for name, shape in {**shapes, "total_weight": []}.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))
        for name in ("whitening", "white_means"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.float64), persistent=False)
        self.register_load_state_dict_post_hook(Lda._update_whitening)  # type: ignore[no-untyped-call]

    def reset(self) -> None:
        self.counts, self.means = self.counts[:0], self.means[:0]
        self.scatter.zero_()
        self.total_weight.zero_()

    def fit(self, features: Tensor, labels: Tensor, classes: int) -> None:
        self.fit_varied(features, labels, classes, features[:0], labels[:0])

    def fit_varied(
        self, features: Tensor, labels: Tensor, classes: int, varied: Tensor, sources: Tensor
    ) -> None:
        """Update the means and Σ with new samples and their augmented copies.

        Args:
            features: [N, d] features of the new samples.
            labels: [N] class indices.
            classes: C, the number of classes seen so far.
            varied: [M, d] features of the augmented copies.
            sources: [M] row of `features` from which each copy derives.
        """
        old_counts, new_counts = (
            with_rows(self.counts, classes),
            labels.bincount(minlength=classes).double(),
        )
        new_means = class_sums(features, labels, classes) / new_counts.clamp(min=1)[:, None]
        self.means, shifts, new_fractions = update_running_means(
            with_rows(self.means, classes), old_counts, new_means, new_counts
        )
        self.counts = old_counts + new_counts

        weights, copy_labels = self._compute_sample_weights(), labels[sources]
        self._add_scatter(features - new_means[labels], weights[labels])
        # The shift between the old and new means of a previously seen class also adds scatter.
        self._add_scatter(shifts, weights * old_counts * new_fractions)
        # The augmented copies of a class have the same total weight as its new samples.
        copy_weights = (weights * new_counts)[copy_labels] / copy_labels.bincount(
            minlength=classes
        )[copy_labels]
        self._add_scatter(varied - features[sources], copy_weights)
        self.total_weight += weights @ new_counts
        self._update_whitening()

    def forward(self, features: Tensor) -> Tensor:
        """Return [B, C] scores for [B, d] features."""
        return self._compute_scores(
            self._compute_distances(self._whiten_features(features)), self.counts
        )

    def left_out(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return [N, C] leave-one-out scores for the [N, d] features of fitted samples.

        Each sample is removed from its class mean and from the scatter matrix. Its augmented
        copies and the normalization of Σ are unchanged.
        """
        whitened, counts = self._whiten_features(features), self.counts[labels, None]
        one_hot = F.one_hot(labels, len(self.counts))
        residuals, inflation = (
            whitened - self.white_means[labels],
            counts / (counts - 1).clamp(min=1),
        )
        projections = (residuals * whitened).sum(
            dim=1, keepdim=True
        ) - residuals @ self.white_means.T
        # Sherman-Morrison formula for Σ - downdate_weight · r rᵀ, where r is the residual.
        downdate_weight = (
            inflation * self._compute_sample_weights()[labels, None] / self.total_weight
        )
        denominator = (1 - downdate_weight * residuals.square().sum(dim=1, keepdim=True)).clamp(
            min=1e-6
        )
        distances = (
            self._compute_distances(whitened) + downdate_weight * projections.square() / denominator
        )
        distances *= inflation ** (2 * one_hot)
        # Removing the only sample of a class leaves no mean, so that class ranks last.
        max_distance = distances.amax(dim=1, keepdim=True)
        distances = torch.where(one_hot * counts == 1, 2 * max_distance, distances)
        return self._compute_scores(distances, self.counts - one_hot)

    def score_held_out_groups(self, features: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
        """Return [N, C] leave-group-out scores for [N, d] features with [N] group indices.

        Each group is removed from the means and from Σ. Its augmented copies stay in Σ.
        """
        whitened, scores = (
            self._whiten_features(features),
            features.new_empty(len(labels), len(self.counts)),
        )
        for indices in itertools.chain.from_iterable(batch_groups(groups)):
            scores[indices] = self._score_held_out_group(whitened[indices], labels[indices])
        return scores

    def _score_held_out_group(self, whitened: Tensor, labels: Tensor) -> Tensor:
        """Return [n, C] scores for the [n, d] whitened members of one group."""
        classes, local_labels, sizes = labels.unique(return_inverse=True, return_counts=True)
        group_means = class_sums(whitened, local_labels, len(classes)) / sizes[:, None]
        counts, means = self.counts.clone(), self.white_means.clone()
        counts[classes] -= sizes
        offsets, remaining = group_means - means[classes], counts[classes, None].clamp(min=1)
        means[classes] -= offsets * sizes[:, None] / remaining
        # The outer products of (sample - center) sum to the group's contribution to the scatter.
        centers = group_means - offsets * (self.counts[classes, None] / remaining).sqrt()
        weights = self._compute_sample_weights()[labels, None] / self.total_weight
        factor = factor_downdate(weights.sqrt() * (whitened - centers[local_labels]))
        distances = torch.cdist(whitened, means).square()
        distances += torch.cdist(whitened @ factor, means @ factor).square()
        distances *= (1 - weights.sum()).clamp(min=1e-6)  # Σ is a mean over the remaining weight.
        distances = distances.where(counts > 0, 2 * distances.amax(dim=1, keepdim=True))
        return self._compute_scores(distances, counts)

    def _compute_sample_weights(self) -> Tensor:
        """Return the [C] weight in Σ of one sample of each class."""
        by_class = self.options.weigh == "classes"
        return 1 / self.counts.clamp(min=1) if by_class else torch.ones_like(self.counts)

    def _add_scatter(self, rows: Tensor, weights: Tensor) -> None:
        """Add Σᵢ wᵢ xᵢ xᵢᵀ to the scatter matrix, for [N, d] `rows` x and [N] `weights` w."""
        self.scatter += gram_of(weights.sqrt()[:, None] * rows)[self._make_upper_mask()]

    def _make_upper_mask(self) -> Tensor:
        """Return the [d, d] mask of the entries that `scatter` stores."""
        feature_dim = self.means.shape[1]
        return self.means.new_ones(feature_dim, feature_dim, dtype=torch.bool).triu()

    def _update_whitening(self, *_: object) -> None:
        """Compute the [d, d] whitening matrix W, with W Wᵀ = Σ⁻¹, and the whitened means."""
        upper = self._make_upper_mask()
        covariance = self.scatter.new_zeros(upper.shape).masked_scatter(upper, self.scatter)
        covariance /= self.total_weight.clamp(min=1e-12)
        variances = covariance.diagonal()
        variances += self.options.shrinkage * variances.mean() if variances.any() else 1
        factor = torch.linalg.cholesky(covariance + covariance.triu(1).T, upper=True)
        identity = torch.eye(len(upper), dtype=factor.dtype, device=factor.device)
        self.whitening = torch.linalg.solve_triangular(factor, identity, upper=True)
        self.white_means = self._whiten_features(self.means)

    def _whiten_features(self, features: Tensor) -> Tensor:
        """Return (f - mean(μ)) W, [B, d], for [B, d] features f."""
        # Center first, to limit cancellation error in an exported float32 model.
        return (features - self.means.mean(dim=0)) @ self.whitening

    def _compute_distances(self, whitened: Tensor) -> Tensor:
        """Return [B, C] squared Mahalanobis distances for [B, d] whitened features."""
        squared_norms = whitened.square().sum(dim=1, keepdim=True) + self.white_means.square().sum(
            dim=1
        )
        return squared_norms - 2 * whitened @ self.white_means.T

    def _compute_scores(self, distances: Tensor, counts: Tensor) -> Tensor:
        """Return -½ D / (1 + κ/n), [B, C], for squared `distances` D and class `counts` n."""
        return -distances / (2 + 2 * self.options.doubt / counts.clamp(min=1))

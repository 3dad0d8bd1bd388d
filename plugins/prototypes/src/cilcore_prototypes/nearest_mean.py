"""Implements the nearest-class-mean (NCM) classifier of SimpleCIL and iCaRL."""

import itertools

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore import AnalyticSolver, FitOn, fit_on_option, option
from cilcore.numerics import ClassMoments, batch_groups, class_sums, cosines


class NearestMean(AnalyticSolver):
    """Scores the cosine between the features and each class's mean."""

    @attrs.frozen(kw_only=True)
    class Options(AnalyticSolver.Options):
        fit_on: FitOn = fit_on_option("task")
        normalise: bool = option(False, "L2-normalize each feature vector before averaging.")

    provides = frozenset({"linear-map", "leave-one-out", "leave-group-out"})
    options: Options

    def __init__(self, options: Options, width: int) -> None:
        super().__init__(options, width)
        self.moments = ClassMoments(width, torch.float64)

    def reset(self) -> None:
        self.moments.grow(0)

    def fit(self, features: Tensor, labels: Tensor, classes: int) -> None:
        self.moments.grow(classes)
        self.moments.add(self._preprocess_features(features), labels)

    def forward(self, features: Tensor) -> Tensor:
        """Return cos(f, μ) [B, C], for features f [B, d] and class means μ [C, d]."""
        return cosines(features, self.moments.means)

    def linear_map(self) -> Tensor:
        return F.normalize(self.moments.means, dim=1)

    def left_out(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the [N, C] leave-one-out scores of [N, d] fitted features."""
        counts, scores = self.moments.counts[labels, None], self.forward(features)
        remaining_sums = counts * self.moments.means[labels] - self._preprocess_features(features)
        true_class_scores = F.cosine_similarity(features, remaining_sums)[:, None] * (counts > 1)
        return scores.scatter(1, labels[:, None], true_class_scores)

    def score_held_out_groups(self, features: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
        counts, scores = self.moments.counts, self.forward(features)
        sums = counts[:, None] * self.moments.means
        for indices in itertools.chain.from_iterable(batch_groups(groups)):
            group_features = features[indices]
            classes, local_labels = labels[indices].unique(return_inverse=True)
            held_out_sums = class_sums(
                self._preprocess_features(group_features), local_labels, len(classes)
            )
            has_samples = counts[classes] > local_labels.bincount()
            scores[indices[:, None], classes] = (
                cosines(group_features, sums[classes] - held_out_sums) * has_samples
            )
        return scores

    def _preprocess_features(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=1) if self.options.normalise else features

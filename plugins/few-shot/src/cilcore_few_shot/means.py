"""Defines the base class of the few-shot heads."""

from abc import abstractmethod

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilcore import Example, Features, Head, Model, Outputs, Task, option
from cilcore.numerics import ClassMoments, cosines, grown


class MeansHead(Head):
    """Trains a cosine classifier with learned prototypes, and predicts with class means.

    The means are of backbone features, so the backbone must train on the base task only.
    """

    @attrs.frozen(kw_only=True)
    class Options(Head.Options):
        scale: float = option(16.0, "Scale factor of the cosine logits.", minimum=1e-3)

    provides = frozenset({"class-means"})
    options: Options

    def __init__(self, options: Options, width: int, aligned: bool) -> None:
        super().__init__(options, width, aligned)
        self.weight = nn.Parameter(torch.empty(0, width))
        self.moments = ClassMoments(width, torch.float32)

    def grow(self, classes: int) -> None:
        self.weight = grown(self.weight, sample_prototypes(classes, self.weight.shape[1]))
        self.moments.grow(classes)

    def remember(self, task: Task[Example], model: Model) -> None:
        self.moments.add(model.embed(task.items), model.forms * model.labels(task.items))

    def forward(self, features: Features) -> Outputs:
        pooled = features.pooled
        # Until the base task's training is over, no class has a mean.
        uses_prototypes = self.training or (
            not torch.compiler.is_exporting() and not self.moments.counts.any()
        )
        return Outputs(
            features,
            self.compute_training_logits(pooled)
            if uses_prototypes
            else self.compute_inference_logits(pooled),
            pooled,
        )

    def compute_training_logits(self, pooled: Tensor) -> Tensor:
        """Return [B, C] training logits: scaled cosines of [B, d] features to the prototypes."""
        return self.options.scale * cosines(pooled, self.weight)

    @abstractmethod
    def compute_inference_logits(self, pooled: Tensor) -> Tensor:
        """Return [B, C] inference logits for [B, d] features, from the class means."""


def sample_prototypes(count: int, feature_dim: int) -> Tensor:
    """Return [count, feature_dim] random unit vectors, which are nearly orthogonal."""
    return F.normalize(torch.randn(count, feature_dim), dim=1)

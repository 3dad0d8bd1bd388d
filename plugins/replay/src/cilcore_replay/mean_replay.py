"""Implements the incremental-task loss of NC-FSCIL (Yang et al., ICLR 2023)."""

from typing import ClassVar

import torch
from torch import Tensor

from cilcore import Batch, Example, Features, Loss, Model, Outputs, Task
from cilcore.numerics import ClassMoments, cosine_to_prototype


def compute_dot_regression_loss(similarities: Tensor, labels: Tensor) -> Tensor:
    """Return the class-balanced mean of ½ (cos - 1)².

    Args:
        similarities: [N] cosine of each sample to its class prototype.
        labels: [N] class indices.
    """
    weights = 1 / (labels[:, None] == labels).sum(dim=1)
    return weights @ (similarities - 1).square() / (2 * weights.sum())


class MeanReplay(Loss):
    """Dot regression on the batch and on the mean feature of each old class.

    Classes have equal weight. The means are of backbone features, so the backbone must be frozen.
    """

    provides = frozenset({"class-means"})
    needs: ClassVar = {"prototypes": "head"}
    reaches = frozenset({"head"})

    def __init__(self, options: Loss.Options) -> None:
        super().__init__(options)
        self.moments = ClassMoments(0, torch.float32)

    def remember(self, task: Task[Example], model: Model) -> None:
        if not len(self.moments.counts):
            self.moments = ClassMoments(model.backbone.width, torch.float32).to(model.device)
        self.moments.grow(len(model.classes))
        self.moments.add(model.embed(task.items), model.labels(task.items))

    def forward(self, batch: Batch, outputs: Outputs, model: Model) -> Tensor:
        assert model.head
        labels, similarities = batch.labels, cosine_to_prototype(outputs, batch.labels)
        if len(means := self.moments.means):
            old_labels = model.forms * torch.arange(len(means), device=labels.device)
            similarities = torch.cat(
                [similarities, cosine_to_prototype(model.head(Features(means)), old_labels)]
            )
            labels = torch.cat([labels, old_labels])
        return compute_dot_regression_loss(similarities, labels)

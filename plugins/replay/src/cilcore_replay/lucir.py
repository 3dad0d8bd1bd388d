"""Implements the loss of LUCIR (Hou et al., CVPR 2019)."""

import math
from typing import ClassVar

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore import Batch, Example, Features, Loss, Model, Outputs, Task, option
from cilcore.numerics import class_sums, cosines
from cilcore_replay.teacher import DistillationLoss


def compute_less_forget_loss(embedding: Tensor, teacher_embedding: Tensor) -> Tensor:
    """Return the batch mean of 1 - cos(f, f*), for [B, d] student and teacher embeddings."""
    return (1 - F.cosine_similarity(embedding, teacher_embedding)).mean()


def compute_margin_ranking_loss(
    similarity: Tensor, labels: Tensor, old_count: int, negative_count: int, margin: float
) -> Tensor:
    """Return the mean of max(0, margin - cos_y + cos_k) over old-class samples and negatives k.

    Args:
        similarity: [B, C] cosines to the prototypes, old classes first.
        labels: [B] class indices y.
        old_count: The number of old classes.
        negative_count: K, the number of most similar new classes used as hard negatives.
        margin: The required gap between the two cosines.
    """
    negatives = (
        similarity[:, old_count:]
        .topk(min(negative_count, similarity.shape[1] - old_count), dim=1)
        .values
    )
    hinge_losses = (margin - similarity.gather(1, labels[:, None]) + negatives).relu()
    is_old = (labels < old_count)[:, None].expand_as(hinge_losses)
    return (hinge_losses * is_old).sum() / is_old.sum().clamp(min=1)


class Lucir(DistillationLoss):
    """Cross-entropy, plus λ times the less-forget loss, plus the margin ranking loss.

    New prototypes are imprinted with their class's mean feature. Old prototypes get no gradient.
    """

    @attrs.frozen(kw_only=True)
    class Options(Loss.Options):
        less_forget: float = option(
            5.0, "Base λ, which is multiplied by √(old / new classes).", minimum=0
        )
        margin: float = option(0.5, "Margin between old-class and new-class cosines.", minimum=0)
        rivals: int = option(2, "K, the number of new classes used as hard negatives.", minimum=1)

    needs: ClassVar = {"learned-prototypes": "head"}
    options: Options

    @torch.no_grad()
    def begin_task(self, task: Task[Example], model: Model) -> None:
        super().begin_task(task, model)
        if old_count := self.old_column_count:
            assert model.head
            pooled, labels = model.embed(task.items), model.forms * model.labels(task.items)
            prototypes = model.head(Features(pooled[:1])).prototypes
            sums = class_sums(F.normalize(pooled, dim=1), labels.to(model.device), len(prototypes))
            sums[:old_count] = 0
            model.head.align(torch.where(sums.any(dim=1, keepdim=True), sums, prototypes))

    def forward(self, batch: Batch, outputs: Outputs, model: Model) -> Tensor:
        loss, prototypes = F.cross_entropy(outputs.logits, batch.labels), outputs.prototypes
        if not (old_count := self.old_column_count):
            return loss
        assert prototypes is not None
        if prototypes.requires_grad and old_count < len(prototypes):
            prototypes.register_hook(
                lambda gradient: F.pad(gradient[old_count:], (0, 0, old_count, 0))
            )
        options, teacher_embedding = (
            self.options,
            self.compute_teacher_outputs(batch.images, model).embedding,
        )
        weight = options.less_forget * math.sqrt(old_count / max(1, len(prototypes) - old_count))
        loss = loss + weight * compute_less_forget_loss(outputs.embedding, teacher_embedding)
        similarity = cosines(outputs.embedding, prototypes)
        return loss + compute_margin_ranking_loss(
            similarity, batch.labels, old_count, options.rivals, options.margin
        )

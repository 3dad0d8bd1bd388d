"""Implements decoupled gradient reweighting (He and Zhu, CVPR 2024)."""

import math
from collections.abc import Sequence

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore import Batch, Example, Features, Loss, Model, Outputs, Task, option
from cilcore.numerics import with_rows
from cilcore_replay.teacher import DistillationLoss

EPSILON = 1e-12


def compute_class_factors(gradient_norms: Tensor, old_count: int, attenuation: float) -> Tensor:
    """Return the [C] weights of the per-class gradients.

    Args:
        gradient_norms: [C] gradient norms, accumulated over the current task.
        old_count: The number of old classes, which come first.
        attenuation: An additional factor on the new classes' ratio.
    """
    groups = [
        group.clamp(min=EPSILON) for group in gradient_norms.tensor_split([old_count]) if len(group)
    ]
    group_factors = [group.min() / group for group in groups]
    if len(groups) == 1:
        return group_factors[0]
    ratio = groups[1].mean() / groups[0].mean()
    return torch.cat(
        [
            group_factors[0] * ratio.clamp(max=1),
            group_factors[1] * (ratio * attenuation).clamp(max=1),
        ]
    )


def compute_distillation_loss(
    logits: Tensor, teacher_logits: Tensor, lost_counts: Tensor, temperature: float
) -> Tensor:
    """Return the distribution-aware knowledge distillation loss.

    Args:
        logits: [B, C_old] student logits.
        teacher_logits: [B, C_old].
        lost_counts: [C_old] training samples of each class that are not in the buffer. A class
            with a larger count is distilled more strongly.
        temperature: The softmax temperature.
    """
    fractions = (lost_counts + 1e-3) / (lost_counts + 1e-3).sum()
    normalized_entropy = (
        torch.special.entr(fractions).sum() / math.log(len(lost_counts))
        if len(lost_counts) > 1
        else 1
    )
    calibrated = torch.lerp(teacher_logits, logits, F.normalize(lost_counts, dim=0))
    targets = (teacher_logits / temperature).softmax(dim=1)
    standard_loss, aware_loss = (
        F.cross_entropy(z / temperature, targets) for z in (logits, calibrated)
    )
    loss: Tensor = temperature**2 * (
        normalized_entropy * standard_loss + (1 - normalized_entropy) * aware_loss
    )
    return loss


def compute_balance_factor(distillation_norm: Tensor, target_norm: Tensor) -> Tensor:
    """Return the scalar that rescales the distillation gradient to the norm `target_norm`."""
    # While the model still equals its teacher, the distillation gradient is only rounding error.
    is_significant = distillation_norm > 1e-4 * target_norm
    return torch.where(is_significant, target_norm / distillation_norm.clamp(min=EPSILON), 1)


class Dgr(DistillationLoss):
    """Prior-adjusted cross-entropy and distillation, with the head's gradients reweighted.

    The backbone gets the unmodified gradient. In the head, classes with a larger accumulated
    gradient get a smaller weight, and the distillation gradient is rescaled to the norm of the
    reweighted cross-entropy gradient.
    """

    @attrs.frozen(kw_only=True)
    class Options(Loss.Options):
        attenuation: float = option(
            1.0, "γ, which attenuates new-class gradients as old data grows.", minimum=0
        )
        temperature: float = option(2.0, "Softmax temperature of the distillation.", minimum=0.01)
        distillation: float = option(
            0.7, "Distillation weight, multiplied by √(old / new samples).", minimum=0
        )

    options: Options
    seen: Tensor
    """[C] sample counts over all previous tasks."""
    shown: Tensor
    """[C] sample counts in the current task and the replay buffer."""
    pulls: Tensor
    """[C] norms of the head's per-class gradients, accumulated over the current task."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        for name in ("seen", "shown", "pulls"):
            self.register_buffer(name, torch.zeros(0))

    def begin_task(self, task: Task[Example], model: Model) -> None:
        super().begin_task(task, model)
        self.shown = self._count_samples([*task.items, *task.memory], model)
        self.seen, self.pulls = with_rows(self.seen, len(self.shown)), torch.zeros_like(self.shown)
        self._old_fraction = self.seen.sum().item() / (self.seen.sum().item() + len(task.items))
        lost_counts = self.seen - self._count_samples(task.memory, model)
        self._lost_counts = lost_counts[: self.old_column_count].clamp(min=0)

    def remember(self, task: Task[Example], model: Model) -> None:
        counts = self._count_samples(task.items, model)
        self.seen = with_rows(self.seen, len(counts)) + counts

    def forward(self, batch: Batch, outputs: Outputs, model: Model) -> Tensor:
        logits, inputs = outputs.logits, outputs.embedding.detach()
        old_count, old_fraction = self.old_column_count, self._old_fraction
        log_prior = F.pad(self.shown, (0, logits.shape[1] - len(self.shown))).clamp(min=1).log()
        loss = F.cross_entropy(logits + log_prior, batch.labels)
        (logit_gradient,) = torch.autograd.grad(loss, logits, retain_graph=True)
        norms = (logit_gradient.T @ inputs).norm(dim=1)[: len(self.pulls)]
        self.pulls += norms
        attenuation = math.exp(-self.options.attenuation * old_fraction)
        factors = compute_class_factors(self.pulls, old_count, attenuation)
        correction = logit_gradient * F.pad(factors - 1, (0, logits.shape[1] - len(factors)))
        if old_count:
            teacher_logits = self.compute_teacher_outputs(batch.images, model).logits[:, :old_count]
            weight = self.options.distillation * math.sqrt(old_fraction / (1 - old_fraction))
            distillation_loss = compute_distillation_loss(
                logits[:, :old_count], teacher_logits, self._lost_counts, self.options.temperature
            )
            (distillation_gradient,) = torch.autograd.grad(
                weight * distillation_loss, logits, retain_graph=True
            )
            balance = compute_balance_factor(
                (distillation_gradient.T @ inputs).norm(), (factors * norms).norm()
            )
            loss, correction = (
                loss + weight * distillation_loss,
                correction + (balance - 1) * distillation_gradient,
            )
        # The added term is zero, but its gradient applies the correction to the head only.
        assert model.head
        head_logits: Tensor = model.head(Features(outputs.features.pooled.detach())).logits
        return loss + (correction * (head_logits - head_logits.detach())).sum()

    def _count_samples(self, examples: Sequence[Example], model: Model) -> Tensor:
        """Return the [C] number of examples for each logit column."""
        counts = model.labels(examples).bincount(minlength=len(model.classes))
        return counts.repeat_interleave(model.forms).to(self.seen)

"""Implements Forward Compatible Training (Zhou et al., CVPR 2022)."""

from typing import ClassVar

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilcore import Batch, Example, InputError, Loss, Model, Outputs, Task, option, sent
from cilcore.errors import format_suggestion
from cilcore.numerics import cosines
from cilcore_few_shot.means import MeansHead, sample_prototypes


class FactHead(MeansHead):
    """Blends direct cosines to the class means with similarities via the virtual prototypes."""

    @attrs.frozen(kw_only=True)
    class Options(MeansHead.Options):
        virtual: int = option(
            6,
            "V, the number of virtual prototypes. The paper uses one per future class.",
            minimum=1,
        )
        blend: float = option(
            0.1, "η, the weight of the virtual-prototype prediction.", minimum=0, maximum=1
        )

    provides = MeansHead.provides | {"virtual-prototypes"}
    options: Options

    def __init__(self, options: Options, width: int, aligned: bool) -> None:
        super().__init__(options, width, aligned)
        self.virtual = nn.Parameter(sample_prototypes(options.virtual, width))

    def compute_inference_logits(self, pooled: Tensor) -> Tensor:
        means, options = self.moments.means, self.options
        indirect = cosines(pooled, self.virtual) @ cosines(self.virtual, means)
        direct = options.scale * cosines(pooled, means)
        return torch.lerp(direct.softmax(dim=1), indirect.softmax(dim=1), options.blend).log()

    def compute_extended_logits(self, pooled: Tensor) -> Tensor:
        """Return [B, C + V] logits for [B, d] features: real classes, then virtual ones."""
        return self.options.scale * cosines(pooled, torch.cat([self.weight, self.virtual]))


def compute_reserve_loss(
    sample_logits: Tensor, labels: Tensor, mixup_logits: Tensor, class_count: int
) -> Tensor:
    """Return L₂ + L₃ + L₄, the terms that reserve embedding space for future classes.

    Args:
        sample_logits: [B, C + V] logits of the samples.
        labels: [B] class indices.
        mixup_logits: [M, C + V] logits of mixups of two different classes.
        class_count: C, the number of real classes.
    """

    def mask_columns(logits: Tensor, columns: Tensor) -> Tensor:
        return logits.scatter(1, columns[:, None], -1e9)

    loss = F.cross_entropy(
        mask_columns(sample_logits, labels),
        class_count + sample_logits[:, class_count:].argmax(dim=1),
    )
    if not len(mixup_logits):
        return loss
    virtual_labels, real_labels = (
        class_count + mixup_logits[:, class_count:].argmax(dim=1),
        mixup_logits[:, :class_count].argmax(dim=1),
    )
    return (
        loss
        + F.cross_entropy(mixup_logits, virtual_labels)
        + F.cross_entropy(mask_columns(mixup_logits, virtual_labels), real_labels)
    )


class Fact(Loss):
    """Cross-entropy plus γ (L₂ + L₃ + L₄), the forward-compatibility terms."""

    @attrs.frozen(kw_only=True)
    class Options(Loss.Options):
        reserve: float = option(0.01, "γ, the weight of L₂ + L₃ + L₄.", minimum=0)
        alpha: float = option(0.5, "Mixup coefficients follow Beta(alpha, alpha).", minimum=1e-3)
        mix_after: str = option(
            "", "Backbone layer for manifold mixup. Default: mix the input images."
        )

    needs: ClassVar = {"virtual-prototypes": "head"}
    options: Options

    def begin_task(self, task: Task[Example], model: Model) -> None:
        names, layer = dict(model.backbone.named_modules()), self.options.mix_after
        if layer not in names:
            raise InputError(
                f"loss.mix_after: the backbone has no layer {layer!r}; "
                f"{format_suggestion(layer, names)}"
            )

    def forward(self, batch: Batch, outputs: Outputs, model: Model) -> Tensor:
        assert isinstance(model.head, FactHead)
        permutation = sent(torch.randperm(len(batch.labels)), batch.labels.device)
        coefficient = (
            torch.distributions.Beta(self.options.alpha, self.options.alpha).sample().item()
        )

        def apply_mixup(maps: Tensor) -> Tensor:
            return torch.lerp(maps[permutation], maps, coefficient)

        if name := self.options.mix_after:
            layer = model.backbone.get_submodule(name)
            with layer.register_forward_hook(lambda _layer, _inputs, maps: apply_mixup(maps)):
                # No micro-batching: both samples of a pair must be in the same forward pass.
                mixed = model.features(batch.images).pooled
        else:
            mixed = model(apply_mixup(batch.images)).features.pooled
        class_count, sample_logits = (
            len(model.head.weight),
            model.head.compute_extended_logits(outputs.features.pooled),
        )
        mixup_logits = model.head.compute_extended_logits(
            mixed[batch.labels != batch.labels[permutation]]
        )
        reserve_loss = compute_reserve_loss(sample_logits, batch.labels, mixup_logits, class_count)
        return (
            F.cross_entropy(sample_logits[:, :class_count], batch.labels)
            + self.options.reserve * reserve_loss
        )

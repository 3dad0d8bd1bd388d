"""Implements SoftTriple (Qian et al., ICCV 2019), the head and loss that DML-PDI trains with."""

from typing import ClassVar

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilcore import Batch, Features, Head, Loss, Model, Outputs, option
from cilcore.numerics import grown


def compute_relaxed_similarity(features: Tensor, centers: Tensor, temperature: float) -> Tensor:
    """Return S [B, C]: the softmax-weighted mean of the cosines to each class's centers.

    Args:
        features: [B, d].
        centers: [C, K, d].
        temperature: γ, the temperature of the softmax over the K centers.
    """
    features, centers = F.normalize(features, dim=1), F.normalize(centers, dim=2)
    similarities = torch.einsum("bd,ckd->bck", features, centers)
    weights = (similarities / temperature).softmax(dim=2)
    return (weights * similarities).sum(dim=2)


def compute_center_regularizer(centers: Tensor) -> Tensor:
    """Return half the mean distance between a class's normalized centers, for [C, K, d] centers."""
    centers = F.normalize(centers, dim=2)
    class_count, center_count, _ = centers.shape
    distances = (2 + 1e-5 - 2 * centers @ centers.mT).sqrt().triu(1)
    return distances.sum() / (class_count * max(1, center_count * (center_count - 1)))


class SoftTripleHead(Head):
    """Scores each class by the relaxed similarity to its K learned centers, `centres` [C, K, d]."""

    @attrs.frozen(kw_only=True)
    class Options(Head.Options):
        centres: int = option(10, "The number of centers K per class.", minimum=1, maximum=1000)
        softness: float = option(
            0.1, "The temperature γ of the softmax over centers.", minimum=1e-3
        )

    provides = frozenset({"centres"})
    options: Options

    def __init__(self, options: Options, width: int, aligned: bool) -> None:
        super().__init__(options, width, aligned)
        self.centres = nn.Parameter(torch.empty(0, options.centres, width))

    def grow(self, classes: int) -> None:
        initial_centers = F.normalize(torch.randn(classes, *self.centres.shape[1:]), dim=2)
        self.centres = grown(self.centres, initial_centers)

    def forward(self, features: Features) -> Outputs:
        logits = compute_relaxed_similarity(features.pooled, self.centres, self.options.softness)
        return Outputs(features, logits, features.pooled)


class SoftTriple(Loss):
    """Cross-entropy with a margin on the true class, plus a regularizer that merges centers."""

    @attrs.frozen(kw_only=True)
    class Options(Loss.Options):
        scale: float = option(20.0, "The logit scale λ.", minimum=0)
        margin: float = option(0.01, "The margin δ on the true class's similarity.", minimum=0)
        merging: float = option(0.2, "The weight τ of the center regularizer.", minimum=0)

    needs: ClassVar = {"centres": "head"}
    options: Options

    def forward(self, batch: Batch, outputs: Outputs, model: Model) -> Tensor:
        """Return CE(λ (S - δ Y), Y) + τ · regularizer, for similarities S and one-hot Y [B, C]."""
        options, logits = self.options, outputs.logits
        margins = options.margin * F.one_hot(batch.labels, logits.shape[1])
        regularizer = compute_center_regularizer(model.get_parameter("head.centres"))
        loss = F.cross_entropy(options.scale * (logits - margins), batch.labels)
        return loss + options.merging * regularizer

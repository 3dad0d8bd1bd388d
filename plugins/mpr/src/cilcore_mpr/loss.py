"""Implements memory-prioritized regression: equations 7 to 9 of the AGA paper."""

from typing import ClassVar

import attrs
import torch
from torch import Tensor

from cilcore import Batch, Loss, Model, Outputs, option
from cilcore.numerics import cosine_to_prototype


def mpr(cosines: Tensor, from_memory: Tensor, margin: float, memory_weight: float) -> Tensor:
    """Return the scalar MPR loss (equation 9). A term with no samples is zero.

    Args:
        cosines: [B] cosines between each embedding and its class prototype.
        from_memory: [B] mask, true for exemplars.
        margin: δ, which is added to the exemplars' target of 1.
        memory_weight: γ, the weight of the exemplars' term. New samples have 1 - γ.
    """
    new_loss = _compute_masked_mean((cosines - 1).square() / 2, ~from_memory)
    memory_loss = _compute_masked_mean((cosines - (1 + margin)).square() / 2, from_memory)
    return memory_weight * memory_loss + (1 - memory_weight) * new_loss


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


class Mpr(Loss):
    """Regresses the cosine to the class's prototype: on 1 for new samples, 1 + δ for exemplars.

    The two terms are averaged separately, so that their weights do not depend on the sample counts.
    """

    @attrs.frozen(kw_only=True)
    class Options(Loss.Options):
        margin: float = option(
            0.1, "The margin δ, added to the exemplars' target cosine.", minimum=0
        )
        memory_weight: float = option(
            0.5, "The weight γ of the exemplars' term.", minimum=0, maximum=1
        )

    needs: ClassVar = {"prototypes": "head"}
    options: Options

    def forward(self, batch: Batch, outputs: Outputs, model: Model) -> Tensor:
        cosines = cosine_to_prototype(outputs, batch.labels)
        return mpr(cosines, batch.from_memory, self.options.margin, self.options.memory_weight)

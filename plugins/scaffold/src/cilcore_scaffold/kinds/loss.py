"""Defines a loss, which training minimizes."""

import attrs
import torch.nn.functional as F
from torch import Tensor

from cilcore import Batch, Loss, Model, Outputs, option


class TemplateComponent(Loss):
    """Computes cross-entropy, with a separate weight for replayed exemplars."""

    @attrs.frozen(kw_only=True)
    class Options(Loss.Options):
        memory_weight: float = option(2.0, "An exemplar's weight; a new sample's is 1.", minimum=0)

    options: Options

    def forward(self, batch: Batch, outputs: Outputs, model: Model) -> Tensor:
        """Return the scalar loss of [B, C] logits and [B] labels."""
        losses = F.cross_entropy(outputs.logits, batch.labels, reduction="none")
        return losses.where(~batch.from_memory, self.options.memory_weight * losses).mean()

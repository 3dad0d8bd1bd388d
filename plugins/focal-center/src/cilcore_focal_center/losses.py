"""Implements the focal and center losses. Equation numbers are those of the DILHyFS paper."""

import attrs
import torch.nn.functional as F
from torch import Tensor

from cilcore import Batch, Loss, Model, Outputs, option


class Focal(Loss):
    """Focal loss: cross-entropy that down-weights well-classified samples."""

    @attrs.frozen(kw_only=True)
    class Options(Loss.Options):
        focus: float = option(0.5, "The focusing parameter γ. 0 gives cross-entropy.", minimum=0)

    options: Options

    def forward(self, batch: Batch, outputs: Outputs, model: Model) -> Tensor:
        """Return the batch mean of -(1 - p)^γ · log p (equation 3).

        p [B] is the softmax probability of the true class, under logits [B, C].
        """
        cross_entropy = F.cross_entropy(outputs.logits, batch.labels, reduction="none")
        # No gradient flows through the weight: for γ < 1 it would be infinite at p = 1.
        error_probability = 1 - (-cross_entropy.detach()).exp()
        return (error_probability.pow(self.options.focus) * cross_entropy).mean()


class Center(Loss):
    """Center loss, whose centers are the batch's class means rather than learned parameters."""

    reaches = frozenset({"backbone"})

    def forward(self, batch: Batch, outputs: Outputs, model: Model) -> Tensor:
        """Return the batch mean of ½ ‖f - c‖² (equation 4).

        f [B, d] holds the features, and c [B, d] the batch's mean feature of each sample's class.
        """
        features = outputs.features.pooled
        is_same_class = (batch.labels[:, None] == batch.labels).to(features.dtype)
        centers = is_same_class @ features / is_same_class.sum(dim=1, keepdim=True)
        return (features - centers).square().sum(dim=1).mean() / 2

"""Implements the loss of iCaRL (Rebuffi et al., CVPR 2017)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore import Batch, Model, Outputs
from cilcore_replay.teacher import DistillationLoss


class Icarl(DistillationLoss):
    """Binary cross-entropy, summed over classes. An old class's target is the teacher's sigmoid.

    A new sample of an old class, a case that the paper does not cover, keeps its one-hot target.
    """

    def forward(self, batch: Batch, outputs: Outputs, model: Model) -> Tensor:
        targets = F.one_hot(batch.labels, outputs.logits.shape[1]).float()
        if old_count := self.old_column_count:
            soft_targets = (
                self.compute_teacher_outputs(batch.images, model).logits[:, :old_count].sigmoid()
            )
            keeps_label = (batch.labels < old_count) & ~batch.from_memory
            targets[:, :old_count] = torch.where(
                keeps_label[:, None], targets[:, :old_count], soft_targets
            )
        losses = F.binary_cross_entropy_with_logits(outputs.logits, targets, reduction="none")
        return losses.sum(dim=1).mean()

"""Implements masked cross-entropy, so that exemplar-free training does not suppress old classes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore import Batch, Example, Loss, Model, Outputs, Task


class TaskCrossEntropy(Loss):
    """Softmax cross-entropy over only the classes that occur in the task or its memory.

    Without memory, a single-class task has one unmasked logit, so its gradient is zero.
    """

    def begin_task(self, task: Task[Example], model: Model) -> None:
        labels = model.labels([*task.items, *task.memory])
        is_absent = labels.bincount(minlength=len(model.classes)) == 0
        self._is_absent = is_absent.repeat_interleave(model.forms).to(model.device)

    def forward(self, batch: Batch, outputs: Outputs, model: Model) -> Tensor:
        """Return the cross-entropy of [B, C] logits, with the absent classes masked to -inf."""
        logits = outputs.logits[:, : len(self._is_absent)]
        return F.cross_entropy(logits.masked_fill(self._is_absent, -torch.inf), batch.labels)

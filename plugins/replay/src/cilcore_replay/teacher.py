"""Defines the base class of the knowledge distillation losses."""

import torch
from torch import Tensor

from cilcore import Example, Loss, Model, Outputs, Task


class DistillationLoss(Loss):
    """Uses the model from before the current task as the teacher."""

    needs_previous_model = True
    old_column_count = 0
    """The number of logit columns that the teacher was trained on; 0 in the base task."""

    def begin_task(self, task: Task[Example], model: Model) -> None:
        self.old_column_count = model.forms * (len(model.classes) - len(model.tasks[-1]))

    @torch.no_grad()
    def compute_teacher_outputs(self, images: Tensor, model: Model) -> Outputs:
        """Return the teacher's outputs for [B, 3, S, S] images, in `model`'s training precision."""
        teacher = self.previous_model
        assert teacher is not None, "the base task has no teacher"
        outputs: Outputs = teacher(images, model.forward_config.for_teacher())
        return outputs

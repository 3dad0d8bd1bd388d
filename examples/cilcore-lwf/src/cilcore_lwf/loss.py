"""Defines the Learning without Forgetting loss."""

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore import Batch, Loss, Model, Outputs, option


class Lwf(Loss):
    """Adds knowledge distillation of the old classes' logits to the cross-entropy loss."""

    @attrs.frozen(kw_only=True)
    class Options(Loss.Options):
        distillation: float = option(1.0, "The weight of the distillation term.", minimum=0)
        temperature: float = option(
            2.0, "The softmax temperature of teacher and student.", minimum=0.01
        )

    needs_previous_model = True
    options: Options

    def forward(self, batch: Batch, outputs: Outputs, model: Model) -> Tensor:
        loss = F.cross_entropy(outputs.logits, batch.labels)
        if (teacher := self.previous_model) is None:
            return loss
        # A view with virtual classes gives each class `forms` columns.
        column_count, temperature = teacher.forms * len(teacher.classes), self.options.temperature
        with torch.no_grad():
            targets = (teacher(batch.images).logits[:, :column_count] / temperature).softmax(dim=1)
        distillation_loss = F.cross_entropy(outputs.logits[:, :column_count] / temperature, targets)
        return loss + self.options.distillation * distillation_loss

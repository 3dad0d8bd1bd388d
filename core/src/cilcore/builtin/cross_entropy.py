"""Implements the softmax cross-entropy loss."""

import attrs
import torch.nn.functional as F
from torch import Tensor

from cilcore import Batch, Loss, Model, Outputs, option


class CrossEntropy(Loss):
    """Softmax cross-entropy over all the classes seen so far."""

    @attrs.frozen(kw_only=True)
    class Options(Loss.Options):
        smoothing: float = option(0.0, "Label smoothing.", minimum=0, maximum=1)

    options: Options

    def forward(self, batch: Batch, outputs: Outputs, model: Model) -> Tensor:
        return F.cross_entropy(outputs.logits, batch.labels, label_smoothing=self.options.smoothing)

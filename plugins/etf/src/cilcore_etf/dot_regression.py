"""Implements the dot-regression loss of neural-collapse training."""

from typing import ClassVar

from torch import Tensor

from cilcore import Batch, Loss, Model, Outputs
from cilcore.numerics import cosine_to_prototype


class DotRegression(Loss):
    """Dot regression of each embedding on its class prototype (AGA, equation 7)."""

    needs: ClassVar = {"prototypes": "head"}

    def forward(self, batch: Batch, outputs: Outputs, model: Model) -> Tensor:
        """Return the batch mean of ½ (cos(z, w) - 1)², for z [B, d] and prototypes w [C, d]."""
        return (cosine_to_prototype(outputs, batch.labels) - 1).square().mean() / 2

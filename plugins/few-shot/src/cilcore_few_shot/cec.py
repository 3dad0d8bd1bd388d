"""Implements Continually Evolved Classifiers (Zhang et al., CVPR 2021)."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilcore import Batch, Loss, Model, Outputs
from cilcore_few_shot.means import MeansHead


class Attention(nn.Module):
    """Single-head self-attention with a residual connection and a LayerNorm."""

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        self.qkv, self.out = (
            nn.Linear(feature_dim, 3 * feature_dim, bias=False),
            nn.Linear(feature_dim, feature_dim),
        )
        nn.init.normal_(self.qkv.weight, std=feature_dim**-0.5)
        nn.init.xavier_normal_(self.out.weight)
        self.norm = nn.LayerNorm(feature_dim)

    def forward(self, nodes: Tensor) -> Tensor:
        """Return LayerNorm(X + softmax(Q Kᵀ / √d) V Wₒ), [B, N, d], for `nodes` X, [B, N, d]."""
        queries, keys, values = self.qkv(nodes).chunk(3, dim=2)
        attention_weights = (queries @ keys.mT / nodes.shape[2] ** 0.5).softmax(dim=2)
        adapted: Tensor = self.norm(nodes + self.out(attention_weights @ values))
        return adapted


class CecHead(MeansHead):
    """Adapts the class means and the query by self-attention, and compares them by cosine."""

    provides = MeansHead.provides | {"attention"}

    def __init__(self, options: MeansHead.Options, width: int, aligned: bool) -> None:
        super().__init__(options, width, aligned)
        self.attention = Attention(width)

    def compute_inference_logits(self, pooled: Tensor) -> Tensor:
        return self.compute_adapted_logits(pooled, self.moments.means)

    def compute_adapted_logits(self, queries: Tensor, prototypes: Tensor) -> Tensor:
        """Return [B, C] logits for [B, d] `queries`, adapted with [C, d] `prototypes`."""
        nodes = torch.cat([prototypes.expand(queries.shape[0], -1, -1), queries[:, None]], dim=1)
        adapted = F.normalize(self.attention(nodes), dim=2)
        return self.options.scale * (adapted[:, :-1] * adapted[:, -1:]).sum(dim=2)


class PseudoIncremental(Loss):
    """Treats each batch as a one-shot episode, with rotated classes as pseudo-new classes.

    The first sample of a class is its support sample (prototype), and the others are queries.
    """

    needs: ClassVar = {"attention": "head"}

    def forward(self, batch: Batch, outputs: Outputs, model: Model) -> Tensor:
        assert isinstance(model.head, CecHead)
        classes, labels = batch.labels.unique(return_inverse=True)
        quarter_turns = torch.randint(1, 4, (len(classes),))[labels.cpu()].tolist()
        rotated = [
            image.rot90(k, (1, 2)) for image, k in zip(batch.images, quarter_turns, strict=True)
        ]
        pooled = torch.cat([outputs.features.pooled, model(torch.stack(rotated)).features.pooled])
        labels = torch.cat([labels, labels + len(classes)])
        support_indices = F.one_hot(labels).argmax(dim=0)
        logits = model.head.compute_adapted_logits(pooled, pooled[support_indices])
        query_labels = labels.index_fill(0, support_indices, -1)
        loss_sum = F.cross_entropy(logits, query_labels, ignore_index=-1, reduction="sum")
        return loss_sum / max(1, len(labels) - len(support_indices))

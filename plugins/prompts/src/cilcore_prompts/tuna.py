"""Implements the adapters of TUNA (Wang, Zhou and Ye, ICCV 2025)."""

import copy
import math
from collections.abc import Mapping
from typing import ClassVar

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilcore import Features, option
from cilcore_prompts.frozen import FrozenVit

ADAPTER_SCALE = 0.1
ADAPTER_DROPOUT = 0.1


def merge_adapter_weights(weights: Tensor) -> Tensor:
    """Merge the task adapters' weights [T, ...] into those of one adapter, [...].

    Each entry is the value of largest magnitude among those that have the sign of the sum.
    """
    signs = weights.sum(dim=0).sign()
    return signs * (weights * signs).amax(dim=0)


def compute_orthogonality_penalty(current: Tensor, previous: Tensor) -> Tensor:
    """Return |mean(U Vᵀ)|, averaged over blocks, after L2-normalizing the rows of U and V.

    Args:
        current: U [blocks, d, rank], the up-projection of the current task's adapter.
        previous: V [blocks, d, rank], that of an earlier task's adapter.
    """
    current_mean, previous_mean = (
        F.normalize(weight, dim=2).mean(dim=1) for weight in (current, previous)
    )
    return (current_mean * previous_mean).sum(dim=1).abs().mean()


def apply_adapter(tokens: Tensor, weights: Mapping[str, Tensor], training: bool) -> Tensor:
    """Return the bottleneck branch s · up(dropout(ReLU(down(x)))) [B, N, d] of one block.

    Args:
        tokens: x [B, N, d].
        weights: `down` [rank, d], `down_bias` [rank], `up` [d, rank] and `up_bias` [d].
        training: Whether to apply dropout.
    """
    hidden = F.linear(tokens, weights["down"], weights["down_bias"]).relu()
    hidden = F.dropout(hidden, ADAPTER_DROPOUT, training)
    return ADAPTER_SCALE * F.linear(hidden, weights["up"], weights["up_bias"])


class TunaBackbone(FrozenVit):
    """Trains one adapter per task, parallel to every MLP and initialized from the previous task's.

    In training, the features are the current adapter's, [B, d]. In inference after T > 1 tasks,
    they concatenate those of each task adapter and then of the merged adapter: [B, (T + 1) · d].
    """

    @attrs.frozen(kw_only=True)
    class Options(FrozenVit.Options):
        rank: int = option(16, "The adapters' bottleneck dimension.", minimum=1, maximum=4096)
        orthogonality: float = option(
            1e-3, "The orthogonality penalty's weight, multiplied by exp(-task number).", minimum=0
        )

    provides = frozenset({"features-by-adapter", "growing-width"})
    needs: ClassVar = {"scores-by-adapter": "head"}
    options: Options

    def __init__(self, options: Options, image_size: int) -> None:
        super().__init__(options, image_size)
        self.adapters = nn.ModuleList()
        self._feature_dim = self.width

    def grow(self, tasks: int) -> None:
        block_count, rank = len(self.network.blocks), self.options.rank
        feature_dim = self._feature_dim
        initial_weights = {
            "down": (2 * torch.rand(block_count, rank, feature_dim) - 1) / math.sqrt(feature_dim),
            "down_bias": torch.zeros(block_count, rank),
            "up": torch.zeros(block_count, feature_dim, rank),
            "up_bias": torch.zeros(block_count, feature_dim),
        }
        self.adapters.append(
            copy.deepcopy(self.adapters[-1]) if tasks > 1 else nn.ParameterDict(initial_weights)
        )
        self.width = feature_dim * (tasks + (tasks > 1))

    def forward(self, images: Tensor) -> Features:
        tokens = self.embed_patches(images)
        adapters: list[Mapping[str, Tensor]] = [
            dict(adapter.named_parameters()) for adapter in self.adapters
        ]
        *previous, current = adapters
        if self.training:
            penalties = [
                compute_orthogonality_penalty(current["up"], adapter["up"].detach())
                for adapter in previous
            ]
            weight = self.options.orthogonality * math.exp(-len(adapters))
            penalty = weight * torch.stack(penalties).sum() if penalties else None
            return Features(self._extract_features(tokens, current), penalty=penalty)
        if previous:
            merged_adapter = {
                name: merge_adapter_weights(torch.stack([adapter[name] for adapter in adapters]))
                for name in current
            }
            adapters.append(merged_adapter)
        adapter_features = [self._extract_features(tokens, adapter) for adapter in adapters]
        return Features(torch.cat(adapter_features, dim=1))

    def _extract_features(self, tokens: Tensor, adapter: Mapping[str, Tensor]) -> Tensor:
        """Run all blocks with `adapter`, and pool: [B, N, d] to [B, d]."""
        for index, block in enumerate(self.network.blocks):
            block_weights = {name: weight[index] for name, weight in adapter.items()}
            tokens = tokens + block.ls1(block.attn(block.norm1(tokens)))
            adapter_output = apply_adapter(tokens, block_weights, self.training)
            tokens = tokens + block.ls2(block.mlp(block.norm2(tokens))) + adapter_output
        return self.pool_tokens(tokens)

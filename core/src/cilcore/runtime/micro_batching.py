"""Splits a training batch for the backbone: into shards across ranks, or into micro-batches.

The features are concatenated before the head. Every loss therefore sees the whole batch, and its
gradient equals that of a single pass, whatever reductions it applies.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cilcore.randomness import seeded_apart
from cilcore.runtime import distributed
from cilcore.structures import Features

ForwardFunction = Callable[[Tensor], Features]
MIN_CHUNK_SIZE = 2
"""One sample has no variance for BatchNorm."""


def forward_in_micro_batches(
    backbone: ForwardFunction, micro_batch_size: int, images: Tensor
) -> Features:
    """Run `backbone` on `micro_batch_size` images at a time, or on all of them if that is 0.

    Gradient checkpointing recomputes the activations of all but the last micro-batch.
    """
    if not micro_batch_size:
        return backbone(images)
    chunk_count = min(math.ceil(len(images) / micro_batch_size), len(images) // MIN_CHUNK_SIZE)
    if chunk_count < 2:
        return backbone(images)
    *leading_chunks, last_chunk = chunks = images.tensor_split(chunk_count)
    outputs = [checkpoint(backbone, chunk, use_reentrant=False) for chunk in leading_chunks]
    return _merge_features([*outputs, backbone(last_chunk)], chunks, torch.cat)


def forward_across_ranks(backbone: ForwardFunction, images: Tensor) -> Features:
    """Run `backbone` on one shard per rank. A batch too small to shard runs whole on each."""
    rank, world_size = distributed.get_process_group()
    if world_size == 1 or len(images) < MIN_CHUNK_SIZE * world_size:
        return backbone(images)
    shards = images.tensor_split(world_size)
    # Dropout draws more numbers for a larger shard, which would desynchronize the ranks' RNGs.
    with seeded_apart(rank, images.device):
        local_features = backbone(shards[rank])

    def gather_shards(tensors: list[Tensor]) -> Tensor:
        (local_tensor,) = tensors
        full_batch = local_tensor.new_zeros(len(images), *local_tensor.shape[1:])
        full_batch.tensor_split(world_size)[rank].copy_(local_tensor.detach())
        gathered = list(distributed.all_reduce_sum(full_batch).tensor_split(world_size))
        # This adds zero, with `world_size` times the gradient, as DDP averages over the ranks.
        gathered[rank] = gathered[rank] + world_size * (local_tensor - local_tensor.detach())
        return torch.cat(gathered)

    return _merge_features([local_features], [shards[rank]], gather_shards)


def _merge_features(
    outputs: Sequence[Features],
    chunks: Sequence[Tensor],
    concatenate: Callable[[list[Tensor]], Tensor],
) -> Features:
    penalties = [
        output.penalty.expand(len(chunk))
        for output, chunk in zip(outputs, chunks, strict=True)
        if output.penalty is not None
    ]
    pooled = concatenate([output.pooled for output in outputs])
    return Features(
        pooled,
        _LazyStages(outputs, concatenate),
        concatenate(penalties).mean() if penalties else None,
    )


class _LazyStages(Sequence[Tensor]):
    """Concatenates the feature maps, which are large, only when a head or a loss reads them."""

    def __init__(
        self, outputs: Sequence[Features], concatenate: Callable[[list[Tensor]], Tensor]
    ) -> None:
        self._outputs, self._concatenate = outputs, concatenate

    def __len__(self) -> int:
        return len(self._outputs[0].stages)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[stage] for stage in range(len(self))[index]]
        return self._concatenate([output.stages[index] for output in self._outputs])

"""Computes the backbone's features of examples, in batches that are sharded over the ranks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from cilcore import pictures
from cilcore.components.interfaces import Backbone
from cilcore.engine.feature_cache import FeatureCache
from cilcore.runtime import distributed
from cilcore.runtime.devices import ConvolutionLinearMode
from cilcore.structures import Example

PIXELS_PER_BATCH = 64 * 96 * 96
"""The size of an inference batch. On a CPU, larger ones exceed the cache and are slower."""


class FeatureExtractor:
    """Runs a backbone for inference, and owns any cache of the resulting features."""

    def __init__(self, *, use_cache: bool = False) -> None:
        self._cache = FeatureCache() if use_cache else None

    def __deepcopy__(self, _memo: Any) -> Self:
        # Copies of a model share one cache, which detects a change of backbone by itself.
        return self

    @property
    def has_cross_run_hits(self) -> bool:
        """Whether this run has reused an earlier run's features, which lowers its timings."""
        return self._cache is not None and self._cache.has_cross_run_hits

    def begin_run(self) -> None:
        """Mark all cached features as those of earlier runs."""
        if self._cache is not None:
            self._cache.begin_run()

    def extract_features(
        self,
        backbone: Backbone,
        examples: Sequence[Example],
        *,
        device: torch.device,
        report_progress: Callable[[int, int], object],
        augment: Callable[[Tensor], Tensor] | None,
        is_training: bool,
    ) -> Tensor:
        """Return the [N, d] pooled features of `examples`, in float32.

        Args:
            backbone: The network to run.
            examples: The N examples.
            device: The device of `backbone`.
            report_progress: Receives the finished and the total number of examples.
            augment: Transforms each batch of images. Its features are not cached.
            is_training: Whether the model is in training mode, which also bypasses the cache.
        """
        if not examples:
            return torch.zeros(0, backbone.width, device=device)
        batch_size = _choose_batch_size(examples[0], device)
        compute = functools.partial(
            _compute_features,
            backbone,
            batch_size=min(batch_size, len(examples)),
            device=device,
            report_progress=report_progress,
            augment=augment,
        )
        if self._cache is None or augment or is_training or len(examples) < batch_size:
            return compute(examples)
        return self._cache.get_or_compute(backbone, examples, compute)


def _choose_batch_size(example: Example, device: torch.device) -> int:
    pixel_budget = PIXELS_PER_BATCH * (1 if device.type == "cpu" else 16)
    return max(1, pixel_budget // max(example.image[0].numel(), 32 * 32))


@torch.no_grad()
def _compute_features(
    backbone: Backbone,
    examples: Sequence[Example],
    *,
    batch_size: int,
    device: torch.device,
    report_progress: Callable[[int, int], object],
    augment: Callable[[Tensor], Tensor] | None,
) -> Tensor:
    """Return [N, d] features. The batches are distributed round-robin over the ranks."""
    pooled = torch.zeros(len(examples), backbone.width, device=device)
    starts = range(0, len(examples), batch_size)
    local_starts = distributed.get_rank_shard(starts)
    # Every rank augments every batch, so that all draw the same random numbers.
    for start in starts if augment else local_starts:
        report_progress(start, len(examples))
        batch = [example.image for example in examples[start : start + batch_size]]
        # Rounding depends on batch size. Padding makes cached features match recomputed ones.
        padding = [] if augment else batch[:1] * (batch_size - len(batch))
        images = pictures.stack(batch + padding, device)
        images = augment(images) if augment else images
        if start in local_starts:
            with ConvolutionLinearMode():
                pooled[start : start + batch_size] = backbone(images).pooled[: len(batch)]
    if examples:
        report_progress(len(examples), len(examples))
    return distributed.all_reduce_sum(pooled)

"""Caches the features of examples for as long as the backbone is unchanged."""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from cilcore.components.interfaces import Backbone
from cilcore.structures import Example

MAX_CACHE_BYTES = 2**30


class FeatureCache:
    """Shares features among all tasks, seeds and recipes that use an identical backbone."""

    def __init__(self) -> None:
        self._backbone_config: object = None
        self._backbone_state: dict[str, Tensor] = {}
        self._features: WeakKeyDictionary[Example, Tensor] = WeakKeyDictionary()
        self._earlier_run_examples: WeakSet[Example] = WeakSet()
        self.has_cross_run_hits = False
        """Whether this run has reused an earlier run's features, which lowers its timings."""

    def begin_run(self) -> None:
        """Mark all cached features as those of earlier runs."""
        self._earlier_run_examples, self.has_cross_run_hits = WeakSet(self._features), False

    def get_or_compute(
        self,
        backbone: Backbone,
        examples: Sequence[Example],
        compute: Callable[[Sequence[Example]], Tensor],
    ) -> Tensor:
        """Return the [N, d] features of `examples`, calling `compute` for the cache misses."""
        self._invalidate_if_changed(backbone)
        self.has_cross_run_hits |= any(
            example in self._earlier_run_examples for example in examples
        )
        misses = [example for example in dict.fromkeys(examples) if example not in self._features]
        pooled = compute(misses)
        computed = dict(zip(misses, pooled, strict=True))
        features = [computed[e] if e in computed else self._features[e] for e in examples]
        cache_bytes = (len(self._features) + len(misses)) * backbone.width * pooled.itemsize
        if cache_bytes <= MAX_CACHE_BYTES:
            self._features.update(computed)
        return torch.stack(features)

    def _invalidate_if_changed(self, backbone: Backbone) -> None:
        config, state = (type(backbone), backbone.options, backbone.width), backbone.state_dict()
        is_same_architecture = (
            config == self._backbone_config and state.keys() == self._backbone_state.keys()
        )
        is_unchanged = is_same_architecture and all(
            torch.equal(state[name], self._backbone_state[name]) for name in state
        )
        if not is_unchanged:
            self._backbone_config = config
            self._backbone_state = {name: tensor.clone() for name, tensor in state.items()}
            self._features.clear()
            self._earlier_run_examples.clear()

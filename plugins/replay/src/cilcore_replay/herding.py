"""Implements the herding exemplar selection of iCaRL (Rebuffi et al., CVPR 2017)."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore import Buffer, Embed, Example
from cilcore.grouping import in_turn


def select_herding_indices(features: Tensor, count: int) -> list[int]:
    """Select rows greedily, so that their running mean is nearest to the mean of all rows.

    Args:
        features: [N, d] features, which are L2-normalized here.
        count: The maximum number of rows to select.

    Returns:
        The row indices, in selection order.
    """
    rows = F.normalize(features.cpu().double(), dim=1)
    mean, squared_norms, selected = rows.mean(dim=0), rows.square().sum(dim=1), []
    residual = torch.zeros_like(mean)
    for _ in range(min(count, len(rows))):
        residual += mean
        selected.append(best := int((squared_norms - 2 * rows @ residual).argmin()))
        residual -= rows[best]
        squared_norms[best] = torch.inf
    return selected


class Herding(Buffer):
    """Keeps a prefix of each class's herding order, with equal quotas where class sizes allow."""

    options: Buffer.Options

    def select(
        self, memory: Sequence[Example], new: Sequence[Example], embed: Embed
    ) -> Sequence[Example]:
        by_class, new_by_class = _group_by_class(memory), _group_by_class(new)
        for label, members in new_by_class.items() if self.options.size else ():
            ranked = self.subsample_class(members, self.options.size, embed)
            by_class[label] = _merge_orders(by_class[label], ranked, len(members))
        return in_turn(by_class.values(), self.options.size)

    def subsample_class(
        self, examples: Sequence[Example], count: int, embed: Embed
    ) -> list[Example]:
        """Return the first `count` examples in herding order."""
        return [examples[index] for index in select_herding_indices(embed(examples), count)]


def _group_by_class(examples: Sequence[Example]) -> defaultdict[str, list[Example]]:
    by_class = defaultdict(list)
    for example in examples:
        by_class[example.label].append(example)
    return by_class


def _merge_orders(old: list[Example], new: list[Example], new_count: int) -> list[Example]:
    """Interleave two herding orders, in the ratio len(old) : `new_count` in every prefix.

    Herding their union instead tends to follow one of the two orders and to drop the other.
    """
    offset = torch.rand(()).item()
    positions = {example: (rank + 0.5) / len(old) for rank, example in enumerate(old)}
    positions |= {example: (rank + offset) / new_count for rank, example in enumerate(new)}
    return sorted(positions, key=positions.__getitem__)

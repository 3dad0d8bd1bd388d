"""Stores the features of a bounded sample of the training data, with its group structure."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cilcore.randomness import derive_seed
from cilcore.structures import Example

TOTAL_SAMPLE_COUNT, MIN_CLASS_QUOTA, MAX_CLASS_QUOTA = 4000, 10, 100
PEERS_PER_SAMPLE = 4
"""A class's budget of peer rows, as a multiple of its quota of reference samples."""


class GroupedRows(NamedTuple):
    """Training samples: [N, d] features, [N] labels and [N] integer group keys."""

    features: Tensor
    labels: Tensor
    groups: Tensor

    def select(self, index: Tensor) -> "GroupedRows":
        """Return the rows that a mask or an index tensor selects."""
        return GroupedRows(*(column[index.to(column.device)] for column in self))

    def concatenate(self, other: "GroupedRows") -> "GroupedRows":
        """Return these rows, followed by those of `other`."""
        return GroupedRows(*(torch.cat(pair) for pair in zip(self, other, strict=True)))


class ReferenceSet(nn.Module):
    """The reference samples of each class, and their peers: the other members of their groups.

    The reference samples are those with the lowest content hash. That is a uniform sample of all
    the data so far, whatever the order and the sizes of the tasks. Peers are stored because a
    solver can hold out a group only if it is given every member.
    """

    features: Tensor
    labels: Tensor
    groups: Tensor
    priorities: Tensor
    is_complete: Tensor
    """[N]: whether all of a reference sample's group is stored."""
    peer_features: Tensor
    peer_labels: Tensor
    peer_groups: Tensor

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        for name in ("features", "peer_features"):
            self.register_buffer(name, torch.zeros(0, feature_dim))
        for name in ("labels", "groups", "priorities", "peer_labels", "peer_groups"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.long))
        self.register_buffer("is_complete", torch.zeros(0, dtype=torch.bool))

    def update_rows(
        self,
        features: Tensor,
        labels: Tensor,
        examples: Sequence[Example] = (),
        *,
        discard_previous: bool,
    ) -> None:
        """Update the stored rows with a task's training samples.

        Args:
            features: [N, d] pooled features.
            labels: [N] class indices.
            examples: The N samples. If omitted, each row is a group of its own.
            discard_previous: Whether to discard the rows of earlier tasks.
        """
        priorities = hash_contents(examples) if examples else torch.randint(2**62, labels.shape)
        groups = compute_group_keys(examples) if examples else priorities
        rows = GroupedRows(features.cpu(), labels.cpu(), groups)
        peers, incomplete_groups = self._get_peers(), self.groups[~self.is_complete]
        if discard_previous:
            peers, incomplete_groups = rows.select(groups[:0]), groups[:0]
        else:
            rows = GroupedRows(self.features, self.labels, self.groups).concatenate(rows)
            priorities = torch.cat([self.priorities, priorities])

        indices = select_reference_indices(rows.labels, priorities)
        reference, self.priorities = rows.select(indices), priorities[indices]
        is_peer = torch.ones_like(priorities, dtype=torch.bool).index_fill(0, indices, False)
        peers = peers.concatenate(rows.select(is_peer))
        candidates = reference.select(~torch.isin(reference.groups, incomplete_groups))
        peer_budget = PEERS_PER_SAMPLE * _get_class_quota(rows.labels)
        complete_groups = _select_complete_groups(candidates, peers.groups, peer_budget)
        self.features, self.labels, self.groups = reference
        self.is_complete = torch.isin(self.groups, complete_groups)
        peers = peers.select(torch.isin(peers.groups, complete_groups))
        self.peer_features, self.peer_labels, self.peer_groups = peers

    def get_rows(self) -> tuple[GroupedRows, Tensor]:
        """Return the reference samples and then the peers, with a mask of the complete groups."""
        rows = GroupedRows(self.features, self.labels, self.groups).concatenate(self._get_peers())
        return rows, torch.isin(rows.groups, self.groups[self.is_complete])

    def _get_peers(self) -> GroupedRows:
        return GroupedRows(self.peer_features, self.peer_labels, self.peer_groups)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # A state dict without group keys has one group per sample.
        if f"{prefix}groups" not in state_dict and f"{prefix}labels" in state_dict:
            keys = [derive_seed(index) for index in range(len(state_dict[f"{prefix}labels"]))]
            self.groups = torch.tensor(keys, dtype=torch.long)
            self.priorities = self.groups.clone()
            self.is_complete = torch.ones(len(keys), dtype=torch.bool)
            peer_names = ("peer_features", "peer_labels", "peer_groups")
            for name in ("groups", "priorities", "is_complete", *peer_names):
                state_dict[prefix + name] = self.get_buffer(name)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def hash_contents(examples: Sequence[Example]) -> Tensor:
    """Return [N] sampling priorities, which depend on the pixels and not on file names."""
    hashes = [derive_seed(0, "content", example.digest or example.id) for example in examples]
    return torch.tensor(hashes, dtype=torch.long)


def select_reference_indices(labels: Tensor, priorities: Tensor) -> Tensor:
    """Return the indices of each class's quota of rows with the lowest priority values."""
    order, quota = priorities.argsort(stable=True), _get_class_quota(labels)
    return torch.cat([order[labels[order] == label][:quota] for label in labels.unique()])


def _get_class_quota(labels: Tensor) -> int:
    return min(max(TOTAL_SAMPLE_COUNT // len(labels.unique()), MIN_CLASS_QUOTA), MAX_CLASS_QUOTA)


def compute_group_keys(examples: Sequence[Example]) -> Tensor:
    """Return [N] keys: the hash of the group's name, so that a group can span tasks.

    An ungrouped sample has its content hash, so that its file name does not enter the model.
    """
    group_names = {example.subject for example in examples if example.subject != example.id}
    keys = [
        derive_seed(0, "group", example.subject) if example.subject in group_names else content_hash
        for example, content_hash in zip(examples, hash_contents(examples).tolist(), strict=True)
    ]
    return torch.tensor(keys, dtype=torch.long)


def _select_complete_groups(reference: GroupedRows, peer_groups: Tensor, budget: int) -> Tensor:
    """Return the keys of the groups to store whole, with at most `budget` peers per class.

    A class whose groups all exceed the budget gets its smallest one.
    """
    peer_counts, selected = Counter(peer_groups.tolist()), set[int]()
    for label in reference.labels.unique():
        groups, remaining = reference.groups[reference.labels == label].tolist(), budget
        for group in dict.fromkeys(groups):
            if peer_counts[group] <= remaining:
                remaining -= peer_counts[group]
                selected.add(group)
        if selected.isdisjoint(groups):
            selected.add(min(groups, key=peer_counts.__getitem__))
    return torch.tensor(sorted(selected), dtype=torch.long)

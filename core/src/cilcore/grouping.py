"""Finds connected components, and selects items from groups in round-robin order."""

import itertools
from collections.abc import Iterable, Sequence


def leaders(names: Iterable[str], links: Iterable[Sequence[str]]) -> dict[str, str]:
    """Map each name to the representative of its connected component (union-find).

    Args:
        names: All nodes.
        links: Non-empty sequences of `names`. The members of each are connected.

    Returns:
        For each of `names`, in order, the lexicographically smallest name in its component.
    """
    from scipy.cluster.hierarchy import DisjointSet  # Too slow to import at start-up.

    components = DisjointSet(names)
    for first, *others in links:
        for other in others:
            components.merge(first, other)
    minima = {components[name]: name for name in sorted(components, reverse=True)}
    return {name: minima[components[name]] for name in components}


def in_turn[Item](groups: Iterable[Sequence[Item]], count: int) -> list[Item]:
    """Select up to `count` items from `groups` in round-robin order.

    Args:
        groups: Sequences of items, which may differ in length. Items that are None are skipped.
        count: The maximum number of items.

    Returns:
        The first item of each group, then the second of each, and so on.
    """
    rounds = itertools.chain.from_iterable(itertools.zip_longest(*groups))
    return list(itertools.islice((item for item in rounds if item is not None), count))

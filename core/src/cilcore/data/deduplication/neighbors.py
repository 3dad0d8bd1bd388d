"""Finds candidate image pairs by approximate nearest-neighbor search, in near-linear time.

One rounding difference would change a whole random-projection tree, and through it the data split.
All sums here are therefore of integer values, which are exact on every CPU.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from cilcore.data.preprocessing import map_in_threads
from cilcore.events import Emit, Progress
from cilcore.randomness import seeded

TREE_COUNT, MAX_LEAF_SIZE, BLOCK_ROW_COUNT, BATCH_SIZE = 4, 384, 2**16, 48
SIMILARITY_CAP = 0.95


def compute_capped_similarity(products: Tensor) -> Tensor:
    """Convert [N, N] dot products to capped similarities, in place, and break ties at random.

    All neighbors above the cap tie, so that a large set of duplicates forms one connected
    component.
    """
    return products.mul_(127**-2).clamp_(max=SIMILARITY_CAP).add_(1e-3 * torch.rand(len(products)))


def compute_cosine_similarity(products: Tensor) -> Tensor:
    """Convert [N, N] dot products to exact cosines: int8 descriptors differ slightly in norm."""
    norms = products.diagonal().sqrt().clamp(min=1e-6)
    return products / norms / norms[:, None]


def find_neighbor_pairs(
    descriptors: Tensor,
    neighbor_count: int,
    min_similarity: float,
    compute_similarity: Callable[[Tensor], Tensor] = compute_capped_similarity,
) -> Tensor:
    """Pair each image with the images whose descriptors are most similar to its own.

    Args:
        descriptors: [images, descriptors per image, D], from `quantize_descriptors`.
        neighbor_count: The maximum number of neighbors that each image selects.
        min_similarity: The minimum similarity of a pair.
        compute_similarity: Converts [N, N] dot products to similarities.

    Returns:
        Distinct pairs of image indices, [pairs, 2], with the lower index first.
    """
    image_count, descriptors_per_image, _ = descriptors.shape
    flat, tree_results = descriptors.flatten(end_dim=1), []
    for tree in range(TREE_COUNT):
        similarities, owners = torch.zeros(len(flat)), torch.zeros(len(flat), dtype=torch.int32)
        with seeded(0, "neighbours", tree):
            for rows in _generate_leaves(flat, torch.randperm(len(flat))):
                leaf, owner = flat[rows].float(), rows // descriptors_per_image
                leaf_similarities = compute_similarity(leaf @ leaf.T).masked_fill_(
                    owner[:, None] == owner, 0
                )
                best, indices = compute_row_maxima(leaf_similarities)
                similarities[rows], owners[rows] = best, owner[indices].int()
        tree_results.append(
            _select_top_neighbors(
                similarities.view(image_count, -1), owners.view(image_count, -1), neighbor_count
            )
        )
    similarities, owners = (
        torch.cat(tensors, dim=1) for tensors in zip(*tree_results, strict=True)
    )
    similarities, owners = _select_top_neighbors(similarities, owners, neighbor_count)
    first, column = (similarities >= min_similarity).nonzero().T
    pairs = torch.stack([first, owners[first, column]], dim=1).sort(dim=1).values
    codes = (pairs[:, 0] * image_count + pairs[:, 1]).unique()
    return torch.stack([codes // image_count, codes % image_count], dim=1)


def map_in_batches[T](
    function: Callable[[Tensor], list[T]], rows: Tensor, description: str, emit: Emit
) -> list[T]:
    """Apply `function` to batches of `rows` in threads, and concatenate the results in order.

    Batches are small, so that they fit in the CPU cache. Progress is emitted under `description`.
    """
    batches, results = rows.split(BATCH_SIZE) if len(rows) else (), []
    for batch_number, result in enumerate(map_in_threads(function, batches), 1):
        emit(Progress(description, min(batch_number * BATCH_SIZE, len(rows)), len(rows)))
        results += result
    return results


def compute_row_maxima(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's maximum and its index, as `rows.max(dim=1)` does, but vectorized."""
    indices = torch.from_numpy(rows.numpy().argmax(axis=1))
    return rows.gather(1, indices[:, None])[:, 0], indices


def _select_top_neighbors(
    similarities: Tensor, owners: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Return each row's top `count` similarities and owners. A repeated owner has similarity 0."""
    similarities, order = similarities.sort(dim=1, descending=True, stable=True)
    owners, order = owners.gather(1, order).sort(dim=1, stable=True)
    similarities = similarities.gather(1, order)
    similarities[:, 1:][owners[:, 1:] == owners[:, :-1]] = 0
    similarities, order = similarities.sort(dim=1, descending=True, stable=True)
    return similarities[:, :count].clone(), owners.gather(1, order[:, :count])


def _generate_leaves(descriptors: Tensor, rows: Tensor) -> Iterator[Tensor]:
    """Yield the leaves of a random-projection tree, halving `rows` along high-variance axes."""
    if len(rows) <= MAX_LEAF_SIZE:
        yield rows
        return
    sample = descriptors[rows[torch.randint(len(rows), (128,))]].double()
    sample -= sample.mean(dim=0)
    direction = sample.T @ (sample @ torch.randint(-8, 9, sample.shape[1:]).double())
    direction = (1024 * direction / direction.abs().max().clamp(min=1)).round().float()
    blocks = (descriptors.index_select(0, block).float() for block in rows.split(BLOCK_ROW_COUNT))
    # A key's low bits are its row, so the order does not depend on how the sort breaks ties.
    keys = torch.cat([block @ direction for block in blocks]).long() << 32 | rows
    keys.numpy().sort()
    for half in (keys & 2**32 - 1).tensor_split(2):
        yield from _generate_leaves(descriptors, half)

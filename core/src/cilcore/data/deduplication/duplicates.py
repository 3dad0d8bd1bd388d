"""Finds near duplicates: images equal up to a flip, 90° rotation, resizing or compression."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore.data.deduplication.neighbors import (
    compute_cosine_similarity,
    find_neighbor_pairs,
    map_in_batches,
)
from cilcore.data.deduplication.thumbnails import (
    SMALL_SIDE_LENGTH,
    Thumbnails,
    apply_gaussian_blur,
    extract_detail,
    load_thumbnails,
    quantize_descriptors,
    quantize_values,
    remove_lines,
)
from cilcore.events import Emit

RANDOM_NEIGHBOR_COUNT, NEAREST_NEIGHBOR_COUNT = 6, 2
MIN_OUTLINE_SIMILARITY = 0.85
MIN_TEXTURED_CORRELATION = 0.65
"""The threshold on two images' detail correlation. Adjacent MSTAR aspect angles stay below 0.55."""
MIN_UNTEXTURED_CORRELATION = 0.97
"""The threshold for images with little texture, such as digits, which often correlate by chance."""


def find_duplicate_pairs(thumbnails: Sequence[Thumbnails], emit: Emit) -> list[list[int]]:
    """Return the pairs of indices into `thumbnails` whose images are near duplicates.

    Low-frequency outlines select the candidate pairs, and correlation of fine detail verifies them.
    """
    loaders = [thumbnail.small for thumbnail in thumbnails]
    descriptors = torch.empty(len(loaders), 8, 64, dtype=torch.int8)
    size_codes = _encode_rare_sizes(thumbnails)

    def compute_descriptors(rows: Tensor) -> list[bool]:
        images = load_thumbnails(loaders, rows).double()
        outline = F.avg_pool2d(
            apply_gaussian_blur(images, 2) - apply_gaussian_blur(images, 8), SMALL_SIDE_LENGTH // 8
        )
        descriptors[rows] = quantize_descriptors(_stack_orientations(quantize_values(outline)))
        return ((images.diff(dim=2) != 0).float().mean(dim=(1, 2)) > 0.45).tolist()

    def verify_pairs(pairs: Tensor) -> list[list[int]]:
        first, second = (
            _extract_distinctive_detail(load_thumbnails(loaders, rows)) for rows in pairs.T
        )
        # With eps=1, a blank image correlates with nothing.
        orientations = F.normalize(_stack_orientations(first), dim=2, eps=1)
        references = F.normalize(second.flatten(1), dim=1)[..., None]
        correlations = (orientations @ references).amax(dim=(1, 2))
        has_same_rare_size = size_codes[pairs[:, 0]] == size_codes[pairs[:, 1]]
        thresholds = torch.where(
            is_detailed[pairs].all(dim=1) | has_same_rare_size,
            MIN_TEXTURED_CORRELATION,
            MIN_UNTEXTURED_CORRELATION,
        )
        return pairs[correlations > thresholds].tolist()

    is_textured = map_in_batches(
        compute_descriptors, torch.arange(len(loaders)), "computing outline descriptors", emit
    )
    is_detailed = torch.tensor(is_textured) & torch.tensor(
        [min(thumbnail.size) >= SMALL_SIDE_LENGTH // 2 for thumbnail in thumbnails]
    )
    # If many images share an outline, a few random neighbors seldom include the duplicate.
    nearest = find_neighbor_pairs(
        descriptors, NEAREST_NEIGHBOR_COUNT, MIN_OUTLINE_SIMILARITY, compute_cosine_similarity
    )
    pairs = torch.cat(
        [find_neighbor_pairs(descriptors, RANDOM_NEIGHBOR_COUNT, MIN_OUTLINE_SIMILARITY), nearest]
    ).unique(dim=0)
    return map_in_batches(verify_pairs, pairs, "verifying duplicates", emit)


def _extract_distinctive_detail(images: Tensor) -> Tensor:
    """Extract detail without full-length lines, which all products of one model have in common."""
    return remove_lines(extract_detail(images, 1, 1.5, floor=1))


def _encode_rare_sizes(thumbnails: Sequence[Thumbnails]) -> Tensor:
    """Return a code per image for its size, or NaN if that size is too common to be evidence."""
    sizes = torch.tensor([sorted(thumbnail.size) for thumbnail in thumbnails])
    _, codes, counts = sizes.unique(dim=0, return_inverse=True, return_counts=True)
    return torch.where(counts[codes] < len(thumbnails) / 50, codes.double(), torch.nan)


def _stack_orientations(images: Tensor) -> Tensor:
    """Return the 8 flips and 90° rotations of [N, S, S] `images`, flattened to [N, 8, S²]."""
    flips = ((), (1,), (2,), (1, 2))
    variants = [
        variant.flip(axes) for variant in (images, images.mT.contiguous()) for axes in flips
    ]
    return torch.stack(variants, dim=1).flatten(2)

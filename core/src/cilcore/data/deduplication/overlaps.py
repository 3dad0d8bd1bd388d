"""Finds overlapping frames: images of one scene that differ by a translation.

Patch descriptors select the candidate pairs, and phase correlation estimates each pair's shift. The
low-contrast texture must also correlate at that shift, so a shared shape or watermark is not
enough.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore.data.deduplication.neighbors import (
    compute_row_maxima,
    find_neighbor_pairs,
    map_in_batches,
)
from cilcore.data.deduplication.thumbnails import (
    LARGE_SIDE_LENGTH,
    TensorLoader,
    Thumbnails,
    apply_gaussian_blur,
    extract_detail,
    load_thumbnails,
    quantize_descriptors,
    quantize_values,
    remove_lines,
)
from cilcore.data.tensor_store import TensorStore
from cilcore.events import Emit

PATCH_COUNT, NEIGHBOR_COUNT = 64, 16
MIN_PEAK_SCORE, MIN_TEXTURE_SCORE = 7, 5
"""In standard deviations of the scores of unrelated images."""
_PATCH_OFFSETS = torch.arange(-7, 8, 2)
_MARGIN = 8


def find_overlaps(
    thumbnails: Sequence[Thumbnails], store: TensorStore, emit: Emit
) -> list[list[int]]:
    """Return the pairs of indices into `thumbnails` whose images overlap.

    Args:
        thumbnails: One per image. Those without a large thumbnail are skipped.
        store: Holds the intermediate textures.
        emit: Receives the progress.
    """
    indices = torch.tensor([index for index, thumbnail in enumerate(thumbnails) if thumbnail.large])
    loaders = [thumbnail.large for thumbnail in thumbnails if thumbnail.large]
    if len(loaders) < 2:
        return []
    # Upsampling an image inflates the scores of its noise, so its thresholds are raised.
    image_penalties = torch.tensor(
        [max(1, LARGE_SIDE_LENGTH / min(t.size)) for t in thumbnails if t.large]
    )
    is_full_resolution = torch.tensor(
        [max(t.size) <= LARGE_SIDE_LENGTH for t in thumbnails if t.large]
    )
    descriptors = torch.empty(len(loaders), PATCH_COUNT, len(_PATCH_OFFSETS) ** 2, dtype=torch.int8)

    def compute_descriptors(rows: Tensor) -> list[TensorLoader]:
        textures = extract_detail(load_thumbnails(loaders, rows).double(), 4, 8, floor=0.5)
        descriptors[rows] = _extract_patch_descriptors(textures)
        return list(map(store.put, (30 * textures).clamp(-127, 127).round().char()))

    def verify_pairs(pairs: Tensor) -> list[list[int]]:
        rows, local_pairs = pairs.unique(return_inverse=True)
        peaks, shifts, zero_shift_scores = _compute_phase_correlation(
            load_thumbnails(texture_loaders, rows), local_pairs
        )
        # A shared static pattern, such as JPEG's block grid, also causes peaks at other shifts.
        is_block_aligned = ((shifts // LARGE_SIDE_LENGTH + 1) % 8 < 3) & ((shifts + 1) % 8 < 3)
        is_block_aligned &= is_full_resolution[pairs].all(dim=1)
        may_be_static = (zero_shift_scores > peaks) | is_block_aligned
        penalties = image_penalties[pairs].amax(dim=1) * torch.where(may_be_static, 1.4, 1)
        if not (is_candidate := peaks > MIN_PEAK_SCORE * penalties).any():
            return []
        rows, local_pairs = pairs[is_candidate].unique(return_inverse=True)
        texture_scores = _compute_texture_scores(
            load_thumbnails(loaders, rows), local_pairs, shifts[is_candidate]
        )
        is_verified = texture_scores > MIN_TEXTURE_SCORE * penalties[is_candidate]
        return indices[pairs[is_candidate][is_verified]].tolist()

    texture_loaders = map_in_batches(
        compute_descriptors, torch.arange(len(loaders)), "computing patch descriptors", emit
    )
    candidates = find_neighbor_pairs(descriptors, NEIGHBOR_COUNT, min_similarity=0.5)
    return map_in_batches(verify_pairs, candidates, "verifying overlaps", emit)


def _extract_patch_descriptors(textures: Tensor) -> Tensor:
    """Return [N, PATCH_COUNT, 64] descriptors of the patches around the strongest blobs.

    Lines are removed first, because they do not determine a position.
    """
    smooth = remove_lines(apply_gaussian_blur(textures, 1))
    smooth = quantize_values(smooth - apply_gaussian_blur(smooth, 2))
    inner = smooth[:, _MARGIN - 1 : 1 - _MARGIN, _MARGIN - 1 : 1 - _MARGIN]
    yy, xx = inner[:, :, 1:-1].diff(n=2, dim=1), inner[:, 1:-1].diff(n=2, dim=2)
    xy = (inner[:, 2:, 2:] + inner[:, :-2, :-2] - inner[:, 2:, :-2] - inner[:, :-2, 2:]) / 4
    blob_scores = (xx * yy - xy.square())[None].contiguous(memory_format=torch.channels_last)
    peaks = torch.where(blob_scores == F.max_pool2d(blob_scores, 5, 1, 2), blob_scores, 0)[0]
    centers = F.pad(peaks, [_MARGIN] * 4, value=-1).flatten(1).topk(PATCH_COUNT).indices
    offsets = (LARGE_SIDE_LENGTH * _PATCH_OFFSETS[:, None] + _PATCH_OFFSETS).flatten()
    indices = centers[..., None] + offsets
    return quantize_descriptors(smooth.flatten(1).gather(1, indices.flatten(1)).view(indices.shape))


def _compute_phase_correlation(textures: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each pair's peak score, the peak's flat index (its shift) and the zero-shift score."""
    surfaces = _compute_cross_correlation(torch.fft.rfft2(textures).sgn(), pairs)
    # A match at zero shift is a camera artifact: a border, a caption or JPEG's block grid.
    zero_shift_scores = LARGE_SIDE_LENGTH * surfaces[:, 0, 0]
    zero_offsets = torch.tensor([-1, 0, 1])
    surfaces[:, zero_offsets[:, None], zero_offsets] = 0
    peaks, shifts = compute_row_maxima(surfaces.flatten(1))
    return LARGE_SIDE_LENGTH * peaks, shifts, zero_shift_scores


def _compute_texture_scores(images: Tensor, pairs: Tensor, shifts: Tensor) -> Tensor:
    """Score how the texture away from edges correlates in `pairs` of [N, S, S] at `shifts`."""
    fine = images - apply_gaussian_blur(images, 1)
    energy = apply_gaussian_blur(fine.square(), 1.5)
    for axis in (1, 2):
        fine -= _compute_median(fine, axis)
    is_faint = energy < 3 * _compute_median(energy.flatten(1), 1)[..., None]
    spectra = torch.fft.rfft2(fine * is_faint * (energy + 0.25).rsqrt())
    surfaces = _compute_cross_correlation(spectra, pairs).flatten(1)
    return surfaces.gather(1, shifts[:, None])[:, 0] / (surfaces.std(dim=1) + 1)


def _compute_cross_correlation(spectra: Tensor, pairs: Tensor) -> Tensor:
    """Return each pair's circular cross-correlation at every shift, [pairs, S, S]."""
    first, second = (spectra.index_select(0, rows) for rows in pairs.T)
    surfaces: Tensor = torch.fft.irfft2(first.mul_(second.conj_physical_()))
    return surfaces


def _compute_median(values: Tensor, axis: int) -> Tensor:
    """Return the lower median. NumPy's sort is several times faster than torch's selection."""
    ordered = torch.from_numpy(np.sort(values.numpy(), axis))
    return ordered.narrow(axis, (values.shape[axis] - 1) // 2, 1)

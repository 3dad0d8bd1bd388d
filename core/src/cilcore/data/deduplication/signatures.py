"""Computes perceptual hashes, by which a model detects near duplicates of its training images.

A signature holds an 8 x 8 outline, which selects candidates, and the signs of 48 x 48 random
projections of the fine detail. The fraction of differing signs estimates the angle between two
images' detail, divided by π.
"""

import functools
import hashlib
import math
from collections.abc import Iterable, Sequence

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cilcore.pictures import crop
from cilcore.structures import Box

SIDE_LENGTH, OUTLINE_SIZE, HASH_SIZE = 64, 8, 48
SIGNATURE = np.dtype(
    [
        ("outline", np.int8, (OUTLINE_SIZE, OUTLINE_SIZE)),
        ("bits", np.uint8, HASH_SIZE**2 // 8),
        ("min_correlation", np.uint8),
    ]
)
MIN_TEXTURED_PERCENT, MIN_SMALL_TEXTURED_PERCENT, MIN_UNTEXTURED_PERCENT = 65, 90, 97
"""Thresholds on two images' detail correlation. Untextured images often correlate by chance."""
CANDIDATE_COUNT, MIN_REFERENCE_COUNT = 32, 8
MAX_DISTANCE_RATIO = 0.55
"""A duplicate's distance over the farthest candidate's. A fixed camera's next frame exceeds it."""
BLOCK_ELEMENTS = 2**23


def compute_signatures(image: Tensor, boxes: Iterable[Box | None]) -> list[tuple[bytes, ...]]:
    """Return for each of `boxes` the signatures of the whole image and of the box's crop."""
    whole = _compute_signature(image)
    crops = (_compute_signature(crop(image, box)) if box else b"" for box in boxes)
    return [tuple(filter(None, (whole, signature))) for signature in crops]


def _compute_signature(image: Tensor) -> bytes:
    """Return the signature of a [1 or 3, height, width] image, or no bytes if it is blank."""
    pixels = image.permute(1, 2, 0).contiguous().numpy()
    gray = pixels[..., 0] if len(image) == 1 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    mode = cv2.INTER_AREA if min(gray.shape) > SIDE_LENGTH else cv2.INTER_LINEAR
    small = cv2.resize(gray, (SIDE_LENGTH, SIDE_LENGTH), interpolation=mode).astype(np.float32)
    small = small if image.dtype == torch.uint8 else np.rint(255 * small)
    fine = small - cv2.GaussianBlur(small, (7, 7), 1)
    detail = fine / np.sqrt(cv2.GaussianBlur(fine * fine, (9, 9), 1.5) + 1)
    # Full-length lines are common to all products of one model.
    detail -= detail.mean(axis=0)
    detail -= detail.mean(axis=1, keepdims=True)
    if np.linalg.norm(detail) < 1:
        return b""
    signature = np.zeros((), SIGNATURE)
    outline = cv2.resize(small, (OUTLINE_SIZE, OUTLINE_SIZE), interpolation=cv2.INTER_AREA)
    outline = outline - outline.mean()
    signature["outline"] = np.rint(127 * outline / max(float(np.linalg.norm(outline)), 1e-6))
    signature["bits"] = np.packbits(cv2.dct(detail * _create_signs())[:HASH_SIZE, :HASH_SIZE] > 0)
    is_textured = np.count_nonzero(np.diff(small)) > 0.45 * small.size
    textured_threshold = (
        MIN_TEXTURED_PERCENT if min(gray.shape) >= SIDE_LENGTH // 2 else MIN_SMALL_TEXTURED_PERCENT
    )
    signature["min_correlation"] = textured_threshold if is_textured else MIN_UNTEXTURED_PERCENT
    return signature.tobytes()


@functools.cache
def _create_signs() -> NDArray[np.float32]:
    """Return random signs that are invariant to flips and transposition. Models depend on them."""
    half = SIDE_LENGTH // 2
    bits = (
        np.frombuffer(hashlib.shake_128(b"signature").digest(half**2), np.uint8).reshape(half, -1)
        & 1
    )
    quadrant = 2.0 * (np.triu(bits) + np.triu(bits, 1).T) - 1
    return np.pad(quadrant, (0, half), mode="symmetric").astype(np.float32)


def find_near_copies(queries: Sequence[bytes], learned: Sequence[bytes]) -> list[bool]:
    """Flag the `queries` that are recompressed, resized, flipped or rotated `learned` images."""
    if not queries or not learned:
        return [False] * len(queries)
    references, query_records = (
        np.frombuffer(b"".join(arrays), SIGNATURE) for arrays in (learned, queries)
    )
    outlines = torch.from_numpy(
        references["outline"].reshape(len(references), -1).astype(np.float32)
    )
    block_size = min(256, max(1, BLOCK_ELEMENTS // (8 * len(references))))
    flags = []
    for start in range(0, len(query_records), block_size):
        block = query_records[start : start + block_size]
        oriented_outlines, oriented_bits = _list_orientations(block)
        similarities = (torch.from_numpy(oriented_outlines) @ outlines.T).amax(dim=1)
        candidates = references[
            similarities.topk(min(CANDIDATE_COUNT, len(references))).indices.numpy()
        ]
        differing = np.bitwise_count(oriented_bits[:, None] ^ candidates["bits"][:, :, None])
        distances = differing.sum(axis=3).min(axis=2) / HASH_SIZE**2
        percent = np.maximum(candidates["min_correlation"], block["min_correlation"][:, None])
        limits = np.arccos(percent / 100) / math.pi
        if len(references) >= MIN_REFERENCE_COUNT:
            limits = np.minimum(limits, MAX_DISTANCE_RATIO * distances.max(axis=1, keepdims=True))
        flags += (distances < limits).any(axis=1).tolist()
    return flags


def _list_orientations(
    signatures: NDArray[np.void],
) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    """Return the outlines [N, 8, 64] and the bits [N, 8, 288] under each flip and 90° rotation."""
    bits = np.unpackbits(signatures["bits"], axis=1).reshape(-1, HASH_SIZE, HASH_SIZE)
    is_odd = (np.arange(HASH_SIZE) % 2).astype(np.uint8)
    # A flip negates the cosine transform's odd coefficients along its axis.
    variants = [(signatures["outline"], bits), (signatures["outline"].mT, bits.mT)]
    variants += [(outline[:, ::-1], signs ^ is_odd[:, None]) for outline, signs in variants]
    variants += [(outline[:, :, ::-1], signs ^ is_odd) for outline, signs in variants]
    outlines, signs = (
        np.stack(arrays, axis=1).reshape(len(bits), 8, -1) for arrays in zip(*variants, strict=True)
    )
    return outlines.astype(np.float32), np.packbits(signs, axis=2)

"""Finds the pairs of images that share keypoints, by locality-sensitive hashing of descriptors."""

import hashlib
from collections.abc import Mapping, Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from cilcore.data.deduplication.keypoints import Keypoints, are_consistent, has_moved
from cilcore.data.preprocessing import map_in_threads
from cilcore.events import Emit, Progress

ROW_BITS = 24
MAX_ROWS = 2**ROW_BITS
"""The most keypoints in the index, over all images."""
TABLE_COUNT, KEY_BYTES, SORTED_NEIGHBOR_COUNT = 24, 5, 3
MAX_HAMMING_DISTANCE = 56
MIN_VOTES = 2
CHUNK_ROWS = 2**14
_ROW_MASK = MAX_ROWS - 1


@attrs.frozen
class CandidatePair:
    """Two images, by name, and their aligned matches in the index."""

    first: str
    second: str
    votes: int
    """The number of matches that agree geometrically with a neighboring match."""
    source: Keypoints
    target: Keypoints


def find_candidate_pairs(
    images: Mapping[str, Keypoints], owners: Sequence[int], emit: Emit
) -> list[CandidatePair]:
    """Return the pairs with at least MIN_VOTES, most votes first.

    Args:
        images: Each image's keypoints by name, at most MAX_ROWS in all.
        owners: A number for each image. Images with the same number are not matched.
        emit: Receives the progress.
    """
    names, keypoints = list(images), np.concatenate(list(images.values()))
    indices = np.repeat(np.arange(len(names), dtype=np.int32), list(map(len, images.values())))
    row_owners = np.array(owners, np.int32)[indices]
    rows, other_rows = _match_descriptors(keypoints["bits"], row_owners, emit)
    pairs = indices[rows].astype(np.int64) * len(names) + indices[other_rows]
    # Within a pair, matches that are close in the image become adjacent.
    order = np.lexsort((keypoints["x"][rows], keypoints["y"][rows] // 64, pairs))
    source, target = keypoints[rows[order]], keypoints[other_rows[order]]
    is_kept = has_moved(source, target)
    source, target, pairs = source[is_kept], target[is_kept], pairs[order][is_kept]

    is_vote = np.zeros(len(pairs), bool)
    for offset in range(1, 6):
        rows = np.flatnonzero((pairs[offset:] == pairs[:-offset]) & ~is_vote[:-offset])
        is_vote[rows] = are_consistent(source, target, rows, rows + offset)
    voted, votes = np.unique(pairs[is_vote], return_counts=True)
    bounds = np.searchsorted(pairs, [voted, voted + 1])
    table = np.c_[voted // len(names), voted % len(names), votes, bounds.T][votes >= MIN_VOTES]
    candidates = [
        CandidatePair(names[first], names[second], count, source[start:stop], target[start:stop])
        for first, second, count, start, stop in table.tolist()
    ]
    return sorted(candidates, key=lambda candidate: -candidate.votes)


def _match_descriptors(
    bits: NDArray[np.uint8], owners: NDArray[np.int32], emit: Emit
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return distinct pairs of rows: each of [N, 32] `bits` with about two of other owners."""
    bits = np.ascontiguousarray(bits)
    unmatched = MAX_HAMMING_DISTANCE << ROW_BITS
    # An entry is a distance above a row, so the minimum is the nearest row, with no ties.
    nearest = np.full((2, len(bits)), unmatched, np.uint32)

    def search_table(table: int) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
        return _search_sorted(bits, owners, _sort_rows(bits, table), unmatched)

    for table, (order, best_entries) in enumerate(map_in_threads(search_table, range(TABLE_COUNT))):
        nearest[table % 2, order] = np.minimum(nearest[table % 2, order], best_entries)
        emit(Progress("indexing keypoints", table + 1, TABLE_COUNT))
    rows = np.nonzero(nearest < unmatched)[1]
    other_rows = nearest[nearest < unmatched] & _ROW_MASK
    codes = np.sort(np.minimum(rows, other_rows) << ROW_BITS | np.maximum(rows, other_rows))
    codes = codes[np.diff(codes, prepend=-1) > 0]
    return codes >> ROW_BITS, codes & _ROW_MASK


def _sort_rows(bits: NDArray[np.uint8], table: int) -> NDArray[np.int64]:
    """Order the rows by the table's own few bytes, which makes similar descriptors adjacent."""
    columns = sorted(range(32), key=lambda column: hashlib.sha256(bytes([table, column])).digest())
    keys = np.arange(len(bits), dtype="<u8")
    keys.view(np.uint8).reshape(-1, 8)[:, -KEY_BYTES:] = bits[:, columns[:KEY_BYTES]]
    keys.sort()
    return np.asarray(keys & _ROW_MASK, np.int64)


def _search_sorted(
    bits: NDArray[np.uint8], owners: NDArray[np.int32], order: NDArray[np.int64], unmatched: int
) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
    """Return `order`, and for each of its rows the nearest of its neighbors in that order."""
    best_entries = np.full(len(order), unmatched, np.uint32)
    for start in range(0, len(order), CHUNK_ROWS):
        chunk = slice(start, start + CHUNK_ROWS + SORTED_NEIGHBOR_COUNT)
        words, owner = bits.view(np.uint64).take(order[chunk], axis=0), owners[order[chunk]]
        rows, best = order[chunk].astype(np.uint32), best_entries[chunk]
        for offset in range(1, SORTED_NEIGHBOR_COUNT + 1):
            counts = np.bitwise_count(words[offset:] ^ words[:-offset]).view(np.uint32)[:, 0]
            # The product's top byte is the sum of the four words' counts.
            distances = counts * np.uint32(0x01010101) & np.uint32(0xFF000000)
            distances[owner[offset:] == owner[:-offset]] = unmatched
            np.minimum(best[offset:], distances | rows[:-offset], out=best[offset:])
            np.minimum(best[:-offset], distances | rows[offset:], out=best[:-offset])
    return order, best_entries

"""Finds images of one scene at another scale, rotation or perspective, as a moving camera takes."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from cilcore.data.deduplication.keypoint_index import MAX_ROWS, CandidatePair, find_candidate_pairs
from cilcore.data.deduplication.keypoints import (
    KEYPOINT,
    VIEWS,
    Keypoints,
    extract_keypoints,
    has_moved,
    is_one_scene,
    match_keypoints,
    measure_extent,
)
from cilcore.data.preprocessing import map_in_threads
from cilcore.data.tensor_store import TensorStore
from cilcore.events import Emit, Progress

type Link = tuple[str, str, int]
"""The digests of two images of one scene, and the strength of the evidence."""

PAIRS_PER_ROUND = 256
MAX_FAILURES = 8
"""A pair is not matched in full once each of its images has failed with this many others."""
MIN_PROBE_SIZE, PROBE_FACTOR, MIN_PROBE_LINKS = 1000, 25, 2
"""25 √N random images hold about 16 pairs if one image in twenty has a partner, whatever N is."""
DENSITY_PAIR_COUNT = 15


class SceneMatcher:
    """Holds images' keypoints by view, as DIGEST/VIEW, and extracts the missing ones on demand."""

    def __init__(
        self, image_count: int, store: TensorStore, read_image: Callable[[str], Tensor], emit: Emit
    ) -> None:
        """Create an empty matcher. `read_image` decodes an image, given its digest."""
        probe_size = max(MIN_PROBE_SIZE, PROBE_FACTOR * math.sqrt(image_count))
        self._probe_fraction = probe_size / max(1, image_count)
        self._store, self._read_image, self._emit = store, read_image, emit
        self._loaders: dict[str, Callable[[], Tensor] | None] = {}

    def add_if_probed(self, digest: str, image: Tensor) -> None:
        """Extract the keypoints of an image of the probe now, which saves decoding it again."""
        if self._is_probed(digest):
            self._add_image(f"{digest}/full", image)

    def find_links(self, digests: Sequence[str], known_links: Sequence[Link]) -> list[Link]:
        """Return links that join each scene's images, beyond the `known_links`.

        A random sample of a large set is searched first, and the rest only if that finds scenes.
        The scenes are then matched with each other, in all VIEWS.
        """
        scenes = DisjointSet(digests)
        for first, second, _ in known_links:
            scenes.merge(first, second)
        scene_count, probe = scenes.n_subsets, list(filter(self._is_probed, digests))
        links = self._search(probe, scenes)
        if len(probe) < len(digests) and scene_count - scenes.n_subsets >= MIN_PROBE_LINKS:
            links += self._search(digests, scenes)
        if scene_count - scenes.n_subsets >= MIN_PROBE_LINKS:
            links += self._search(digests, scenes, between_scenes=True)
        return links

    def find_boundary_pairs(self, segment_by_digest: Mapping[str, int]) -> list[tuple[str, str]]:
        """Return the pairs of images that show one scene from different segments of a chain."""
        pairs = self._find_candidates(_name_views(segment_by_digest, VIEWS))
        matched: set[tuple[str, int]] = set()
        boundary_pairs = []

        def list_keys(pair: CandidatePair) -> set[tuple[str, int]]:
            first, second = _get_digests(pair)
            return {(first, segment_by_digest[second]), (second, segment_by_digest[first])}

        for pair in self._verify_pairs(pairs, lambda pair: list_keys(pair) <= matched):
            matched.update(list_keys(pair))
            boundary_pairs.append(_get_digests(pair))
        return boundary_pairs

    def is_one_backdrop(self, digests: Sequence[str]) -> bool:
        """Test whether most pairs of the images match, as with a fixed camera, unlike a chain."""
        ordered = [f"{digest}/full" for digest in sorted(digests)][: 2 * DENSITY_PAIR_COUNT]
        pairs = list(zip(ordered[::2], ordered[1::2], strict=False))
        return 2 * sum(self._match_in_full(*pair, allow_static=True) for pair in pairs) > len(pairs)

    def _is_probed(self, digest: str) -> bool:
        return int(digest[:8], 16) < self._probe_fraction * 16**8

    def _add_image(self, view: str, image: Tensor) -> None:
        keypoints = extract_keypoints(image, view.partition("/")[2])
        encoded = torch.from_numpy(keypoints.view(np.uint8))
        self._loaders[view] = self._store.put(encoded) if len(encoded) else None

    def _load_keypoints(self, view: str) -> Keypoints:
        if view not in self._loaders:
            self._add_image(view, self._read_image(view.partition("/")[0]))
        loader = self._loaders[view]
        return loader().numpy().view(KEYPOINT) if loader else np.zeros(0, KEYPOINT)

    def _search(
        self, digests: Sequence[str], scenes: DisjointSet, *, between_scenes: bool = False
    ) -> list[Link]:
        """Merge the verified pairs into `scenes`, and return all candidates within a scene."""
        indices = {digest: index for index, digest in enumerate(digests)}
        owners = _name_views(indices, ["full"])
        if between_scenes:
            owners = _name_views({digest: indices[scenes[digest]] for digest in digests}, VIEWS)

        def is_connected(pair: CandidatePair) -> bool:
            return bool(scenes.connected(*_get_digests(pair)))

        pairs = self._find_candidates(owners)
        for pair in self._verify_pairs(pairs, is_connected):
            scenes.merge(*_get_digests(pair))
        return [(*_get_digests(pair), pair.votes) for pair in filter(is_connected, pairs)]

    def _find_candidates(self, owner_by_view: Mapping[str, int]) -> list[CandidatePair]:
        views, images = list(owner_by_view), {}
        for view, keypoints in zip(views, map_in_threads(self._load_keypoints, views), strict=True):
            images[view] = keypoints[: MAX_ROWS // len(views)]
            self._emit(Progress("extracting keypoints", len(images), len(views)))
        owners = list(owner_by_view.values())
        return find_candidate_pairs(images, owners, self._emit) if images else []

    def _verify_pairs(
        self, pairs: Sequence[CandidatePair], is_redundant: Callable[[CandidatePair], bool]
    ) -> Iterable[CandidatePair]:
        """Yield the pairs that show one scene. The rounds do not depend on the thread count."""
        failures = Counter[str]()

        def verify_pair(pair: CandidatePair) -> bool:
            extent = min(measure_extent(self._load_keypoints(d)) for d in (pair.first, pair.second))
            if is_one_scene(pair.source, pair.target, extent):
                return True
            has_too_many_failures = min(failures[pair.first], failures[pair.second]) >= MAX_FAILURES
            return not has_too_many_failures and self._match_in_full(pair.first, pair.second)

        for start in range(0, len(pairs), PAIRS_PER_ROUND):
            self._emit(Progress("verifying scenes", start, len(pairs)))
            batch = [p for p in pairs[start : start + PAIRS_PER_ROUND] if not is_redundant(p)]
            for pair, is_match in zip(batch, list(map_in_threads(verify_pair, batch)), strict=True):
                if is_match:
                    yield pair
                else:
                    failures.update((pair.first, pair.second))
        self._emit(Progress("verifying scenes", len(pairs), len(pairs)))

    def _match_in_full(self, first: str, second: str, *, allow_static: bool = False) -> bool:
        images = self._load_keypoints(first), self._load_keypoints(second)
        source, target = match_keypoints(*images)
        is_kept = has_moved(source, target) | allow_static
        return is_one_scene(source[is_kept], target[is_kept], min(map(measure_extent, images)))


def _name_views(owner_by_digest: Mapping[str, int], views: Collection[str]) -> dict[str, int]:
    return {
        f"{digest}/{view}": owner for digest, owner in owner_by_digest.items() for view in views
    }


def _get_digests(pair: CandidatePair) -> tuple[str, str]:
    return pair.first.partition("/")[0], pair.second.partition("/")[0]

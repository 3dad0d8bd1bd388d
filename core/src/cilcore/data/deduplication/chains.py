"""Cuts scenes that are too large to split, such as a whole video, into segments."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import attrs
from scipy.cluster.hierarchy import DisjointSet

from cilcore.data.deduplication.scenes import Link

MIN_CHAIN_SIZE, MIN_SEGMENT_SIZE, MIN_BACKDROP_SIZE = 25, 8, 30
"""In images."""
ALL_IMAGES = None
type Counts = Counter[str | None]
"""The number of images that hold each class, and under ALL_IMAGES their total."""


@attrs.frozen
class SceneCut:
    """The result of `cut_chains`."""

    links: Sequence[Link]
    """The links that remain."""
    segment_by_image: Mapping[str, int]
    """For the images of the scenes that were cut."""
    backdrop_size: int
    """The number of images whose links were dropped, as they share one static background."""


def cut_chains(
    classes_by_image: Mapping[str, Collection[str]],
    fixed_links: Iterable[Sequence[str]],
    links: Sequence[Link],
    is_one_backdrop: Callable[[Sequence[str]], bool],
) -> SceneCut:
    """Cut each scene with over a fifth of the images, or half of a class, at its weakest links.

    A scene whose images all match each other cannot be cut. It stays whole, unless it holds half
    of the images or nine tenths of a class: then no split could test it, and its links are dropped.

    Args:
        classes_by_image: Every image, with its classes.
        fixed_links: Sets of images that are never separated.
        links: Pairs of images that show one scene.
        is_one_backdrop: Tests whether most pairs of some images match.
    """
    scenes, segments = DisjointSet(classes_by_image), DisjointSet(classes_by_image)
    for first, *others in fixed_links:
        for other in others:
            scenes.merge(first, other)
            segments.merge(first, other)
    for first, second, _ in links:
        scenes.merge(first, second)

    def count_images(images: Iterable[str]) -> Counts:
        return Counter(key for image in images for key in (ALL_IMAGES, *classes_by_image[image]))

    totals = count_images(classes_by_image)

    def exceeds_limit(
        counts: Counts, min_count: int, total_fraction: float, class_fraction: float
    ) -> bool:
        return any(
            count >= min_count
            and count > totals[key] * (total_fraction if key is ALL_IMAGES else class_fraction)
            for key, count in counts.items()
        )

    chained, backdrop = set[str](), set[str]()
    for images in map(sorted, scenes.subsets()):
        is_separable = len({segments[image] for image in images}) > 1
        if is_separable and exceeds_limit(counts := count_images(images), MIN_CHAIN_SIZE, 0.2, 0.5):
            if not is_one_backdrop(images):
                chained.update(images)
            elif exceeds_limit(counts, MIN_BACKDROP_SIZE, 0.5, 0.9):
                backdrop.update(images)

    retained_links = [link for link in links if link[0] not in chained and link[0] not in backdrop]
    roots = {segments[image] for image in chained}
    counts_by_root = {root: count_images(segments.subset(root)) for root in roots}
    for link in sorted((link for link in links if link[0] in chained), key=lambda link: -link[2]):
        first, second = segments[link[0]], segments[link[1]]
        merged = counts_by_root[first] + counts_by_root[second]
        if first != second and not exceeds_limit(merged, MIN_SEGMENT_SIZE + 1, 0.1, 0.2):
            segments.merge(first, second)
            counts_by_root[segments[first]] = merged
            retained_links.append(link)
    segment_indices: dict[str, int] = {}
    segment_by_image = {
        i: segment_indices.setdefault(segments[i], len(segment_indices)) for i in sorted(chained)
    }
    return SceneCut(retained_links, segment_by_image, len(backdrop))

"""Deduplicates a source: one pass measures its images, and finds duplicates and overlaps."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import attrs
from torch import Tensor

from cilcore.data.decoder import Decoder
from cilcore.data.deduplication.chains import MIN_BACKDROP_SIZE, cut_chains
from cilcore.data.deduplication.duplicates import find_duplicate_pairs
from cilcore.data.deduplication.overlaps import find_overlaps
from cilcore.data.deduplication.scenes import SceneMatcher
from cilcore.data.deduplication.thumbnails import Thumbnails, make_thumbnails
from cilcore.data.disk_cache import make_cache_key
from cilcore.data.tensor_store import TensorStore
from cilcore.events import Emit
from cilcore.grouping import leaders
from cilcore.structures import Sample

VERSION = 9
"""Increment this when the search changes, to invalidate cached reports."""


@attrs.frozen
class DuplicateReport:
    """The result of `find_duplicates`, by image name. Unreadable images are in no size or set."""

    sizes: Mapping[str, Sequence[int]] = {}
    """The (height, width) of each image."""
    duplicates: Sequence[Sequence[str]] = ()
    """Sets of images that are equal up to flips, rotations, resizing and recompression."""
    overlaps: Sequence[Sequence[str]] = ()
    """The images of each scene, or of each segment of a chain that was cut."""
    notes: Sequence[str] = ()
    boundary_pairs: Sequence[Sequence[str]] = ()
    """Pairs of images that show one scene from different segments."""
    unreadable: Mapping[str, str] = {}
    """The error message of each image that could not be decoded."""


def find_duplicates(
    decoder: Decoder,
    copies: str,
    samples: Sequence[Sample],
    declared_links: Sequence[Sequence[str]],
    emit: Emit,
) -> DuplicateReport:
    """Find duplicate and overlapping images, or return the cached report.

    Args:
        decoder: Reads the images.
        copies: The value of `data.copies`, which selects the searches to run.
        samples: The source's samples. No scene may hold most of one of their classes.
        declared_links: Sets of images that the data or the user groups together.
        emit: Receives the progress.
    """
    cache, fingerprints = decoder.cache, decoder.fingerprints
    # Test labels must not influence the groups, on which shots and calibration depend.
    labels = sorted({(s.picture, s.label) for s in samples if s.side in (None, "train")})
    inputs = (VERSION, copies, fingerprints, labels, declared_links)
    key = make_cache_key(*inputs) if all(fingerprints.values()) else None
    if key and (content := cache.get(key)):
        return DuplicateReport(**json.loads(content))
    store = TensorStore(cache.directory)
    names_by_digest: dict[str, list[str]] = defaultdict(list)
    matcher = SceneMatcher(
        len(fingerprints), store, lambda digest: decoder.read(names_by_digest[digest][0]), emit
    )

    def compute_thumbnails(pixels: Tensor) -> Thumbnails:
        thumbnails = make_thumbnails(pixels, store, with_large=copies == "all")
        if copies == "all":
            matcher.add_if_probed(thumbnails.digest, pixels)
        return thumbnails

    images, unreadable = decoder.map_images(compute_thumbnails)
    for name, image in images.items():
        names_by_digest[image.digest].append(name)
    sizes = {name: image.size for name, image in images.items()}
    result = DuplicateReport(sizes, unreadable=unreadable)
    if images and copies != "off":
        distinct = [images[names[0]] for names in names_by_digest.values()]
        pairs = find_duplicate_pairs(distinct, emit) if copies != "exact" else []
        result = _add_duplicates(result, names_by_digest, pairs)
        if copies == "all":
            shifted = find_overlaps(distinct, store, emit)
            result = _add_scenes(result, names_by_digest, shifted, matcher, labels, declared_links)
    if key and not unreadable:
        cache.put(key, json.dumps(attrs.asdict(result)).encode())
        cache.trim()
    return result


def _add_duplicates(
    result: DuplicateReport,
    names_by_digest: Mapping[str, list[str]],
    pairs: Iterable[Sequence[int]],
) -> DuplicateReport:
    names = [identical[0] for identical in names_by_digest.values()]
    links, notes = [[names[index] for index in pair] for pair in pairs], []
    largest_size = max(Counter(leaders(names, links).values()).values())
    if largest_size >= max(MIN_BACKDROP_SIZE, len(names) / 2):
        links, notes = [], [_format_backdrop_note(largest_size)]
    duplicates = _find_connected_sets(result.sizes, [*names_by_digest.values(), *links])
    return attrs.evolve(result, duplicates=duplicates, notes=notes)


def _add_scenes(
    result: DuplicateReport,
    names_by_digest: Mapping[str, list[str]],
    shifted_pairs: Iterable[Sequence[int]],
    matcher: SceneMatcher,
    labels: Iterable[tuple[str, str]],
    declared_links: Sequence[Sequence[str]],
) -> DuplicateReport:
    digests = list(names_by_digest)
    digest_by_name = {name: digest for digest, names in names_by_digest.items() for name in names}
    labels_by_digest: dict[str, set[str]] = {digest: set() for digest in digests}
    for name, label in labels:
        labels_by_digest.get(digest_by_name.get(name, ""), set()).add(label)
    fixed_links = [
        linked_digests
        for names in (*result.duplicates, *declared_links)
        if (linked_digests := [digest_by_name[name] for name in names if name in digest_by_name])
    ]
    links = [(digests[first], digests[second], 0) for first, second in shifted_pairs]
    duplicate_links = [
        (digest_by_name[copies[0]], digest_by_name[name], 0)
        for copies in result.duplicates
        for name in copies
    ]
    links += matcher.find_links(digests, [*links, *duplicate_links])
    cut = cut_chains(labels_by_digest, fixed_links, links, matcher.is_one_backdrop)

    def get_names(pair: Sequence[object]) -> list[str]:
        return [names_by_digest[str(digest)][0] for digest in pair[:2]]

    original_of = {name: copies[0] for copies in result.duplicates for name in copies}
    pairs = [
        (a, b)
        for a, b in map(get_names, cut.links)
        if original_of.get(a, a) != original_of.get(b, b)
    ]
    segments = cut.segment_by_image
    cut_links = [
        link for link in links if not link[2] and segments.get(link[0]) != segments.get(link[1])
    ]
    boundary = [*cut_links, *matcher.find_boundary_pairs(segments)]
    notes = list(result.notes) or [_format_backdrop_note(cut.backdrop_size)] * bool(
        cut.backdrop_size
    )
    if segments:
        notes.append(
            f"{len(segments):,} images form chains of overlapping frames that are too long to "
            f"keep whole; cut them into {len(set(segments.values())):,} segments"
        )
    overlaps = _find_connected_sets(result.sizes, pairs)
    return attrs.evolve(
        result, overlaps=overlaps, notes=notes, boundary_pairs=list(map(get_names, boundary))
    )


def _format_backdrop_note(image_count: int) -> str:
    return (
        f"{image_count:,} images share a backdrop, as with one fixed camera, and are not grouped "
        "as one scene. To measure accuracy on other scenes, give data.groups"
    )


def _find_connected_sets(names: Iterable[str], links: Iterable[Sequence[str]]) -> list[list[str]]:
    members = defaultdict(list)
    for name, root in leaders(names, links).items():
        members[root].append(name)
    return [component for component in members.values() if len(component) > 1]

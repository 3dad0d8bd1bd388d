"""Assigns samples to groups, which a train/test split never divides."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from pathlib import Path

import attrs

from cilcore.data.deduplication.search import DuplicateReport
from cilcore.errors import InputError, format_truncated_list
from cilcore.events import Emit, Note
from cilcore.grouping import leaders
from cilcore.layouts import PictureIndex
from cilcore.names import make_casefold_key
from cilcore.structures import Sample
from cilcore.tables import read_columns

_AUGMENTED_NAME = re.compile(
    r"(.+?)([._-]rf[._-][0-9a-f]{32}|(?<=\.[a-z]{3})_[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}).*",
    re.IGNORECASE,
)
"""Roboflow's STEM.rf.HASH.jpg, and Augmentor's NAME.jpg_UUID.jpg."""
MAX_VERSION_COUNT = 50
"""More versions than Roboflow makes of one image share a default name, such as image.jpg."""


@attrs.frozen
class GroupAssignment:
    """The final groups of one source.

    Attributes:
        samples: The readable samples, each with its `group` set.
        adjacent_groups: For an image at the boundary of a segment, the other groups it overlaps.
    """

    samples: list[Sample]
    adjacent_groups: Mapping[str, Set[str]]


def assign_groups(
    samples: Sequence[Sample],
    declared_links: Sequence[Sequence[str]],
    report: DuplicateReport,
    unreadable: Collection[str],
    prefix: str,
) -> GroupAssignment:
    """Make one group of each connected set of declared links, duplicates and overlaps.

    Args:
        samples: All samples of the source.
        declared_links: The result of `find_declared_links`.
        report: The result of `find_duplicates`.
        unreadable: Image names whose samples are dropped. They still connect their groups.
        prefix: Prepended to each sample id and group name, to make them unique across sources.
    """
    links = [*declared_links, *report.duplicates, *report.overlaps]
    group_by_image = leaders({sample.picture for sample in samples}, links)
    grouped = [
        attrs.evolve(sample, id=prefix + sample.id, group=prefix + group_by_image[sample.picture])
        for sample in samples
        if sample.picture not in unreadable
    ]
    adjacent_groups: dict[str, set[str]] = defaultdict(set)
    duplicates_by_image = {name: names for names in report.duplicates for name in names}
    for pair in report.boundary_pairs:
        for image, other in (pair, pair[::-1]):
            for duplicate in duplicates_by_image.get(image, [image]):
                adjacent_groups[duplicate].add(prefix + group_by_image[other])
    return GroupAssignment(grouped, dict(adjacent_groups))


def find_declared_links(
    samples: Sequence[Sample], groups_file: Path | None, root: Path | None, emit: Emit
) -> list[Sequence[str]]:
    """Return the sets of image names that the metadata puts in one group.

    They come from `Sample.group`, the file names of offline augmentations, and `groups_file`.

    Args:
        samples: The source's samples.
        groups_file: The value of `data.groups`: a CSV file with the columns `path` and `group`.
        root: The directory that the image names are relative to.
        emit: Receives a note about the images that `groups_file` omits.

    Raises:
        InputError: `groups_file` is malformed, has an ambiguous path, or matches no image.
    """
    members: dict[tuple[str, str], list[str]] = defaultdict(list)
    for sample in samples:
        if sample.group is not None:
            members["source", sample.group].append(sample.picture)
    links: list[Sequence[str]] = [*_find_augmented_versions(samples)]
    if groups_file:
        images = {sample.picture for sample in samples}
        rows = list(_read_groups_file(groups_file, PictureIndex(root or Path(), images)))
        if not rows:
            raise InputError(
                f"data.groups: no path in {groups_file} matches an image of the data, "
                f"such as {min(images, default='')}"
            )
        for image, group in rows:
            members["file", make_casefold_key(group)].append(image)
        if missing := sorted(images - {image for image, _ in rows}):
            listing = format_truncated_list(missing)
            emit(Note(f"{len(missing)} images are not in {groups_file.name}: {listing}"))
    return [*links, *members.values()]


def _find_augmented_versions(samples: Sequence[Sample]) -> Iterator[list[str]]:
    """Yield the images whose file names state that they were made from one original."""
    versions: dict[tuple[str, str], set[str]] = defaultdict(set)
    for sample in samples:
        if match := _AUGMENTED_NAME.fullmatch(sample.picture.rpartition("/")[2]):
            # Class directories often number their files alike, and a version keeps its class.
            versions[match[1], "" if sample.box else sample.label].add(sample.picture)
    yield from (sorted(names) for names in versions.values() if len(names) <= MAX_VERSION_COUNT)


def _read_groups_file(file: Path, index: PictureIndex) -> Iterator[tuple[str, str]]:
    """Yield (image name, group) for each row whose path matches an image."""
    for line_number, (path, group) in read_columns(file, ("path", "group")):
        if len(matches := index.find(path, file.parent)) > 1:
            listing = format_truncated_list(matches)
            raise InputError(f"{file}, line {line_number}: {path!r} could be {listing}")
        yield from ((image, group) for image in matches)

"""Merges the entries of several lists, and any class directories, into samples."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import attrs

from cilcore import InputError, Sample
from cilcore.builtin.lists.discovery import ListDirectory
from cilcore.builtin.lists.entries import Entry, ImageList
from cilcore.errors import format_truncated_list
from cilcore.files import ScanLog
from cilcore.grouping import leaders
from cilcore.layouts import find_split_names
from cilcore.names import make_alphanumeric_key, make_casefold_key, normalize_name


def merge_entries(lists: Sequence[ImageList], directory: ListDirectory) -> dict[str, Entry]:
    """Return one entry for each listed image that exists, by the image's path.

    Raises:
        InputError: If lists give an image different labels, or give alternative splits.
    """
    scan_log, merged = directory.scan_log, dict[str, Entry]()
    held_out: dict[str, Path] = {}
    has_train_list = any(
        make_alphanumeric_key(image_list.file.stem).endswith("train") for image_list in lists
    )
    for image_list in lists:
        is_union = has_train_list and "trainval" in make_alphanumeric_key(image_list.file.stem)
        images = directory.resolver.resolve(image_list)
        for entry, image in zip(image_list.entries, images, strict=True):
            if is_union:
                entry = attrs.evolve(entry, split=None)
            if image_list.has_labels and not entry.labels:
                scan_log.add("rows left out, as they have no label", entry.location)
            elif image:
                if entry.split in ("val", "test"):
                    held_out[image] = image_list.file
                first = merged.get(image)
                merged[image] = _merge_pair(image, first, entry, scan_log) if first else entry
            elif not entry.labels and not entry.split:
                scan_log.add("rows left out, as their image does not exist", entry.location)
            else:
                message = f"{entry.location}: image {entry.path!r} does not exist"
                scan_log.unreadable[entry.location] = message
    if len(held_out) > 1 and all(merged[image].split == "train" for image in held_out):
        names = format_truncated_list(sorted({file.name for file in held_out.values()}))
        raise InputError(
            f"every image that {names} holds out is also listed for training. Keep the lists of "
            'one split only, or set data.use to "folders" to ignore them'
        )
    return merged


def _merge_pair(image: str, first: Entry, second: Entry, scan_log: ScanLog) -> Entry:
    if first.labels and second.labels:
        if [*map(normalize_name, first.labels)] != [*map(normalize_name, second.labels)]:
            raise InputError(
                f"{second.location}: {image} is listed as {', '.join(first.labels)!r} and "
                f"{', '.join(second.labels)!r} (see {first.location})"
            )
        scan_log.add("rows left out, as they repeat an image", second.location)
    # An image that is listed for training and for testing must not be tested.
    split = "train" if second.split == "train" else first.split or second.split
    labels, groups = first.labels or second.labels, [*first.groups, *second.groups]
    return attrs.evolve(first, labels=labels, split=split, groups=groups)


def make_samples(
    entries: Mapping[str, Entry], directory: ListDirectory, *, use_unlisted: bool
) -> list[Sample]:
    """Convert merged entries to samples. Class directories supply what the lists do not state.

    Args:
        entries: The entries, by image.
        directory: The data.
        use_unlisted: Whether images in a split that no list covers may be used.

    Raises:
        InputError: If most images have several labels, or lists and directories share no class.
    """
    scan_log, samples = directory.scan_log, dict[str, Sample]()
    stated = {make_casefold_key(label) for entry in entries.values() for label in entry.labels}
    multi_label = [entry.location for entry in entries.values() if len(entry.labels) > 1]
    if 2 * len(multi_label) > len(entries):
        raise InputError(
            f"the data is multi-label: {len(multi_label)} of {len(entries)} images have several "
            f"labels ({format_truncated_list(multi_label)}), but a sample must have one class"
        )
    links = defaultdict(list)
    for image, entry in entries.items():
        for key in entry.groups:
            links[key].append(image)
    groups = leaders(entries, links.values())
    for image, entry in entries.items():
        labels = entry.labels
        if not labels and (directory_sample := directory.directory_samples.get(image)):
            labels = (
                [directory_sample.label]
                if not stated or make_casefold_key(directory_sample.label) in stated
                else []
            )
        if len(labels) == 1:
            group = groups[image] if entry.groups else None
            samples[image] = Sample(
                id=image, label=labels[0], picture=image, side=entry.split, group=group
            )
        else:
            reason = "several labels" if labels else "no label"
            scan_log.add(f"rows left out, as they have {reason}", entry.location)
    listed = _add_directory_splits(list(samples.values()))
    return [*listed, *_find_unlisted(entries, listed, directory, stated if use_unlisted else None)]


def _add_directory_splits(samples: Sequence[Sample]) -> list[Sample]:
    """Give the samples that have no stated split that of their directory."""
    splits = find_split_names(part for sample in samples for part in sample.id.split("/")[:-1])
    for name in list(splits):
        inside = {s.label for s in samples if f"/{name}/" in f"/{s.id}"}
        outside = {s.label for s in samples if f"/{name}/" not in f"/{s.id}"}
        is_class = len(inside) == 1 and outside and inside.isdisjoint(outside)
        if is_class and (
            len(set(splits.values())) == 1
            or make_alphanumeric_key(name) == make_alphanumeric_key(min(inside))
        ):
            del splits[name]

    def add_split(sample: Sample) -> Sample:
        split = next(filter(None, map(splits.get, sample.id.split("/")[:-1])), None)
        return attrs.evolve(sample, side=split) if split and not sample.side else sample

    return list(map(add_split, samples))


def _find_unlisted(
    entries: Mapping[str, Entry],
    listed: Iterable[Sample],
    directory: ListDirectory,
    stated_labels: set[str] | None,
) -> list[Sample]:
    """Return the samples of the splits that have class directories instead of a list."""
    if stated_labels is None:
        return []
    unlisted = [s for image, s in directory.directory_samples.items() if image not in entries]
    if not stated_labels and all(entry.split != "train" for entry in entries.values()):
        return unlisted
    covered = {None, *(sample.side for sample in listed)}
    unlisted = [sample for sample in unlisted if sample.side not in covered]
    labels = {make_casefold_key(sample.label) for sample in unlisted}
    if not stated_labels or not labels or labels & stated_labels:
        return unlisted
    if any(sample.side == "train" for sample in unlisted):
        raise InputError(
            f"the listed labels ({format_truncated_list(sorted(stated_labels))}) are not those of "
            f"the class directories ({format_truncated_list(sorted(labels))}); "
            "name numeric labels in a classes.txt"
        )
    return []

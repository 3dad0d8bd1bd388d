"""Cleans class labels: merges alternative spellings, and detects very rare classes."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

import attrs

from cilcore.errors import InputError
from cilcore.limits import MOST_CLASSES
from cilcore.names import make_casefold_key, normalize_name
from cilcore.structures import Sample

MAX_RARE_CLASS_SIZE = 4
MAX_RARE_CLASS_FRACTION = 1 / 20
"""Relative to the median size of the classes larger than `MAX_RARE_CLASS_SIZE`."""
MAX_TYPO_FRACTION = 1 / 4
"""A spelling is a typo if its count is below this fraction of the canonical spelling's."""


def merge_label_spellings(
    samples: Sequence[Sample], spellings: str, emit_note: Callable[[str], None]
) -> list[Sample]:
    """Normalize the labels, and merge those that differ only in case or spacing.

    Args:
        samples: The source's samples.
        spellings: The value of `data.spellings`: "auto", "merge" or "keep".
        emit_note: Receives a message for each merged label.

    Raises:
        InputError: There are too many classes, or `spellings` is "auto" and two spellings are
            both common in one split.
    """
    normalized = {label: normalize_name(label) for label in {sample.label for sample in samples}}
    renames = {old: new for old, new in normalized.items() if new and new != old}
    samples = _rename_labels(samples, renames)
    counts = Counter(sample.label for sample in samples)
    if len(counts) > MOST_CLASSES:
        raise InputError(f"the data has {len(counts):,} classes; the limit is {MOST_CLASSES:,}")
    splits, variants = defaultdict(set), defaultdict(list)
    for sample in samples:
        splits[sample.label].add(sample.side)
    for label in sorted(counts, key=lambda label: ("train" not in splits[label], -counts[label])):
        # "A" and "a" are two letters.
        if len(label) > 1 and spellings != "keep":
            variants[make_casefold_key(label)].append(label)
    merges = {variant: first for first, *others in variants.values() for variant in others}
    for variant, canonical in merges.items():
        is_rare = counts[variant] < MAX_TYPO_FRACTION * counts[canonical]
        is_typo = is_rare or not splits[variant] & splits[canonical]
        if spellings == "auto" and not is_typo:
            raise InputError(
                f"the labels {canonical!r} and {variant!r} differ only in case or spacing. Set "
                'data.spellings to "merge" if they are one class, or to "keep" if they are two'
            )
        emit_note(f"merged the label {variant!r} into {canonical!r}, in {counts[variant]} samples")
    return _rename_labels(samples, merges)


def _rename_labels(samples: Sequence[Sample], names: Mapping[str, str]) -> list[Sample]:
    return [attrs.evolve(s, label=names[s.label]) if s.label in names else s for s in samples]


def find_rare_classes(samples: Sequence[Sample]) -> dict[str, list[str]]:
    """Return the sample ids of each class that is so small that its label may be a typo."""
    ids_by_label = defaultdict(list)
    for sample in samples:
        ids_by_label[sample.label].append(sample.id)
    sizes = [len(ids) for ids in ids_by_label.values() if len(ids) > MAX_RARE_CLASS_SIZE]
    if not sizes:
        return {}
    max_size = min(MAX_RARE_CLASS_SIZE, MAX_RARE_CLASS_FRACTION * statistics.median(sizes))
    return {label: ids for label, ids in ids_by_label.items() if len(ids) <= max_size}

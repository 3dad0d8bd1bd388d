"""Audits a data set for problems that would bias accuracy upward, or make a run fail."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Literal

import attrs

from cilcore.components.registry import Registry
from cilcore.data.folds import assign_folds
from cilcore.data.size_shortcut import LabeledSize, measure_size_shortcut
from cilcore.data.source import ScannedSource, load_source
from cilcore.errors import format_truncated_list
from cilcore.recipe.loader import Overrides, load_data, load_recipe
from cilcore.structures import Sample

Kind = Literal[
    "size-shortcut", "duplicate", "overlap", "conflicting-label", "unreadable", "stray-class"
]
MAX_EXAMPLE_COUNT = 10


@attrs.frozen
class Finding:
    """One kind of problem in a data set.

    Attributes:
        kind: The problem's identifier.
        count: The number of affected images, files or samples.
        examples: Some of their names.
        summary: A description of the problem.
        advice: The recommended fix.
        accuracy: For a size shortcut, the accuracy in percent from image size alone.
    """

    kind: Kind
    count: int
    examples: Sequence[str]
    summary: str
    advice: str
    accuracy: float | None = None


def audit(
    path: str | PathLike[str],
    *,
    recipe: str | PathLike[str] | None = None,
    overrides: Overrides = None,
    plugins: Iterable[object] = (),
) -> list[Finding]:
    """Check a data set for duplicates, overlaps, size shortcuts, label errors and bad files.

    Args:
        path: The data, as for `--data`.
        recipe: A recipe whose `[data]` options and `view.window` apply.
        overrides: Recipe values by dotted key, such as {"data.use": "csv"}.
        plugins: Plugin objects to register besides the installed ones.

    Returns:
        One finding for each kind of problem that is present.

    Raises:
        InputError: No reader recognizes the data, or it is invalid.
    """
    registry = Registry(plugins)
    if recipe:
        source = load_recipe(recipe, data=path, overrides=overrides, registry=registry).sources[""]
        data, window = source.data, source.view.options.window
    else:
        data = load_data(path, registry, overrides)
        window = data.cls.window
    scanned = load_source("", data.with_options(skip_unreadable=True), None, registry.emit)
    return collect_findings(scanned, window)


def collect_findings(source: ScannedSource, window: int) -> list[Finding]:
    """Run every check on `source`.

    Args:
        source: Loaded with `skip_unreadable`.
        window: The value of `view.window`, or 0 for none.
    """
    samples_by_image = defaultdict(list)
    for sample in source.samples:
        samples_by_image[sample.picture].append(sample)
    return [
        *_check_size_shortcut(source, window),
        *_check_duplicates(source, samples_by_image),
        *_check_label_conflicts(source.duplicate_report.duplicates, samples_by_image),
        *_check_unreadable_files(source),
        *_check_stray_labels(source),
    ]


def _check_size_shortcut(source: ScannedSource, window: int) -> Iterator[Finding]:
    samples = [sample for sample in source.samples if not sample.box]
    sizes = source.duplicate_report.sizes
    if source.test_split:
        test_mask = [sample.side == source.test_split for sample in samples]
    else:
        fold_by_group = assign_folds(samples, 2, seed=0)
        test_mask = [fold_by_group[sample.subject] == 0 for sample in samples]
    train: list[LabeledSize] = []
    test: list[LabeledSize] = []
    for sample, is_test in zip(samples, test_mask, strict=True):
        (test if is_test else train).append((sizes[sample.picture], sample.label))
    if not (shortcut := measure_size_shortcut(train, test)):
        return
    id_by_size = {tuple(sizes[sample.picture]): sample.id for sample in samples}
    size_counts = Counter(tuple(sizes[sample.picture]) for sample in samples)
    min_length = min(min(size) for size in id_by_size)
    advice = (
        f"A run crops every image to the same {window} px window, which removes this."
        if 0 < window <= min_length
        else f"If the images have one spatial resolution, set view.window = {min_length} or less. "
        "If not, a run prints this accuracy beside its own, which should clearly exceed it."
    )
    summary = (
        f"Image size alone gives {shortcut.accuracy:.1f}% accuracy; always predicting the "
        f"majority class gives {shortcut.commonest_class:.1f}%."
    )
    examples = [id_by_size[size] for size, _ in size_counts.most_common(MAX_EXAMPLE_COUNT)]
    yield Finding("size-shortcut", len(samples), examples, summary, advice, shortcut.accuracy)


def _check_duplicates(
    source: ScannedSource, samples_by_image: Mapping[str, list[Sample]]
) -> Iterator[Finding]:
    report = source.duplicate_report
    kinds: list[tuple[Kind, Sequence[Sequence[str]], str]] = [
        ("duplicate", report.duplicates, "are equal up to flips, rotations or recompression"),
        ("overlap", report.overlaps, "show partly the same scene"),
    ]

    def is_test_image(name: str) -> bool:
        return samples_by_image[name][0].side == source.test_split

    for kind, sets, description in kinds:
        if not sets:
            continue
        count = sum(map(len, sets))
        advice = "A run keeps each set within one split. A custom split should too."
        if source.test_split:
            crossing_count = sum(len(set(map(is_test_image, names))) > 1 for names in sets)
            advice = f"{crossing_count:,} of the sets cross the predefined train/test split."
            if crossing_count:
                advice += (
                    " Move each into one split; until then, a run also prints its metrics "
                    "without them."
                )
        summary = f"{count:,} images, in {len(sets):,} sets, {description}."
        yield Finding(kind, count, _select_example_pairs(sets), summary, advice)


def _check_label_conflicts(
    duplicates: Sequence[Sequence[str]], samples_by_image: Mapping[str, list[Sample]]
) -> Iterator[Finding]:
    conflicts, count = [], 0
    for names in duplicates:
        name_by_labels = {frozenset(s.label for s in samples_by_image[n]): n for n in names}
        if len(name_by_labels) > 1:
            conflicts.append(list(name_by_labels.values()))
            count += len(names)
    if conflicts:
        summary = f"{count:,} images, in {len(conflicts):,} sets of duplicates, differ in label."
        advice = "Correct the labels or remove these images: no model can classify all correctly."
        yield Finding("conflicting-label", count, _select_example_pairs(conflicts), summary, advice)


def _select_example_pairs(sets: Sequence[Sequence[str]]) -> list[str]:
    return [name for names in sets[: MAX_EXAMPLE_COUNT // 2] for name in names[:2]]


def _check_unreadable_files(source: ScannedSource) -> Iterator[Finding]:
    if names := sorted(source.unreadable):
        summary = f"{len(names):,} files cannot be read. The first: {source.unreadable[names[0]]}"
        advice = "Repair or remove them, or skip them with data.skip_unreadable = true."
        yield Finding("unreadable", len(names), names, summary, advice)


def _check_stray_labels(source: ScannedSource) -> Iterator[Finding]:
    if ids_by_label := {**source.catalog.strays, **source.rare_classes}:
        all_ids = [id_ for ids in ids_by_label.values() for id_ in ids]
        labels = [f"{label!r} ({len(ids)})" for label, ids in ids_by_label.items()]
        listing = format_truncated_list(labels, MAX_EXAMPLE_COUNT)
        summary = f"These labels are very rare, or not defined by the data set: {listing}."
        advice = "Correct any that are typos. stream.class_order selects the classes to learn."
        yield Finding("stray-class", len(all_ids), all_ids[:MAX_EXAMPLE_COUNT], summary, advice)

"""Loads one data source (scan, deduplicate, group), and splits it into training and test sets."""

import functools
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, Literal

import attrs

from cilcore.components.data_interfaces import DataSource, View
from cilcore.data.decoder import Decoder
from cilcore.data.deduplication.search import DuplicateReport, find_duplicates
from cilcore.data.folds import assign_folds
from cilcore.data.groups import GroupAssignment, assign_groups
from cilcore.data.intensity.scale import IntensityScale
from cilcore.data.intensity.source import SourceIntensity
from cilcore.data.intensity.statistics import parse_stated_range
from cilcore.data.labels import find_rare_classes
from cilcore.data.scan import scan_source
from cilcore.errors import InputError, format_truncated_list
from cilcore.events import Emit, Note
from cilcore.recipe.schema import ComponentSpec
from cilcore.structures import Catalog, Sample, Side


@attrs.frozen(kw_only=True, eq=False)
class ScannedSource:
    """The grouped samples of a data source, and their decoder. `load_source` creates it."""

    name: str
    reader: DataSource
    catalog: Catalog
    duplicate_report: DuplicateReport
    groups: GroupAssignment
    unreadable: Mapping[str, str]
    """The error message of each file that could not be scanned or decoded."""
    decoder: Decoder
    intensity: SourceIntensity
    _window: int | None
    _emit_note: Callable[[str], None]

    @property
    def samples(self) -> list[Sample]:
        """The readable samples, sorted by id, each with its final group."""
        return self.groups.samples

    @functools.cached_property
    def has_boxes(self) -> bool:
        """Whether every sample is a bounding box."""
        return all(sample.box for sample in self.samples)

    @functools.cached_property
    def rare_classes(self) -> dict[str, list[str]]:
        """The sample ids of each class that is much smaller than the median class."""
        return find_rare_classes(self.samples)

    @property
    def suspected_typos(self) -> dict[str, list[str]]:
        """The rare classes of box data, whose labels are typed. A small directory is deliberate."""
        return self.rare_classes if self.has_boxes else {}

    @functools.cached_property
    def test_split(self) -> Side | None:
        """The predefined split that serves as the test set, or None if the data has none."""
        for candidate in ("test", "val"):
            if candidate in self._splits:
                return candidate if len(self._splits) > 1 else None
        return None

    @functools.cached_property
    def _splits(self) -> set[Side | None]:
        return {sample.side for sample in self.samples}

    def get_effective_size(self, sample: Sample) -> Sequence[int] | None:
        """Return an image's (height, width) after any `view.window` crop, if it was measured.

        A box gives None: its shape is a legitimate feature, not a shortcut.
        """
        size = None if sample.box else self.duplicate_report.sizes.get(sample.picture)
        return [min(length, self._window) for length in size] if size and self._window else size

    def check_supports_folds(self) -> None:
        """Raise InputError if the source has a predefined test set, or `data.test` is false.

        Cross-validation would move the predefined test samples into training.
        """
        if self.test_split or not self.reader.options.test:
            reason = "has a predefined test set" if self.test_split else "has data.test = false"
            raise InputError(f"cannot split {self.name or 'this data'} into folds: it {reason}")

    def select_split(self, split: Literal["train", "test"]) -> list[Sample]:
        """Return the samples of one predefined split, or all samples if there is none."""
        if not self.test_split:
            return self.samples
        self._emit_note(f"using only the data's {split} split")
        train, test = self._apply_predefined_split()
        return test if split == "test" else train

    def split(self, options: Any) -> tuple[list[Sample], list[Sample]]:
        """Return the training and test samples: the predefined split, or else one grouped fold.

        Args:
            options: The source's `DataSource.Options`, with `split_seed` resolved.
        """
        if options.fold:
            self.check_supports_folds()
        if not options.test:
            return self.samples, []
        if self.test_split:
            return self._apply_predefined_split()
        fold_by_group = assign_folds(self.samples, options.folds, options.split_seed)
        self._emit_note(
            f"testing on fold {options.fold} of {options.folds} ({len(fold_by_group):,} groups)"
        )
        test_groups = {group for group, fold in fold_by_group.items() if fold == options.fold}
        train = [sample for sample in self.samples if sample.group not in test_groups]
        candidates = [sample for sample in self.samples if sample.group in test_groups]
        train_groups = {sample.group for sample in train}
        test = [sample for sample in candidates if not self.is_leaked(sample, train_groups)]
        if purged_count := len(candidates) - len(test):
            self._emit_note(
                f"excluded {purged_count:,} test samples that overlap a training segment"
            )
        return train, test

    def is_leaked(self, sample: Sample, train_groups: Set[str | None]) -> bool:
        """Return whether `sample` is in one of `train_groups`, or overlaps a frame of one."""
        adjacent = self.groups.adjacent_groups.get(sample.picture, ())
        return not train_groups.isdisjoint((sample.group, *adjacent))

    def is_held_out(self, sample: Sample) -> bool:
        """Return whether the predefined split excludes `sample` from training."""
        train_splits = self._splits & {"train", None} or {"val"}
        return bool(self.test_split) and sample.side not in train_splits

    def _apply_predefined_split(self) -> tuple[list[Sample], list[Sample]]:
        train = [sample for sample in self.samples if not self.is_held_out(sample)]
        test = [sample for sample in self.samples if sample.side == self.test_split]
        if unused_count := len(self.samples) - len(train) - len(test):
            self._emit_note(f"excluded the {unused_count:,} samples of the validation split")
        return train, test


def load_source(
    name: str,
    data: ComponentSpec[DataSource],
    view: ComponentSpec[View] | None,
    emit: Emit,
    *,
    as_boxes: bool = False,
    model_scale: IntensityScale | None = None,
) -> ScannedSource:
    """Scan a data source, find its duplicates, and assign each sample to a group.

    Args:
        name: The key under `data.sources`, or "". It prefixes sample ids, groups and notes.
        data: The data source and its options.
        view: The view that preprocesses the samples. None if no examples are needed.
        emit: Receives the progress and the notes.
        as_boxes: Whether an image without a box is treated as an already cropped box.
        model_scale: The intensity scale to convert to. If None, the training images set one.

    Raises:
        InputError: The data is invalid or unreadable.
    """

    def emit_note(text: str) -> None:
        emit(Note(f"{name}: {text}" if name else text))

    reader, options = data.build(), data.options
    scan = scan_source(reader, emit, emit_note)
    intensity = SourceIntensity(parse_stated_range(options.intensity_range), model_scale, emit_note)
    decoder = Decoder(reader, scan.samples, view, as_boxes, emit, intensity)
    report = DuplicateReport()
    if not reader.generated and (options.copies != "off" or options.skip_unreadable):
        report = find_duplicates(decoder, options.copies, scan.samples, scan.declared_links, emit)
    unreadable = {**scan.catalog.unreadable, **report.unreadable}
    for text in _format_load_notes(report, sorted(unreadable)):
        emit_note(text)
    prefix = f"{name}:" if name else ""
    source = ScannedSource(
        name=name,
        reader=reader,
        catalog=scan.catalog,
        duplicate_report=report,
        groups=assign_groups(scan.samples, scan.declared_links, report, unreadable, prefix),
        unreadable=unreadable,
        decoder=decoder,
        intensity=intensity,
        window=view.options.window if view else None,
        emit_note=emit_note,
    )
    intensity.assign_splits(source.samples, source.is_held_out)
    return source


def _format_load_notes(report: DuplicateReport, unreadable: Sequence[str]) -> list[str]:
    notes = []
    if unreadable:
        listing = format_truncated_list(unreadable)
        notes.append(f"skipped {len(unreadable):,} files that cannot be read: {listing}")
    notes += report.notes
    for kind, sets in [("duplicates", report.duplicates), ("overlaps", report.overlaps)]:
        if sets:
            notes.append(f"found {kind}: {sum(map(len, sets)):,} images in {len(sets):,} sets")
    return notes

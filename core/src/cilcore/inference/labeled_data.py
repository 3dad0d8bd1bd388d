"""Reads labelled data to train or evaluate a saved model."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal

import attrs
from torch.utils.data import Dataset as TorchDataset

from cilcore.components.data_interfaces import View
from cilcore.components.registry import Registry
from cilcore.data.dataset import Dataset
from cilcore.data.intensity.scale import IntensityScale
from cilcore.data.intensity.statistics import parse_stated_range
from cilcore.data.schedule import get_default_class_order
from cilcore.data.source import ScannedSource
from cilcore.errors import InputError, format_suggestion, format_truncated_list
from cilcore.events import Note
from cilcore.inference.class_names import check_new_class_names
from cilcore.inference.input_groups import group_inputs
from cilcore.inference.inputs import Input, Query, list_queries
from cilcore.inference.prediction import QueryPreprocessor, format_input_errors
from cilcore.layouts import is_folder_of_pictures, side_of
from cilcore.names import normalize_name
from cilcore.recipe.loader import Overrides, load_data
from cilcore.recipe.merge import build_overrides_layer
from cilcore.recipe.schema import ComponentSpec, Source
from cilcore.structures import Example, Task

Labelled = str | PathLike[str] | Mapping[str, Input | Iterable[Input]] | TorchDataset[Any]


@attrs.frozen(kw_only=True)
class LabeledDataReader:
    """Reads labelled data as `--data` does, with a saved model's view and intensity scale."""

    registry: Registry
    view: ComponentSpec[View]
    trained_on_boxes: bool
    model_classes: Collection[str]
    scale: IntensityScale

    def read(
        self,
        data: Labelled,
        split: Literal["train", "test"],
        classes: Sequence[str] = (),
        overrides: Overrides = None,
    ) -> tuple[Task[Example], IntensityScale]:
        """Read the examples of `classes`, or of all classes.

        Args:
            data: A path as for `--data`, a torch Dataset, or inputs by class name.
            split: The split to read, if the data has a predefined one.
            classes: The class names to read, in order.
            overrides: Reader options by dotted key.

        Returns:
            The examples, and the model's intensity scale after it has learned them.
        """
        if isinstance(data, Mapping):
            normalized = [
                (normalize_name(str(name)) or str(name), inputs) for name, inputs in data.items()
            ]
            names = self._select_classes(
                list(dict.fromkeys(name for name, _ in normalized)), classes, split
            )
            items = [(name, inputs) for name, inputs in normalized if name in names]
            examples, scale = self._read_inputs(items, split, overrides)
            return Task(names, examples), scale
        spec = load_data(data, self.registry, overrides)
        if split == "test":  # Groups matter only to what is learned.
            spec = spec.with_options(copies="off")
        emit, as_boxes = self.registry.emit, self.trained_on_boxes
        dataset = Dataset({"": Source(spec, self.view)}, emit, as_boxes, self.scale)
        source = dataset.sources[""]
        samples = source.select_split(split)
        available = get_default_class_order(
            {sample.label for sample in samples}, source.catalog.tasks
        )
        if split == "train" and not classes:
            available = self._select_default_classes(available, source)
        names = self._select_classes(available, classes, split)
        selected = set(names)
        samples = [sample for sample in samples if sample.label in selected]
        task = Task(names, dataset.load_examples(samples))
        conversions = source.intensity.list_conversions({sample.picture for sample in samples})
        return task, self.scale.extend(conversions)

    def _select_default_classes(self, available: list[str], source: ScannedSource) -> list[str]:
        """Return the classes to learn when none are named: all but the suspected typos."""
        top_directories = {sample.id.partition("/")[0] for sample in source.samples}
        is_directory_layout = all(
            f"/{s.label}/" in s.id and not s.side and not s.box for s in source.samples
        )
        if (
            len(top_directories) == 1
            and is_directory_layout
            and set(self.model_classes).isdisjoint(available)
        ):
            (directory,) = top_directories
            if not is_folder_of_pictures(directory) and not side_of(directory):
                raise InputError(
                    f"is {directory!r} one class, or are its subdirectories "
                    f"({format_truncated_list(available)}) the classes? For one class, put its "
                    "images directly in it; otherwise give that directory as the data"
                )
        typos = set(source.suspected_typos) - set(self.model_classes)
        if excluded := [name for name in available if name in typos]:
            listing = format_truncated_list(excluded)
            self.registry.emit(
                Note(f"excluded stray labels, unless --classes names them: {listing}")
            )
        return [name for name in available if name not in typos]

    def _read_inputs(
        self, items: Sequence[tuple[str, Input | Iterable[Input]]], split: str, overrides: Overrides
    ) -> tuple[list[Example], IntensityScale]:
        options = build_overrides_layer(overrides or {}).get("data", {})
        preprocessor = QueryPreprocessor(
            view=self.view.build(),
            readers=self.registry.readers().values(),
            trained_on_boxes=self.trained_on_boxes,
            crops=True,
            with_signatures=True,
            scale=self.scale,
            stated_range=parse_stated_range(options.get("intensity_range")),
        )
        pairs: list[tuple[Example, Query]] = []
        for label, inputs in items:
            queries = list(list_queries(inputs))
            query_by_id = {query.id: query for query in queries}
            for batch in preprocessor.iterate_batches(queries, self.registry.emit):
                pairs += [
                    (attrs.evolve(e, id=f"{label}/{e.id}", label=label), query_by_id[e.id])
                    for e in batch
                ]
            if preprocessor.errors:
                raise InputError(
                    f"in the class {label!r}: {format_input_errors(preprocessor.errors)}"
                )
        examples = [example for example, _ in pairs]
        if split == "train":
            copies = options.get("copies", "all")
            examples = group_inputs(
                pairs, preprocessor.readers, self.scale, copies, self.registry.emit
            )
        return examples, self.scale.extend(preprocessor.conversions)

    def _select_classes(
        self, available: list[str], classes: Sequence[str], split: str
    ) -> list[str]:
        # On a command line, several names may come as one with commas.
        requested = [
            n.strip()
            for name in classes
            for n in ([name] if name in available else name.split(","))
        ]
        for name in requested:
            if name not in available:
                raise InputError(
                    f"the data has no class {name!r}; {format_suggestion(name, available)}"
                )
        selected = list(dict.fromkeys(requested)) or available
        are_confirmed = bool(requested) or split == "test"
        check_new_class_names(
            selected, self.model_classes, self.registry.emit, are_confirmed=are_confirmed
        )
        return selected

"""Loads a saved model for prediction, evaluation and further learning."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import attrs

from cilcore.components.data_interfaces import View
from cilcore.components.registry import Registry
from cilcore.data.deduplication.signatures import find_near_copies
from cilcore.data.intensity.scale import UNRECORDED, IntensityScale, infer_legacy_scale
from cilcore.data.intensity.statistics import parse_stated_range
from cilcore.errors import InputError, format_suggestion, format_truncated_list
from cilcore.evaluation.calibration import learn_and_calibrate
from cilcore.events import Note
from cilcore.inference.evaluation import Evaluation, evaluate_examples
from cilcore.inference.inputs import Input, list_queries
from cilcore.inference.labeled_data import LabeledDataReader, Labelled
from cilcore.inference.prediction import (
    PartialPredictionError,
    Prediction,
    QueryPreprocessor,
    predict_examples,
)
from cilcore.recipe.loader import Overrides
from cilcore.recipe.parser import RecipeParser
from cilcore.recipe.schema import ComponentSpec
from cilcore.runtime.devices import select_device
from cilcore.storage.model_store import load_learner, save_learner
from cilcore.structures import Box, Example, Task


@attrs.frozen
class Lesson:
    """The result of `TrainedModel.learn`.

    Attributes:
        new_classes: The number of samples of each added class.
        known_classes: The number of additional samples of each existing class.
        already_learned: The number of samples skipped because the model has learned them.
    """

    new_classes: Mapping[str, int]
    known_classes: Mapping[str, int]
    already_learned: int


def load(
    folder: str | PathLike[str],
    *,
    device: str = "auto",
    source: str | None = None,
    plugins: Iterable[object] = (),
) -> "TrainedModel":
    """Load a saved model. This needs no network or data, and runs no code from `folder`.

    Args:
        folder: The model directory.
        device: "auto", or a torch device such as "cpu" or "cuda:0".
        source: For a model trained on several data sources, the one whose view applies.
        plugins: Plugin objects to register besides the installed ones.

    Raises:
        InputError: `folder` does not hold a valid model.
    """
    return TrainedModel(Path(folder), device, source, Registry(plugins))


class TrainedModel:
    """A saved model that can predict, be evaluated and learn more classes. `load` creates it."""

    def __init__(self, folder: Path, device: str, source: str | None, registry: Registry) -> None:
        self.learner, self._origin, self._checksum = load_learner(
            folder, select_device(device), registry
        )
        self._directory, self._source, self._registry = folder.resolve(), source, registry

    @property
    def classes(self) -> list[str]:
        """The class names, in training order."""
        return self.learner.model.classes

    @property
    def view(self) -> ComponentSpec[View]:
        """The view, which preprocesses the model's input images."""
        if not (name := self._resolve_source_name()):
            return self.learner.method.view
        table = {"view": self._origin.recipe["data"]["sources"][name]["view"]}
        return RecipeParser(table, self._registry, files_must_exist=False).parse_view()

    @property
    def trained_on_boxes(self) -> bool:
        """Whether the training samples were bounding boxes rather than whole images."""
        return self._origin.boxes[self._resolve_source_name()]

    @property
    def intensity(self) -> dict[str, Any] | None:
        """The training images' `encoding`, and the `range` of stored values that became [0, 1].

        `clip` is whether values outside the range are clipped. None if the model records no scale.
        """
        if (scale := self._get_scale()) == UNRECORDED:
            return None
        bounds = [scale.range.low, scale.range.high]
        return {"encoding": scale.encoding, "range": bounds, "clip": scale.range.is_stated}

    def predict(
        self,
        inputs: Input | Iterable[Input],
        *,
        boxes: Iterable[Sequence[int]] = (),
        crops: bool = False,
        unknown: float = 0,
        intensity_range: Sequence[float] | None = None,
    ) -> list[Prediction]:
        """Classify images, or the annotated bounding boxes in them.

        Args:
            inputs: Files, directories, Pillow images, arrays or tensors.
            boxes: (left, top, right, bottom) boxes to crop from every input.
            crops: Whether each input is one already cropped sample. Annotations are ignored.
            unknown: The open-set rejection threshold, in [0, 1). With 0.05, samples less typical
                than all but 5% of the training samples get the label None.
            intensity_range: The stored values of black and white in inputs that are not 8-bit,
                such as (0, 4095).

        Returns:
            One prediction for each sample, in input order.

        Raises:
            InputError: An argument is invalid, or `inputs` holds no image.
            PartialPredictionError: Some inputs cannot be used. It is an InputError that holds
                the predictions for all the others.
        """
        model, emit = self.learner.model, self._registry.emit
        if not 0 <= unknown < 1:
            raise InputError(f"unknown must be in [0, 1), got {unknown}")
        reason = "its run was unfinished, had calibrate = false, or had too few samples of a class"
        if unknown and not model.confidence.knows_familiarity:
            raise InputError(f"this model cannot answer 'unknown': {reason}")
        if not model.confidence.is_calibrated:
            emit(Note(f"this model's confidence is not calibrated: {reason}"))
        preprocessor = QueryPreprocessor(
            view=self.view.build(),
            readers=self._registry.readers().values(),
            trained_on_boxes=self.trained_on_boxes,
            crops=crops,
            scale=self._get_scale(),
            stated_range=parse_stated_range(intensity_range),
            boxes=[Box(*map(round, box)) for box in boxes],
        )
        batches = preprocessor.iterate_batches(list(list_queries(inputs)), emit)
        predictions = [row for batch in batches for row in predict_examples(model, batch, unknown)]
        if preprocessor.errors:
            raise PartialPredictionError(predictions, preprocessor.errors)
        return predictions

    def read(
        self,
        data: Labelled,
        side: Literal["train", "test"],
        classes: Sequence[str] = (),
        overrides: Overrides = None,
    ) -> Task[Example]:
        """Read labelled data, and preprocess it with the model's view.

        Args:
            data: A path as for `--data`, a torch Dataset, or inputs by class name.
            side: The split to read, if the data has a predefined one. Otherwise all is read.
            classes: The class names to read. By default all.
            overrides: Reader options by dotted key, such as {"data.use": "csv"}.
        """
        return self._create_reader().read(data, side, classes, overrides)[0]

    def test_examples(
        self, data: Labelled, *, keep_learned: bool = False, overrides: Overrides = None
    ) -> list[Example]:
        """Read the test split of `data`, or all of it, and exclude the learned samples.

        The arguments are those of `evaluate`.

        Raises:
            InputError: The model has learned every sample, and `keep_learned` is false.
        """
        examples = list(self.read(data, "test", overrides=overrides).items)
        if not keep_learned and not (examples := self.unlearned(examples)):
            raise InputError(
                "the model has learned every one of these samples, so they cannot test it; "
                "`cilcore evaluate --keep-learned` scores them anyway"
            )
        return examples

    def unlearned(self, examples: Sequence[Example]) -> list[Example]:
        """Return `examples` without the learned samples and their near duplicates, with a note."""
        learned = set[str]().union(*self.learner.learned.values())
        if ids := [example.id for example in examples if example.digest in learned]:
            text = f"excluded {len(ids)} test samples that the model has learned"
            self._registry.emit(Note(f"{text}: {format_truncated_list(ids)}"))
        examples = [example for example in examples if example.digest not in learned]
        queries = sorted({signature for example in examples for signature in example.signatures})
        flags = find_near_copies(queries, sorted(self.learner.signatures))
        matched_signatures = set(itertools.compress(queries, flags))
        if ids := [
            example.id
            for example in examples
            if matched_signatures.intersection(example.signatures)
        ]:
            text = f"excluded {len(ids)} test samples that are near copies of learned images"
            self._registry.emit(Note(f"{text}: {format_truncated_list(ids)}"))
        return [
            example for example in examples if matched_signatures.isdisjoint(example.signatures)
        ]

    def evaluate(
        self, data: Labelled, *, keep_learned: bool = False, overrides: Overrides = None
    ) -> Evaluation:
        """Evaluate the model on labelled data: its test split, if it has a predefined one.

        Args:
            data: A path as for `--data`, a torch Dataset, or inputs by class name.
            keep_learned: Whether to include the learned samples and their near duplicates.
            overrides: Reader options by dotted key, such as {"data.use": "csv"}.

        Raises:
            InputError: The data is invalid, or no sample remains to evaluate.
        """
        examples = self.test_examples(data, keep_learned=keep_learned, overrides=overrides)
        return evaluate_examples(self.learner.model, examples, self._registry.emit)

    def learn(
        self,
        data: Labelled,
        *,
        classes: Sequence[str] = (),
        dry_run: bool = False,
        overrides: Overrides = None,
    ) -> Lesson:
        """Learn new classes, or more samples of existing ones, as one incremental task.

        A failure leaves the model unchanged. Call `save` to persist the result.

        Args:
            data: A path as for `--data`, a torch Dataset, or inputs by class name.
            classes: The class names to learn, in order. By default all.
            dry_run: Whether to validate and count the samples without learning them.
            overrides: Reader options by dotted key, such as {"data.use": "csv"}.

        Raises:
            InputError: The data is invalid, or a new class name looks like a misspelling.
        """
        candidates, scale = self._create_reader().read(data, "train", classes, overrides)
        learned, items = self.learner.learned, self._select_new_examples(candidates.items)
        counts = Counter(example.label for example in items)
        task = Task([name for name in candidates.classes if counts[name]], items)
        self.learner.model.check_tasks([task.classes])
        if items and not dry_run:
            updated_learner = self.learner.copy()
            learn_and_calibrate(updated_learner, task)
            scales = {**self._origin.intensity, self._resolve_source_name(): scale}
            self.learner = updated_learner
            self._origin = attrs.evolve(self._origin, intensity=scales)
        return Lesson(
            new_classes={name: counts[name] for name in task.classes if name not in learned},
            known_classes={name: counts[name] for name in task.classes if name in learned},
            already_learned=len(candidates.items) - len(items),
        )

    def save(self, folder: str | PathLike[str] | None = None) -> Path:
        """Save the model, and return its directory.

        Args:
            folder: A new directory. By default the model is replaced in place, and the previous
                version is kept in `previous/`.

        Raises:
            InputError: `folder` holds another model, or another process has changed this one.
        """
        target = self._directory if folder is None else Path(folder).resolve()
        replaces = self._checksum if target == self._directory else None
        self._checksum = save_learner(
            self.learner, self._origin, target, replaces=replaces, keep_previous=True
        )
        self._directory = target
        return target

    def _get_scale(self) -> IntensityScale:
        if scale := self._origin.intensity.get(self._resolve_source_name()):
            return scale
        exemplars = self.learner.memory if len(self._origin.boxes) == 1 else ()
        return infer_legacy_scale([example.image for example in exemplars])

    def _create_reader(self) -> LabeledDataReader:
        return LabeledDataReader(
            registry=self._registry,
            view=self.view,
            trained_on_boxes=self.trained_on_boxes,
            model_classes=self.classes,
            scale=self._get_scale(),
        )

    def _select_new_examples(self, examples: Sequence[Example]) -> list[Example]:
        learned = self.learner.learned
        label_by_digest = {
            digest: label for label, digests in learned.items() for digest in digests
        }
        new_examples = [example for example in examples if example.digest not in label_by_digest]
        labels = {*learned, *(example.label for example in new_examples)}
        conflicts = [
            e
            for e in examples
            if e.digest in label_by_digest and e.digest not in learned.get(e.label, ())
        ]
        for example in conflicts:
            if example.label not in labels:
                raise InputError(
                    f"the class {example.label!r} has no new sample: for example, {example.id} "
                    f"was already learned as {label_by_digest[example.digest]!r}"
                )
        if conflicts:
            names = format_truncated_list([example.id for example in conflicts])
            self._registry.emit(Note(f"skipped samples already learned as another class: {names}"))
        return new_examples

    def _resolve_source_name(self) -> str:
        names = list(self._origin.boxes)
        if self._source is None and len(names) == 1:
            return names[0]
        if self._source not in names:
            if names == [""]:
                raise InputError("this model had one data source, so it takes no --source")
            hint = format_suggestion(self._source or "", names)
            raise InputError(f"--source must name the data source that these images match; {hint}")
        return self._source

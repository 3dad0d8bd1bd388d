"""Evaluates a saved model on labelled examples."""

from collections import Counter
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import attrs

from cilcore.components.interfaces import Model
from cilcore.errors import InputError, format_truncated_list
from cilcore.evaluation.metrics import (
    MetricAccumulator,
    MetricValue,
    compute_accuracies,
    compute_calibration_error,
)
from cilcore.evaluation.results import describe_classes, write_results
from cilcore.events import Emit, Note
from cilcore.files import refuse_unless_free
from cilcore.inference.prediction import Prediction, predict_examples
from cilcore.structures import Example


@attrs.frozen
class Evaluation:
    """The result of `TrainedModel.evaluate`.

    Attributes:
        results: The content of `results.json`.
        examples: The evaluated examples.
        predictions: The prediction for each example.
    """

    results: Mapping[str, Any]
    examples: Sequence[Example] = attrs.field(repr=False)
    predictions: Sequence[Prediction] = attrs.field(repr=False)

    @property
    def metrics(self) -> Mapping[str, MetricValue]:
        """The summary metrics, in percent."""
        metrics: Mapping[str, MetricValue] = self.results["metrics"]
        return metrics

    def save(self, folder: str | PathLike[str]) -> None:
        """Write `results.json` and `predictions.csv` to the new or empty directory `folder`."""
        refuse_unless_free(path := Path(folder))
        path.mkdir(parents=True, exist_ok=True)
        names = [prediction.nearest for prediction in self.predictions]
        write_results(path, self.examples, names, self.results)


def evaluate_examples(model: Model, examples: Sequence[Example], emit: Emit) -> Evaluation:
    """Compute the metrics that a run reports after its last task.

    Metrics that need the accuracy after earlier tasks, such as forgetting, are None. Examples of
    classes that the model has not learned are excluded, with a note.

    Raises:
        InputError: No example is of a class that the model has learned.
    """
    model_classes = set(model.classes)
    if unknown_classes := sorted({example.label for example in examples} - model_classes):
        listing = format_truncated_list(unknown_classes, 12)
        if not (examples := [example for example in examples if example.label in model_classes]):
            raise InputError(f"the model has learned none of the data's classes: {listing}")
        emit(Note(f"excluded classes that the model has not learned: {listing}"))
    predictions = predict_examples(model, examples, emit=emit)
    pairs = [(e.label, p.nearest) for e, p in zip(examples, predictions, strict=True)]
    accumulator = MetricAccumulator()
    for classes in filter(None, model.tasks):
        accumulator.add(classes, Counter(pairs))
    confidences = [prediction.confidence for prediction in predictions]
    metrics = {
        **accumulator.compute_summary_metrics(),
        **dict.fromkeys(["forgetting", "average_accuracy", "performance_drop"]),
        "accuracy": accumulator.accuracy_after_task[-1],
        "calibration_error": compute_calibration_error(confidences, [a == b for a, b in pairs]),
    }
    results = {
        "tasks": accumulator.tasks,
        "accuracy_by_task": accumulator.accuracy_matrix[-1],
        "metrics": metrics,
    }
    return Evaluation({**results, **describe_classes(accumulator)}, examples, predictions)


def compute_accuracy_by_class(model: Model, examples: Sequence[Example]) -> dict[str, float]:
    """Return the accuracy in percent for each class, and then for "(all samples)".

    A class that the model has not learned scores 0.
    """
    labels = [example.label for example in examples]
    pair_counts = Counter(zip(labels, model.classify(model.embed(examples)), strict=True))
    classes = list(dict.fromkeys(labels))
    groups = {name: [name] for name in classes} | {"(all samples)": classes}
    accuracies = zip(groups, compute_accuracies(pair_counts, groups.values()), strict=True)
    return {name: accuracy for name, accuracy in accuracies if accuracy is not None}

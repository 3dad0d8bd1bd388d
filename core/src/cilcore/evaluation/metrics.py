"""Computes class-incremental metrics. Values are percentages, or None if undefined."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import attrs

MetricValue = float | None


@attrs.frozen
class ClassMetrics:
    """The one-vs-rest metrics of one class."""

    test_count: int
    precision: MetricValue
    recall: MetricValue
    f1: MetricValue


class MetricAccumulator:
    """Accumulates the test results after each task."""

    def __init__(self) -> None:
        self.tasks: list[list[str]] = []
        self.accuracy_matrix: list[list[MetricValue]] = []
        """a[i][j]: the accuracy on task j's classes after task i."""
        self.accuracy_after_task: list[MetricValue] = []
        """A_t: the accuracy on all classes seen, with equal weight for every sample."""
        self._pair_counts: Counter[tuple[str, str]] = Counter()

    def add(self, classes: Sequence[str], pair_counts: Mapping[tuple[str, str], int]) -> None:
        """Record a task's classes, and the count of each (label, prediction) in its test."""
        self.tasks.append(list(classes))
        self._pair_counts = Counter(pair_counts)
        *by_task, overall = compute_accuracies(pair_counts, [*self.tasks, self.classes])
        self.accuracy_matrix.append(by_task)
        self.accuracy_after_task.append(overall)

    @property
    def classes(self) -> list[str]:
        """The class names, in training order."""
        return list(dict.fromkeys(name for task in self.tasks for name in task))

    def compute_confusion_matrix(self) -> list[list[int]]:
        """Return the counts after the last task, indexed by [label][prediction]."""
        classes = self.classes
        return [
            [self._pair_counts[label, prediction] for prediction in classes] for label in classes
        ]

    def compute_class_metrics(self) -> dict[str, ClassMetrics]:
        """Return each class's metrics after the last task. They are None for an untested class."""
        label_counts, prediction_counts = Counter[str](), Counter[str]()
        for (label, prediction), count in self._pair_counts.items():
            label_counts[label] += count
            prediction_counts[prediction] += count

        def compute_for_class(name: str) -> ClassMetrics:
            if not label_counts[name]:
                return ClassMetrics(0, None, None, None)
            true_positives = self._pair_counts[name, name]
            return ClassMetrics(
                test_count=label_counts[name],
                precision=compute_percentage(true_positives, prediction_counts[name]),
                recall=compute_percentage(true_positives, label_counts[name]),
                f1=compute_percentage(
                    2 * true_positives, label_counts[name] + prediction_counts[name]
                ),
            )

        return {name: compute_for_class(name) for name in self.classes}

    def compute_summary_metrics(self) -> dict[str, MetricValue]:
        """Return the summary metrics, under their keys in `results.json`."""
        tested = [
            metrics for metrics in self.compute_class_metrics().values() if metrics.test_count
        ]
        first, last = self.accuracy_after_task[0], self.accuracy_after_task[-1]
        return {
            "acc": _compute_mean(self.accuracy_matrix[-1]),
            "forgetting": compute_forgetting(self.accuracy_matrix),
            "average_accuracy": _compute_mean(self.accuracy_after_task),
            "performance_drop": None if first is None or last is None else first - last,
            # A class that is never predicted counts as 0, or omitting it would raise the mean.
            "macro_precision": _compute_mean(metrics.precision or 0 for metrics in tested),
            "macro_recall": _compute_mean(metrics.recall for metrics in tested),
            "macro_f1": _compute_mean(metrics.f1 for metrics in tested),
        }


def compute_accuracies(
    pair_counts: Mapping[tuple[str, str], int], class_groups: Iterable[Sequence[str]]
) -> list[MetricValue]:
    """Return the accuracy on the samples of each group of classes, in percent.

    Args:
        pair_counts: The number of samples with each (label, prediction).
        class_groups: The labels of each group. A group without samples gives None.
    """
    sample_counts = Counter[str]()
    for (label, _), count in pair_counts.items():
        sample_counts[label] += count
    return [
        compute_percentage(
            sum(pair_counts.get((name, name), 0) for name in group),
            sum(sample_counts[name] for name in group),
        )
        for group in class_groups
    ]


def compute_forgetting(accuracy_matrix: Sequence[Sequence[MetricValue]]) -> MetricValue:
    """Return the best earlier accuracy minus the final one, averaged over all but the last task."""
    *earlier, last = accuracy_matrix
    return _compute_mean(
        max(row[task] or 0 for row in earlier[task:]) - final
        for task, final in enumerate(last[:-1])
        if final is not None
    )


def compute_calibration_error(
    confidences: Sequence[float], correct: Sequence[bool], bin_count: int = 15
) -> MetricValue:
    """Return the expected calibration error (ECE) in percent, over equal-width confidence bins."""
    bin_errors = [0.0] * bin_count
    for confidence, is_correct in zip(confidences, correct, strict=True):
        bin_errors[min(int(confidence * bin_count), bin_count - 1)] += confidence - is_correct
    return 100 * sum(map(abs, bin_errors)) / len(correct) if correct else None


def summarize_values(values: Iterable[MetricValue]) -> dict[str, MetricValue]:
    """Return the count `n`, `mean` and sample standard deviation `std`, ignoring None."""
    defined = [value for value in values if value is not None]
    deviation = statistics.stdev(defined) if len(defined) > 1 else None
    return {"n": len(defined), "mean": _compute_mean(defined), "std": deviation}


def compute_percentage(count: int, total: int) -> MetricValue:
    """Return `count` as a percentage of `total`, or None if `total` is 0."""
    return 100 * count / total if total else None


def _compute_mean(values: Iterable[MetricValue]) -> MetricValue:
    defined = [value for value in values if value is not None]
    return statistics.fmean(defined) if defined else None

"""Prints the results of runs, comparisons, evaluation and learning as text tables."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from cilcore.errors import format_truncated_list
from cilcore.tables import print_table, printable

if TYPE_CHECKING:
    from cilcore.evaluation.results import Run, Summary
    from cilcore.experiments.comparison import Comparison
    from cilcore.inference.trained_model import Lesson

_METRIC_DESCRIPTIONS = {
    "acc": "final accuracy, averaged over tasks",
    "forgetting": "mean drop from each earlier task's best accuracy",
    "average_accuracy": "mean of the accuracies after each task",
    "performance_drop": "first minus last of those accuracies",
    "accuracy": "averaged over samples",
    "calibration_error": "mean gap between confidence and accuracy",
    "macro_precision": "final precision, averaged over classes",
}


def print_run(run: "Run") -> None:
    """Print a run's accuracy matrix, per-class metrics and overall metrics."""
    results = run.results
    if results["accuracy_after_task"][-1] is None:
        rows = [[name, str(row["train_count"])] for name, row in results["per_class"].items()]
        print_table([["Class", "train"], *rows])
        _print_caveats(results)
        click.echo(f"There were no test samples, so there are no metrics.\nSaved in {run.folder}")
        return
    tasks, matrix = results["tasks"], results["accuracy_matrix"]
    rows = [["Accuracy (%) on", *(f"after {number}" for number in range(1, len(tasks) + 1))]]
    for index, classes in enumerate(tasks):
        cells = (_format_metric(row[index]) if index < len(row) else "" for row in matrix)
        rows.append([f"task {index + 1}: {format_truncated_list(classes, 4)}", *cells])
    print_table([*rows, ["all classes seen", *map(_format_metric, results["accuracy_after_task"])]])

    click.echo()
    _print_metrics(results, ["train_count", "test_count"])
    _print_caveats(results)
    click.echo(f"Saved in {run.folder}")


def print_evaluation(results: Mapping[str, Any]) -> None:
    """Print an evaluation's confusion matrix, per-class metrics and overall metrics."""
    classes, counts = results["confusion_matrix"]["classes"], results["confusion_matrix"]["counts"]
    rows = [[name, *map(str, row)] for name, row in zip(classes, counts, strict=True)]
    print_table([["Label / prediction", *classes], *rows])
    click.echo()
    defined_metrics = {
        name: value for name, value in results["metrics"].items() if value is not None
    }
    _print_metrics({**results, "metrics": defined_metrics}, ["test_count"])


def _print_metrics(results: Mapping[str, Any], count_keys: list[str]) -> None:
    rows = [
        ["Class", *(key.removesuffix("_count") for key in count_keys), "precision", "recall", "F1"]
    ]
    for name, row in results["per_class"].items():
        cells = (_format_metric(row[key]) for key in ("precision", "recall", "f1"))
        rows.append([name, *(str(row[key] or "none") for key in count_keys), *cells])
    print_table(rows)
    click.echo()
    columns = {"%": results["metrics"]}
    if results.get("without_leaks"):
        columns["without leaks"] = results["without_leaks"]["metrics"]
    rows = [
        [
            key,
            _METRIC_DESCRIPTIONS.get(key, ""),
            *(_format_metric(column[key]) for column in columns.values()),
        ]
        for key in results["metrics"]
    ]
    print_table([["Metric", "", *columns], *rows], text_columns=2)


def print_learning_summary(lesson: "Lesson", dry_run: bool) -> None:
    """Print the sample count of each class that was learned, or with `dry_run` would be."""
    rows = [[name, "new", str(count)] for name, count in lesson.new_classes.items()]
    rows += [[name, "known", str(count)] for name, count in lesson.known_classes.items()]
    if rows:
        print_table(
            [["Would learn" if dry_run else "Learned", "", "samples"], *rows], text_columns=2
        )
    if lesson.already_learned:
        click.echo(f"Left out {lesson.already_learned} samples that the model has already learned.")
    if not rows:
        click.echo("There is nothing new to learn.")


def print_accuracy_change(before: Mapping[str, float], after: Mapping[str, float]) -> None:
    """Print the per-class accuracy before and after learning."""
    click.echo()
    rows = [
        [name, _format_metric(value), _format_metric(after.get(name))]
        for name, value in before.items()
    ]
    print_table([["Test accuracy (%)", "before", "after"], *rows])


def print_summary(summary: "Summary") -> None:
    """Print each run's metrics, and their mean and sample standard deviation."""
    content = summary.to_json()
    rows = [["Run", *summary.metrics]]
    rows += [
        [name, *map(_format_metric, metrics.values())] for name, metrics in content["runs"].items()
    ]
    for key, title in (("mean", f"mean of {content['n']}"), ("std", "sample SD")):
        rows.append(
            [title, *(_format_metric(statistics[key]) for statistics in summary.metrics.values())]
        )
    if leak_free := content["metrics_without_leaks"]:
        for name, run in zip(content["runs"], summary.runs, strict=True):
            metrics = (run.results["without_leaks"] or run.results)["metrics"]
            rows.append([f"{name} without leaks", *map(_format_metric, metrics.values())])
        for key, title in (("mean", "mean without leaks"), ("std", "sample SD without leaks")):
            rows.append(
                [title, *(_format_metric(statistics[key]) for statistics in leak_free.values())]
            )
    print_table(rows)
    leaking_runs = (run for run in summary.runs if run.results["without_leaks"])
    _print_caveats(next(leaking_runs, summary.runs[0]).results)
    click.echo(f"Saved in {summary.folder}")


def print_comparison(comparison: "Comparison") -> None:
    """Print the tables of means and paired differences, and their caveats."""
    for caption, rows in comparison.tables():
        click.echo(f"{printable(caption)}:")
        print_table(rows)
        click.echo()
    for note in comparison.caveats():
        click.echo(printable(note))


def _print_caveats(results: Mapping[str, Any]) -> None:
    click.echo()
    if results["data"]["generated"]:
        click.echo("These metrics are from generated data.")
    if leak_free := results["without_leaks"]:
        click.echo(
            f"The predefined split leaks: {len(leak_free['leaked']):,} test samples share a group "
            "with training samples. Use the metrics without leaks."
        )
    if shortcut := results["size_shortcut"]:
        click.echo(
            f"Image size alone gives {shortcut['accuracy']:.1f}% accuracy, against the "
            f"model's {results['accuracy_after_task'][-1]:.1f}%. See `cilcore audit`."
        )
    for weights in results["weights"]:
        if weights["sha256"] is None:
            click.echo(f"{weights['tag']} started untrained, with no pretrained weights.")


def _format_metric(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"

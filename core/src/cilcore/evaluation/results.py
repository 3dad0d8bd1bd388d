"""Defines `Run` and `Summary`, and builds the content of `results.json` and `summary.json`."""

import contextlib
import importlib.metadata
import io
import platform
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from cilcore.components.registry import Registry
from cilcore.data.dataset import Dataset
from cilcore.data.intensity.scale import UNRECORDED
from cilcore.data.plan import Plan, make_plan
from cilcore.data.size_shortcut import measure_size_shortcut
from cilcore.engine.learner import Learner
from cilcore.errors import InputError, format_truncated_list
from cilcore.evaluation.metrics import MetricAccumulator, MetricValue, summarize_values
from cilcore.events import Emit, Note, ignore
from cilcore.files import write_atomically, write_json
from cilcore.recipe.loader import Data, load_recipe
from cilcore.recipe.schema import Recipe
from cilcore.runtime import distributed
from cilcore.storage.model_store import read_learned_digests
from cilcore.storage.task_record import TaskRecord
from cilcore.structures import Example, Sample
from cilcore.tables import as_text, read_columns, write_rows

PREDICTIONS_FILE, SUMMARY_FILE = "predictions.csv", "summary.json"


@attrs.frozen
class Run:
    """The results of one finished run, whose output directory is `folder`."""

    folder: Path
    results: Mapping[str, Any] = attrs.field(repr=False)
    """The content of `results.json`."""

    @property
    def metrics(self) -> Mapping[str, MetricValue]:
        """The summary metrics, in percent."""
        metrics: Mapping[str, MetricValue] = self.results["metrics"]
        return metrics

    def test_examples(self, data: Data = None, plugins: Iterable[object] = ()) -> list[Example]:
        """Reload the examples that the run was tested on.

        Args:
            data: The current location of the data, if it has moved.
            plugins: Hook implementations to add to the installed ones.

        Raises:
            InputError: The data is missing, or has changed since the run.
        """
        registry = Registry(plugins)
        file = self.folder / "recipe.toml"
        recipe = load_recipe(file, data=data, registry=registry, files_must_exist=False)
        for source in recipe.sources.values():
            if (path := getattr(source.data.options, "path", None)) and not path.exists():
                raise InputError(f"the data of {self.folder} is no longer at {path}")
        if "intensity" not in self.results["data"]:
            return self._find_legacy_test_examples(recipe, registry.emit)
        dataset = Dataset(recipe.sources, ignore)
        plan = make_plan(recipe, dataset, ignore)
        recorded, samples = self.results["data"], [*plan.train, *plan.test]
        if dataset.compute_fingerprint(*plan.subsets) == recorded["split_fingerprint"]:
            return dataset.load_examples(plan.test)
        if dataset.compute_fingerprint(samples) != recorded["fingerprint"]:
            raise self._create_changed_data_error()
        # Same samples, different split: the groups file or the deduplication has changed.
        test_keys = self._read_test_keys()
        return dataset.load_examples(sample for sample in samples if _get_key(sample) in test_keys)

    def _find_legacy_test_examples(self, recipe: Recipe, emit: Emit) -> list[Example]:
        """Find the test samples of a run that records no intensity scale, by id and label.

        Its reader may have listed a few samples more or fewer, so that no split is reproducible.
        The digests in the model then show whether the data is the same.
        """
        sources = recipe.with_data_options(copies="off").sources
        dataset = Dataset(sources, ignore, model_scale=UNRECORDED)
        samples = [sample for source in dataset.sources.values() for sample in source.samples]
        test_keys = self._read_test_keys()
        learned_digests = read_learned_digests(self.folder / "model")
        test = [sample for sample in samples if _get_key(sample) in test_keys]
        train = [
            sample
            for sample, example in zip(samples, dataset.load_examples(samples), strict=True)
            if _get_key(sample) not in test_keys
            and example.digest in learned_digests.get(sample.label, ())
        ]
        train_count = sum(row["train_count"] for row in self.results["per_class"].values())
        if (len(train), len(test)) == (train_count, len(test_keys)):
            is_same = (
                dataset.compute_fingerprint([*train, *test]) == self.results["data"]["fingerprint"]
            )
        else:
            is_same = 2 * len(train) > train_count and 2 * len(test) >= len(test_keys)
        if not is_same:
            raise self._create_changed_data_error()
        if missing := sorted(id_ for id_, _ in test_keys - set(map(_get_key, test))):
            emit(
                Note(
                    f"{len(missing)} of the run's test samples are no longer loaded: "
                    f"{format_truncated_list(missing)}"
                )
            )
        return dataset.load_examples(test)

    def _read_test_keys(self) -> set[tuple[str, str]]:
        rows = read_columns(self.folder / PREDICTIONS_FILE, ["id", "label"])
        return {(id_, label) for _, (id_, label) in rows}

    def _create_changed_data_error(self) -> InputError:
        return InputError(f"the data has changed since the run in {self.folder}")


def _get_key(sample: Sample) -> tuple[str, str]:
    """Return the id and the label as they are read back from `predictions.csv`."""
    return as_text(sample.id).strip(), as_text(sample.label).strip()


@attrs.frozen
class Summary:
    """The results of several runs of one recipe, whose output directory is `folder`."""

    folder: Path
    runs: Sequence[Run] = attrs.field(repr=False)

    @property
    def metrics(self) -> dict[str, dict[str, MetricValue]]:
        """For each metric: `n`, `mean` and the sample standard deviation `std`."""
        return _summarize_metrics([run.metrics for run in self.runs])

    def to_json(self) -> dict[str, Any]:
        """Return the content of `summary.json`."""
        by_task = zip(*(run.results["accuracy_after_task"] for run in self.runs), strict=True)
        leak_free = [(run.results["without_leaks"] or run.results)["metrics"] for run in self.runs]
        has_leaks = any(run.results["without_leaks"] for run in self.runs)
        return {
            "n": len(self.runs),
            "metrics": self.metrics,
            "metrics_without_leaks": _summarize_metrics(leak_free) if has_leaks else None,
            "accuracy_after_task": [summarize_values(values) for values in by_task],
            "generated_data": any(run.results["data"]["generated"] for run in self.runs),
            "runs": {
                run.folder.relative_to(self.folder).as_posix(): run.metrics for run in self.runs
            },
        }


def _summarize_metrics(
    runs: Sequence[Mapping[str, MetricValue]],
) -> dict[str, dict[str, MetricValue]]:
    return {name: summarize_values(run[name] for run in runs) for name in (runs[0] if runs else ())}


def write_results(
    directory: Path,
    examples: Sequence[Example],
    predictions: Sequence[str],
    results: Mapping[str, Any],
) -> Mapping[str, Any]:
    """Write `predictions.csv` and then `results.json`. Return `results`."""
    rows = ((e.id, e.label, name) for e, name in zip(examples, predictions, strict=True))
    write_rows(text := io.StringIO(), [("id", "label", "prediction"), *rows])
    content = text.getvalue().encode(errors="backslashreplace")
    write_atomically(directory / PREDICTIONS_FILE, content)
    write_json(directory / "results.json", results)
    return results


def describe_classes(accumulator: MetricAccumulator) -> dict[str, Any]:
    """Return the per-class entries of `results.json`."""
    per_class = accumulator.compute_class_metrics()
    return {
        "per_class": {name: attrs.asdict(metrics) for name, metrics in per_class.items()},
        "untested_classes": [name for name, metrics in per_class.items() if not metrics.test_count],
        "confusion_matrix": {
            "classes": accumulator.classes,
            "counts": accumulator.compute_confusion_matrix(),
        },
    }


def describe_run(
    plan: Plan,
    dataset: Dataset,
    learner: Learner,
    records: Sequence[TaskRecord],
    setup_seconds: float,
) -> dict[str, Any]:
    """Return the content of `results.json`, from each task's prediction counts and timings."""
    accumulator = _accumulate_metrics(plan, records, with_leaks=True)
    shortcut = measure_size_shortcut(
        dataset.list_image_sizes(plan.train), dataset.list_image_sizes(plan.test)
    )
    classes, train_counts = describe_classes(accumulator), Counter(s.label for s in plan.train)
    for name, metrics in classes["per_class"].items():
        metrics["train_count"] = train_counts[name]
    training_seconds = [round(record.training_seconds, 3) for record in records]
    testing_seconds = [round(record.testing_seconds, 3) for record in records]
    return {
        "seed": plan.recipe.seed,
        "tasks": accumulator.tasks,
        "accuracy_matrix": accumulator.accuracy_matrix,
        "accuracy_after_task": accumulator.accuracy_after_task,
        "metrics": accumulator.compute_summary_metrics(),
        "without_leaks": _describe_without_leaks(plan, records) if plan.leaked else None,
        "size_shortcut": shortcut and attrs.asdict(shortcut),
        **classes,
        "data": {
            "source": " + ".join(s.data.name for s in plan.recipe.sources.values()),
            "generated": dataset.generated,
            "fingerprint": dataset.compute_fingerprint([*plan.train, *plan.test]),
            "split_fingerprint": dataset.compute_fingerprint(*plan.subsets),
            "intensity": {
                name: {"encoding": scale.encoding, "range": [scale.range.low, scale.range.high]}
                for name, scale in dataset.get_intensity_scales(plan.train).items()
            },
        },
        "weights": [{"tag": tag, "sha256": sha} for tag, sha in learner.starting_weights.items()],
        "seconds": {
            "total": round(setup_seconds + sum(training_seconds) + sum(testing_seconds), 3),
            "preparing": round(setup_seconds, 3),
            "learning": training_seconds,
            "base_was_shared": records[0].is_training_shared,
            "features_were_shared": any(record.has_shared_features for record in records),
            "saving_and_testing": testing_seconds,
        },
        "epochs": [epoch.to_json() for record in records for epoch in record.epochs],
        "megabytes": [round(record.peak_memory_bytes / 1e6) or None for record in records],
        "machine": {
            "device": str(learner.model.device),
            "processes": distributed.get_process_group().size,
            "threads": torch.get_num_threads(),
            "bfloat16_training": any(
                trainer.forward_config.mixed_precision for trainer in learner.trainers
            ),
        },
        "versions": _collect_versions(),
    }


def _accumulate_metrics(
    plan: Plan, records: Sequence[TaskRecord], *, with_leaks: bool
) -> MetricAccumulator:
    accumulator = MetricAccumulator()
    for task, record in zip(plan.tasks, records, strict=True):
        accumulator.add(task.classes, record.count_pairs(with_leaks=with_leaks))
    return accumulator


def _describe_without_leaks(plan: Plan, records: Sequence[TaskRecord]) -> dict[str, Any]:
    accumulator = _accumulate_metrics(plan, records, with_leaks=False)
    return {
        "accuracy_after_task": accumulator.accuracy_after_task,
        "accuracy_matrix": accumulator.accuracy_matrix,
        "metrics": accumulator.compute_summary_metrics(),
        **describe_classes(accumulator),
        "leaked": sorted(plan.leaked),
    }


def _collect_versions() -> dict[str, str]:
    """Return the versions of Python, the installed plugins and their direct requirements."""
    packages = {
        entry_point.dist for entry_point in importlib.metadata.entry_points(group="cilcore")
    }
    names = {package.name for package in packages if package}
    for package in filter(None, packages):
        unconditional = (line for line in package.requires or () if ";" not in line)
        names.update(re.split(r"[^\w.-]", line)[0] for line in unconditional)
    versions = {"python": platform.python_version()}
    for name in sorted(names):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions

"""Plans a run: selects the samples of each task and of the test set, before preprocessing."""

from collections.abc import Sequence, Set
from typing import Any

import attrs

from cilcore.data.dataset import Dataset
from cilcore.data.schedule import resolve_schedule
from cilcore.errors import InputError, format_truncated_list
from cilcore.events import Emit, Note
from cilcore.randomness import seeded
from cilcore.recipe.schema import Recipe, Source
from cilcore.structures import Sample, Task


@attrs.frozen
class Plan:
    """A run's tasks and test set, and its recipe with all seeds and the schedule resolved."""

    recipe: Recipe
    tasks: Sequence[Task[Sample]]
    test: Sequence[Sample]
    leaked: Set[str]
    """The ids of the test samples that share a group with training, in a predefined split."""

    @property
    def classes(self) -> list[str]:
        """The class names, in training order."""
        return list(dict.fromkeys(name for task in self.tasks for name in task.classes))

    @property
    def subsets(self) -> list[Sequence[Sample]]:
        """Each task's samples, and then the test samples."""
        return [*(task.items for task in self.tasks), self.test]

    @property
    def train(self) -> list[Sample]:
        """The training samples of all tasks."""
        return [sample for task in self.tasks for sample in task.items]


def make_plan(recipe: Recipe, dataset: Dataset, emit: Emit) -> Plan:
    """Split each source into training and test samples, and divide the former into tasks.

    Raises:
        InputError: Fewer than two classes remain, or the recipe does not fit the data.
    """
    seed, sources = recipe.seed, {}
    train: list[Sample] = []
    test: list[Sample] = []
    for name, source in recipe.sources.items():
        sources[name] = Source(source.data.with_seeds(seed), source.view)
        source_train, source_test = dataset.split_source(name, sources[name].data.options)
        train, test = train + source_train, test + source_test
    default_tasks = [task for source in dataset.sources.values() for task in source.catalog.tasks]
    stream = recipe.stream.with_seeds(seed)
    classes = {sample.label for sample in train}
    if test_only := sorted({sample.label for sample in test} - classes):
        listing = format_truncated_list(test_only, 12)
        emit(Note(f"excluded classes that have no training samples: {listing}"))
    if typos := _find_typo_labels(stream.options, classes, dataset):
        listing = format_truncated_list(typos)
        emit(Note(f"excluded stray labels, which stream.class_order does not name: {listing}"))
    schedule = resolve_schedule(stream.options, classes - set(typos), default_tasks, seed, emit)
    order = tuple(name for task in schedule for name in task)
    if len(order) < 2:
        listing = format_truncated_list(order)
        raise InputError(f"there is only one class to learn, {listing}; at least 2 are required")
    sizes = tuple(len(task) for task in schedule)
    stream = stream.with_options(tasks=sizes, class_order=order, shuffle=False, refit=False)
    with seeded(seed, "stream"):
        tasks = list(stream.build().tasks(train, schedule))

    scheduled = set(order)
    test = [sample for sample in test if sample.label in scheduled]
    train_groups = {sample.group for task in tasks for sample in task.items}
    leaked = [sample.id for sample in test if dataset.is_leaked(sample, train_groups)]
    plan = Plan(attrs.evolve(recipe, sources=sources, stream=stream), tasks, test, set(leaked))
    counts = " + ".join(f"{len(task.items):,}" for task in tasks)
    noun = "generated samples" if dataset.generated else "samples"
    emit(Note(f"{counts} {noun} to train on, and {len(test):,} to test on"))
    if leaked:
        listing = format_truncated_list(leaked)
        emit(Note(f"{len(leaked):,} test samples share a group with training: {listing}"))
    untested = sorted(scheduled - {sample.label for sample in test})
    if untested and any(source.data.options.test for source in sources.values()):
        listing = format_truncated_list(untested, 12)
        emit(Note(f"untested classes, excluded from the macro averages: {listing}"))
    return plan


def _find_typo_labels(stream_options: Any, classes: Set[str], dataset: Dataset) -> list[str]:
    """Return the suspected typos in `classes`, unless the recipe's schedule accounts for them."""
    if stream_options.class_order or sum(stream_options.tasks) == len(classes):
        return []
    sources = dataset.sources.values()
    return sorted(name for source in sources for name in source.suspected_typos if name in classes)

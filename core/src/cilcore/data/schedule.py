"""Resolves the class-incremental schedule: the class order and the size of each task."""

import itertools
import re
from collections.abc import Collection, Sequence

from cilcore.components.interfaces import Stream
from cilcore.errors import RecipeError, format_suggestion, format_truncated_list
from cilcore.events import Emit, Note
from cilcore.randomness import seeded, shuffled

MAX_INCREMENTAL_TASKS = 5


def resolve_schedule(
    options: Stream.Options,
    classes: Collection[str],
    default_tasks: Sequence[Sequence[str]],
    seed: int,
    emit: Emit,
) -> list[list[str]]:
    """Return the class names of each task.

    Task sizes come from `options.tasks`, else `default_tasks`, else `compute_default_task_sizes`.

    Args:
        options: The recipe's `[stream]` options.
        classes: The classes that have training samples.
        default_tasks: The data set's conventional tasks, if any.
        seed: Sets the class order if `options.shuffle` is true.
        emit: Receives a note with the schedule.

    Raises:
        RecipeError: `options.tasks` or `options.class_order` does not match `classes`.
    """
    filtered_tasks = ([name for name in task if name in classes] for task in default_tasks)
    default_tasks = [task for task in filtered_tasks if task]
    order = _resolve_class_order(options.class_order, classes, default_tasks, emit)
    if options.shuffle:
        with seeded(seed, "class order"):
            order = shuffled(order)

    sizes, origin = list(options.tasks), "stream.tasks"
    if sum(sizes) != len(order):
        mismatch = f"stream.tasks: {sizes} adds up to {sum(sizes)} classes, not {len(order)}"
        if sizes and not options.refit:
            raise RecipeError([f"{mismatch} ({format_truncated_list(order, 12)})"])
        if sizes:
            emit(Note(f"{mismatch}, so it is ignored"))
        sizes, origin = [len(task) for task in default_tasks], "the data set's own split"
        if default_tasks and (extra_count := len(order) - sum(sizes)) > 0:
            sizes.append(extra_count)
    if sum(sizes) != len(order) or (sizes != list(options.tasks) and min(sizes[0], len(sizes)) < 2):
        sizes = compute_default_task_sizes(len(order))
        origin = f"half of the classes first, the rest in up to {MAX_INCREMENTAL_TASKS} tasks"
    remaining = iter(order)
    schedule = [list(itertools.islice(remaining, size)) for size in sizes]
    listing = " | ".join(format_truncated_list(task, 12) for task in schedule)
    emit(Note(f"tasks ({origin}): {listing}"))
    return schedule


def compute_default_task_sizes(class_count: int) -> list[int]:
    """Put half of the classes (at least 2) in the base task, and divide the rest evenly."""
    base_size = min(class_count, max(2, (class_count + 1) // 2))
    remainder = class_count - base_size
    task_count = min(remainder, MAX_INCREMENTAL_TASKS)
    sizes = ((remainder + task_count - 1 - index) // task_count for index in range(task_count))
    return [base_size, *sizes]


def get_default_class_order(
    classes: Collection[str], default_tasks: Sequence[Sequence[str]]
) -> list[str]:
    """Order `classes` as in `default_tasks`, followed by the others in natural sort order."""
    listed = [name for task in default_tasks for name in task if name in classes]
    return list(dict.fromkeys([*listed, *sorted(classes, key=_make_natural_sort_key)]))


def _resolve_class_order(
    class_order: Sequence[str],
    classes: Collection[str],
    default_tasks: Sequence[Sequence[str]],
    emit: Emit,
) -> list[str]:
    default_order = get_default_class_order(classes, default_tasks)
    if not class_order:
        return default_order
    if missing := [name for name in class_order if name not in classes]:
        raise RecipeError(
            f"stream.class_order: the training data has no class {name!r}; "
            + format_suggestion(name, classes)
            for name in missing
        )
    if unused := [name for name in default_order if name not in class_order]:
        listing = format_truncated_list(unused, 12)
        emit(Note(f"excluded classes that stream.class_order does not name: {listing}"))
    return list(class_order)


def _make_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    tokens = re.split(r"(\d+)", name)
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], name

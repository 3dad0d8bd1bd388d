"""Checks a buffer's size against the tasks, and balances the candidates that it chooses from."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import attrs
import torch

from cilcore.components.interfaces import Buffer, Embed
from cilcore.errors import InputError
from cilcore.recipe.schema import Method
from cilcore.structures import Example


@attrs.frozen
class ExemplarRequirement:
    """A component that forgets each class of which the buffer has no exemplar."""

    component: str
    buffer_size: int
    includes_new_classes: bool
    """Whether it sees the current task's classes only through their exemplars, too."""

    def check_task(self, known_classes: set[str], task_classes: set[str]) -> None:
        """Raise InputError if the buffer is too small for `component` to learn this task."""
        classes = known_classes | task_classes if self.includes_new_classes else known_classes
        depends_on_memory = self.includes_new_classes or not known_classes <= task_classes
        if task_classes and depends_on_memory and self.buffer_size < len(classes):
            raise InputError(
                f"buffer.size must be at least {len(classes)}, got {self.buffer_size}: "
                f"{self.component} needs an exemplar of each of {len(classes)} classes, and a "
                "class without one would get recall 0. Train with a larger buffer.size"
            )


def find_exemplar_requirement(method: Method) -> ExemplarRequirement | None:
    """Return what the predictions of `method` require of its buffer, if anything."""
    size = method.buffer.options.size if method.buffer else 0
    if classifier := method.classifier:
        fit_on = classifier.options.fit_on
        name = f"{classifier} with fit_on = {fit_on!r}"
        return None if fit_on == "task" else ExemplarRequirement(name, size, fit_on == "exemplars")
    is_realigned = method.align and method.align.options.fit_on != "task"
    is_retrained = any(stage.trains_in_task(2) for stage in method.stages)
    # A head without a buffer is plain fine-tuning: the baseline that measures forgetting.
    if size and (is_realigned or is_retrained):
        return ExemplarRequirement(str(method.head), size, includes_new_classes=False)
    return None


def balance_candidates(
    buffer: Buffer,
    memory: Sequence[Example],
    new: Sequence[Example],
    seen_counts: Mapping[str, int],
    embed: Embed,
) -> list[Example]:
    """Subsample the new examples of each known class at the rate at which it was stored.

    Every candidate of a class then represents the same number of samples, so a buffer that
    treats its candidates equally keeps earlier and new data in proportion.

    Args:
        buffer: Chooses the subsample, through `Buffer.subsample_class`.
        memory: The exemplars before the task.
        new: The task's examples.
        seen_counts: The number of samples of each class in earlier tasks.
        embed: Computes features for `buffer`.

    Returns:
        The examples of `new` that remain candidates, in their order.
    """
    stored_counts = Counter(example.label for example in memory)
    examples_by_class = defaultdict(list)
    for example in new:
        examples_by_class[example.label].append(example)
    excluded: set[Example] = set()
    for label, class_examples in examples_by_class.items():
        if 0 < stored_counts[label] < seen_counts.get(label, 0):
            expected_count = len(class_examples) * stored_counts[label] / seen_counts[label]
            # Stochastic rounding keeps the proportion over many small tasks.
            count = int(expected_count + torch.rand(()).item())
            subsample = buffer.subsample_class(class_examples, count, embed)
            excluded |= set(class_examples) - set(subsample)
    return [example for example in new if example not in excluded]

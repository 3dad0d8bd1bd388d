"""Defines a stream, which distributes the training samples over tasks."""

from collections.abc import Iterator, Sequence

import attrs

from cilcore import Sample, Stream, Task, option
from cilcore.randomness import shuffled


class TemplateComponent(Stream):
    """Makes a long-tailed stream: task t, from 0, keeps the fraction decay**t of each class."""

    @attrs.frozen(kw_only=True)
    class Options(Stream.Options):
        decay: float = option(0.5, "The per-task decay of that fraction.", minimum=0, maximum=1)

    options: Options

    def tasks(
        self, samples: Sequence[Sample], schedule: Sequence[Sequence[str]]
    ) -> Iterator[Task[Sample]]:
        for task_index, classes in enumerate(schedule):
            selected = []
            for label in classes:
                members = shuffled([sample for sample in samples if sample.label == label])
                selected += members[: max(1, round(len(members) * self.options.decay**task_index))]
            yield Task(classes, selected)

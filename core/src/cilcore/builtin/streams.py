"""Implements the streams that partition the training samples into tasks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import attrs

from cilcore import Sample, Stream, Task, option
from cilcore.randomness import seeded, shuffled


class ClassIncremental(Stream):
    """Each task introduces new classes, with all their training samples."""

    def tasks(
        self, samples: Sequence[Sample], schedule: Sequence[Sequence[str]]
    ) -> Iterator[Task[Sample]]:
        for classes in schedule:
            class_names = set(classes)
            yield Task(classes, [sample for sample in samples if sample.label in class_names])


class FewShot(ClassIncremental):
    """The base task has all its training samples. Each later class has only `shots` samples.

    No two shots come from one group, so a class with fewer groups than `shots` has fewer shots. A
    class's shots depend only on its name and `shots_seed`, not on the class order.
    """

    @attrs.frozen(kw_only=True)
    class Options(Stream.Options):
        shots: int = option(5, "Training samples for each class after the base task.", minimum=1)
        shots_seed: int | None = option(None, "Seeds shot sampling. Default: seed.", minimum=0)

    def tasks(
        self, samples: Sequence[Sample], schedule: Sequence[Sequence[str]]
    ) -> Iterator[Task[Sample]]:
        base, *later = super().tasks(samples, schedule)
        yield base
        for task in later:
            shots = [shot for name in task.classes for shot in self._sample_shots(name, task.items)]
            yield Task(task.classes, sorted(shots, key=lambda shot: shot.id))

    def _sample_shots(self, name: str, samples: Sequence[Sample]) -> list[Sample]:
        samples_by_group = defaultdict(list)
        for sample in samples:
            if sample.label == name:
                samples_by_group[sample.group].append(sample)
        with seeded(self.options.shots_seed, "shots", name):
            groups = shuffled(list(samples_by_group.values()))[: self.options.shots]
            return [shuffled(group)[0] for group in groups]

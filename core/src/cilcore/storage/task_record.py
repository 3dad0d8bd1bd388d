"""Defines the record of one task of a run, as stored in `resume/tasks.json`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import attrs

from cilcore.engine.epoch_record import EpochRecord


class PredictionKey(NamedTuple):
    """The outcome of one test sample."""

    label: str
    prediction: str
    is_leaked: bool
    """Whether the sample shares a group with a training sample."""


@attrs.frozen(kw_only=True)
class TaskRecord:
    """What a run measured while it trained and tested one task."""

    epochs: Sequence[EpochRecord] = ()
    training_seconds: float = 0
    peak_memory_bytes: int = 0
    is_training_shared: bool = False
    """Whether the training of this base task was reused from another run."""
    prediction_counts: Mapping[PredictionKey, int] = attrs.field(factory=dict)
    """The number of test samples with each outcome. Empty until the task has been tested."""
    testing_seconds: float = 0
    """Includes saving the model."""
    has_shared_features: bool = False
    """Whether the run had reused features of another run by the end of this task."""

    def count_pairs(self, *, with_leaks: bool = True) -> Counter[tuple[str, str]]:
        """Count the test samples of each (label, prediction), with or without leaked ones."""
        pair_counts = Counter[tuple[str, str]]()
        for key, count in self.prediction_counts.items():
            if with_leaks or not key.is_leaked:
                pair_counts[key.label, key.prediction] += count
        return pair_counts

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Parse the output of `to_json`. Earlier versions may omit any key but `seconds`."""
        training_seconds, testing_seconds = content["seconds"]
        return cls(
            epochs=[EpochRecord.from_json(epoch) for epoch in content.get("epochs", ())],
            training_seconds=training_seconds,
            peak_memory_bytes=content.get("memory", 0),
            is_training_shared=content.get("shared", False),
            prediction_counts={
                PredictionKey(*key): count for *key, count in content.get("counts", ())
            },
            testing_seconds=testing_seconds,
            has_shared_features=content.get("features_shared", False),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the record under the keys of `resume/tasks.json`."""
        return {
            "epochs": [epoch.to_json() for epoch in self.epochs],
            "shared": self.is_training_shared,
            "memory": self.peak_memory_bytes,
            "seconds": [self.training_seconds, self.testing_seconds],
            "counts": [[*key, count] for key, count in self.prediction_counts.items()],
            "features_shared": self.has_shared_features,
        }

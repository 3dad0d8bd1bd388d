"""Defines the record of one finished training epoch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import attrs

EvaluateEpoch = Callable[[], Sequence[float | None]]
"""Returns `EpochRecord.accuracy_by_task` for the model that is being trained."""


@attrs.frozen
class EpochRecord:
    """One entry of `epochs` in `results.json`. Tasks, stages and epochs count from 1."""

    task: int
    stage: int
    epoch: int
    loss: float
    accuracy_by_task: Sequence[float | None] | None = None
    """The test accuracy on each task so far, in percent. None if the epoch was not evaluated."""

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Parse the output of `to_json`."""
        return cls(**content)

    def to_json(self) -> dict[str, Any]:
        """Return the fields by name, omitting `accuracy_by_task` if it is None."""
        return attrs.asdict(self, filter=lambda _field, value: value is not None)

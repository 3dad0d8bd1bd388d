"""Defines the events that a run emits to its observers.

Events are immutable and hold plain values, so an observer cannot affect the run.
"""

from collections.abc import Callable
from pathlib import Path

import attrs


@attrs.frozen
class Note:
    """An informational message for the user, such as which files were skipped."""

    text: str
    """The message."""


@attrs.frozen
class Progress:
    """A progress update for one long operation."""

    work: str
    """The operation's description, such as "extracting keypoints"."""
    done: int
    """The number of completed units."""
    total: int
    """The total number of units."""


@attrs.frozen
class RunStarted:
    """Emitted when the run's output directory exists, before training begins."""

    folder: Path
    """The run's output directory."""


@attrs.frozen
class EpochFinished:
    """Emitted after each training epoch."""

    task: int
    """The task number, from 1."""
    stage: int
    """The number of the training stage, from 1."""
    epoch: int
    """The epoch number within the stage, from 1."""
    loss: float
    """The epoch's mean training loss."""


@attrs.frozen
class EpochScored:
    """Emitted before `EpochFinished`, if the model was evaluated after that epoch."""

    task: int
    """The number of the task in training, from 1."""
    accuracy_by_task: tuple[float | None, ...]
    """The head's accuracy in percent on each task so far. None for a task without test samples."""


@attrs.frozen
class TaskFinished:
    """Emitted after a task has been learned and evaluated."""

    task: int
    """The task number, from 1."""
    accuracy: float | None
    """The accuracy in percent on all classes seen so far, or None without test samples."""


Event = Note | Progress | RunStarted | EpochScored | EpochFinished | TaskFinished
"""Any event that a run emits."""
Emit = Callable[[Event], object]
"""A callback that receives each event. Its return value is ignored."""


def ignore(event: Event) -> None:
    """Discard `event`. This is the no-op `Emit` callback."""

"""Writes TensorBoard logs to `tensorboard/` in each run's output directory."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from cilcore import hookimpl
from cilcore.events import EpochFinished, EpochScored, Event, RunStarted, TaskFinished

if TYPE_CHECKING:
    from tensorboard.summary import Writer


class TensorBoard:
    """Logs per-epoch curves for each task and stage, and the accuracy after each task."""

    def __init__(self) -> None:
        self._log_directory: Path | None = None
        self._writer: Writer | None = None
        self._epoch_accuracies: tuple[float | None, ...] = ()

    @hookimpl
    def cilcore_event(self, event: Event) -> None:
        """Log an event. Steps are epochs and tasks, so a resumed run continues its curves."""
        match event:
            case RunStarted(run_directory):
                self._close_writer()
                self._log_directory = run_directory / "tensorboard"
            case EpochScored(_, accuracies):
                self._epoch_accuracies = accuracies
            case EpochFinished(task, stage, epoch, loss):
                stage_tag = f"task {task}, stage {stage}"
                self._write_scalar(f"loss/{stage_tag}", loss, epoch)
                for test_task, accuracy in enumerate(self._epoch_accuracies, 1):
                    self._write_scalar(f"accuracy on task {test_task}/{stage_tag}", accuracy, epoch)
                self._epoch_accuracies = ()
            case TaskFinished(task, accuracy):
                self._write_scalar("accuracy after task", accuracy, task)
                self._close_writer()

    def _write_scalar(self, tag: str, value: float | None, step: int) -> None:
        from tensorboard.summary import Writer

        if self._log_directory and value is not None:
            self._writer = self._writer or Writer(os.fspath(self._log_directory))
            self._writer.add_scalar(tag, value, step)
            self._writer.flush()

    def _close_writer(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None


_default_observer = TensorBoard()


@hookimpl
def cilcore_event(event: Event) -> None:
    if os.environ.get("CILCORE_TENSORBOARD", "").lower() not in ("", "0", "false", "no", "off"):
        _default_observer.cilcore_event(event)

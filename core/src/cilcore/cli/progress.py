"""Displays a run's progress on stderr."""

import math
import sys
import time
from typing import NoReturn, Self

from tqdm import tqdm

from cilcore.components.hookspecs import hookimpl
from cilcore.events import EpochFinished, Event, Note, Progress, RunStarted, TaskFinished

LOG_INTERVAL_SECONDS = 15
_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n}/{total} [{elapsed}<{remaining}{postfix}]"


class ProgressBars:
    """A plugin that prints notes and progress to stderr. Pass it in `plugins`.

    It draws progress bars on a terminal, and logs periodic lines when stderr is redirected. As a
    context manager, it closes any open bar on exit.
    """

    def __init__(self) -> None:
        self._bar: tqdm[NoReturn] | None = None
        self._last_log_time = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @hookimpl
    def cilcore_event(self, event: Event) -> None:
        """Print `event`, or update the progress bar with it."""
        match event:
            case Note(text):
                self._print_message(text)
            case RunStarted(directory):
                self._print_message(f"writing to {directory}")
            case TaskFinished(task, accuracy) if accuracy is not None:
                self._print_message(
                    f"task {task}: {accuracy:.1f}% accuracy on the classes seen so far"
                )
            case EpochFinished(loss=loss) if self._bar is not None:
                self._bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
            case Progress():
                self._update_bar(event)

    def close(self) -> None:
        """Close and erase the current progress bar, if any."""
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def _update_bar(self, progress: Progress) -> None:
        is_terminal = sys.stderr.isatty()
        if self._bar is None or self._bar.desc != progress.work:
            self.close()
            self._last_log_time = time.monotonic()
            self._bar = tqdm(
                desc=progress.work,
                initial=progress.done,
                total=progress.total,
                bar_format=_BAR_FORMAT,
                leave=False,
                dynamic_ncols=is_terminal,
                # Disables tqdm's redrawing when stderr is redirected; whole lines are logged.
                delay=0 if is_terminal else math.inf,
            )
        self._bar.update(progress.done - self._bar.n)
        if not is_terminal and time.monotonic() - self._last_log_time > LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            print(self._bar, file=sys.stderr)
        if progress.done == progress.total:
            self.close()

    def _print_message(self, text: str) -> None:
        self.close()
        print(text, file=sys.stderr)

"""Measures a run from outside the training loop: its memory, and its accuracy per epoch."""

import time
from collections.abc import Callable, Sequence

import attrs
import psutil

from cilcore.engine.model import Model
from cilcore.evaluation.epoch_accuracy import compute_epoch_accuracy
from cilcore.evaluation.metrics import MetricValue
from cilcore.events import Emit, EpochScored
from cilcore.structures import Example

SAMPLING_INTERVAL_SECONDS = 0.02


class PeakMemoryMonitor:
    """Tracks the peak resident memory (RSS) of this process by sampling it."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._peak_bytes, self._last_sample_time = 0, 0.0

    def reset_peak(self) -> None:
        """Discard the samples so far."""
        self._peak_bytes = 0

    def sample_if_due(self) -> None:
        """Take a sample, unless the last one is younger than `SAMPLING_INTERVAL_SECONDS`."""
        if time.perf_counter() > self._last_sample_time + SAMPLING_INTERVAL_SECONDS:
            self.measure_peak()

    def measure_peak(self) -> int:
        """Take a sample, and return the peak in bytes since `reset_peak`."""
        self._peak_bytes = max(self._peak_bytes, self._process.memory_info().rss)
        self._last_sample_time = time.perf_counter()
        return self._peak_bytes


@attrs.frozen
class EpochEvaluator:
    """Tests `model` after each training epoch, and emits `EpochScored`."""

    model: Model
    load_test_examples: Callable[[], Sequence[Example]]
    emit: Emit

    def __call__(self) -> list[MetricValue]:
        """Return the accuracy on each task so far, in percent."""
        accuracies = compute_epoch_accuracy(self.model, self.load_test_examples(), self.emit)
        self.emit(EpochScored(len(self.model.tasks), tuple(accuracies)))
        return accuracies

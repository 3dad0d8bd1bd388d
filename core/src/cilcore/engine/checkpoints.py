"""Saves the training state after an epoch, so that an interrupted task can resume from it."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cilcore.engine.epoch_record import EpochRecord
from cilcore.engine.state_dict import (
    collect_state_dict,
    restore_state_dict,
    select_by_prefix,
    serialize_tensors,
)
from cilcore.errors import InputError
from cilcore.files import write_atomically
from cilcore.runtime.distributed import run_on_rank_zero


class CheckpointManager:
    """Manages the current task's checkpoint file. The steps before training rerun on resume."""

    def __init__(
        self,
        file: Path,
        task_number: int,
        get_modules: Callable[[], Mapping[str, nn.Module]],
        interval_seconds: float,
        *,
        always_save_last_epoch: bool,
    ) -> None:
        """Read the progress of any checkpoint of this task from `file`.

        Args:
            file: The checkpoint's path.
            task_number: The current task. A checkpoint of another task is ignored.
            get_modules: Returns the modules that training changes, by name.
            interval_seconds: The minimum time between two writes.
            always_save_last_epoch: Write each stage's last epoch regardless of the interval.
        """
        self._file, self._get_modules = file, get_modules
        self._interval_seconds, self._last_write_time = interval_seconds, time.monotonic()
        self._always_save_last_epoch = always_save_last_epoch
        self._saved_stage, self._saved_epoch_count = 0, 0
        self.history: list[EpochRecord] = []
        """A record of each of the task's finished epochs."""
        if metadata := run_on_rank_zero(_read_metadata)(file):
            saved_task_number, stage, epoch_count = json.loads(metadata["finished"])
            if saved_task_number == task_number:
                self._saved_stage, self._saved_epoch_count = stage, epoch_count
                history = json.loads(metadata.get("history", "[]"))
                self.history = [EpochRecord.from_json(epoch) for epoch in history]

    def is_stage_finished(self, stage: int) -> bool:
        """Return whether the checkpoint is of a later stage, and so includes this one's result."""
        return stage < self._saved_stage

    def restore(self, stage: int, optimizer: Optimizer) -> int:
        """Load any checkpoint of `stage` into the modules and `optimizer`.

        Returns:
            The number of finished epochs of `stage`: 0 if it has no checkpoint.
        """
        if stage != self._saved_stage:
            return 0
        tensors = safetensors.torch.load(run_on_rank_zero(self._file.read_bytes)())
        restore_state_dict(self._get_modules(), tensors)
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in select_by_prefix("optimizer", tensors).items():
            index, name = key.split(".")
            parameter = optimizer.param_groups[0]["params"][int(index)]
            # A fused optimizer assumes that its state has the parameter's memory layout.
            is_moment = tensor.shape == parameter.shape
            state[int(index)][name] = (
                torch.empty_like(parameter).copy_(tensor) if is_moment else tensor
            )
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        return self._saved_epoch_count

    def save(self, record: EpochRecord, optimizer: Optimizer, is_last_epoch: bool) -> None:
        """Append `record` to the history. Write a checkpoint if `interval_seconds` have passed."""
        self.history.append(record)
        is_forced = is_last_epoch and self._always_save_last_epoch
        run_on_rank_zero(self._write_if_due)(record, optimizer, is_forced)

    def _write_if_due(self, record: EpochRecord, optimizer: Optimizer, is_forced: bool) -> None:
        if not is_forced and time.monotonic() < self._last_write_time + self._interval_seconds:
            return
        tensors = collect_state_dict(self._get_modules())
        for index, state in optimizer.state_dict()["state"].items():
            tensors.update({f"optimizer.{index}.{k}": t for k, t in state.items() if t is not None})
        metadata = {
            "finished": json.dumps([record.task, record.stage, record.epoch]),
            "history": json.dumps([epoch.to_json() for epoch in self.history]),
        }
        write_atomically(self._file, serialize_tensors(tensors, metadata))
        self._last_write_time = time.monotonic()


def _read_metadata(file: Path) -> dict[str, str]:
    if not file.exists():
        return {}
    try:
        with safetensors.safe_open(file, "pt") as checkpoint:
            return dict(checkpoint.metadata())
    except safetensors.SafetensorError as error:
        raise InputError(f"checkpoint {file} is corrupt; delete it to retrain its task") from error

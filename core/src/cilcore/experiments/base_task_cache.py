"""Caches a trained base task across runs, whose results equal those of separate runs."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs
import filelock

from cilcore.engine.epoch_record import EpochRecord
from cilcore.engine.learner import Learner
from cilcore.files import sha256_of, write_atomically
from cilcore.structures import Example, Task


@attrs.frozen
class BaseTaskKey:
    """The cache keys of a base task.

    Attributes:
        full: A hash of every input of the base task.
        training: The same without the buffer, classifier and calibration settings.
    """

    full: str
    training: str

    @classmethod
    def from_task(cls, learner: Learner, task: Task[Example], score_epochs: bool) -> "BaseTaskKey":
        """Hash `task` and the settings of `learner`, which must have its starting weights."""
        samples = [(e.id, e.label, e.group, e.digest) for e in task.items]
        # A loss's key seeds its initial state, and is not in the method's table.
        loss_keys = [loss.key for stage in learner.method.stages for loss in stage.losses]
        inputs = [learner.seed, str(learner.model.device), dict(learner.starting_weights)]
        inputs += [list(task.classes), samples, _hash_images(task.items), loss_keys, score_epochs]
        method_table = learner.method.to_table()
        training_table = {
            k: v for k, v in method_table.items() if k not in ("buffer", "classifier", "calibrate")
        }
        tables = (method_table, training_table)
        return cls(*(sha256_of(json.dumps([inputs, table]).encode()) for table in tables))


def _hash_images(examples: Sequence[Example]) -> str:
    """Hash every image after its source's view. `Example.digest` covers the pixels before it."""
    digest = hashlib.sha256()
    for example in examples:
        image = example.image.contiguous()
        digest.update(f"{image.dtype} {tuple(image.shape)}".encode())
        digest.update(image.numpy().data)
    return digest.hexdigest()


@attrs.frozen
class TrainedTask:
    """A learner just after a task, with the record of that task's epochs."""

    learner: Learner
    history: Sequence[EpochRecord]
    is_shared: bool = False


class BaseTaskCache:
    """Caches the latest base task in memory, and each one's checkpoint in `directory`, if set.

    The file on disk is the checkpoint of the last epoch. A run with another buffer or classifier
    resumes from it, as an interrupted run would.
    """

    def __init__(self, directory: Path | None = None) -> None:
        self.directory = directory
        self._latest: dict[str, TrainedTask] = {}

    def get_or_train(
        self, train: Callable[[], TrainedTask], key: BaseTaskKey, checkpoint: Path
    ) -> TrainedTask:
        """Return the cached base task, or call `train`, resuming from any cached checkpoint.

        Args:
            train: Trains the base task. It reads and writes `checkpoint`.
            key: The cache keys of the base task.
            checkpoint: The path of the run's epoch checkpoint.
        """
        if base_task := self._latest.get(key.full):
            return TrainedTask(base_task.learner.copy(), base_task.history, is_shared=True)
        cache_file = self.directory / key.training if self.directory else None
        is_cached = bool(cache_file and cache_file.exists())
        if cache_file and is_cached:
            write_atomically(checkpoint, cache_file.read_bytes())
        base_task = train()
        self._latest = {key.full: TrainedTask(base_task.learner.copy(), base_task.history)}
        if cache_file and not is_cached and checkpoint.exists():
            cache_file.parent.mkdir(exist_ok=True)
            # Another rank may be writing the same file.
            with filelock.FileLock(cache_file.with_suffix(".lock")):
                write_atomically(cache_file, checkpoint.read_bytes())
        return attrs.evolve(base_task, is_shared=is_cached)

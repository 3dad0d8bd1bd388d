"""Claims a run's output directory, and stores in it the state needed to resume the run."""

import contextlib
import itertools
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence, Set
from os import PathLike
from pathlib import Path
from typing import Any

import attrs
import filelock
import tomli

from cilcore.components.data_interfaces import DataSource
from cilcore.components.options import Table
from cilcore.components.registry import Registry
from cilcore.errors import InputError, format_truncated_list
from cilcore.files import refuse_unless_free, write_atomically, write_json
from cilcore.recipe.merge import format_toml, read_toml
from cilcore.recipe.parser import RecipeParser
from cilcore.recipe.schema import Recipe
from cilcore.storage.model_store import SavedModel, read_saved_model
from cilcore.storage.task_record import TaskRecord

RUNS_DIRECTORY = Path("runs")
RECIPE_FILE = "recipe.toml"


def select_output_directory(
    out: str | PathLike[str] | None, name: str, marker: str, resume: bool
) -> Path | None:
    """Validate `out` before any slow work, without creating it.

    Args:
        out: The requested output directory, if any.
        name: The name of the default directory under runs/.
        marker: The name of the file that identifies a directory of this kind of run.
        resume: Accept a directory that contains `marker`. `out` then defaults to the latest one.

    Returns:
        The directory, or None if `claim_directory` should create a default one.

    Raises:
        InputError: `out` is not empty, and is not being resumed.
    """
    if out is None:
        existing = (
            list(itertools.takewhile(Path.exists, _generate_default_paths(name))) if resume else []
        )
        return next((path for path in reversed(existing) if (path / marker).exists()), None)
    directory = Path(out)
    if not (directory / marker).exists():
        refuse_unless_free(directory)
    elif not resume:
        refuse_unless_free(directory, "add --resume to continue that run, or choose another --out")
    return directory


def claim_directory(out: Path | None, name: str, marker: str, resume: bool = False) -> Path:
    """Create and return `out`, or the first unused one of runs/NAME, runs/NAME-2 and so on.

    The file `marker` is created exclusively, so only one of two concurrent runs gets a directory.
    """
    if resume and out and (out / marker).exists():
        return out
    for directory in [out] if out else _generate_default_paths(name):
        try:
            directory.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                directory.mkdir(exist_ok=out is not None)
                if not any(directory.iterdir()):
                    (directory / marker).touch(exist_ok=False)
                    return directory
        except OSError as error:
            raise InputError(f"cannot write to {directory}: {error}") from error
    raise InputError(f"another run has just claimed {out}; choose another --out")


def _generate_default_paths(name: str) -> Iterator[Path]:
    return (RUNS_DIRECTORY / (name if n == 1 else f"{name}-{n}") for n in itertools.count(1))


class RunDirectory:
    """The files of one run. Those under `resume/` are deleted once the run has finished."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_path = path / "model"
        self._results_path = path / "results.json"
        self._resume_directory = path / "resume"
        self.checkpoint_path = self._resume_directory / "epoch.safetensors"

    def acquire_lock(self, exit_stack: contextlib.ExitStack) -> None:
        """Keep other processes from resuming the run until `exit_stack` is closed."""
        self._resume_directory.mkdir(exist_ok=True)
        try:
            lock = filelock.FileLock(self._resume_directory / "lock")
            exit_stack.enter_context(lock.acquire(blocking=False))
        except filelock.Timeout:
            raise InputError(f"another process is still running in {self.path}") from None

    def remove_resume_files(self) -> None:
        """Delete the files that only resuming needs, if the run has finished."""
        if self._results_path.exists():
            # A kill while the first model was being written leaves a hidden directory.
            for directory in (self._resume_directory, *self.path.glob(".model-*")):
                shutil.rmtree(directory, ignore_errors=True)

    def read_model(self) -> SavedModel | None:
        """Return the model after the last saved task, or None if no task has been saved."""
        return read_saved_model(self.model_path) if self.model_path.exists() else None

    def read_results(self) -> Mapping[str, Any] | None:
        """Return the content of `results.json`, or None if the run has not finished."""
        results: Mapping[str, Any] | None = _read_optional_json(self._results_path)
        return results

    def read_task_records(self) -> list[TaskRecord]:
        """Return the records of the tasks so far."""
        records = _read_optional_json(self._resume_directory / "tasks.json") or []
        return [TaskRecord.from_json(record) for record in records]

    def write_task_records(self, records: Sequence[TaskRecord]) -> None:
        """Replace the records of the tasks so far."""
        write_json(self._resume_directory / "tasks.json", [record.to_json() for record in records])

    def record_recipe(self, recipe: Table, registry: Registry) -> None:
        """Write the recipe, or raise InputError if it differs from the recorded one."""
        file, text = self.path / RECIPE_FILE, format_toml(recipe)
        if not (saved := read_toml(file)):
            write_atomically(file, text.encode())
            return
        # Parsed again, so that options that are newer than the run have their defaults.
        with contextlib.suppress(InputError):
            parser = RecipeParser(saved, registry, files_must_exist=False)
            saved = parser.parse_recipe("").to_table()
        current = RecipeParser(recipe, registry, files_must_exist=False).parse_recipe("")
        ignored_keys = {"description", "requires", *_list_location_keys(current)}
        old, new = (
            dict(_flatten_table(table, ignored_keys)) for table in (saved, tomli.loads(text))
        )
        if keys := [key for key in old | new if old.get(key) != new.get(key)]:
            changes = (f"{k} was {old.get(k, 'unset')}, and is {new.get(k, 'unset')}" for k in keys)
            raise InputError(
                f"cannot resume {self.path}, as the recipe differs: {'; '.join(changes)}"
            )

    def record_inputs(self, inputs: Mapping[str, str]) -> None:
        """Write each input's digest by name, or raise InputError if the recorded ones differ."""
        file = self._resume_directory / "inputs.json"
        saved = _read_optional_json(file)
        if saved is None:
            write_json(file, inputs)
            return
        differences = {
            "removed": [name for name in saved if name not in inputs],
            "added": [name for name in inputs if name not in saved],
            "changed": [name for name in inputs if saved.get(name, inputs[name]) != inputs[name]],
        }
        if descriptions := [
            f"{len(names)} {change} ({format_truncated_list(names)})"
            for change, names in differences.items()
            if names
        ]:
            raise InputError(
                f"cannot resume {self.path}, as the data differs: {'; '.join(descriptions)}"
            )


def _read_optional_json(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.exists() else None


def _list_location_keys(recipe: Recipe) -> Iterator[str]:
    """Yield the dotted keys that may change on resuming, as the data's content is compared."""

    def list_marked_keys(options: object, key: str) -> Iterator[str]:
        for field in attrs.fields(cls) if attrs.has(cls := type(options)) else ():
            if field.metadata.get("is_data_location"):
                yield f"{key}.{field.name}"
            yield from list_marked_keys(getattr(options, field.name), f"{key}.{field.name}")

    sources = recipe.sources.values()
    source_components = [
        component for source in sources for component in (source.data, source.view)
    ]
    for component in [*source_components, recipe.stream, *recipe.method.list_components()]:
        yield from list_marked_keys(component.options, component.key)
        # `--data` sets `path` on any data source, so that option is a location without the mark.
        if issubclass(component.cls, DataSource):
            yield f"{component.key}.path"


def _flatten_table(value: Any, ignored_keys: Set[str], key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a table's dotted keys and values, except those in or under `ignored_keys`."""
    if key in ignored_keys:
        return
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield key, value
        return
    for name, item in value.items():
        yield from _flatten_table(item, ignored_keys, f"{key}.{name}".lstrip("."))

"""Runs several recipes, over a grid of settings, on the same splits and shots."""

import itertools
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import attrs

from cilcore.components.registry import Registry
from cilcore.errors import CilcoreError, InputError
from cilcore.evaluation.results import Run
from cilcore.events import Note
from cilcore.experiments.base_task_cache import BaseTaskCache
from cilcore.experiments.comparison import SWEEP_FILE, Comparison
from cilcore.experiments.repeats import Repeats, RunSpec, Series
from cilcore.experiments.session import Session, open_session
from cilcore.files import sha256_of, write_atomically, write_json
from cilcore.recipe.loader import AnyPath, Data, load_recipe
from cilcore.recipe.schema import Recipe
from cilcore.runtime import distributed
from cilcore.runtime.distributed import run_on_rank_zero
from cilcore.storage.run_directory import claim_directory, select_output_directory

MAX_RUNS = 10_000
BASE_TASK_DIRECTORY = ".bases"


@attrs.frozen
class Sweep:
    """The result of a sweep.

    Attributes:
        folder: The output directory.
        comparison: The finished runs, grouped by recipe and grid point.
        failures: The error message of each failed run, by run name.
    """

    folder: Path
    comparison: Comparison = attrs.field(repr=False)
    failures: Mapping[str, str]


def sweep(
    *recipes: AnyPath,
    grid: Mapping[str, Sequence[object]] | None = None,
    seeds: Iterable[int] | None = None,
    folds: int | None = None,
    draws: int | None = None,
    data: Data = None,
    out: AnyPath | None = None,
    overrides: Mapping[str, object] | None = None,
    device: str = "auto",
    resume: bool = False,
    score_epochs: bool = False,
    plugins: Iterable[object] = (),
) -> Sweep:
    """Run each recipe at each point of `grid`, and write the comparison tables.

    A failed run is recorded in `Sweep.failures`, and the remaining runs continue. The other
    parameters are those of `repeat`.

    Args:
        grid: Maps dotted recipe keys to the values to try.
        out: The output directory. A sweep that it already contains is resumed.
        resume: Resume the latest sweep, if `out` is None.
    """
    repeats = Repeats(None if seeds is None else list(seeds), folds, draws)
    with open_session(device, plugins, score_epochs) as session:
        specs_by_row = _expand_grid(
            recipes, grid or {}, repeats, data, overrides or {}, session.registry
        )
        selected_directory = run_on_rank_zero(select_output_directory)(
            out, "sweep", SWEEP_FILE, resume or out is not None
        )
        directory = run_on_rank_zero(_claim_sweep_directory)(selected_directory, list(specs_by_row))
        groups, failures = _execute_runs(specs_by_row, directory, session)
        result = Sweep(directory, Comparison(groups), failures)
        run_on_rank_zero(_finalize_sweep)(result)
    return result


def _expand_grid(
    recipes: Sequence[AnyPath],
    grid: Mapping[str, Sequence[object]],
    repeats: Repeats,
    data: Data,
    overrides: Mapping[str, object],
    registry: Registry,
) -> dict[str, list[RunSpec]]:
    """Return the runs of each recipe at each grid point, by the name of their table row."""
    points = _list_grid_points(grid, len(recipes) * repeats.run_count)
    shared_overrides = {**overrides, **repeats.overrides}
    repeats.check_overrides({**overrides, **grid})
    specs_by_row: dict[str, list[RunSpec]] = {}
    resolved: list[tuple[AnyPath, Mapping[str, object], Recipe]] = []
    for recipe, (point_label, point) in itertools.product(recipes, points):
        # The point's keys come last, so that they take precedence over a shared table.
        settings = {k: v for k, v in shared_overrides.items() if k not in point} | point
        loaded = load_recipe(recipe, data=data, overrides=settings, registry=registry)
        resolved.append((recipe, point, loaded))
        same_stem_count = sum(Path(other).stem == Path(recipe).stem for other in set(recipes))
        name = f"{loaded.name if same_stem_count == 1 else recipe} {point_label}".strip()
        specs_by_row[name] = (
            repeats.list_runs(loaded) if repeats.axes else [RunSpec(loaded, loaded.seed)]
        )
    if not specs_by_row:
        raise InputError("a sweep requires at least one recipe, got none")
    for key in grid:
        _check_grid_key_has_effect(key, resolved)
    return specs_by_row


def _check_grid_key_has_effect(
    key: str, resolved: Sequence[tuple[AnyPath, Mapping[str, object], Recipe]]
) -> None:
    """Raise InputError if `key` has several values, and no recipe resolves differently for them."""
    tables: dict[str, set[str]] = {}
    for source, point, recipe in resolved:
        other_settings = {name: value for name, value in point.items() if name != key}
        tables.setdefault(repr((source, other_settings)), set()).add(repr(recipe.to_table()))
    has_several_values = len({repr(point[key]) for _, point, _ in resolved}) > 1
    if has_several_values and all(len(variants) == 1 for variants in tables.values()):
        raise InputError(f"--grid {key} has no effect: each value resolves to the same recipe")


def _execute_runs(
    specs_by_row: Mapping[str, Sequence[RunSpec]], directory: Path, session: Session
) -> tuple[dict[str, list[Run]], dict[str, str]]:
    """Execute every run. Under torchrun, whole runs are distributed round-robin over the ranks.

    Returns:
        The finished runs by table row, and the error message of each failed run.
    """
    base_task_cache = BaseTaskCache(directory / BASE_TASK_DIRECTORY)
    rows = {
        name: Series(directory / _make_directory_name(name), name, resume=True)
        for name in specs_by_row
    }
    for row in rows.values():
        row.ensure_directory()
    jobs = [(name, spec) for name, specs in specs_by_row.items() for spec in specs]
    # The draws of one seed and fold stay together, as they share their base task.
    job_groups = itertools.groupby(jobs, lambda job: (job[0], job[1].seed, job[1].fold))
    shard = distributed.get_rank_shard([list(group) for _, group in job_groups])
    rank_jobs = list(itertools.chain.from_iterable(shard))
    outcomes: dict[tuple[str, str], Run | str] = {}

    def summarize_row(name: str) -> list[Run]:
        row_outcomes = (outcomes.get((name, spec.name)) for spec in specs_by_row[name])
        runs = [outcome for outcome in row_outcomes if isinstance(outcome, Run)]
        rows[name].write_summary(runs)
        return runs

    for run_number, (name, spec) in enumerate(rank_jobs, 1):
        with distributed.disable_distributed():
            session.emit(Note(f"== {name}, {spec.name}: run {run_number} of {len(rank_jobs)}"))
            try:
                outcomes[name, spec.name] = rows[name].execute_run(session, spec, base_task_cache)
            except Exception as error:
                cause = str(error) if isinstance(error, CilcoreError) else repr(error)
                outcomes[name, spec.name] = cause
                session.emit(Note(f"{name}, {spec.name} failed: {cause}"))
        if distributed.get_process_group().size == 1:
            summarize_row(name)
    for rank_outcomes in distributed.all_gather_objects(dict(outcomes)):
        outcomes.update(rank_outcomes)
    keys = ((name, spec.name) for name, spec in jobs)
    failures = {", ".join(key): text for key in keys if isinstance(text := outcomes[key], str)}
    return {name: summarize_row(name) for name in specs_by_row}, failures


def _finalize_sweep(result: Sweep) -> None:
    """Write the comparison tables, and delete the base task cache if no run failed."""
    comparison = result.comparison
    tables = {"md": comparison.markdown(), "csv": comparison.csv(), "tex": comparison.latex()}
    for suffix, text in tables.items():
        write_atomically(result.folder / f"table.{suffix}", text.encode(errors="backslashreplace"))
    if not result.failures:
        shutil.rmtree(result.folder / BASE_TASK_DIRECTORY, ignore_errors=True)


def _list_grid_points(
    grid: Mapping[str, Sequence[object]], run_count: int
) -> list[tuple[str, dict[str, object]]]:
    """Return each grid point as a `KEY=VALUE` label and as recipe overrides."""
    for key, values in grid.items():
        if isinstance(values, str) or not values:
            raise InputError(f"grid[{key!r}] must be a non-empty list of values, got {values!r}")
        run_count *= len(values)
    if run_count > MAX_RUNS:
        raise InputError(f"a sweep takes at most {MAX_RUNS:,} runs, got {run_count:,}")
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    return [(" ".join(_format_assignments(point)), point) for point in points]


def _format_assignments(point: Mapping[str, object]) -> Iterator[str]:
    for key, value in point.items():
        text = (
            value
            if isinstance(value, str)
            else json.dumps(value, separators=(",", ":"), default=str)
        )
        yield f"{key}={text}"


def _make_directory_name(name: str) -> str:
    """Return a directory name that is valid on every file system and unique to `name`."""
    joined_name = name.replace(" ", ",")
    safe_name = re.sub(r"[^a-z0-9_.,=-]+", "-", joined_name.lower()).strip(".")[:100]
    if safe_name == joined_name:
        return safe_name
    return f"{safe_name}-{sha256_of(ascii(name).encode())[:6]}"


def _claim_sweep_directory(out: Path | None, names: list[str]) -> Path:
    directory = claim_directory(out, "sweep", SWEEP_FILE, resume=True)
    subdirectories = {name: _make_directory_name(name) for name in names}
    write_json(directory / SWEEP_FILE, {"folders": subdirectories})
    return directory

"""Implements `cilcore.run` and `cilcore.repeat`, the Python API for running a recipe."""

from collections.abc import Iterable, Mapping

from cilcore.evaluation.results import SUMMARY_FILE, Run, Summary
from cilcore.events import Note
from cilcore.experiments.base_task_cache import BaseTaskCache
from cilcore.experiments.repeats import Repeats, Series
from cilcore.experiments.run import execute_run
from cilcore.experiments.session import open_session
from cilcore.recipe.loader import AnyPath, Data, load_recipe
from cilcore.recipe.merge import check_not_overridden
from cilcore.runtime.distributed import run_on_rank_zero
from cilcore.storage.run_directory import RECIPE_FILE, claim_directory, select_output_directory


def run(
    recipe: AnyPath,
    *,
    data: Data = None,
    out: AnyPath | None = None,
    seed: int | None = None,
    overrides: Mapping[str, object] | None = None,
    device: str = "auto",
    resume: bool = False,
    score_epochs: bool = False,
    plugins: Iterable[object] = (),
) -> Run:
    """Train and test every task of a recipe, as `cilcore run` does.

    Args:
        recipe: The path of a recipe file, or the name of a shipped recipe.
        data: A path, a path for each named source, a torch Dataset, or a (train, test) pair
            of torch Datasets.
        out: The output directory. Defaults to the first unused of runs/NAME, runs/NAME-2, ...
        seed: Replaces the recipe's seed.
        overrides: Maps dotted recipe keys to values.
        device: The torch device, or "auto".
        resume: Resume the run in `out`, or the recipe's latest run, from its last checkpoint.
        score_epochs: Also test a copy of the model after each epoch. Results are unaffected.
        plugins: Hook implementations to add to the installed ones, such as `ProgressBars()`.

    Raises:
        InputError: The recipe, the data or the output directory is invalid.
        TrainingError: Training failed, for example with a NaN loss.
    """
    if seed is not None:
        check_not_overridden(overrides, "seed", "--seed", seed)
        overrides = {**(overrides or {}), "seed": seed}
    with open_session(device, plugins, score_epochs) as session:
        resolved_recipe = load_recipe(
            recipe, data=data, overrides=overrides, registry=session.registry
        )
        name = resolved_recipe.name
        directory = run_on_rank_zero(select_output_directory)(out, name, RECIPE_FILE, resume)
        return execute_run(
            session,
            resolved_recipe,
            lambda: run_on_rank_zero(claim_directory)(directory, name, RECIPE_FILE, resume),
        )


def repeat(
    recipe: AnyPath,
    *,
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
) -> Summary:
    """Run a recipe once for each combination of seed, fold and few-shot draw.

    The draws of one seed and fold share their base task, which is trained once. The other
    parameters are those of `run`.

    Args:
        seeds: The seeds to run.
        folds: The number of cross-validation folds.
        draws: The number of random draws of the few-shot samples.
    """
    repeats = Repeats(None if seeds is None else list(seeds), folds, draws)
    repeats.check_overrides(overrides or {})
    overrides = {**(overrides or {}), **repeats.overrides}
    with open_session(device, plugins, score_epochs) as session:
        resolved_recipe = load_recipe(
            recipe, data=data, overrides=overrides, registry=session.registry
        )
        specs = repeats.list_runs(resolved_recipe)
        base_task_cache = BaseTaskCache() if draws else None
        name = resolved_recipe.name
        directory = run_on_rank_zero(select_output_directory)(out, name, SUMMARY_FILE, resume)
        series, runs = Series(directory, name, resume), []
        for run_number, spec in enumerate(specs, 1):
            session.emit(Note(f"run {run_number} of {len(specs)}: {spec.name}"))
            runs.append(series.execute_run(session, spec, base_task_cache))
            summary = series.write_summary(runs)
        return summary

"""Repeats one recipe over seeds, cross-validation folds and few-shot draws."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from cilcore.errors import InputError
from cilcore.evaluation.results import SUMMARY_FILE, Run, Summary
from cilcore.experiments.base_task_cache import BaseTaskCache
from cilcore.experiments.run import execute_run
from cilcore.experiments.session import Session
from cilcore.files import write_json
from cilcore.recipe.merge import check_not_overridden
from cilcore.recipe.schema import Recipe
from cilcore.runtime.distributed import run_on_rank_zero
from cilcore.storage.run_directory import RECIPE_FILE, claim_directory


@attrs.frozen
class RunSpec:
    """One run of a series: its recipe, and its value on each axis that the series varies."""

    recipe: Recipe
    seed: int | None = None
    fold: int | None = None
    draw: int | None = None

    @property
    def name(self) -> str:
        """The run's directory relative to the series, such as `seed-0/fold-1`."""
        axes = {"seed": self.seed, "fold": self.fold, "draw": self.draw}
        return "/".join(f"{axis}-{value}" for axis, value in axes.items() if value is not None)


@attrs.frozen
class Repeats:
    """The seeds, fold count and draw count to repeat over. None leaves that axis unchanged."""

    seeds: Sequence[int] | None
    folds: int | None
    draws: int | None

    @property
    def axes(self) -> dict[str, Sequence[int]]:
        """The values of each axis that is not None, by axis name."""
        counts = {"fold": self.folds, "draw": self.draws}
        axes: dict[str, Sequence[int]] = {} if self.seeds is None else {"seed": self.seeds}
        return axes | {name: range(count) for name, count in counts.items() if count is not None}

    @property
    def run_count(self) -> int:
        """The number of combinations of axis values."""
        return math.prod(map(len, self.axes.values()))

    @property
    def overrides(self) -> dict[str, object]:
        """The overrides that the repeats imply, so that loading the recipe validates them."""
        return {} if self.folds is None else {"data.folds": self.folds}

    def check_overrides(self, overrides: Mapping[str, object]) -> None:
        """Raise InputError if `overrides` sets a key that the repeats would overwrite."""
        keys = {"seed": "seed", "fold": "data.fold", "draw": "stream.shots_seed"}
        for axis in self.axes:
            check_not_overridden(overrides, keys[axis], f"--{axis}s")
        if self.folds is not None:
            check_not_overridden(overrides, "data.folds", "--folds", self.folds)

    def list_runs(self, recipe: Recipe) -> list[RunSpec]:
        """List the runs of `recipe`, with the draws of one seed and fold adjacent."""
        if not self.axes or not self.run_count or min(self.seeds or [0]) < 0:
            raise InputError(
                "repeating a run requires seeds >= 0, folds >= 1 or draws >= 1, "
                f"got seeds={self.seeds}, folds={self.folds}, draws={self.draws}"
            )
        if self.draws and not hasattr(recipe.stream.options, "shots_seed"):
            raise InputError(
                f"{recipe.stream} draws no shots, so draws must be unset, got {self.draws}"
            )
        specs = []
        for values in dict.fromkeys(itertools.product(*self.axes.values())):
            point, variant = dict(zip(self.axes, values, strict=True)), recipe
            if "seed" in point:
                variant = attrs.evolve(variant, seed=point["seed"])
            if "fold" in point:
                variant = variant.with_data_options(folds=self.folds, fold=point["fold"])
            if "draw" in point:
                stream = variant.stream.with_options(shots_seed=point["draw"])
                variant = attrs.evolve(variant, stream=stream)
            specs.append(RunSpec(variant, **point))
        return specs


class Series:
    """An output directory with a subdirectory for each run, and their `summary.json`."""

    def __init__(self, out: Path | None, name: str, resume: bool) -> None:
        self._out, self._name, self._resume = out, name, resume
        self._directory: Path | None = None

    def ensure_directory(self) -> Path:
        """Return the output directory, which the first call creates."""
        if self._directory is None:
            self._directory = run_on_rank_zero(_claim_series_directory)(
                self._out, self._name, self._resume
            )
        return self._directory

    def execute_run(
        self, session: Session, spec: RunSpec, base_task_cache: BaseTaskCache | None
    ) -> Run:
        """Execute one run, in the subdirectory `spec.name`."""
        if spec.fold is not None:
            for source in session.load_dataset(spec.recipe).sources.values():
                source.check_supports_folds()

        def claim_run_directory() -> Path:
            path = self.ensure_directory() / spec.name
            return run_on_rank_zero(claim_directory)(path, spec.name, RECIPE_FILE, self._resume)

        return execute_run(session, spec.recipe, claim_run_directory, base_task_cache)

    def write_summary(self, runs: Sequence[Run]) -> Summary:
        """Write `summary.json` for `runs`, and return the summary."""
        summary = Summary(self.ensure_directory(), runs)
        run_on_rank_zero(write_json)(summary.folder / SUMMARY_FILE, summary.to_json())
        return summary


def _claim_series_directory(out: Path | None, name: str, resume: bool) -> Path:
    directory = claim_directory(out, name, SUMMARY_FILE, resume)
    if not (directory / SUMMARY_FILE).stat().st_size:
        write_json(directory / SUMMARY_FILE, Summary(directory, []).to_json())
    return directory

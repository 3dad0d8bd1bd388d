"""Compares groups of runs: means, and paired differences between runs on the same data."""

import io
import itertools
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path

import attrs

from cilcore.errors import InputError
from cilcore.evaluation.metrics import MetricValue, summarize_values
from cilcore.evaluation.results import SUMMARY_FILE, Run
from cilcore.tables import printable, write_rows

METRICS = ("acc", "forgetting", "average_accuracy", "performance_drop", "macro_f1")
SWEEP_FILE = "sweep.json"
_LATEX_ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"},
    **{"[": "{[}", "]": "{]}", "*": "{*}"},  # LaTeX would parse these as arguments of `\\`.
}


@attrs.frozen
class Difference:
    """The mean of `pairs` paired differences, with its 95% Student's t confidence interval."""

    pairs: int
    mean: float
    low: MetricValue
    high: MetricValue


@attrs.frozen
class Comparison:
    """Groups of runs by name. The first group is the baseline of every paired difference."""

    groups: Mapping[str, Sequence[Run]]

    def spread(self, name: str, metric: str, *, with_leaks: bool = False) -> dict[str, MetricValue]:
        """Return a group's `n`, `mean` and sample standard deviation `std`.

        Test samples that leak from training are excluded, unless `with_leaks` is true.
        """
        return summarize_values(_get_metric(run, metric, with_leaks) for run in self.groups[name])

    def pairs(self, name: str, *, with_leaks: bool = False) -> list[tuple[Run, Run]]:
        """Pair a group's runs with the first group's that have the same seed and scored samples."""
        groups = (self.groups[name], next(iter(self.groups.values())))
        candidates, baselines = (_index_by_data(runs, with_leaks) for runs in groups)
        return [(run, baselines[key]) for key, run in candidates.items() if key in baselines]

    def difference(self, name: str, metric: str, *, with_leaks: bool = False) -> Difference | None:
        """Return a group's metric minus the first group's, or None if no runs can be paired.

        Test samples that leak from training are excluded, unless `with_leaks` is true.
        """
        values = (
            (_get_metric(run, metric, with_leaks), _get_metric(baseline, metric, with_leaks))
            for run, baseline in self.pairs(name, with_leaks=with_leaks)
        )
        return _compute_difference([(a, b) for a, b in values if a is not None and b is not None])

    def tables(self) -> Iterator[tuple[str, list[list[str]]]]:
        """Yield the caption and rows of the means, of any differences, and of any biased means."""
        has_leaks = any(map(_count_leaked, self.groups.values()))
        scope = ", without leaks" * has_leaks
        is_generated = any(r.results["data"]["generated"] for g in self.groups.values() for r in g)
        caption = "Mean ± sample SD, in percent" + ", from generated data" * is_generated
        yield caption + scope, self._format_means(with_leaks=False)
        baseline_name, *other_names = self.groups
        rows = []
        for name in other_names:
            differences = (self.difference(name, metric) for metric in METRICS)
            rows.append([name, str(len(self.pairs(name))), *map(_format_difference, differences)])
        if rows:
            yield (
                f"Paired difference from {baseline_name}, with its 95% confidence interval{scope}",
                [["", "pairs", *METRICS], *rows],
            )
        if has_leaks:
            yield f"{caption}, with the leaked test samples", self._format_means(with_leaks=True)

    def _format_means(self, *, with_leaks: bool) -> list[list[str]]:
        rows = [["", "n", *METRICS]]
        for name, runs in self.groups.items():
            summaries = (self.spread(name, metric, with_leaks=with_leaks) for metric in METRICS)
            rows.append([name, str(len(runs)), *map(_format_mean_and_std, summaries)])
        return rows

    def caveats(self) -> list[str]:
        """Return warnings about groups that cannot be paired, or whose test split leaks."""
        baseline_name, *other_names = self.groups
        notes = [
            f"{name} is not paired with {baseline_name}: their seeds, data, splits or leaks differ."
            for name in other_names
            if self.groups[name] and self.groups[baseline_name] and not self.pairs(name)
        ]
        return notes + [
            f"{name}: the data's own split leaks. The results without leaks exclude up to "
            f"{count:,} test samples per run, which share a group with training samples."
            for name, runs in self.groups.items()
            if (count := _count_leaked(runs))
        ]

    def markdown(self) -> str:
        """Format the tables and caveats as Markdown."""

        def escape_text(cell: str) -> str:
            return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(cell))

        blocks = []
        for caption, (header, *rows) in self.tables():
            lines = [map(escape_text, header), [":--", *["--:"] * (len(header) - 1)]]
            lines += [map(escape_text, row) for row in rows]
            blocks += [
                f"{escape_text(caption)}:",
                "\n".join(f"| {' | '.join(row)} |" for row in lines),
            ]
        return "\n\n".join([*blocks, *map(escape_text, self.caveats())]) + "\n"

    def latex(self) -> str:
        """Format the tables and caveats as LaTeX, for the booktabs package."""

        def escape_text(cell: str) -> str:
            return "".join(_LATEX_ESCAPES.get(char, char) for char in printable(cell))

        lines = []
        for caption, rows in self.tables():
            header, *body = (" & ".join(map(escape_text, row)) + r" \\" for row in rows)
            lines += [r"\begin{table}", rf"\caption{{{escape_text(caption)}.}}", r"\centering"]
            lines += [rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}", r"\toprule", header]
            lines += [r"\midrule", *body, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
        return "\n".join([*lines, *(f"{escape_text(note)}\n" for note in self.caveats())])

    def csv(self) -> str:
        """Format an unrounded, leak-free row for each group and metric.

        A group whose split leaks also has a row `METRIC_with_leaks` for each metric.
        """
        rows: list[Sequence[str | float | None]] = [
            ["name", "metric", "n", "mean", "std", "pairs", "difference", "low", "high"]
        ]
        for index, (name, runs) in enumerate(self.groups.items()):
            variants = [False, True] if _count_leaked(runs) else [False]
            for with_leaks, metric in itertools.product(variants, runs[0].metrics if runs else ()):
                difference = self.difference(name, metric, with_leaks=with_leaks) if index else None
                difference_cells = attrs.astuple(difference) if difference else [None] * 4
                statistics = self.spread(name, metric, with_leaks=with_leaks).values()
                rows.append(
                    [name, metric + "_with_leaks" * with_leaks, *statistics, *difference_cells]
                )
        write_rows(output := io.StringIO(), rows)
        return output.getvalue()


def compare(*folders: str | PathLike[str]) -> Comparison:
    """Load the finished runs in the output directories of `run`, `repeat` or `sweep`.

    Raises:
        InputError: `folders` is empty, or one of them contains no finished run.
    """
    groups: dict[str, Sequence[Run]] = {}
    for directory in map(Path, folders):
        group_paths = {directory.resolve().name: directory}
        if (directory / SWEEP_FILE).is_file():
            subdirectories = _read_json(directory / SWEEP_FILE)["folders"]
            group_paths = {name: directory / path for name, path in subdirectories.items()}
        loaded_groups = {
            name: runs for name, path in group_paths.items() if (runs := _load_runs(path))
        }
        if not loaded_groups:
            raise InputError(f"{directory} holds no finished run")
        for name, runs in loaded_groups.items():
            groups[str(group_paths[name]) if name in groups else name] = runs
    if not groups:
        raise InputError("compare requires at least one run directory, got none")
    return Comparison(groups)


def _load_runs(directory: Path) -> list[Run]:
    """Load the finished runs in the directory of a single or a repeated run."""
    summary_file = directory / SUMMARY_FILE
    has_summary = summary_file.is_file() and summary_file.stat().st_size
    paths = (
        directory / name for name in (_read_json(summary_file)["runs"] if has_summary else ["."])
    )
    files = (path / "results.json" for path in paths if (path / "recipe.toml").is_file())
    return [Run(file.parent, _read_json(file)) for file in files if file.is_file()]


def _read_json(file: Path) -> dict[str, dict[str, str]]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} is truncated or altered: {error}") from error


def _compute_difference(pairs: Sequence[tuple[float, float]]) -> Difference | None:
    """Return the mean of a - b over `pairs`, with the confidence interval of a paired t-test."""
    from scipy.stats import ttest_rel

    _, mean, deviation = summarize_values(a - b for a, b in pairs).values()
    if mean is None:
        return None
    if deviation is None:
        return Difference(1, mean, None, None)
    if deviation == 0:  # The t statistic is undefined, and SciPy's interval can be NaN.
        return Difference(len(pairs), mean, mean, mean)
    with warnings.catch_warnings():
        # Differences that are equal up to rounding give a valid interval of almost zero width.
        warnings.filterwarnings("ignore", "Precision loss", RuntimeWarning)
        low, high = ttest_rel(*zip(*pairs, strict=True)).confidence_interval(0.95)
    return Difference(len(pairs), mean, float(low), float(high))


def _get_metric(run: Run, metric: str, with_leaks: bool) -> MetricValue:
    leak_free = None if with_leaks else run.results["without_leaks"]
    value: MetricValue = (leak_free or run.results)["metrics"][metric]
    return value


def _get_leaked_ids(run: Run) -> tuple[str, ...]:
    leak_free = run.results["without_leaks"]
    return tuple(leak_free["leaked"]) if leak_free else ()


def _count_leaked(runs: Sequence[Run]) -> int:
    """Return the largest number of leaked test samples in any of `runs`."""
    return max((len(_get_leaked_ids(run)) for run in runs), default=0)


def _index_by_data(runs: Sequence[Run], with_leaks: bool) -> dict[object, Run]:
    """Key each run by its seed, its split, and the test samples that its metrics exclude."""
    index: dict[object, Run] = {}
    for run in runs:
        excluded_ids = () if with_leaks else _get_leaked_ids(run)
        index[run.results["seed"], run.results["data"]["split_fingerprint"], excluded_ids] = run
    return index


def _format_mean_and_std(statistics: Mapping[str, MetricValue]) -> str:
    values = (statistics["mean"], statistics["std"])
    return " ± ".join(f"{value:.1f}" for value in values if value is not None) or "-"


def _format_difference(difference: Difference | None) -> str:
    if difference is None:
        return "-"
    interval = f" ({difference.low:+.1f} to {difference.high:+.1f})" if difference.pairs > 1 else ""
    return f"{difference.mean:+.1f}{interval}"

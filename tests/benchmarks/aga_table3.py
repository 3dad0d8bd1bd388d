"""Reproduces AGA's Table 3 at CPU size over five folds, as the Markdown of docs/results.md.

    python tests/benchmarks/aga_table3.py RDD2022 OUT [ROW...]

Runs that OUT already holds are resumed, not repeated.
"""

import statistics
import sys
from pathlib import Path

from repeats import run_repeats

FOLD_COUNT = 5
CPU_SIZE = [
    "backbone.model=vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "view.size=96",
    "train.epochs=4",
    "calibrate=false",  # It changes no prediction.
]
DOT_REGRESSION = "loss.use=dot-regression"
ROWS = {
    "1-er": ("1-er", []),
    "5-mpr": ("5-mpr", []),
    "2-etf": ("2-etf", []),
    "3-sai": ("3-sai", []),
    "4-dga": ("4-dga", []),
    "5-mpr-adapted": ("5-mpr", ["align.inputs=adapted"]),
    "2-etf-dot": ("2-etf", [DOT_REGRESSION]),
    "3-sai-dot": ("3-sai", [DOT_REGRESSION]),
    "4-dga-dot": ("4-dga", [DOT_REGRESSION]),
}
METRICS = ["acc", "forgetting", "macro_precision", "macro_recall", "macro_f1"]


def run_row(recipe, settings, data, output_directory):
    arguments = [f"papers/aga-table3/{recipe}", "--data", data, "--folds", FOLD_COUNT]
    return list(run_repeats(arguments, [*CPU_SIZE, *settings], output_directory)["runs"].values())


def format_mean_std(values, sign=""):
    return f"{statistics.mean(values):{sign}.1f} ± {statistics.stdev(values):.1f}"


def main(data, output_directory, *rows):
    names = dict.fromkeys(["1-er", *(rows or ROWS)])
    folds = {name: run_row(*ROWS[name], data, Path(output_directory, name)) for name in names}
    print("| row |", " | ".join(METRICS), "| acc minus ER's | folds ahead of ER |")
    for name, runs in sorted(folds.items()):
        gains = [run["acc"] - er["acc"] for run, er in zip(runs, folds["1-er"], strict=True)]
        cells = [format_mean_std([run[metric] for run in runs]) for metric in METRICS]
        win_count = sum(gain > 0 for gain in gains)
        print(f"| {name} |", " | ".join(cells), f"| {format_mean_std(gains, '+')} | {win_count} |")


if __name__ == "__main__":
    main(*sys.argv[1:])

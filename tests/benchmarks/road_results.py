"""Compares `pavement` with AGA over five folds, as the Markdown of docs/results.md.

    python tests/benchmarks/road_results.py RDD2022 OUT [ROW...]

Runs that OUT already holds are resumed, not repeated.
"""

import json
import statistics
import sys
from pathlib import Path

import safetensors.torch
from repeats import format_summary, run_repeats

NO_CALIBRATION = "calibrate=false"  # It changes no prediction, and adds a third to AGA's time.
VIT_SMALL = "backbone.model=vit_small_patch16_224.augreg_in21k_ft_in1k"
AGA_VIEW = ["view.size=96", "view.fit=pad"]
FINE_TUNING = ["head.use=linear", "loss.use=cross-entropy", "view.flip=both"]
FINE_TUNING += ["train.epochs=4", "train.tasks=base", "train.clip_norm=1"]
ROWS = {
    "aga": ("aga", [NO_CALIBRATION]),
    "pavement": ("pavement", []),
    "aga-500": ("aga", [NO_CALIBRATION, "buffer.size=500"]),
    "frozen": ("pavement", [*AGA_VIEW, "backbone.depths=[]"]),
    "frozen-depths": ("pavement", AGA_VIEW),
    "frozen-depths-stretched": ("pavement", ["view.size=96"]),
    "joint": ("pavement", ["stream.tasks=[5]", *FINE_TUNING]),
    "aga-small": ("aga", [NO_CALIBRATION, VIT_SMALL]),
    "pavement-small": ("pavement", [VIT_SMALL]),
}
TASKS = [["D00", "D10", "D20"], ["D40"], ["Repair"]]


def compute_mean_task_accuracy(results):
    """Return `acc`, the mean accuracy over `TASKS`, even for a jointly trained run."""
    rows = [[results["per_class"][name] for name in task] for task in TASKS]
    return statistics.mean(
        statistics.fmean([c["recall"] for c in task], [c["test_count"] for c in task])
        for task in rows
    )


def measure_state_megabytes(run):
    tensors = safetensors.torch.load_file(next(run.glob("model/tensors-*")))
    state = (t for name, t in tensors.items() if name.startswith(("memory", "align", "classifier")))
    return sum(tensor.nbytes for tensor in state) / 1e6


def format_mean_std(values, sign=""):
    return f"{statistics.mean(values):{sign}.1f} ± {statistics.stdev(values):.1f}"


def main(data, output_directory, *rows):
    print("| row | acc | forgetting | macro F1 | acc gain | F1 gain | ahead | seconds | MB |")
    metrics = {}
    for name in dict.fromkeys(["aga", *(rows or ROWS)]):
        recipe, settings = ROWS[name]
        summary = run_repeats(
            [recipe, "--data", data, "--folds", 5], settings, Path(output_directory, name)
        )
        directories = [Path(output_directory, name, fold) for fold in summary["runs"]]
        runs = [json.loads((directory / "results.json").read_text()) for directory in directories]
        metrics[name] = [
            [compute_mean_task_accuracy(r) for r in runs],
            [r["metrics"]["macro_f1"] for r in runs],
        ]
        baseline = metrics.get("aga-small" if "small" in name else "aga", metrics[name])
        gains = [
            [value - baseline_value for value, baseline_value in zip(*pair, strict=True)]
            for pair in zip(metrics[name], baseline, strict=True)
        ]
        forgetting = summary["metrics"]["forgetting"]
        cells = [
            name,
            format_mean_std(metrics[name][0]),
            format_summary(forgetting) if forgetting["n"] else "",
        ]
        cells += [
            format_mean_std(metrics[name][1]),
            *(format_mean_std(gain, "+") for gain in gains),
        ]
        cells += [str(sum(gain > 0 for gain in gains[0]))]
        cells += [f"{runs[0]['seconds']['total']:.0f}"]  # Later folds reuse any frozen features.
        print(
            "|",
            " | ".join(cells),
            f"| {measure_state_megabytes(directories[0]):.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])

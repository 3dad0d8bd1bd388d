"""Ablates the components of `sar`, and measures how much it relies on background clutter.

    python tests/benchmarks/radar_checks.py ablation SETS OUT [ROW...]
    python tests/benchmarks/radar_checks.py ground SETS RUNS...

SETS is the output of radar_sets.py, and RUNS are directories of draws on MSTAR. The metric is
macro recall after the last task, over ten draws.
"""

import statistics
import sys
from pathlib import Path

from repeats import format_summary, run_repeats

import cilcore

SINGLE_NETWORK = ["backbone.networks=1", "view.repeats=1", "head.scale=16"]
ROWS = {
    "sar": [],
    "one-network": SINGLE_NETWORK,
    "no-virtual-classes": [*SINGLE_NETWORK, "view.sizes=[]"],
    "no-variations": [*SINGLE_NETWORK, "classifier.variations=0"],
    "no-doubt": [*SINGLE_NETWORK, "classifier.doubt=0"],
    "no-mirror": [*SINGLE_NETWORK, "backbone.mirror=false"],
    "own-ground": [*SINGLE_NETWORK, "view.ground_gain=1", "view.new_ground=0"],
}


def measure_macro_recall(runs, data):
    """Return macro recall as "mean ± SD". The draws share a backbone, so features are reused."""
    models = (cilcore.load(directory) for directory in sorted(Path(runs).glob("draw-*/model")))
    macro_recalls, pooled = [], None
    for model in models:
        network = model.learner.model
        if pooled is None:
            examples = model.read(data, "test").items
            pooled, labels = network.embed(examples), network.labels(examples)
        is_correct = (network.scores(pooled).argmax(dim=1) == labels).double()
        macro_recalls.append(
            100 * statistics.mean(is_correct[labels == c].mean().item() for c in range(10))
        )
    return f"{statistics.mean(macro_recalls):.1f} ± {statistics.stdev(macro_recalls):.1f}"


def run_ablation(sets, output_directory, *rows):
    for name in rows or ROWS:
        arguments = ["sar", "--data", Path(sets, "validation"), "--draws", 10]
        summary = run_repeats(
            arguments, [*ROWS[name], "calibrate=false"], Path(output_directory, name)
        )
        swapped = measure_macro_recall(
            Path(output_directory, name), Path(sets, "of-validation/swapped")
        )
        print(
            f"| {name} | {format_summary(summary['metrics']['macro_recall'])} | {swapped} |",
            flush=True,
        )


def run_clutter_check(sets, *runs):
    variants = ["untouched", "replaced", "swapped", "masked"]
    print("| runs |", " | ".join(variants), "|")
    for directory in runs:
        cells = (
            measure_macro_recall(directory, Path(sets, "of-test", variant)) for variant in variants
        )
        print(f"| {Path(directory).name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    {"ablation": run_ablation, "ground": run_clutter_check}[sys.argv[1]](*sys.argv[2:])

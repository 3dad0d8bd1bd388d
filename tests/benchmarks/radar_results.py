"""Prints the radar results of docs/results.md as Markdown, each over ten draws of shots.

    python tests/benchmarks/radar_results.py MSTAR SHIPS AIRCRAFT OUT [ROW...]

Runs that OUT already holds are resumed, not repeated.
"""

import sys
from pathlib import Path

from repeats import format_summary, run_repeats

CPU_SIZE = "view.size=96"
UNTUNED_RESNET = ["backbone.use=timm", "backbone.model=resnet18.tv_in1k", "train.epochs=0"]
SETUP_1 = "stream.class_order=[2S1,BMP2,BRDM2,BTR70,BTR60,D7,T62,T72,ZIL131,ZSU234]"
TRACKED = "stream.class_order=[T62,T72,ZSU234,D7,BMP2,BTR60,ZIL131,2S1,BTR70,BRDM2]"
FOUR_FIRST = "stream.tasks=[4,1,1,1,1,1,1]"
CROSS_DOMAIN = [
    "data.sources.mstar.use=mstar",
    "data.sources.ships.use=opensarship",
    "data.sources.aircraft.use=sar-acd",
    "stream.tasks=[4,3,3,3,3]",
    "stream.class_order=[BTR70,2S1,BRDM2,BMP2,ZIL131,T62,D7,BTR60,T72,ZSU234,"
    "Cargo,Tanker,Other Type,A220,A330,Boeing737]",
]
ROWS = {
    "sar": ("sar", []),
    "sar-setup1": ("sar", [SETUP_1, FOUR_FIRST]),
    "sar-2-way": ("sar", [SETUP_1, "stream.tasks=[4,2,2,2]"]),
    "sar-1-step": ("sar", [SETUP_1, "stream.tasks=[5,5]"]),
    "sar-cross-domain": ("sar", CROSS_DOMAIN),
    "sar-tracked": ("sar", [TRACKED, FOUR_FIRST]),
    "dilhyfs": ("dilhyfs", []),
    "dilhyfs-tracked": ("dilhyfs", [TRACKED, FOUR_FIRST]),
    "untuned-padded": ("papers/dilhyfs-padding-leak", UNTUNED_RESNET),
    "untuned-window": ("papers/dilhyfs-setup2", UNTUNED_RESNET),
    "sai-mstar": ("sai-mstar", []),
    "cross-domain": ("papers/dilhyfs-cross-domain", [CPU_SIZE]),
    "cec-cross-domain": ("baselines/cec", CROSS_DOMAIN),
    "fact-cross-domain": ("baselines/fact", CROSS_DOMAIN),
    "setup1": ("papers/dilhyfs-setup1", [CPU_SIZE]),
    "resnet-only": ("papers/dilhyfs-resnet-only", [CPU_SIZE]),
}


def main(mstar, ships, aircraft, output_directory, *rows):
    sources = [f"mstar={mstar}", f"ships={ships}", f"aircraft={aircraft}"]
    print("| row | n | after each task | average | last task | drop |")
    for name in rows or ROWS:
        recipe, settings = ROWS[name]
        data = [
            argument
            for s in (sources if "cross" in name else [mstar])
            for argument in ("--data", s)
        ]
        summary = run_repeats(
            [recipe, *data, "--draws", 10], settings, Path(output_directory, name)
        )
        tasks, metrics = summary["accuracy_after_task"], summary["metrics"]
        cells = [name, str(summary["n"]), ", ".join(f"{task['mean']:.1f}" for task in tasks)]
        cells += map(
            format_summary, (metrics["average_accuracy"], tasks[-1], metrics["performance_drop"])
        )
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Times cilcore against the plain loop of plain.py, and prints the table of docs/speed.md.

Data that is not given is generated, and the networks then start from random weights, so nothing
is downloaded. Each timed command starts with an empty cache. With `--device cuda`, the recipes
have the papers' sizes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
RANDOM_VIT = ["backbone.pretrained=false"]
FULL_SIZE = ["view.size=224"]
VIT_BASE = [*FULL_SIZE, "backbone.model=vit_base_patch16_224.augreg_in21k"]


class Timing(NamedTuple):
    seconds: float
    gigabytes: float
    output: str

    def __str__(self):
        return f"{self.seconds:.{2 if self.seconds < 1 else 1}f} s, {self.gigabytes:.1f} GB"


def time_python(*arguments, cache=None):
    """Run Python with `arguments`, and return its wall time, peak memory and stdout.

    This process must not import torch, since a child's peak memory starts at its parent's.
    """
    with tempfile.TemporaryDirectory() as empty_cache:
        start, env = time.perf_counter(), {**os.environ, "CILCORE_CACHE": cache or empty_cache}
        child = subprocess.Popen(
            [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True, env=env
        )
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"failed: {arguments}")
        return Timing(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9, output)


def time_cilcore(*arguments, settings=(), cache=None):
    flags = (argument for setting in settings for argument in ("--set", setting))
    return time_python("-m", "cilcore", *arguments, *flags, cache=cache)


def time_worker(name, *arguments, cache=None):
    """Time the function `name` of speed_parts.py in a subprocess."""
    return time_python(
        BENCHMARK_DIRECTORY / "speed_parts.py",
        name,
        json.dumps(arguments, default=str),
        cache=cache,
    )


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def generate_dataset(class_count, images_per_class, side_length):
    root = Path(f"generated-{class_count}x{images_per_class}x{side_length}").resolve()
    if not root.exists():
        time_worker("generate_images", root, class_count, images_per_class, side_length)
    return root


def compare_with_baseline(recipe, data, settings, metric, device, seeds=(0,)):
    output_directory, job = Path(Path(recipe).name), Path("job.json")
    arguments = ["run", recipe, "--data", data, "--seeds", ",".join(map(str, seeds))]
    arguments, cache = [*arguments, "--device", device], f"{output_directory}-cache"
    cilcore_timing = time_cilcore(
        *arguments, "--out", output_directory, settings=settings, cache=cache
    )
    summary = json.loads((output_directory / "summary.json").read_text())
    metric_value = summary["metrics"][metric]["mean"]
    time_worker("write_job", job, recipe, data, settings, seeds, device, cache=cache)
    baseline_timing = time_python(BENCHMARK_DIRECTORY / "plain.py", job)
    results = json.loads(baseline_timing.output)
    baseline_value = statistics.mean(run[metric] for run in results["runs"])
    print_row(
        f"{recipe} on {Path(data).name}, {len(seeds)} seeds",
        f"{baseline_timing}, {metric} {baseline_value:.1f}",
        f"{cilcore_timing}, {metric_value:.1f}",
        f"{baseline_timing.seconds / cilcore_timing.seconds:.1f} times",
    )
    if len(seeds) > 1:
        cached_timing = time_cilcore(
            *arguments, "--out", f"{output_directory}-again", settings=settings, cache=cache
        )
        print_row(
            "again, with the cache",
            "",
            cached_timing,
            f"{baseline_timing.seconds / cached_timing.seconds:.1f} times",
        )
    cilcore_seconds = json.loads((output_directory / "seed-0/results.json").read_text())["seconds"]
    print_row(
        "seconds by phase",
        {k: round(s) for k, s in results["seconds"].items()},
        cilcore_seconds,
        "",
    )


def get_road_data(options):
    settings = VIT_BASE * (options.device != "cpu")
    if options.rdd2022:
        return options.rdd2022, settings
    return generate_dataset(5, 750, 256), [*settings, *RANDOM_VIT, "stream.tasks=[3,1,1]"]


def benchmark_aga(options):
    data, settings = get_road_data(options)
    epochs = ["train.epochs=10"] * (options.device != "cpu")
    compare_with_baseline("aga", data, settings + epochs, "acc", options.device)


def benchmark_seeds(options):
    compare_with_baseline(
        "baselines/simplecil", *get_road_data(options), "acc", options.device, list(range(10))
    )


def benchmark_dilhyfs(options):
    settings = FULL_SIZE * (options.device != "cpu")
    if not options.mstar:
        settings += ["backbone.resnet_pretrained=false", "stream.tasks=[4,1,1,1,1,1,1]"]
    data = options.mstar or generate_dataset(10, 330, 128)
    compare_with_baseline("dilhyfs", data, settings, "average_accuracy", options.device)


def benchmark_ranpac(options):
    time_worker("write_features", "features.pt", options.cifar100)
    cells, durations = [], []
    for implementation in ("plain", "cilcore"):
        timing = time_worker(
            "time_ranpac",
            "features.pt",
            implementation,
            10_000,
            options.device,
            options.dense_tasks,
        )
        results = json.loads(timing.output)
        durations.append(results["seconds"])
        cells.append(
            f"{timing._replace(seconds=durations[-1])}, accuracy {results['accuracy']:.2f}"
        )
        print(implementation, "chose", results["ridges"], file=sys.stderr)
    features = "CIFAR-100" if options.cifar100 else "generated features"
    print_row(f"RanPAC's solver on {features}", *cells, f"{durations[0] / durations[1]:.1f} times")


def benchmark_vit(options):
    timing = time_worker("time_vit", options.device, [])
    results = json.loads(timing.output)
    for workload, (rate, limit) in results["rates"].items():
        cell = f"{rate:.0f} GFLOPS, {timing.gigabytes:.1f} GB"
        print_row(
            f"ViT-B/16 {workload}", f"one product: {limit:.0f} GFLOPS", cell, f"{rate / limit:.0%}"
        )
    if results["gpu_gigabytes"]:
        steps = {"defaults": results}
        for setting in ("train.micro_batch=16", "train.compile=true"):
            steps[setting] = json.loads(time_worker("time_vit", options.device, [setting]).output)
        for setting, step in steps.items():
            cell = "{step:.3f} s, {gpu_gigabytes:.1f} GB of GPU; first epoch {first_epoch:.0f} s"
            print_row(f"a step with {setting}", "", cell.format(**step), "")


def benchmark_startup(_options):
    import_timing = min(time_python("-c", "import torch") for _ in range(3))
    for arguments in (["--help"], ["list"], ["check", "papers/aga-rdd2022"], ["show", "aga"]):
        timing = min(time_cilcore(*arguments) for _ in range(3))
        fraction = f"{timing.seconds / import_timing.seconds:.0%}"
        print_row(" ".join(arguments), f"import torch: {import_timing}", timing, fraction)
    print_row("new-plugin", "", time_cilcore("new-plugin", "mine"), "")


def benchmark_commands(options):
    """Time each command with `general` on 500 images, 5,000 images, and 10 times the classes."""
    device, new, results = ["--device", options.device], generate_dataset(102, 1, 96) / "c101", {}
    (new_class_data := Path("new-class")).mkdir()
    (new_class_data / "new").symlink_to(new)
    for class_count, images_per_class in ((10, 50), (10, 500), (100, 50)):
        data = generate_dataset(class_count, images_per_class, 128)
        output_directory = Path(f"general-{class_count}x{images_per_class}")
        run, model = ["general", "--data", data, *device], output_directory / "run/model"
        output_directory.mkdir()
        timings = {
            "init": time_cilcore("init", data, "--out", output_directory / "own.toml"),
            "audit": time_cilcore("audit", data),
            "run": time_cilcore(
                "run", *run, "--out", output_directory / "run", settings=RANDOM_VIT
            ),
            "predict": time_cilcore("predict", model, data, *device),
            "evaluate": time_cilcore("evaluate", model, data, *device),
            "learn": time_cilcore(
                "learn", model, new_class_data, "--out", output_directory / "updated", *device
            ),
        }
        if images_per_class == 50:
            sweep = ["--folds", 5, "--out", output_directory / "sweep"]
            timings["sweep, 5 folds"] = time_cilcore("sweep", *run, *sweep, settings=RANDOM_VIT)
            timings["report"] = time_cilcore(
                "report", output_directory / "run", "--out", output_directory / "report.html"
            )
            timings["export"] = time_cilcore("export", model, output_directory / "model.onnx")
        calls = time_worker(
            "time_api",
            model,
            data,
            new_class_data,
            output_directory / "again",
            RANDOM_VIT,
            options.device,
        )
        timings |= {f"Python: {k}": f"{s:.2f} s" for k, s in json.loads(calls.output).items()}
        for name, timing in timings.items():
            results.setdefault(name, {})[class_count, images_per_class] = timing
    print_row("generated images", "500 in 10 classes", "5,000 in 10", "5,000 in 100")
    for name, by_size in results.items():
        print_row(name, *(by_size.get(size, "") for size in results["run"]))


ROWS = {
    "aga": benchmark_aga,
    "seeds": benchmark_seeds,
    "dilhyfs": benchmark_dilhyfs,
    "ranpac": benchmark_ranpac,
    "vit": benchmark_vit,
    "start_up": benchmark_startup,
    "commands": benchmark_commands,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    for flag in ("--rdd2022", "--mstar", "--cifar100"):
        parser.add_argument(flag, type=os.path.abspath, metavar="DIR")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--dense-tasks", type=int, default=10, help="Tasks to time in plain RanPAC."
    )
    parser.add_argument("--keep", metavar="DIR", help="Use DIR as working directory, and keep it.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        os.makedirs(options.keep or temp_directory, exist_ok=True)
        os.chdir(options.keep or temp_directory)
        print_row("", "the plain loop", "cilcore", "")
        for benchmark in [ROWS[name] for name in options.rows or ROWS]:
            benchmark(options)

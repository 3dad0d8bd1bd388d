"""Times scanning, auditing and splitting of 10,000 and 100,000 images, and the input limits.

    python tests/benchmarks/data_scale.py OUT [COUNT...]

Of every hundred images, one is a rotated copy of another and one overlaps another.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from PIL import Image

SIDE_LENGTH, SHIFT, CLASS_COUNT = 128, 48, 100
MAX_MEMORY_BYTES = 2 * 2**30


def write_images(root, count):
    for index in range(count):
        if (file := root / f"class {index // 100 % CLASS_COUNT}" / f"{index}.jpg").exists():
            continue
        file.parent.mkdir(parents=True, exist_ok=True)
        offset = index % 100
        random = np.random.default_rng(index - (offset in (1, 3)))
        layers = (random.integers(0, 256, (cells, cells), np.uint8) for cells in (10, 30, 90))
        resized = [Image.fromarray(layer).resize((SIDE_LENGTH + SHIFT,) * 2) for layer in layers]
        scene = np.mean(resized, axis=0).astype(np.uint8)
        crop = scene[SHIFT * (offset == 3) :][:SIDE_LENGTH, :SIDE_LENGTH]
        Image.fromarray(np.rot90(crop) if offset == 1 else crop).save(file, quality=85)


def benchmark_loading(root):
    from cilcore import Registry
    from cilcore.data.source import load_source
    from cilcore.events import ignore
    from cilcore.inspection.audit import collect_findings
    from cilcore.recipe.loader import load_data

    timestamps = [time.perf_counter()]

    def record_time(result):
        timestamps.append(time.perf_counter())
        return result

    data = load_data(root, Registry()).with_options(split_seed=0)
    record_time(data.build().scan())
    source = load_source("", data, None, ignore)
    findings = record_time(collect_findings(source, 0))
    record_time(source.split(data.options))
    record_time(load_source("", data, None, ignore))
    steps = zip(
        ("scan", "audit", "split", "again from the cache"), np.diff(timestamps), strict=True
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{len(source.samples):,} images:", *(f"{name} {s:.1f} s," for name, s in steps))
    print(f"  {peak:.2f} GB at peak;", {finding.kind: finding.count for finding in findings})
    report = source.duplicate_report
    for offset, sets in {0: report.duplicates, 2: report.overlaps}.items():
        index_sets = [sorted(int(Path(name).stem) for name in names) for names in sets]
        correct = sum(
            indices == [indices[0], indices[0] + 1] and indices[0] % 100 == offset
            for indices in index_sets
        )
        print(f"  injected pairs found: {correct}, other sets: {len(sets) - correct}", flush=True)


def benchmark_input_limits():
    image = Image.new("1", (20_000, 20_000))
    cases = {
        "an image of 400 million pixels": ("a/1.png", None),
        "XML of 4 GiB": ("1.xml", "<annotation>"),
        "XML nested a million deep": ("1.xml", "<annotation>" + "<a>" * 10**6),
        "COCO of 4 GiB": ("1.json", '{"images": [{"file_name": "1.png"'),
        "CSV of 4 GiB": ("1.csv", "path,label\n1.png,a\n"),
    }
    for case, (name, text) in cases.items():
        with tempfile.TemporaryDirectory() as root:
            (file := Path(root, name)).parent.mkdir(exist_ok=True)
            Image.new("L", (8, 8)).save(Path(root, "1.png"))
            file.write_text(text) if text else image.save(file)
            if "GiB" in case:
                os.truncate(file, 4 * 2**30)
            start = time.perf_counter()
            process = subprocess.run(
                [sys.executable, "-m", "cilcore", "run", "general", "--data", root],
                preexec_fn=lambda: resource.setrlimit(
                    resource.RLIMIT_DATA, (MAX_MEMORY_BYTES,) * 2
                ),
                capture_output=True,
                text=True,
            )
            is_rejected = "limit" in process.stderr and process.returncode == 2
            print(
                f"{case}: {time.perf_counter() - start:.1f} s, refused by its limit: {is_rejected}"
            )


if __name__ == "__main__":
    for count in map(int, sys.argv[2:] or [10_000, 100_000]):
        write_images(root := Path(sys.argv[1], str(count)).resolve(), count)
        with (
            tempfile.TemporaryDirectory() as cache,
            ProcessPoolExecutor(1, get_context("spawn")) as pool,
        ):
            os.environ["CILCORE_CACHE"] = cache
            pool.submit(benchmark_loading, root).result()
    benchmark_input_limits()

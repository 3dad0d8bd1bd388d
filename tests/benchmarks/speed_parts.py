"""Defines the steps of speed.py that import torch. Each runs in a subprocess and prints JSON."""

import itertools
import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import plain
import torch
import torch.nn.functional as F
from PIL import Image

import cilcore
from cilcore import Example, Task
from cilcore.data.dataset import Dataset
from cilcore.data.plan import make_plan
from cilcore.events import Progress, ignore
from cilcore.recipe.merge import parse_assignments
from cilcore.runtime.allocator import tune_allocator
from cilcore.runtime.devices import ConvolutionLinearMode, select_device
from cilcore_rplda.ranpac import RanPac


def time_call(function, device=None):
    def read_clock():
        if device and device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = read_clock()
    function()
    return read_clock() - start


def generate_images(root, class_count, images_per_class, side_length):
    """Write JPEGs of multi-scale noise, with a low-frequency pattern for each class."""
    for label, index in itertools.product(range(class_count), range(images_per_class)):
        (file := Path(root, f"c{label:03}", f"{index}.jpg")).parent.mkdir(0o777, True, True)
        rng = np.random.default_rng([label, index])
        layers = [rng.integers(0, 256, (cells, cells, 3), np.uint8) for cells in (8, 24, 72)]
        layers.append(np.random.default_rng(label).integers(0, 256, (3, 3, 3), np.uint8))
        resized = [Image.fromarray(layer).resize((side_length, side_length)) for layer in layers]
        Image.fromarray(np.mean(resized, axis=0).astype(np.uint8)).save(file, quality=85)


def write_job(file, recipe, data, settings, seeds, device):
    """Write the recipe and the splits with which plain.py repeats the same runs."""
    overrides, runs, dataset = parse_assignments(settings), [], None
    for seed in seeds:
        loaded = cilcore.load_recipe(recipe, data=data, overrides={**overrides, "seed": seed})
        dataset = dataset or Dataset(loaded.sources, ignore)
        plan = make_plan(loaded, dataset, ignore)
        *tasks, test = (
            [
                (str(Path(data, s.picture)), s.box, plan.classes.index(s.label), False)
                for s in samples
            ]
            for samples in plan.subsets
        )
        ends = list(itertools.accumulate(len(task.classes) for task in plan.tasks))
        runs.append({"seed": seed, "ends": ends, "tasks": tasks, "test": test})
    table = {**plan.recipe.to_table(), "view": plan.recipe.sources[""].view.to_table()}
    Path(file).write_text(json.dumps({"recipe": table, "device": device, "runs": runs}))


def write_features(file, cifar):
    """Save CIFAR-100's features under `baselines/ranpac`, or samples of 100 Gaussians."""
    if cifar:
        recipe = cilcore.load_recipe(
            "baselines/ranpac", data=cifar, overrides={"data.copies": "off"}
        )
        plan = make_plan(recipe, dataset := Dataset(recipe.sources, ignore), ignore)
        learner = cilcore.Learner(recipe.method, 0, select_device("cpu"))
        learner.load_pretrained()
        learner.add_task(plan.classes)
        splits = map(dataset.load_examples, (plan.train, plan.test))
        tensors = [(learner.model.embed(split), learner.model.labels(split)) for split in splits]
    else:
        means = torch.randn(100, 192, generator=torch.manual_seed(0)) / 4
        labels = [torch.arange(count) % 100 for count in (50_000, 10_000)]
        tensors = [(means[y] + torch.randn(len(y), 192), y) for y in labels]
    torch.save(tensors, file)


def time_ranpac(file, implementation, projection_dim, device, solved_count=10):
    """Time ten tasks of ten classes, on stored features and a shared projection.

    Dense solves cost the same in every task, and the predictions depend only on the last. The plain
    implementation may therefore solve only the last `solved_count`, with their time scaled to ten.
    """
    device = select_device(device)
    (train, labels), (test, test_labels) = torch.load(file, device)
    torch.manual_seed(0)
    solver = RanPac(RanPac.Options(projection=projection_dim), train.shape[1]).to(device)
    dense, ridges, solutions = plain.DenseRidge(solver.projection), [], []

    def fit_task(task):
        indices = torch.where(labels // 10 == task)[0]
        indices = indices[torch.randperm(len(indices))]
        if implementation == "cilcore":
            solver.fit(train[indices].double(), labels[indices], 10 * task + 10)
            ridges.append(solver.ridge.item())
        else:
            rows, targets = (
                dense.project_features(train[indices]),
                F.one_hot(labels[indices], 100).float(),
            )
            dense.accumulate_statistics(rows, targets)
            if task >= 10 - solved_count:
                ridges.append(dense.select_ridge(rows, targets, solver.options.ridges))
                solutions[:] = [dense.solve(dense.gram, dense.sums, ridges[-1])]

    times = [time_call(lambda task=task: fit_task(task), device) for task in range(10)]
    duration = 10 * statistics.mean(times[-solved_count:] if solutions else times)
    scores = dense.project_features(test) @ solutions[0] if solutions else solver(test.double())
    torch.save(scores.argmax(dim=1).cpu(), Path(file).with_name(f"predictions-{implementation}.pt"))
    accuracy = 100 * (scores.argmax(dim=1) == test_labels).float().mean().item()
    return {"seconds": duration, "accuracy": accuracy, "ridges": ridges}


def time_vit(device, settings):
    """Measure ViT-B/16's matmul throughput and the peak rate of one large matmul, in GFLOPS."""
    device, timestamps, rates = select_device(device), [], {}
    steps = 1 if device.type == "cpu" else 20  # The GPU is synchronized only between epochs.

    def measure_matmul_rate(dtype):
        rows, weight = (torch.randn(4096, 4096, device=device).to(dtype) for _ in range(2))
        times = [time_call(lambda: F.linear(rows, weight), device) for _ in range(3)]
        with ConvolutionLinearMode():
            times += [time_call(lambda: F.linear(rows, weight), device) for _ in range(3)]
        return 2 * 4096**3 / min(times) / 1e9

    def record_timestamp(event):
        if isinstance(event, Progress) and "training" in event.work and not event.done % steps:
            time_call(lambda: None, device)
            timestamps.append(time.perf_counter())

    overrides = {"backbone.pretrained": False, "align": None, "buffer": None, "train.epochs": 5}
    overrides |= parse_assignments(settings)
    method = cilcore.load_recipe("papers/aga-rdd2022", overrides=overrides).method
    learner = cilcore.Learner(method, 0, device, record_timestamp)
    images = torch.randint(256, (64 * steps + 2, 3, 224, 224), dtype=torch.uint8)
    examples = [Example(str(n), "abc"[n % 3], image) for n, image in enumerate(images)]
    tokens, width = 197, 768
    attention, mlp = 8 * tokens * width**2 + 4 * tokens**2 * width, 16 * tokens * width**2
    forward = (12 * attention + 11 * mlp + 2 * tokens * width**2) / 1e9

    learner.learn(Task(list("abc"), examples[:-2]))
    step = statistics.median(np.diff(timestamps)[1:]) / steps
    gpu_gigabytes = torch.cuda.max_memory_allocated(device) / 1e9 if device.type == "cuda" else None
    is_mixed_precision = learner.trainers[0].forward_config.mixed_precision
    training_dtype = torch.bfloat16 if is_mixed_precision else torch.float32
    rates["training"] = [3 * 64 * forward / step, measure_matmul_rate(training_dtype)]
    duration = min(time_call(lambda: learner.model.embed(examples), device) for _ in range(2))
    rates["features"] = [len(examples) * forward / duration, measure_matmul_rate(torch.float32)]
    return {
        "rates": rates,
        "first_epoch": timestamps[1] - timestamps[0],
        "step": step,
        "gpu_gigabytes": gpu_gigabytes,
    }


def time_api(model, data, new, out, settings, device):
    """Return the seconds of each API call, in a process that has finished its imports."""
    overrides, image_files = parse_assignments(settings), sorted(Path(data).rglob("*.jpg"))
    loaded = cilcore.load(model, device=device)
    calls = {
        "load": lambda: cilcore.load(model, device=device),
        "predict, 1 image": lambda: loaded.predict(image_files[0]),
        "predict": lambda: loaded.predict(data),
        "evaluate": lambda: loaded.evaluate(data),
        "learn": lambda: loaded.learn(new),
        "run": lambda: cilcore.run(
            "general", data=data, out=out, overrides=overrides, device=device
        ),
    }
    loaded.predict(image_files[1])
    return {name: time_call(call) for name, call in calls.items()}


if __name__ == "__main__":
    tune_allocator()
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))

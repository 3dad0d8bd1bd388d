"""Shared test helpers: tiny recipes, synthetic data, and readers for run directories."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import cilcore
from cilcore import Example, Task
from cilcore.data.dataset import Dataset
from cilcore.data.plan import make_plan
from cilcore.data.source import load_source
from cilcore.events import ignore
from cilcore.recipe.loader import load_data

REPOSITORY = Path(__file__).resolve().parents[1]
REAL_DATA = REPOSITORY.parent / "shared" / "data"
CPU = torch.device("cpu")

TINY_VIT = {"use": "vit", "model": "test_vit", "pretrained": False, "depths": []}
TINY_RESNET = {"use": "timm", "model": "test_resnet", "pretrained": False}
TINY = {"backbone": TINY_VIT, "view.size": 32, "train.epochs": 1, "train.precision": "float32"}
TINY_SAR = {"backbone": {"channels": 4}, "classifier.variations": 20}
METHODS = {
    "aga": ("aga", TINY),
    "er": ("papers/aga-table3/1-er", {**TINY, "backbone": TINY_RESNET}),
    "dilhyfs": (
        "dilhyfs",
        {**TINY, "backbone": {"resnet_pretrained": False}, "classifier.projection": 300},
    ),
    "sar": ("sar", {**TINY, **TINY_SAR}),
}
"""Every method at tiny size, as a recipe and its overrides."""
BASELINES = [name for name in cilcore.Registry().recipes if name.startswith("baselines/")]
PIXEL_CLASSIFIER = {
    "backbone": {"use": "pixels"},
    "head": None,
    "loss": None,
    "classifier.ridges": [100],
}
"""Makes "dilhyfs" fast, and 100% accurate on the images of `generate_pattern`."""
parametrize_methods = pytest.mark.parametrize("method", METHODS)


def get_tiny_baseline_overrides(name):
    """Return overrides that shrink a baseline, but keep its backbone family (ViT or ResNet)."""
    is_vit = "vit" in cilcore.load_recipe(name).method.backbone.options.model
    backbone = {"backbone": {"model": "test_vit" if is_vit else "test_resnet", "pretrained": False}}
    specific = {
        "baselines/ranpac": {"classifier.projection": 100},
        "baselines/savc": {"loss.queue": 16},
    }
    return {**TINY, **backbone, **specific.get(name, {})}


def needs_real_data(name):
    return pytest.mark.skipif(not (REAL_DATA / name).exists(), reason=f"needs the data set {name}")


def format_set_flags(overrides, prefix=""):
    flags = []
    for key, value in overrides.items():
        if value is None:
            flags += ["--set", f"{prefix}{key}=none"]
        elif isinstance(value, dict):
            flags += format_set_flags(value, f"{prefix}{key}.")
        else:
            flags += ["--set", f"{prefix}{key}={json.dumps(value, default=str)}"]
    return flags


def make_tiny_arguments(method="aga", **overrides):
    recipe, tiny = METHODS[method]
    return [recipe, *format_set_flags({**tiny, **expand_dotted_keys(overrides)})]


def expand_dotted_keys(keywords):
    """Convert keyword names to dotted keys: train__epochs becomes train.epochs."""
    return {key.replace("__", "."): value for key, value in keywords.items()}


def run_tiny_recipe(method, data, *, out=None, seed=0, plugins=(), **overrides):
    recipe, tiny = METHODS[method]
    overrides = {**tiny, **expand_dotted_keys(overrides)}
    return cilcore.run(
        recipe, data=data, out=out, seed=seed, overrides=overrides, plugins=plugins, device="cpu"
    )


def train_tiny_model(method, sizes=None, **overrides):
    """Train on `known/train`, with `sizes` samples per class, and return the model directory."""
    sizes = sizes or dict.fromkeys("abc", 8)
    write_class_directories("known/train", sizes)
    write_class_directories("known/test", dict.fromkeys(sizes, 3), first=100)
    return run_tiny_recipe(method, "known", **overrides).folder / "model"


def make_tiny_learner(method, *, plugins=(), device=CPU, **overrides):
    recipe, tiny = METHODS[method]
    registry = cilcore.Registry(plugins)
    loaded = cilcore.load_recipe(
        recipe, overrides={**tiny, **expand_dotted_keys(overrides)}, registry=registry
    )
    return cilcore.Learner(loaded.method, 0, device, registry.emit)


def make_plan_for_data(data, recipe="aga", **overrides):
    loaded = cilcore.load_recipe(recipe, data=data, overrides=overrides)
    return make_plan(loaded, Dataset(loaded.sources, ignore), ignore)


def run_cli_subprocess(*arguments, env=None):
    command = [sys.executable, "-m", "cilcore", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=env, check=False)


def install_in_site(*sources):
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", "site", *sources]
    subprocess.run(command, check=True, capture_output=True)


def generate_pattern(label, number, side=32):
    """Return a noisy uint8 image [side, side, 3] whose 4 x 4 block pattern identifies `label`."""
    blocks = np.random.default_rng(list(label.encode())).integers(40, 216, (4, 4, 1))
    noise = np.random.default_rng([number, *label.encode()]).integers(-40, 40, (side, side, 3))
    return (np.kron(blocks, np.ones((side // 4, side // 4, 1))) + noise).astype(np.uint8)


def generate_noise(name, *shape):
    return np.random.default_rng(list(str(name).encode())).integers(0, 256, shape, dtype=np.uint8)


def generate_texture(name, height, width):
    """Return a multi-scale grayscale texture, uint8 [height, width], seeded by `name`."""
    layers = (
        Image.fromarray(generate_noise(f"{name} {cell}", height // cell, width // cell))
        for cell in (2, 6, 20)
    )
    resized = [layer.resize((width, height), Image.Resampling.BICUBIC) for layer in layers]
    return np.mean(resized, axis=0).astype(np.uint8)


def save_image(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def scan_data(data, **options):
    spec = load_data(data, cilcore.Registry()).with_options(**options)
    return load_source("", spec, None, ignore)


def make_pattern_task(sizes, first=0):
    examples = [
        Example(
            f"{label}/{n}", label, torch.from_numpy(generate_pattern(label, n)).permute(2, 0, 1)
        )
        for label, size in sizes.items()
        for n in range(first, first + size)
    ]
    return Task(list(sizes), examples)


def write_class_directories(root, sizes, first=0):
    for label, size in sizes.items():
        Path(root, label).mkdir(parents=True, exist_ok=True)
        for number in range(first, first + size):
            Image.fromarray(generate_pattern(label, number)).save(
                Path(root, label, f"{number}.png")
            )
    return Path(root)


def write_voc(picture, annotation, objects, size=(40, 30), image=None):
    """Write an image and its Pascal VOC annotation.

    Args:
        picture: The image path.
        annotation: The XML path.
        objects: (name, xmin, ymin, xmax, ymax) tuples.
        size: (width, height).
        image: A function that writes the image to a path. By default noise is written.
    """
    for path in (picture, annotation):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    if image is None:
        pixels = generate_noise(picture, size[1], size[0], 3)
        Image.fromarray(pixels).save(picture)
    else:
        image(picture)
    boxes = "".join(
        f"<object><name>{name}</name><pose/><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for name, x0, y0, x1, y1 in objects
    )
    Path(annotation).write_text(
        f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{boxes}"
        "</annotation>",
        encoding="utf-8",
    )


def read_results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def read_predictions(folder):
    with Path(folder, "predictions.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_saved_tensors(folder):
    digest = json.loads(Path(folder, "model/model.json").read_text())["tensors_sha256"]
    return safetensors.torch.load_file(Path(folder, f"model/tensors-{digest[:12]}.safetensors"))


def are_tensors_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def read_files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def copy_state_dict(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


class RecordingPlugin:
    """Registers components, given as kind_name=class, and records every event."""

    def __init__(self, **components):
        self.components, self.events = components, []

    @cilcore.hookimpl
    def cilcore_components(self):
        return [
            cilcore.Registration(*key.split("_"), cls, "For a test")
            for key, cls in self.components.items()
        ]

    @cilcore.hookimpl
    def cilcore_event(self, event):
        self.events.append(event)

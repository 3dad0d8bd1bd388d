"""Every shipped component passes its contract, and a defective one of each kind fails it."""

import json
import random
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

import cilcore
from cilcore import Features, Task, testing
from cilcore.builtin.cross_entropy import CrossEntropy
from cilcore.builtin.linear import LinearHead
from cilcore.builtin.pixels import Pixels
from cilcore.builtin.random_buffer import RandomBuffer
from cilcore.builtin.shapes import Shapes
from cilcore.builtin.square import Square
from cilcore.builtin.streams import ClassIncremental
from cilcore.recipe.loader import load_data
from cilcore_prototypes.nearest_mean import NearestMean
from support import (
    TINY_RESNET,
    TINY_VIT,
    generate_noise,
    save_image,
    write_class_directories,
    write_voc,
)

VIT, RESNET = (
    {key: value for key, value in table.items() if key != "use"}
    for table in (TINY_VIT, TINY_RESNET)
)
TUNA = {"backbone": {"use": "tuna", **VIT}, "head.use": "tuna"}
SAVC = {"backbone": {"use": "savc", **RESNET}, "head.use": "savc", "train.tasks": "base"}
COSINE = {"head.use": "cosine"}
OPTIONS = {
    **{("backbone", name): VIT for name in ("vit", "l2p", "dualprompt", "tuna")},
    **{("backbone", name): RESNET for name in ("timm", "savc")},
    ("backbone", "gfnet"): {"gfnet_weights": "none"},
    ("backbone", "fusion"): {"gfnet_weights": "none", "resnet_pretrained": False},
    ("backbone", "chipnet"): {"channels": 2},
    ("head", "etf"): {"adapter": {"use": "dga"}},
    ("solver", "rplda"): {"projection": 100},
    ("solver", "ranpac"): {"projection": 100},
}
RECIPE_OVERRIDES = {
    **dict.fromkeys(["tuna", "gaussian-replay"], TUNA),
    **dict.fromkeys(["dot-regression", "mpr", "lucir", "mean-replay"], COSINE),
    **{name: {"head.use": name, "train.tasks": "base"} for name in ("cec", "fact")},
    "savc": SAVC,
    "soft-triple": {"head.use": "soft-triple"},
    "center": {"backbone": TINY_RESNET, "classifier.use": "sai"},
}
COCO = {
    "images": [{"id": 1, "file_name": "images/a.png", "width": 40, "height": 30}],
    "annotations": [{"id": 1, "image_id": 1, "category_id": 3, "bbox": [30, 2, 20, 9]}],
    "categories": [{"id": 3, "name": "x"}],
}
REGISTRY = cilcore.Registry()
ENTRIES = [
    entry
    for entry in REGISTRY.entries
    if not issubclass(entry.load(), cilcore.Reader) and entry.registration.name != "torch-dataset"
]


def collect_contract_tests(kind, component, options=(), recipe=()):
    contract = getattr(testing, f"{kind.title()}Contract")
    attributes = {"component": component, "options": dict(options), "recipe": dict(recipe)}
    instance = type("Tested", (contract,), attributes)()
    return {name: getattr(instance, name) for name in dir(instance) if name.startswith("test_")}


@pytest.fixture(autouse=True)
def _cache_entry_points(monkeypatch, use_shallow_gfnet):
    entry_points = cilcore.components.registry.importlib.metadata.entry_points(group="cilcore")
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: entry_points)


@pytest.mark.parametrize(
    "entry", ENTRIES, ids=lambda entry: f"{entry.registration.kind}-{entry.registration.name}"
)
def test_component_passes_contract(entry):
    kind, name = entry.registration.kind, entry.registration.name
    for test in collect_contract_tests(
        kind, entry.load(), OPTIONS.get((kind, name), ()), RECIPE_OVERRIDES.get(name, ())
    ).values():
        test()


def write_reader_data(name):
    """Write a minimal data set in the layout of the reader `name`, and return its path."""
    files_by_reader = {
        "csv": {"list.csv": "path,label\nimages/a.png,a\nimages/b.png,b"},
        "yolo": {"classes.txt": "x\ny", "labels/a.txt": "0 .5 .5 .2 .2\n1 .9 .9 .5 .5"},
        "coco": {"boxes.json": json.dumps(COCO)},
        "cifar": {"batches.meta.txt": "x\ny", "data_batch_1.bin": "\0" * 3073 + "\1" * 3073},
    }
    if name in files_by_reader:
        for stem in "ab":
            save_image(f"data/images/{stem}.png", generate_noise(stem, 30, 40, 3))
        for file, text in files_by_reader[name].items():
            Path("data", file).parent.mkdir(exist_ok=True)
            Path("data", file).write_text(text)
    elif name in ("voc", "rdd2022", "uav-pdd2023", "sar-aircraft"):
        label = {"rdd2022": "D00", "uav-pdd2023": "Pothole"}.get(name, "A220")
        boxes = [(label, 1, 2, 9, 9), (label, 5, 5, 99, 99)]
        write_voc("data/JPEGImages/00001.jpg", "data/Annotations/00001.xml", boxes)
    elif name == "opensarship":
        save_image("data/scene/Patch_Uint8/Visual_Cargo_x1_y2_vv.tif", generate_noise(name, 20, 20))
    else:
        write_class_directories(
            "data/train", dict.fromkeys(["A220"] if "acd" in name else ["T72", "BMP2"], 2)
        )
    return "data/list.csv" if name == "csv" else "data"


@pytest.mark.parametrize("name", REGISTRY.readers())
def test_reader_passes_contract(name):
    options = {"path": write_reader_data(name)}
    for test in collect_contract_tests(
        "data", REGISTRY.find("data", name).load(), options
    ).values():
        test()


def test_torch_dataset_passes_contract():
    pairs = TensorDataset(torch.rand(4, 3, 8, 8), torch.arange(4) % 2)
    for test in collect_contract_tests("data", load_data(pairs, REGISTRY).cls).values():
        test()


class BatchDependentBackbone(Pixels):
    def forward(self, images):
        pooled = super().forward(images).pooled
        return Features(pooled - pooled.mean(dim=0))


class BufferMutatingBackbone(Pixels):
    def __init__(self, options, image_size):
        super().__init__(options, image_size)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, images):
        self.calls += torch.is_grad_enabled()
        return super().forward(images)


class ReinitializingHead(LinearHead):
    def grow(self, classes):
        super().grow(classes)
        torch.nn.init.normal_(self.weight)


class UnsavedStateLoss(CrossEntropy):
    task_count = 1

    def end_task(self, task, model):
        self.task_count += 1

    def forward(self, batch, outputs, model):
        return self.task_count * super().forward(batch, outputs, model)


class UnboundedBuffer(RandomBuffer):
    def select(self, memory, new, embed):
        return [*memory, *new]


class NoResetSolver(NearestMean):
    def reset(self):
        pass


class FutureLeakingStream(ClassIncremental):
    def tasks(self, samples, schedule):
        return [Task(classes, samples[index::2]) for index, classes in enumerate(schedule)]


class NondeterministicSource(Shapes):
    def read(self, picture):
        return super().read(picture) * random.random()


class NondeterministicView(Square):
    def prepare(self, picture, box):
        return super().prepare(picture, box) * torch.rand(())


@pytest.mark.parametrize(
    ("kind", "component", "test_name"),
    [
        ("backbone", BatchDependentBackbone, "batch_independent"),
        ("backbone", BufferMutatingBackbone, "frozen_backbone"),
        ("head", ReinitializingHead, "grow_preserves"),
        ("loss", UnsavedStateLoss, "state_dict_is_complete"),
        ("buffer", UnboundedBuffer, "bounded_and_unique"),
        ("solver", NoResetSolver, "reset_clears"),
        ("stream", FutureLeakingStream, "follow_schedule"),
        ("data", NondeterministicSource, "read_is_deterministic"),
        ("view", NondeterministicView, "deterministic_square"),
    ],
)
def test_defective_component_fails_contract(kind, component, test_name):
    (test,) = (
        test for name, test in collect_contract_tests(kind, component).items() if test_name in name
    )
    with pytest.raises(AssertionError):
        test()

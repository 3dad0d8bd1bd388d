"""Runs each kind of recipe on every available accelerator."""

import pytest
import torch

import cilcore
from support import (
    BASELINES,
    METHODS,
    TINY_VIT,
    format_set_flags,
    get_tiny_baseline_overrides,
    make_pattern_task,
    write_class_directories,
)

FROZEN_OVERRIDES = {"backbone": {**TINY_VIT, "depths": [2, 4]}, "view.size": 32}
DEVICE_AVAILABILITY = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available()}
pytestmark = pytest.mark.skipif(not any(DEVICE_AVAILABILITY.values()), reason="needs cuda or mps")


def get_tiny_recipe(name):
    if name in BASELINES:
        return name, get_tiny_baseline_overrides(name)
    return METHODS.get(name, (name, FROZEN_OVERRIDES))


@pytest.mark.parametrize(
    "device", [name for name, is_available in DEVICE_AVAILABILITY.items() if is_available]
)
@pytest.mark.parametrize("name", [*METHODS, "pavement", "general", *BASELINES])
def test_accelerator_scores_match_cpu(cli, name, device):
    recipe, overrides = get_tiny_recipe(name)
    overrides = {**overrides, "stream": {"use": "class-incremental", "tasks": [2, 1]}}
    if "train.precision" in overrides:
        overrides["train.precision"] = "auto"
    write_class_directories("data", dict.fromkeys("abc", 10))
    device_flags = ["--device", device]
    cli(
        "run", recipe, *format_set_flags(overrides), "--data", "data", "--out", "out", *device_flags
    )
    cli("learn", "out/model", write_class_directories("new", {"d": 6}), *device_flags)
    cli(
        "evaluate",
        "out/model",
        write_class_directories("unseen", dict.fromkeys("ad", 3), first=50),
        *device_flags,
    )

    test_examples = make_pattern_task(dict.fromkeys("abcd", 5), first=10).items
    models = [
        cilcore.load("out/model", device=target_device).learner.model
        for target_device in (device, "cpu")
    ]
    assert models[0].classes[-1] == "d"
    actual, expected = (model.scores(model.embed(test_examples)).cpu() for model in models)
    assert (actual - expected).norm() < 1e-3 * expected.norm()

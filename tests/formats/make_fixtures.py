"""Saves a tiny model of each method in the current format, with its predictions.

    PYTHONPATH=tests python tests/formats/make_fixtures.py

Run it for a new format or method. The fixtures of a released format are never regenerated.
"""

import json
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import torch

import cilcore
from cilcore.storage.model_store import FORMAT
from support import METHODS, TINY, TINY_RESNET, generate_pattern

SMALL_OVERRIDES = {"data.samples": 30, "buffer.size": 10, "train.parameters": ["head"]}
FUSION_OVERRIDES = {"train.parameters": ["head", "backbone.fusions"]}
FIXTURES = {
    "aga": (METHODS["aga"], SMALL_OVERRIDES),
    "er": (
        METHODS["er"],
        {**SMALL_OVERRIDES, "data": {"use": "generated-pavement", "samples": 30}},
    ),
    "dilhyfs": (
        METHODS["dilhyfs"],
        {"data.samples": 30, "classifier.projection": 20, **FUSION_OVERRIDES},
    ),
    "general": (
        ("general", TINY),
        {"data.samples": 30, "backbone.depths": [2], "classifier.projection": 20},
    ),
    "pavement": (("pavement", TINY), {"data.samples": 30, "backbone.depths": [2]}),
    "sar": (METHODS["sar"], {"data.samples": 30}),
    "sai-mstar": (("sai-mstar", {**TINY, "backbone": TINY_RESNET}), SMALL_OVERRIDES),
}


def tile_weights(learner):
    """Tile each parameter's first 251 values, so that 100 MB of weights compress well."""
    for parameter in learner.model.backbone.parameters():
        values = parameter.detach().flatten()
        parameter.data = values[torch.arange(len(values)) % 251].view_as(parameter)


def strip_tar_metadata(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    directory = Path(__file__).parent / str(FORMAT)
    directory.mkdir(exist_ok=True)
    for name, ((recipe, tiny_overrides), extra_overrides) in FIXTURES.items():
        if (archive := directory / f"{name}.tar.xz").exists():
            continue
        overrides = {**tiny_overrides, **extra_overrides}
        with tempfile.TemporaryDirectory() as output_directory:
            with mock.patch.object(cilcore.Learner, "load_pretrained", tile_weights):
                run = cilcore.run(recipe, overrides=overrides, out=output_directory, device="cpu")
            model = cilcore.load(run.folder / "model", device="cpu")
            predictions = model.predict(
                [generate_pattern(label, 0) for label in "abcdef"], crops=True
            )
            with tarfile.open(archive, "w:xz") as file:
                file.add(run.folder / "model", "model", filter=strip_tar_metadata)
        expected = {
            "classes": model.classes,
            "exemplars": len(model.learner.memory),
            "labels": [prediction.label for prediction in predictions],
            "confidences": [prediction.confidence for prediction in predictions],
        }
        (directory / f"{name}.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    main()

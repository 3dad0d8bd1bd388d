"""Backward compatibility of saved models. Never regenerate a fixture to make a test pass."""

import json
import tarfile
from pathlib import Path

import pytest

import cilcore
from cilcore.storage.model_store import FORMAT
from support import METHODS, generate_pattern

FIXTURE_DIRECTORY = Path(__file__).parent
TOP_LEVEL_RECIPES = [name for name in cilcore.Registry().recipes if "/" not in name]


@pytest.mark.parametrize(
    "archive", sorted(FIXTURE_DIRECTORY.glob("*/*.tar.xz")), ids=lambda path: path.name
)
def test_saved_model_loads_predicts_and_learns(archive):
    expected = json.loads(archive.with_suffix("").with_suffix(".json").read_text())
    with tarfile.open(archive) as file:
        file.extractall(filter="data")
    model = cilcore.load("model", device="cpu")
    assert model.classes == expected["classes"]
    assert len(model.learner.memory) == expected["exemplars"]
    predictions = model.predict([generate_pattern(label, 0) for label in "abcdef"], crops=True)
    assert [prediction.label for prediction in predictions] == expected["labels"]
    chance = 1 / len(model.classes)
    expected_margins = [confidence - chance for confidence in expected["confidences"]]
    assert [prediction.confidence - chance for prediction in predictions] == pytest.approx(
        expected_margins, rel=2e-3
    )

    model.learn({"new": [generate_pattern("new", index) for index in range(3)]})
    assert cilcore.load(model.save()).classes == [*expected["classes"], "new"]


def test_every_method_has_current_format_fixture():
    assert {f"{name}.tar.xz" for name in [*METHODS, *TOP_LEVEL_RECIPES]} <= {
        file.name for file in (FIXTURE_DIRECTORY / str(FORMAT)).iterdir()
    }

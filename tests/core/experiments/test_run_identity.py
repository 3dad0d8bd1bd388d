from pathlib import Path

import attrs
import pytest
import torch

import cilcore
from cilcore.builtin.cross_entropy import CrossEntropy
from cilcore.builtin.shapes import Shapes
from cilcore.experiments.base_task_cache import BaseTaskKey
from cilcore.storage.run_directory import RunDirectory
from support import RecordingPlugin, make_pattern_task, make_tiny_learner


class LocatedLoss(CrossEntropy):
    @attrs.frozen(kw_only=True)
    class Options(CrossEntropy.Options):
        groups: int = cilcore.option(1, "A count.")
        path: Path | None = cilcore.option(None, "A file whose content is not compared.")
        description: str = cilcore.option("", "A prompt.")


class LocatedSource(Shapes):
    @attrs.frozen(kw_only=True)
    class Options(Shapes.Options):
        path: Path | None = cilcore.option(None, "The data.")
        index: Path | None = cilcore.option(None, "Its index.", is_data_location=True)


def record_recipe(**overrides):
    registry = cilcore.Registry(
        [RecordingPlugin(loss_located=LocatedLoss, data_located=LocatedSource)]
    )
    overrides = {"loss.use": "located", "data.use": "located", **overrides}
    recipe = cilcore.load_recipe(
        "aga", overrides=overrides, registry=registry, files_must_exist=False
    )
    RunDirectory(Path()).record_recipe(recipe.to_table(), registry)


@pytest.mark.parametrize(
    ("key", "value"), [("loss.groups", 2), ("loss.path", "b"), ("loss.description", "b")]
)
def test_resume_refuses_changed_option_named_like_location(key, value):
    Path("recipe.toml").touch()
    record_recipe()
    with pytest.raises(cilcore.InputError, match=f"recipe differs: {key} was"):
        record_recipe(**{key: value})


@pytest.mark.parametrize("key", ["data.path", "data.index", "data.groups", "description"])
def test_resume_allows_moved_data(key):
    Path("recipe.toml").touch()
    record_recipe(**{key: "old"})
    recorded = Path("recipe.toml").read_bytes()
    record_recipe(**{key: "new"})
    assert Path("recipe.toml").read_bytes() == recorded


def test_base_key_covers_every_image():
    learner, task = (
        make_tiny_learner("aga", backbone={"use": "pixels"}),
        make_pattern_task({"a": 2, "b": 2}),
    )
    flipped = attrs.evolve(task.items[-1], image=torch.flip(task.items[-1].image, [2]))
    other_task = attrs.evolve(task, items=[*task.items[:-1], flipped])
    key, other_key = (BaseTaskKey.from_task(learner, base, False) for base in (task, other_task))
    assert key == BaseTaskKey.from_task(learner, make_pattern_task({"a": 2, "b": 2}), False)
    assert key.full != other_key.full
    assert key.training != other_key.training

import json
from pathlib import Path

import pytest

import cilcore
from cilcore.events import EpochFinished
from cilcore.pictures import read_picture
from support import (
    METHODS,
    TINY_RESNET,
    RecordingPlugin,
    are_tensors_equal,
    make_plan_for_data,
    make_tiny_arguments,
    read_predictions,
    read_results,
    read_saved_tensors,
    run_tiny_recipe,
    write_class_directories,
)


@pytest.fixture
def data():
    return write_class_directories("data", dict.fromkeys("abcdefg", 15))


def list_task_sample_ids(data, **overrides):
    plan = make_plan_for_data(data, "dilhyfs", **{"stream.tasks": [3, 2, 2], **overrides})
    return [[sample.id for sample in task.items] for task in plan.tasks]


def test_incremental_tasks_are_n_way_k_shot(data):
    labels = [
        "".join(id_[0] for id_ in task)
        for task in list_task_sample_ids(data, **{"stream.shots": 3})
    ]
    assert labels == ["a" * 12 + "b" * 12 + "c" * 12, "dddeee", "fffggg"]


def test_shots_depend_on_shots_seed_not_class_order(data):
    first = list_task_sample_ids(data, **{"data.split_seed": 0, "seed": 1})
    assert list_task_sample_ids(data, **{"stream.shots_seed": 1}) == first
    other = list_task_sample_ids(data, **{"stream.shots_seed": 2})
    assert other[0] == first[0]
    assert other[1] != first[1]
    swapped = list_task_sample_ids(
        data, **{"stream.shots_seed": 1, "stream.class_order": list("abcfgde")}
    )
    assert swapped[1:] == first[:0:-1]


@pytest.mark.parametrize("seed", range(3))
def test_shots_are_distinct_groups_excluded_from_test(data, seed):
    rows = [f"g/{number}.png,{number // 3}" for number in range(15)]
    Path("groups.csv").write_text("\n".join(["path,group", *rows]))
    plan = make_plan_for_data(data, "dilhyfs", **{"data.groups": "groups.csv", "seed": seed})
    train_groups, test_groups = (
        [int(Path(sample.id).stem) // 3 for sample in split if sample.label == "g"]
        for split in (plan.train, plan.test)
    )
    assert len(train_groups) == len(set(train_groups)) == 4
    assert set(test_groups) == set(range(5)) - set(train_groups)


def test_draws_share_base_task_and_match_separate_runs(data):
    (recipe, tiny_overrides), observer = METHODS["dilhyfs"], RecordingPlugin()
    overrides = {**tiny_overrides, "backbone": TINY_RESNET}
    summary = cilcore.repeat(
        recipe, draws=3, data=data, overrides=overrides, plugins=[observer], device="cpu"
    )
    assert sum(isinstance(event, EpochFinished) for event in observer.events) == 1
    assert list(json.loads((summary.folder / "summary.json").read_text())["runs"]) == [
        "draw-0",
        "draw-1",
        "draw-2",
    ]
    separate = run_tiny_recipe("dilhyfs", data, backbone=TINY_RESNET, stream__shots_seed=2)
    shared = summary.runs[2]
    assert are_tensors_equal(read_saved_tensors(separate.folder), read_saved_tensors(shared.folder))
    assert not are_tensors_equal(
        read_saved_tensors(separate.folder), read_saved_tensors(summary.runs[1].folder)
    )
    assert separate.results["accuracy_matrix"] == shared.results["accuracy_matrix"]


def test_draws_require_few_shot_stream(cli):
    assert "draws no shots" in cli("run", "aga", "--draws", 2, status=2).err


TWO_SOURCES = """
extends = "dilhyfs"
data.folds = 3
data.sources.near = { use = "folders" }
data.sources.far = { use = "folders", view = { power = 0.5, window = 16 } }
"""


def test_named_sources_have_separate_splits_and_views(cli):
    write_class_directories("near/train", {"a": 4, "b": 4})
    write_class_directories("near/test", {"a": 1, "b": 1}, first=4)
    write_class_directories("far", {"c": 6})
    Path("two.toml").write_text(TWO_SOURCES)
    flags = make_tiny_arguments("dilhyfs", backbone=TINY_RESNET, buffer={"size": 99})[1:]
    cli("run", "two.toml", *flags, "--data", "near=near", "--data", "far=far")
    assert [row["id"].rpartition("/")[0] for row in read_predictions("runs/two")] == [
        *("near:test/a", "near:test/b", "far:c", "far:c")
    ]
    memory = cilcore.load("runs/two/model").learner.memory
    near, far = (next(e for e in memory if e.label == label) for label in "ac")
    near_image, far_image = (
        read_picture(Path(example.id.replace(":", "/"))).float().mean(dim=0) / 255
        for example in (near, far)
    )
    assert near.image.mean().item() == pytest.approx(near_image.mean().item(), abs=1e-5)
    assert far.image.mean().item() == pytest.approx(
        far_image[8:24, 8:24].sqrt().mean().item(), abs=1e-5
    )

    cli("run", "runs/two/recipe.toml", "--out", "again")
    assert read_results("again")["data"] == read_results("runs/two")["data"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "near"], "NAME=PATH for each source: near, far"),
        (["--data", "naer=near"], "did you mean 'near'?"),
        (["--data", "near=near"], "give --data far=PATH"),
        (["--data", "near=near", "--data", "far=gone"], "data.sources.far.path: "),
        (["--data", "near=near", "--data", "near=near"], "once for each source"),
        (["--set", "data.sources.far.view.size=64"], "must equal view.size"),
    ],
)
def test_invalid_named_sources_are_rejected(cli, arguments, message):
    write_class_directories("near", {"a": 2, "b": 2})
    Path("two.toml").write_text(TWO_SOURCES)
    assert message in cli("run", "two.toml", *arguments, status=2).err

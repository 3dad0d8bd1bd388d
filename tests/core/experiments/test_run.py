"""Tests the end-to-end invariants of a run, for every method."""

import os
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

import cilcore
from cilcore.builtin.cross_entropy import CrossEntropy
from cilcore.builtin.folders import Folders
from cilcore.events import EpochFinished, TaskFinished
from support import (
    METHODS,
    RecordingPlugin,
    are_tensors_equal,
    make_pattern_task,
    make_tiny_arguments,
    make_tiny_learner,
    parametrize_methods,
    read_predictions,
    read_results,
    read_saved_tensors,
    run_cli_subprocess,
    run_tiny_recipe,
    write_class_directories,
)


@pytest.fixture
def data():
    return write_class_directories("data", dict.fromkeys("abcd", 10))


@parametrize_methods
def test_single_class_tasks_with_one_test_sample(method):
    write_class_directories("data/train", dict.fromkeys("abcd", 6))
    write_class_directories("data/test", {"c": 1}, first=6)
    run = run_tiny_recipe(method, "data", stream__tasks=[2, 1, 1])
    (row,) = read_predictions(run.folder)
    assert run.results["accuracy_matrix"][0] == [None]
    assert run.metrics["acc"] == 100 * (row["prediction"] == "c")
    assert run.results["untested_classes"] == ["a", "b", "d"]


@parametrize_methods
def test_single_class_base_task(method, data):
    if method == "aga":
        with pytest.raises(cilcore.InputError, match="two or more classes in its base task"):
            run_tiny_recipe(method, data, stream__tasks=[1, 3])
        assert not Path("runs").exists()
    else:
        run = run_tiny_recipe(method, data, stream__tasks=[1, 3])
        assert run.results["accuracy_matrix"][0] == [100]


@parametrize_methods
def test_predictions_are_batch_and_order_invariant(method):
    learner = make_tiny_learner(method, train__precision="auto")
    learner.learn(make_pattern_task(dict.fromkeys("abcd", 30)))
    test, model = make_pattern_task(dict.fromkeys("abcd", 16), first=30).items, learner.model
    unbatched_scores = torch.cat([model.scores(model.embed([example])) for example in test])
    uncached = make_pattern_task(dict.fromkeys("abcd", 16), first=30).items
    torch.testing.assert_close(
        model.scores(model.embed(uncached)), unbatched_scores, atol=1e-3, rtol=0
    )
    names = [model.classes[label] for label in unbatched_scores.argmax(dim=1)]
    assert learner.classify(uncached) == names
    assert learner.classify(uncached[::-1]) == names[::-1]


@parametrize_methods
def test_weights_are_independent_of_test_labels(method):
    write_class_directories("data/train", dict.fromkeys("abc", 8))
    write_class_directories("data/test", dict.fromkeys("abc", 3), first=8)
    original = run_tiny_recipe(method, "data")
    for source, target in ("ax", "ba", "cb", "xc"):
        Path("data/test", source).rename(Path("data/test", target))
    permuted = run_tiny_recipe(method, "data")
    assert permuted.results["data"]["fingerprint"] != original.results["data"]["fingerprint"]
    assert are_tensors_equal(
        read_saved_tensors(permuted.folder), read_saved_tensors(original.folder)
    )


@parametrize_methods
def test_numeric_class_names_round_trip(method):
    write_class_directories("data", {"7": 20, "42": 20, "100": 20})
    settings = {"train__epochs": 40, "train__learning_rate": 0.1, "view__flip": "none"}
    run = run_tiny_recipe(
        method, "data", stream__class_order=[42, 100, 7], backbone={"use": "pixels"}, **settings
    )
    assert run.results["tasks"] == [["42", "100"], ["7"]]
    for row in read_predictions(run.folder):
        assert row["id"].split("/")[0] == row["label"] == row["prediction"]
    learner = cilcore.load(run.folder / "model").learner
    assert learner.model.classes == ["42", "100", "7"]
    assert all(example.id.split("/")[0] == example.label for example in learner.memory)
    assert learner.classify(make_pattern_task({"7": 1, "100": 1, "42": 1}, 50).items) == [
        "7",
        "100",
        "42",
    ]


@parametrize_methods
def test_seed_is_reproducible_across_processes(cli, method, data):
    arguments = [
        *make_tiny_arguments(method, stream__shuffle=True, train__precision="auto"),
        "--seed",
        3,
    ]
    torch.manual_seed(99)
    cli("run", *arguments, "--data", data, "--out", "here", "--device", "cpu")
    moved = shutil.copytree(data, "somewhere/else")
    env = {**os.environ, "PYTHONHASHSEED": "1234"}
    process = run_cli_subprocess(
        "run", *arguments, "--data", moved, "--out", "there", "--device", "cpu", env=env
    )
    assert process.returncode == 0, process.stderr
    assert are_tensors_equal(read_saved_tensors("here"), read_saved_tensors("there"))
    assert read_predictions("here") == read_predictions("there")
    assert read_results("here")["data"] == read_results("there")["data"]


@parametrize_methods
def test_saved_recipe_reproduces_run(method, data):
    first = run_tiny_recipe(method, data, seed=5, stream__shuffle=True)
    reproduced = cilcore.run(first.folder / "recipe.toml", device="cpu")
    assert are_tensors_equal(
        read_saved_tensors(first.folder), read_saved_tensors(reproduced.folder)
    )
    assert (reproduced.folder / "recipe.toml").read_text() == (
        first.folder / "recipe.toml"
    ).read_text()


def test_same_seed_gives_methods_same_split(data):
    def get_tasks_and_test_ids(method, seed, **overrides):
        stream = {"use": "class-incremental", "shuffle": True}
        run = run_tiny_recipe(method, data, seed=seed, stream=stream, **overrides)
        return run.results["tasks"], [row["id"] for row in read_predictions(run.folder)]

    first, *others = (get_tasks_and_test_ids(method, 1) for method in METHODS)
    assert all(other == first for other in others)
    tasks, test_ids = get_tasks_and_test_ids("aga", 2, data__split_seed=1)
    assert test_ids == first[1]
    assert tasks != first[0]


@parametrize_methods
def test_nan_loss_stops_run_and_keeps_last_model(method, data):
    class NanLoss(CrossEntropy):
        def forward(self, batch, outputs, model):
            self.steps = getattr(self, "steps", 0) + 1
            return super().forward(batch, outputs, model) * (float("nan") if self.steps == 4 else 1)

    settings = {"loss": {"use": "faulty"}, "train__epochs": 2, "stream__tasks": [2, 2]}
    settings |= {"train__tasks": "all", "classifier": None}
    plugins = [RecordingPlugin(loss_faulty=NanLoss)]
    with pytest.raises(
        cilcore.TrainingError, match=r"task 2.*epoch 2, step 1: the loss became NaN"
    ):
        run_tiny_recipe(method, data, out="out", plugins=plugins, **settings)
    assert all(tensor.isfinite().all() for tensor in read_saved_tensors("out").values())
    saved_learner = cilcore.load("out/model", plugins=plugins).learner
    assert saved_learner.model.classes == ["a", "b"]
    assert not Path("out/results.json").exists()


def test_nan_weights_from_end_task_are_not_saved(data):
    class NanLoss(CrossEntropy):
        def end_task(self, task, model):
            if len(model.tasks) == 2:
                next(model.head.parameters()).data.fill_(float("nan"))

    settings = {"loss": {"use": "faulty"}, "stream__tasks": [2, 2], "classifier": None}
    with pytest.raises(cilcore.TrainingError, match=r"task 2.*'faulty' left NaN or infinite"):
        run_tiny_recipe(
            "aga", data, out="out", plugins=[RecordingPlugin(loss_faulty=NanLoss)], **settings
        )
    assert all(tensor.isfinite().all() for tensor in read_saved_tensors("out").values())


def test_images_are_decoded_once(data):
    reads = []

    class CountingSource(Folders):
        def read(self, picture):
            reads.append(picture)
            return super().read(picture)

    recipe, tiny_overrides = METHODS["aga"]
    overrides = {**tiny_overrides, "data.use": "counting", "train.epochs": 3}
    plugins = [RecordingPlugin(data_counting=CountingSource)]
    cilcore.repeat(recipe, seeds=[0, 1], data=data, overrides=overrides, plugins=plugins)
    assert Counter(Counter(reads).values()) == {1: 40}


def test_run_emits_events_and_preserves_rng_state(data):
    observer, before = RecordingPlugin(), torch.get_rng_state()
    run = run_tiny_recipe("aga", data, plugins=[observer], train__epochs=2, stream__tasks=[2, 2])
    epochs = [(e.task, e.epoch) for e in observer.events if isinstance(e, EpochFinished)]
    assert epochs == [(1, 1), (1, 2), (2, 1), (2, 2)]
    accuracies = [e.accuracy for e in observer.events if isinstance(e, TaskFinished)]
    assert accuracies == run.results["accuracy_after_task"]
    assert torch.equal(torch.get_rng_state(), before)

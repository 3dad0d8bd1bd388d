"""Invariants of every baseline recipe, at tiny size."""

from pathlib import Path

import pytest
import torch

import cilcore
from cilcore.events import EpochFinished
from support import (
    BASELINES,
    CPU,
    RecordingPlugin,
    are_tensors_equal,
    format_set_flags,
    get_tiny_baseline_overrides,
    make_pattern_task,
    read_predictions,
    read_saved_tensors,
    write_class_directories,
)

pytestmark = pytest.mark.parametrize("name", BASELINES)
CLASS_ORDER = ["42", "100", "7"]


class InterruptAtPenultimateEpoch(RecordingPlugin):
    def __init__(self, epochs):
        super().__init__()
        self.remaining_epochs = epochs - 1

    @cilcore.hookimpl
    def cilcore_event(self, event):
        self.remaining_epochs -= isinstance(event, EpochFinished)
        if not self.remaining_epochs:
            raise KeyboardInterrupt


def run_baseline(name, out, data="data", classes=CLASS_ORDER, **arguments):
    stream = {
        "use": "class-incremental",
        "class_order": classes,
        "tasks": [2, 1][: len(classes) - 1],
    }
    overrides = {**get_tiny_baseline_overrides(name), "stream": stream, "train.epochs": 2}
    return cilcore.run(name, data=data, out=out, overrides=overrides, device="cpu", **arguments)


def make_learner(name, **overrides):
    method = cilcore.load_recipe(
        name, overrides=get_tiny_baseline_overrides(name) | overrides
    ).method
    return cilcore.Learner(method, 0, CPU)


def test_model_is_invariant_to_resume_learn_and_test_labels(name):
    write_class_directories("data/train", dict.fromkeys(CLASS_ORDER, 6))
    write_class_directories("data/test", dict.fromkeys(CLASS_ORDER, 2), first=6)
    full_run = run_baseline(name, "full", plugins=[observer := RecordingPlugin()])
    assert full_run.results["tasks"] == [["42", "100"], ["7"]]
    predictions = cilcore.load("full/model", device="cpu").predict("data/test")
    assert sorted(prediction.label for prediction in predictions) == sorted(
        row["prediction"] for row in read_predictions("full")
    )

    run_baseline(name, "later", classes=CLASS_ORDER[:2])
    model = cilcore.load("later/model", device="cpu")
    model.learn("data", classes=["7"])
    model.save()
    assert are_tensors_equal(read_saved_tensors("later"), read_saved_tensors("full"))

    for source, target in [("7", "x"), ("42", "7"), ("x", "42")]:
        Path("data/test", source).rename(Path("data/test", target))
    if epochs := sum(isinstance(event, EpochFinished) for event in observer.events):
        with pytest.raises(KeyboardInterrupt):
            run_baseline(name, "resumed", plugins=[InterruptAtPenultimateEpoch(epochs)])
    run_baseline(name, "resumed", resume=True)
    assert are_tensors_equal(read_saved_tensors("resumed"), read_saved_tensors("full"))


def test_degenerate_tasks_give_batch_independent_scores(name):
    learner = make_learner(name, **{"train.batch_size": 8, "train.precision": "auto"})
    single_sample_task = make_pattern_task({"d": 1})
    tasks = [
        make_pattern_task({"a": 9}),
        make_pattern_task({"b": 3, "c": 1}),
        cilcore.Task("d", single_sample_task.items * 5),
    ]
    for task in [*tasks, make_pattern_task({"a": 1}, first=20)]:
        learner.learn(task)
    model = learner.model
    test_examples = make_pattern_task(dict.fromkeys("abcd", 2), first=30).items
    scores = model.scores(model.embed(test_examples))
    assert scores.shape == (8, 4)
    assert scores.isfinite().all()
    unbatched_scores = torch.cat(
        [model.scores(model.embed([example])) for example in test_examples]
    )
    torch.testing.assert_close(unbatched_scores, scores, atol=1e-3, rtol=1e-3)


def test_baseline_runs_on_generated_data(cli, name):
    flags = format_set_flags(
        {**get_tiny_baseline_overrides(name), "data.samples": 30, "calibrate": False}
    )
    assert "from generated data" in cli("run", name, *flags).out

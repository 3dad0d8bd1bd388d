"""Tests TensorBoard logging."""

from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from support import make_tiny_arguments, read_results, write_class_directories


def test_log_is_opt_in_and_matches_results(cli, monkeypatch):
    data = write_class_directories("data", dict.fromkeys("abc", 5))
    arguments = [*make_tiny_arguments(train__epochs=2), "--data", data, "--score-epochs"]
    cli("run", *arguments, "--out", "disabled")
    assert not Path("disabled/tensorboard").exists()
    monkeypatch.setenv("CILCORE_TENSORBOARD", "1")
    cli("run", *arguments, "--out", "out")
    log, results = EventAccumulator("out/tensorboard").Reload(), read_results("out")

    def read_curve(tag):
        return pytest.approx(
            [make_ndarray(point.tensor_proto).item() for point in log.Tensors(tag)]
        )

    assert results["accuracy_after_task"] == read_curve("accuracy after task")
    second_task_epochs = results["epochs"][2:]
    assert [epoch["loss"] for epoch in second_task_epochs] == read_curve("loss/task 2, stage 1")
    assert [e["accuracy_by_task"][0] for e in second_task_epochs] == read_curve(
        "accuracy on task 1/task 2, stage 1"
    )

import shutil
from pathlib import Path

import pytest

import cilcore
from cilcore.events import EpochFinished, TaskFinished
from cilcore.experiments.run import SECONDS_BETWEEN_CHECKPOINTS
from support import (
    METHODS,
    RecordingPlugin,
    are_tensors_equal,
    expand_dotted_keys,
    make_tiny_arguments,
    parametrize_methods,
    read_files,
    read_predictions,
    read_results,
    read_saved_tensors,
    write_class_directories,
)

SETTINGS = {"train__epochs": 2, "train__batch_size": 8, "stream__tasks": [2, 1]}


class InterruptingPlugin(RecordingPlugin):
    """Raises KeyboardInterrupt at the n-th event of type `event_type`."""

    def __init__(self, event_type, n):
        super().__init__()
        self.event_type, self.n = event_type, n

    @cilcore.hookimpl
    def cilcore_event(self, event):
        self.n -= isinstance(event, self.event_type)
        if not self.n:
            raise KeyboardInterrupt


def run_method(method, *, out=None, plugins=(), entry_point=cilcore.run, overrides=(), **arguments):
    recipe, tiny_overrides = METHODS[method]
    overrides = {**tiny_overrides, **expand_dotted_keys(SETTINGS), **dict(overrides)}
    arguments |= {"data": "data", "device": "cpu", "overrides": overrides}
    return entry_point(recipe, out=out, plugins=plugins, **arguments)


def run_until_interrupt(method, event_type=EpochFinished, n=1, **arguments):
    with pytest.raises(KeyboardInterrupt):
        run_method(method, plugins=[InterruptingPlugin(event_type, n)], **arguments)


def are_runs_equal(first, second):
    results = [
        {**read_results(directory), "seconds": None, "megabytes": None}
        for directory in (first, second)
    ]
    assert results[0] == results[1]
    assert read_predictions(first) == read_predictions(second)
    return are_tensors_equal(read_saved_tensors(first), read_saved_tensors(second))


@pytest.fixture(autouse=True)
def _write_data():
    write_class_directories("data", dict.fromkeys("abc", 10))


def get_epoch_events(observer):
    return [event for event in observer.events if isinstance(event, EpochFinished)]


@parametrize_methods
def test_resume_after_any_epoch_or_task(method):
    run_method(method, out="expected", plugins=[uninterrupted := RecordingPlugin()])
    epochs = get_epoch_events(uninterrupted)
    interrupts = [(EpochFinished, n, n) for n in range(1, len(epochs) + 1)]
    for event_type, n, saved_epoch_count in [
        *interrupts,
        (TaskFinished, 1, 2),
        (TaskFinished, 2, len(epochs)),
    ]:
        run_until_interrupt(method, event_type, n, out="out")
        run_method(method, out="out", resume=True, plugins=[resumed := RecordingPlugin()])
        assert get_epoch_events(resumed) == epochs[saved_epoch_count:]
        assert are_runs_equal("out", "expected")
        assert not Path("out/resume").exists()
        shutil.rmtree("out")


@pytest.mark.parametrize(("stopped_after", "saved_epoch_count"), [(1, 0), (2, 0), (3, 2)])
def test_sparse_checkpoints_keep_finished_tasks(stopped_after, saved_epoch_count, monkeypatch):
    monkeypatch.setitem(SECONDS_BETWEEN_CHECKPOINTS, "cpu", 3600)
    run_method("aga", out="expected", plugins=[uninterrupted := RecordingPlugin()])
    run_until_interrupt("aga", n=stopped_after, out="out")
    run_method("aga", out="out", resume=True, plugins=[resumed := RecordingPlugin()])
    assert get_epoch_events(resumed) == get_epoch_events(uninterrupted)[saved_epoch_count:]
    assert are_runs_equal("out", "expected")


def test_resume_in_later_adamw_stage():
    stages = [{"parameters": ["head"]}, {"optimizer": "adamw"}]
    run_method("aga", out="expected", overrides={"train.stages": stages})
    run_until_interrupt("aga", n=7, out="out", overrides={"train.stages": stages})
    run_method("aga", out="out", resume=True, overrides={"train.stages": stages})
    assert are_runs_equal("out", "expected")


def test_repeat_resume_skips_finished_runs():
    uninterrupted = run_method("aga", entry_point=cilcore.repeat, seeds=[0, 1, 2], out="expected")
    run_until_interrupt("aga", n=5, entry_point=cilcore.repeat, seeds=[0, 1, 2], out="out")
    first = read_files("out/seed-0")
    resumed = run_method("aga", entry_point=cilcore.repeat, seeds=[0, 1, 2], out="out", resume=True)
    assert resumed.to_json() == uninterrupted.to_json()
    assert read_files("out/seed-0") == first


def test_resume_draws_with_shared_base_task():
    uninterrupted = run_method("dilhyfs", entry_point=cilcore.repeat, draws=3, out="expected")
    run_until_interrupt("dilhyfs", TaskFinished, 3, entry_point=cilcore.repeat, draws=3, out="out")
    resumed = run_method("dilhyfs", entry_point=cilcore.repeat, draws=3, out="out", resume=True)
    assert resumed.to_json() == uninterrupted.to_json()
    assert are_runs_equal("out/draw-2", "expected/draw-2")


def resume_with_cli(cli, *extra_arguments, status=0, data="data"):
    arguments = [*make_tiny_arguments(**SETTINGS), "--data", data, "--device", "cpu", "--resume"]
    return cli("run", *arguments, *extra_arguments, status=status)


def test_resume_defaults_to_latest_run_with_moved_data(cli):
    run_method("aga")
    run_until_interrupt("aga")
    resume_with_cli(cli, data=shutil.move("data", "moved"))
    assert are_runs_equal("runs/aga", "runs/aga-2")
    assert "already finished" in resume_with_cli(cli, data="moved").err
    assert not Path("runs/aga-3").exists()


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        (["--set", "loss.margin=0.2"], "loss.margin was 0.1, and is 0.2"),
        (["--seed", 4], "seed was 0, and is 4"),
    ],
)
def test_resume_rejects_changed_recipe(cli, change, difference):
    run_until_interrupt("aga")
    before = read_files("runs")
    assert difference in resume_with_cli(cli, *change, status=2).err
    assert read_files("runs") == before


def test_resume_rejects_changed_data(cli):
    run_until_interrupt("aga")
    shutil.copy(write_class_directories("other", {"a": 1}, 50) / "a/50.png", "data/a/3.png")
    Path("data/b/9.png").rename("data/b/90.png")
    message = resume_with_cli(cli, status=2).err
    for difference in ("1 removed (b/9.png)", "1 added (b/90.png)", "1 changed (a/3.png)"):
        assert difference in message


def test_resume_rejects_updated_model(cli):
    run_until_interrupt("aga", TaskFinished)
    cli("learn", "runs/aga/model", write_class_directories("new", {"z": 3}))
    assert "trained on additional samples" in resume_with_cli(cli, status=2).err


def test_resume_rejects_locked_directory():
    class ConcurrentResumePlugin(RecordingPlugin):
        @cilcore.hookimpl
        def cilcore_event(self, event):
            if isinstance(event, TaskFinished):
                with pytest.raises(cilcore.InputError, match="still running"):
                    run_method("aga", out="out", resume=True)
                self.events.append(event)

    run_method("aga", out="out", plugins=[plugin := ConcurrentResumePlugin()])
    assert len(plugin.events) == 2

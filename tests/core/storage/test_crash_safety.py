"""Tests that model saves are atomic under SIGKILL, a full disk and concurrent writers."""

import itertools
import random
import shutil
import signal
import time
from pathlib import Path

import pytest

import cilcore
from support import (
    are_tensors_equal,
    make_tiny_arguments,
    read_files,
    read_predictions,
    read_saved_tensors,
    write_class_directories,
)

children = pytest.importorskip("children", reason="needs POSIX")
RUN_ARGUMENTS = [
    "run",
    *make_tiny_arguments(train__epochs=2, stream__tasks=[2, 1]),
    "--data",
    "data",
    "--out",
]
LEARN_ARGUMENTS = ["learn", "out/model", "new"]


def run_timed_command(arguments):
    start = time.perf_counter()
    assert children.wait_for_exit_status(arguments) == 0, Path("child.log").read_text()
    return time.perf_counter() - start


@pytest.fixture(autouse=True)
def _create_reference_models():
    write_class_directories("data", dict.fromkeys("abc", 8))
    write_class_directories("new", {"d": 4})
    run_timed_command([*RUN_ARGUMENTS, "original"])
    run_timed_command(["learn", "original/model", "new", "--out", "updated/model"])


def reset_output_directory():
    shutil.rmtree("out", ignore_errors=True)
    shutil.copytree("original", "out")


def assert_run_resumes():
    if Path("out/model").exists():
        assert cilcore.load("out/model").classes in (list("ab"), list("abc"))
    run_timed_command([*RUN_ARGUMENTS, "out", "--resume"])
    assert are_tensors_equal(read_saved_tensors("out"), read_saved_tensors("original"))
    assert read_predictions("out") == read_predictions("original")
    assert {path.name for path in Path("out").iterdir()} <= {
        *("model", "predictions.csv", "recipe.toml", "results.json")
    }
    shutil.rmtree("out")


def assert_model_loads_and_learns():
    assert cilcore.load("out/model").classes in (list("abc"), list("abcd"))
    run_timed_command(LEARN_ARGUMENTS)
    assert are_tensors_equal(read_saved_tensors("out"), read_saved_tensors("updated"))
    assert cilcore.load("out/model/previous").classes == list("abc")
    reset_output_directory()


@pytest.mark.parametrize("command", ["run", "learn"])
def test_recovery_from_random_sigkill(command):
    arguments, assert_recovery = [*RUN_ARGUMENTS, "out"], assert_run_resumes
    if command == "learn":
        arguments, assert_recovery = LEARN_ARGUMENTS, assert_model_loads_and_learns
        reset_output_directory()
    max_delay, rng, kill_count = run_timed_command(arguments), random.Random(0), 0
    while kill_count < 25:
        assert_recovery()
        status = children.wait_for_exit_status(
            arguments, children.send_signal_after, rng.uniform(0, max_delay)
        )
        kill_count += status == -signal.SIGKILL
    assert_recovery()


def test_learn_recovers_from_sigkill_before_each_write():
    reset_output_directory()
    for count in itertools.count(1):
        fault = (children.send_signal_before_change, count)
        if children.wait_for_exit_status(LEARN_ARGUMENTS, *fault) == 0:
            break
        assert_model_loads_and_learns()
    assert count > 8


def test_sigint_prints_resume_hint():
    status = children.wait_for_exit_status(
        [*RUN_ARGUMENTS, "out"], children.send_signal_before_change, 30, signal.SIGINT
    )
    assert status == 1
    assert Path("child.log").read_text().endswith("repeat the command with --resume\n")
    assert_run_resumes()


def test_full_disk_reports_error_and_preserves_files():
    fault = (children.limit_file_size, 100_000)
    assert children.wait_for_exit_status([*RUN_ARGUMENTS, "out"], *fault) == 1
    assert_run_resumes()
    reset_output_directory()
    before = read_files("out")
    for arguments in (LEARN_ARGUMENTS, [*LEARN_ARGUMENTS, "--out", "out/other"]):
        assert children.wait_for_exit_status(arguments, *fault) == 1
        assert read_files("out") == before
    log = Path("child.log").read_text()
    assert log.count("error: cannot write") == 3
    assert "Traceback" not in log


@pytest.mark.parametrize("target", ["out/model", "out/other"])
def test_concurrent_writers_lose_no_updates(target):
    reset_output_directory()
    datasets = {name: write_class_directories(name, {name: 4}) for name in "xyz"}
    writers = {
        name: children.start_child(["learn", "out/model", data, "--out", target])
        for name, data in datasets.items()
    }
    for writer in writers.values():
        writer.join()
    saved = {name for name, writer in writers.items() if writer.exitcode == 0}
    assert saved
    assert {writer.exitcode for writer in writers.values()} <= {0, 2}
    assert set(cilcore.load(target).classes) == {*"abc", *saved}

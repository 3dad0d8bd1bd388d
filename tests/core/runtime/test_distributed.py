"""Tests distributed runs with two gloo processes on loopback, started by torchrun."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cilcore
from support import (
    METHODS,
    TINY,
    format_set_flags,
    get_tiny_baseline_overrides,
    read_predictions,
    read_results,
    read_saved_tensors,
    write_class_directories,
)

FEW_SHOT = {"stream": {"use": "few-shot", "shots": 5, "tasks": [3, 1]}, "train.batch_size": 16}
SPLIT = {"stream.tasks": [3, 1], "train.epochs": 2, "train.batch_size": 15, "buffer.size": 6}
JOBS = {
    "frozen": ("pavement", {**TINY, "view.size": 192, "stream.tasks": [3, 1]}),
    "ranpac": ("baselines/ranpac", {**get_tiny_baseline_overrides("baselines/ranpac"), **FEW_SHOT}),
    "aga": ("aga", {**TINY, **SPLIT, "align.ridge": 1}),
    "few-shot": ("aga", {**TINY, **FEW_SHOT, "buffer": None, "align": None, "head.capacity": 4}),
    "l2p": ("baselines/l2p-replay", {**get_tiny_baseline_overrides("baselines/l2p"), **SPLIT}),
    "dgr": (
        "baselines/dgr",
        {**get_tiny_baseline_overrides("baselines/dgr"), **SPLIT, "train.micro_batch": 3},
    ),
    "sar": ("sar", {**METHODS["sar"][1], **FEW_SHOT}),
    "tuna": (
        "baselines/tuna",
        {**get_tiny_baseline_overrides("baselines/tuna"), "stream.tasks": [2, 2]},
    ),
    "fact": ("baselines/fact", {**get_tiny_baseline_overrides("baselines/fact"), **FEW_SHOT}),
}
# In these jobs, BatchNorm statistics or dropout masks depend on the shard.
WORLD_SIZE_DEPENDENT_JOBS = {"sar", "tuna", "fact"}

# One job serves several checks, as starting it takes most of the time.
SCRIPT = """
import json, os, sys, torch, cilcore
from cilcore.engine.learner import Learner

rank, learn, states = os.environ["RANK"], Learner.learn, []
def learn_and_record_state(self, *arguments):
    learn(self, *arguments)
    states.append({k: t.clone() for k, t in self.model.state_dict().items()})
Learner.learn = learn_and_record_state

written = []
sys.addaudithook(lambda event, a: event == "os.rename" and written.append(str(a[1])))
for name, (recipe, overrides) in json.load(open("jobs.json")).items():
    cilcore.run(recipe, data="data", out=f"two/{name}", overrides=overrides, device="cpu")
report = {"states": list(states), "written": [w for w in written if "two/" in w]}

for data, out in (("data", "two/aga"), (["data", "other"][int(rank)], "mismatched")):
    try:
        cilcore.run(recipe, data=data, out=out, overrides=overrides, device="cpu")
    except cilcore.InputError as error:
        report[out] = str(error)

del written[:]
recipe, overrides = json.load(open("jobs.json"))["aga"]
sweep = cilcore.sweep(
    recipe, grid={"head.capacity": [6, 1000]}, seeds=range(3), data="data", out="swept",
    overrides=overrides, device="cpu",
)
report["swept"] = [w for w in written if w.endswith("results.json")]
report["failures"] = list(sweep.failures)
torch.save(report, f"rank{rank}.pt")
"""
KILL_RANK_SCRIPT = """
import os, signal, sys
from cilcore.engine.checkpoints import CheckpointManager
from cilcore.cli.main import main

save = CheckpointManager.save
def save_and_kill_rank(self, *arguments):
    save(self, *arguments)
    if os.environ["RANK"] == "1" and self.history[-1].task == 2:
        os.kill(os.getpid(), signal.SIGKILL)
CheckpointManager.save = save_and_kill_rank
main()
"""


def run_torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback_flags = [
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command = [*launcher, *loopback_flags, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, check=False)


@pytest.fixture(autouse=True)
def _write_data():
    write_class_directories("data", dict.fromkeys("abcd", 14))


def run_single_process(name):
    recipe, overrides = JOBS[name]
    return cilcore.run(recipe, data="data", out=f"one/{name}", overrides=overrides, device="cpu")


def assert_runs_close(run_directory, expected_directory):
    actual, expected = read_saved_tensors(run_directory), read_saved_tensors(expected_directory)
    del actual["confidence.axes"], expected["confidence.axes"]  # An axis's sign is arbitrary.
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-2)
    assert read_predictions(run_directory) == read_predictions(expected_directory)


def test_two_ranks_match_single_process_and_shard_sweep():
    write_class_directories("other", dict.fromkeys("abcd", 14), first=50)
    Path("jobs.json").write_text(json.dumps(JOBS))
    Path("script.py").write_text(SCRIPT)
    job = run_torchrun("script.py")
    assert job.returncode == 0, job.stderr
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))

    torch.testing.assert_close(first["states"], second["states"], atol=0, rtol=0)
    assert first["written"]
    assert not second["written"]
    for name in JOBS.keys() - WORLD_SIZE_DEPENDENT_JOBS:
        assert read_results(f"two/{name}")["machine"]["processes"] == 2
        assert_runs_close(f"two/{name}", run_single_process(name).folder)

    for report in (first, second):
        assert "add --resume" in report["two/aga"]
        assert report["mismatched"] == "data or starting weights differ between rank 0 and rank 1"
        assert report["failures"] == [f"aga head.capacity=1000, seed-{n}" for n in range(3)]
    assert not Path("mismatched").exists()

    assert [len(report["swept"]) for report in (first, second)] == [2, 1]
    assert cilcore.compare("swept").spread("aga head.capacity=6", "acc")["n"] == 3
    assert_runs_close("swept/aga,head.capacity=6/seed-0", "one/aga")


def test_job_resumes_after_rank_is_killed():
    Path("kill_rank.py").write_text(KILL_RANK_SCRIPT)
    command = ["run", "aga", *format_set_flags(JOBS["aga"][1]), "--data", "data", "--out", "out"]
    command += ["--device", "cpu"]
    assert run_torchrun("kill_rank.py", *command).returncode != 0
    assert not Path("out/results.json").exists()

    shutil.copytree("out", "single-process")
    resumed = run_torchrun("-m", "cilcore", *command, "--resume")
    assert resumed.returncode == 0, resumed.stderr
    assert resumed.stderr.count("resuming after task 1") == 1
    assert resumed.stdout.count("forgetting") == 1
    assert_runs_close("out", run_single_process("aga").folder)

    cilcore.run(
        "aga",
        data="data",
        out="single-process",
        overrides=JOBS["aga"][1],
        device="cpu",
        resume=True,
    )
    assert_runs_close("single-process", "out")

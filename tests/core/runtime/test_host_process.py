import ctypes
import gc
import io
import os
import random
import sys
import tomllib
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import cilcore
from cilcore.cli.main import main
from cilcore.randomness import derive_seed, seeded, seeded_apart
from cilcore.runtime import allocator
from support import CPU, make_tiny_arguments, run_tiny_recipe, write_class_directories

PIXELS = {"backbone": {"use": "pixels"}}


def get_process_state():
    generators = (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist())
    settings = (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype())
    return generators, random.getstate(), settings, gc.get_freeze_count(), Path.cwd()


@pytest.fixture(name="libc")
def mock_libc(monkeypatch):
    libc = Mock()
    monkeypatch.setattr(allocator, "_tuned_libc", None)
    monkeypatch.setattr(allocator, "ctypes", Mock(ctypes, CDLL=lambda _name: libc))
    monkeypatch.setattr(allocator, "platform", Mock(libc_ver=lambda: ("glibc", "2.40")))
    return libc


def test_library_calls_leave_process_unchanged(libc):
    data, before = write_class_directories("data", dict.fromkeys("abc", 6)), get_process_state()
    model = cilcore.load(run_tiny_recipe("aga", data, **PIXELS).folder / "model", device="cpu")
    model.predict(data / "a")
    model.learn(write_class_directories("new", {"d": 3}))
    assert get_process_state() == before
    assert not libc.mock_calls


def test_command_line_tunes_allocator(cli, libc):
    cli(
        "run",
        *make_tiny_arguments(**PIXELS),
        "--data",
        write_class_directories("data", dict.fromkeys("ab", 6)),
    )
    calls = [call.args for call in libc.mallopt.mock_calls]
    assert [value for name, value in calls if name == allocator.M_MMAP_MAX] == [
        65536,
        *[0, 65536] * 2,
    ]


@pytest.mark.parametrize("is_initialized", [False, True])
def test_seeded_restores_cuda_rng_without_init(monkeypatch, is_initialized):
    cuda = Mock(**{"get_rng_state_all.return_value": ["state"]})
    for name in ("get_rng_state_all", "manual_seed_all", "set_rng_state_all"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: is_initialized)
    with pytest.raises(ZeroDivisionError), seeded(1, "test"):
        raise ZeroDivisionError
    expected = [
        ("get_rng_state_all", ()),
        ("manual_seed_all", (derive_seed(1, "test"),)),
        ("set_rng_state_all", (["state"],)),
    ]
    assert [(name, args) for name, args, _ in cuda.mock_calls] == expected * is_initialized


def test_rank_seed_derives_from_shared_generator():
    shared_generator = torch.Generator().manual_seed(derive_seed(0, "test"))
    rank_generator = torch.Generator().manual_seed(
        derive_seed(int(torch.randint(2**62, (), generator=shared_generator)), 1)
    )
    with seeded(0, "test"):
        with seeded_apart(1, CPU):
            assert torch.equal(torch.rand(3), torch.rand(3, generator=rank_generator))
        assert torch.equal(torch.rand(3), torch.rand(3, generator=shared_generator))


@pytest.fixture(params=["cp1252", "ascii"])
def run_in_pipe(request, monkeypatch):
    """Return a function that runs a command with strictly encoded streams, and returns stdout."""

    def run_command(*arguments):
        stdout, stderr = (io.TextIOWrapper(io.BytesIO(), request.param) for _ in range(2))
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["cilcore", *map(str, arguments)])
            patch.setattr(sys, "stdout", stdout)
            patch.setattr(sys, "stderr", stderr)
            with pytest.raises(SystemExit) as exit_:
                main()
        stdout.flush()
        stderr.flush()
        assert exit_.value.code == 0, stderr.buffer.getvalue()
        return stdout.buffer.getvalue().decode("utf-8")

    return run_command


def test_redirected_output_is_utf8(run_in_pipe):
    assert "λ" in run_in_pipe("show", "rplda")
    assert tomllib.loads(run_in_pipe("show", "aga", "--set", "description=λ"))["description"] == "λ"
    data = write_class_directories("data", dict.fromkeys(["裂缝", "λ"], 6))
    assert "裂缝" in run_in_pipe(
        "run", *make_tiny_arguments(**PIXELS), "--data", data, "--out", "out"
    )
    assert "裂缝" in run_in_pipe("predict", "out/model", data, "--format", "csv")


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_undecodable_paths_are_escaped(run_in_pipe):
    name = os.fsdecode(b"caf\xe9")
    arguments = [
        *make_tiny_arguments(**PIXELS),
        "--data",
        write_class_directories(name, dict.fromkeys("ab", 6)),
    ]
    assert tomllib.loads(run_in_pipe("show", *arguments))["data"]["path"].endswith(r"caf\udce9")
    for flags in ([], ["--resume"]):
        assert r"caf\udce9-run" in run_in_pipe("run", *arguments, "--out", f"{name}-run", *flags)

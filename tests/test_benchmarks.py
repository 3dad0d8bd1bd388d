"""Checks that the baseline training loop is accurate, so that timing comparisons are valid."""

import importlib
import json
from pathlib import Path

import pytest
import torch

from support import CPU, METHODS, REPOSITORY, TINY, format_set_flags, write_class_directories


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "tests/benchmarks")
    monkeypatch.setattr("plain.WORKERS", 0)
    return importlib.import_module("speed_parts")


@pytest.mark.parametrize("recipe", ["aga", "dilhyfs", "baselines/simplecil"])
def test_baseline_loop_reaches_full_accuracy(benchmark_module, recipe, use_shallow_gfnet):
    overrides = METHODS[recipe][1] if recipe in METHODS else TINY
    assignments = format_set_flags({**overrides, "stream.tasks": [3, 1], "view.flip": "none"})[1::2]
    data = write_class_directories("data", dict.fromkeys("abcd", 10))
    benchmark_module.write_job("job.json", recipe, data, assignments, [0], "cpu")
    job = json.loads(Path("job.json").read_text())
    assert benchmark_module.plain.run_baseline(job["recipe"], CPU, **job["runs"][0])["acc"] == 100


def test_ranpac_implementations_agree(benchmark_module):
    labels = torch.arange(2000) % 100
    features = (
        torch.randn(100, 16, generator=torch.manual_seed(0))[labels] + torch.randn(2000, 16) / 9
    )
    torch.save([(features[:1800], labels[:1800]), (features[1800:], labels[1800:])], "features.pt")
    baseline_result, cilcore_result = (
        benchmark_module.time_ranpac("features.pt", implementation, 200, "cpu")
        for implementation in ("plain", "cilcore")
    )
    assert baseline_result["accuracy"] == pytest.approx(cilcore_result["accuracy"], abs=2)
    assert cilcore_result["accuracy"] > 95

import csv
import json
from pathlib import Path

import pytest
from scipy.stats import ttest_rel

import cilcore
from cilcore.builtin.cross_entropy import CrossEntropy
from cilcore.events import EpochFinished, EpochScored
from cilcore.experiments.run import SECONDS_BETWEEN_CHECKPOINTS
from support import (
    METHODS,
    TINY,
    RecordingPlugin,
    are_tensors_equal,
    format_set_flags,
    read_files,
    read_results,
    read_saved_tensors,
    run_tiny_recipe,
    write_class_directories,
)

FAST_OVERRIDES = {**TINY, "backbone": {"use": "pixels"}, "calibrate": False}


@pytest.fixture(autouse=True)
def _write_data():
    write_class_directories("data", dict.fromkeys("abcd", 10))


def count_events(observer, event_type):
    return sum(isinstance(event, event_type) for event in observer.events)


def make_fake_runs(name, accuracies, fingerprint="same"):
    metrics = dict.fromkeys(cilcore.experiments.comparison.METRICS)
    data = {"split_fingerprint": fingerprint, "generated": False}
    shared = {"data": data, "without_leaks": None}
    return [
        cilcore.Run(Path(name), {"seed": seed, "metrics": {**metrics, "acc": acc}, **shared})
        for seed, acc in enumerate(accuracies)
    ]


def test_sweep_runs_grid_and_skips_finished_runs(cli):
    grid = ["--grid", "buffer.size=4,8", "--grid", "stream.tasks=[2,2]", "--seeds", "0-1"]
    arguments = [
        "baselines/er",
        "baselines/icarl",
        *grid,
        "--data",
        "data",
        *format_set_flags(FAST_OVERRIDES),
    ]
    stdout = cli("sweep", *arguments, "--out", "out").out
    assert "Paired difference from er buffer.size=4 stream.tasks=[2,2]" in stdout
    groups = cilcore.compare("out").groups
    sizes = [
        len(cilcore.load(run.folder / "model").learner.memory) for g in groups.values() for run in g
    ]
    assert sizes == [4, 4, 8, 8] * 2
    with Path("out/table.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["metric"] == "acc"]
    means = [sum(run.metrics["acc"] for run in runs) / 2 for runs in groups.values()]
    assert [float(row["mean"]) for row in rows] == pytest.approx(means)
    assert float(rows[3]["difference"]) == pytest.approx(means[3] - means[0])
    before = read_files("out")
    assert cli("sweep", *arguments, "--out", "out").out == stdout
    assert read_files("out") == before
    assert not Path("out/.bases").exists()


@pytest.mark.parametrize(
    ("method", "key", "values"),
    [("aga", "buffer.size", [4, 8]), ("sar", "classifier.doubt", [0, 1])],
)
def test_shared_base_task_matches_separate_run(method, key, values, monkeypatch):
    monkeypatch.setitem(SECONDS_BETWEEN_CHECKPOINTS, "cpu", 3600)  # as on a GPU
    (recipe, tiny_overrides), observer = METHODS[method], RecordingPlugin()
    arguments = {
        "data": "data",
        "overrides": tiny_overrides,
        "plugins": [observer],
        "device": "cpu",
    }
    result = cilcore.sweep(recipe, grid={key: values}, **arguments)
    assert sum(isinstance(e, EpochFinished) and e.task == 1 for e in observer.events) == 1
    (first,), (shared,) = result.comparison.groups.values()
    separate = run_tiny_recipe(method, "data", **{key: values[1]})
    assert are_tensors_equal(read_saved_tensors(shared.folder), read_saved_tensors(separate.folder))
    assert shared.results["epochs"] == separate.results["epochs"]
    assert [run.results["seconds"]["base_was_shared"] for run in (first, shared)] == [False, True]


def test_failed_run_is_reported_and_retried(cli, monkeypatch):
    arguments = [
        "baselines/er",
        "--grid",
        "loss.smoothing=0.5,0",
        "--data",
        "data",
        *format_set_flags(FAST_OVERRIDES),
    ]
    with monkeypatch.context() as patch:
        forward = CrossEntropy.forward
        patch.setattr(
            CrossEntropy,
            "forward",
            lambda s, *a: forward(s, *a) * int(1 / (s.options.smoothing - 0.5)),
        )
        failed = cli("sweep", *arguments, status=1)
    assert "1 of the runs failed:\n  er loss.smoothing=0.5, seed-0: ZeroDivisionError" in failed.err
    assert [len(runs) for runs in cilcore.compare("runs/sweep").groups.values()] == [1]
    cli("sweep", *arguments, "--resume")
    assert [len(runs) for runs in cilcore.compare("runs/sweep").groups.values()] == [1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--grid", "buffer.size"], "--grid takes each KEY=V1,V2 once"),
        (["--grid", "buffer.size=1,-1"], "buffer.size: must be at least 0"),
        (["--grid", "buffer.sise=1"], "did you mean 'size'"),
        (["--seeds", "0-999", "--folds", "20"], "a sweep takes at most 10,000"),
        (["baselines/icarl", "--grid", "buffer.size=0"], "'herding' has a size of 0"),
        (["--out", "data"], "not an empty directory"),
    ],
)
def test_invalid_sweep_arguments_are_rejected_early(cli, arguments, message):
    assert message in cli("sweep", "baselines/er", *arguments, status=2).err
    assert not Path("runs").exists()


def test_paired_interval_matches_t_test():
    first, second = [50.0, 61.0, 58.0, 70.0], [55.0, 62.0, 66.0]
    groups = {
        "a": make_fake_runs("a", first),
        "b": make_fake_runs("b", second),
        "c": make_fake_runs("c", first, "other"),
    }
    comparison = cilcore.Comparison(groups)
    difference = comparison.difference("b", "acc")
    assert (difference.low, difference.high) == pytest.approx(
        ttest_rel(second, first[:3]).confidence_interval()
    )
    assert comparison.difference("c", "acc") is None
    assert "| b | 3 | +4.7 (-4.1 to +13.4) | - |" in comparison.markdown()
    assert "c is not paired with a" in comparison.markdown()


def test_group_names_are_escaped():
    comparison = cilcore.Comparison(
        {"a": make_fake_runs("a", [9.0]), r"=x|<b>_%\y": make_fake_runs("b", [1.0])}
    )
    assert r"| =x\|\<b\>\_%\\y |" in comparison.markdown()
    assert r"=x\textbar{}\textless{}b\textgreater{}\_\%\textbackslash{}y & 1" in comparison.latex()
    assert r"'=x|<b>_%\y,acc,1,1.0,,1,-8.0,," in comparison.csv()


@pytest.mark.parametrize("method", ["aga", "er", "sar"])
def test_score_epochs_does_not_affect_training(method):
    (recipe, tiny_overrides), observer = METHODS[method], RecordingPlugin()
    overrides = {**tiny_overrides, "train.epochs": 2, "stream.tasks": [2, 2]}
    arguments = {"data": "data", "overrides": overrides, "device": "cpu"}
    plain = cilcore.run(recipe, **arguments)
    scored = cilcore.run(recipe, score_epochs=True, plugins=[observer], **arguments)
    assert are_tensors_equal(read_saved_tensors(plain.folder), read_saved_tensors(scored.folder))
    epochs = scored.results["epochs"]
    assert (
        len(epochs) == count_events(observer, EpochScored) == count_events(observer, EpochFinished)
    )
    if method != "sar":
        assert [e["accuracy_by_task"] for e in epochs[1::2]] == scored.results["accuracy_matrix"]


def test_resume_accepts_recipe_without_newer_option():
    directory = run_tiny_recipe("aga", "data").folder
    text = (directory / "recipe.toml").read_text()
    (directory / "recipe.toml").write_text(text.replace("memory_weight = 0.5\n", "", 1))
    assert (directory / "recipe.toml").read_text() != text
    legacy_results = {
        k: v for k, v in read_results(directory).items() if k not in ("epochs", "megabytes")
    }
    (directory / "results.json").write_text(json.dumps(legacy_results))
    recipe, tiny_overrides = METHODS["aga"]
    resumed = cilcore.run(recipe, data="data", overrides=tiny_overrides, out=directory, resume=True)
    assert resumed.results == legacy_results

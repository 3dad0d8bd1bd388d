import csv
import shutil
from pathlib import Path

import pytest

import cilcore
import cilcore_report
from cilcore_report.figures import plot_accuracy_by_task
from support import write_class_directories


@pytest.fixture
def recipe():
    """Write data whose 4 unseen test images have swapped labels, and whose 12 others leak."""
    write_class_directories("data/train", dict.fromkeys("ab", 6))
    shutil.copytree("data/train", "data/test")
    for path in write_class_directories("unseen", dict.fromkeys("ab", 2), first=50).rglob("*.png"):
        path.rename(Path("data/test", {"a": "b", "b": "a"}[path.parent.name], path.name))
    Path("r.toml").write_text(
        'data.path = "data"\nview.size = 16\nstream.tasks = [2]\n'
        'backbone.use = "pixels"\nclassifier.use = "nearest-mean"'
    )
    return "r.toml"


def test_every_table_format_is_leak_free(cli, recipe):
    stdout = cli("sweep", recipe, "--seeds", "0-1", "--out", "out").out
    html = cilcore_report.report("out").read_text("utf-8")
    for text in (
        stdout,
        html,
        *(Path(f"out/table.{s}").read_text("utf-8") for s in ("md", "tex")),
    ):
        leak_free, biased = text.split("without leaks", 1)[1].split("with the leaked test", 1)
        assert "75.0" not in leak_free
        assert "75.0" in biased
    with Path("out/table.csv").open(encoding="utf-8", newline="") as file:
        means = {row["metric"]: row["mean"] for row in csv.DictReader(file)}
    assert (means["acc"], means["acc_with_leaks"]) == ("0.0", "75.0")
    (line,) = plot_accuracy_by_task(cilcore.compare("out").groups).axes[0].lines
    assert list(line.get_ydata()) == [0]


def test_repeat_summary_has_leak_free_rows(cli, recipe):
    stdout = " ".join(cli("run", recipe, "--seeds", "0-1").out.split())
    for title in ("seed-0", "seed-1", "mean", "sample SD"):
        assert f"{title} without leaks 0.0" in stdout


def test_paired_difference_uses_same_leak_free_samples():
    def make_run(biased, leak_free, leaked_id):
        results = {"seed": 0, "data": {"split_fingerprint": ""}, "metrics": {"acc": biased}}
        without_leaks = {"metrics": {"acc": leak_free}, "leaked": [leaked_id]}
        return cilcore.Run(Path(), {**results, "without_leaks": without_leaks})

    runs = {"a": make_run(90, 60, "x"), "b": make_run(95, 50, "x"), "c": make_run(91, 70, "y")}
    comparison = cilcore.Comparison({name: [run] for name, run in runs.items()})
    assert comparison.difference("b", "acc").mean == -10
    assert comparison.difference("b", "acc", with_leaks=True).mean == 5
    assert comparison.difference("c", "acc") is None
    assert comparison.difference("c", "acc", with_leaks=True).mean == 1

from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cilcore import InputError, Sample
from cilcore.data.folds import assign_folds
from cilcore.data.groups import find_declared_links
from cilcore.data.schedule import compute_default_task_sizes
from cilcore.events import ignore
from cilcore.grouping import leaders
from support import (
    PIXEL_CLASSIFIER,
    make_tiny_arguments,
    read_predictions,
    read_results,
    write_class_directories,
)


def assign_label_folds(images, folds=5, seed=0):
    """Return each sample's (label, fold). An image is a string with one label per box."""
    samples = [
        Sample(id=f"{image_index}#{index}", label=label, picture=str(image_index))
        for image_index, labels in enumerate(images)
        for index, label in enumerate(labels)
    ]
    fold_by_group = assign_folds(samples, folds, seed)
    return [(sample.label, fold_by_group[sample.picture]) for sample in samples]


@given(
    st.lists(st.text("abcde", min_size=1, max_size=4), min_size=1, max_size=25),
    st.integers(2, 6),
    st.integers(0, 99),
)
def test_every_fold_leaves_training_data_for_each_class(images, folds, seed):
    assigned = assign_label_folds(images, folds, seed)
    for test_fold in range(folds):
        assert {label for label, fold in assigned if fold != test_fold} == set("".join(images))


@pytest.mark.parametrize("seed", range(20))
def test_two_image_classes_reach_both_splits(seed):
    assigned = assign_label_folds(["a"] * 50 + ["ab", "bc", "cd", "da", "e", "ea"], seed=seed)
    assert {label for label, fold in assigned if fold == 0} == set("abcde")
    assert {label for label, fold in assigned if fold != 0} == set("abcde")


def test_folds_are_stratified_and_differ_by_seed():
    images = ["a"] * 300 + ["aab"] * 40 + ["c"] * 15
    counts = Counter(assign_label_folds(images))
    for label, total in Counter("".join(images)).items():
        assert all(abs(counts[label, fold] - total / 5) <= 1 for fold in range(5))
    assert assign_label_folds(images, seed=1) != assign_label_folds(images, seed=2)


def test_folds_test_each_sample_once_and_keep_groups(cli):
    write_class_directories("data", {"a": 20, "b": 20, "lone": 3})
    rows = [f"{label}/{n}.png,{n // 2}" for label in "ab" for n in range(20)]
    rows += [f"lone/{n}.png,x" for n in range(3)]
    Path("groups.csv").write_text("\n".join(["path,group", *rows]))
    arguments = make_tiny_arguments(data__groups="groups.csv", train__epochs=0)
    cli("run", *arguments, "--data", "data", "--folds", 5, "--out", "out")

    test_ids = [[row["id"] for row in read_predictions(f"out/fold-{fold}")] for fold in range(5)]
    assert Counter(id_ for ids in test_ids for id_ in ids) == {
        row.split(",")[0]: 1 for row in rows[:40]
    }
    for ids in test_ids:
        assert set(Counter(int(Path(id_).stem) // 2 for id_ in ids).values()) == {4}
    assert read_results("out/fold-0")["untested_classes"] == ["lone"]
    assert read_results("out/fold-0")["per_class"]["lone"]["train_count"] == 3


IMAGE_NAMES = ["x/1.png", "x/2.png", "y/1.png"]


def read_groups(text, source_groups=None):
    Path("groups.csv").write_bytes(text.encode())
    samples = [
        Sample(id=name, label="a", picture=name, group=(source_groups or {}).get(name))
        for name in IMAGE_NAMES
    ]
    links = find_declared_links(
        samples, Path("groups.csv").resolve(), Path("set/data").resolve(), ignore
    )
    group_by_image = leaders(IMAGE_NAMES, links)
    return [group_by_image[name] for name in IMAGE_NAMES]


@pytest.mark.parametrize(
    "text",
    [
        "path,group\nx/1.png,7\nx/2.png,8\ny/1.png,7\n",
        "\ufeffPath ; Group\r\n x/1.png ; 7\r\n;\r\n\r\ny/1.png;7 \r\n",
        'Flight groups\n\ngroup\tnote\tpath\n7\t"a\tb"\tx\\1.png\n7\t\t./y/1.png',
        "path,group\nx/1.png,Flight_7\ny/1.png,flight \uff17",
        "path,group\ndata/x/1.png,7\nset/data/y/1.png,7\nelsewhere/1.png,7\n",
    ],
)
def test_groups_file_format_variants(text):
    assert read_groups(text) == ["x/1.png", "x/2.png", "x/1.png"]


def test_groups_file_merges_with_source_groups():
    joined = read_groups("path,group\nx/1.png,7\nx/2.png,7", {"x/2.png": "s", "y/1.png": "s"})
    assert joined == ["x/1.png"] * 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,flight\nx/1.png,7", "needs a header"),
        ("path,group\n1.png,7", "line 2: '1.png' could be x/1.png, y/1.png"),
        ("path,group\nx/1.png,7\nx/2.png,", "line 3: column group is empty"),
        ("path,group\nx/1.png,7,5", "line 2: there are more cells"),
        ("path,group\nother/1.png,7", "no path in .* matches an image of the data"),
    ],
)
def test_invalid_groups_file_is_rejected(text, message):
    with pytest.raises(InputError, match=message):
        read_groups(text)


def test_leaky_split_reports_metrics_without_leaks(cli):
    write_class_directories("data/train", {"a": 5, "b": 5})
    write_class_directories("data/test", {"a": 2, "b": 3}, first=4)
    Path("data/test/b/6.png").rename("data/test/a/really b.png")
    Path("groups.csv").write_text("path,group\ntrain/b/0.png,1\ntest/b/5.png,1")
    arguments = make_tiny_arguments("dilhyfs", data__groups="groups.csv", **PIXEL_CLASSIFIER)
    output = cli("run", *arguments, "--data", "data")
    results = read_results("runs/dilhyfs")
    assert results["without_leaks"]["leaked"] == ["test/a/4.png", "test/b/4.png", "test/b/5.png"]
    assert (results["metrics"]["acc"], results["without_leaks"]["metrics"]["acc"]) == (80, 50)
    assert ["80.0", "50.0"] in [line.split()[-2:] for line in output.out.splitlines()]
    output = cli("run", *arguments, "--data", "data", "--seeds", "0-1")
    assert "mean without leaks 50.0" in " ".join(output.out.split())


@pytest.mark.parametrize(
    ("class_count", "expected"),
    [(1, [1]), (2, [2]), (3, [2, 1]), (7, [4, 1, 1, 1]), (24, [12, 3, 3, 2, 2, 2])],
)
def test_default_task_sizes(class_count, expected):
    assert compute_default_task_sizes(class_count) == expected

import shutil

import pytest

import cilcore
from support import (
    PIXEL_CLASSIFIER,
    parametrize_methods,
    read_predictions,
    read_results,
    train_tiny_model,
    write_class_directories,
)


@parametrize_methods
def test_evaluate_reproduces_run_metrics(cli, method):
    model_directory = train_tiny_model(method)
    output = cli("evaluate", model_directory, "known", "--out", "scored")
    expected, actual = read_results(model_directory.parent), read_results("scored")
    assert actual["confusion_matrix"] == expected["confusion_matrix"]
    assert actual["accuracy_by_task"] == expected["accuracy_matrix"][-1]
    for name in ("acc", "macro_precision", "macro_recall", "macro_f1"):
        assert actual["metrics"][name] == expected["metrics"][name]
    assert actual["metrics"]["forgetting"] is None
    assert read_predictions("scored") == read_predictions(model_directory.parent)
    assert "Label / prediction" in output.out
    assert (
        "already exists"
        in cli("evaluate", model_directory, "known", "--out", "scored", status=2).err
    )


def test_learned_samples_and_unknown_classes_are_excluded(cli):
    model_directory = train_tiny_model("dilhyfs", stream__tasks=[3], **PIXEL_CLASSIFIER)
    write_class_directories("mixed", {"a": 4, "z": 2}, first=6)
    output = cli("evaluate", model_directory, "mixed", "--out", "scored")
    assert [row["id"] for row in read_predictions("scored")] == ["a/8.png", "a/9.png"]
    assert "a/6.png, a/7.png" in output.err
    assert "has not learned: z" in output.err
    assert "--keep-learned" in cli("evaluate", model_directory, "known/train", status=2).err
    cli("evaluate", model_directory, "known/train", "--keep-learned", "--out", "again")
    assert len(read_predictions("again")) == 24


def test_wrong_label_appears_in_confusion_matrix():
    model = cilcore.load(train_tiny_model("dilhyfs", **PIXEL_CLASSIFIER))
    shutil.move("known/test/a/100.png", "known/test/b/really a.png")
    evaluation = model.evaluate("known/test")
    assert evaluation.results["confusion_matrix"]["counts"] == [[2, 0, 0], [1, 3, 0], [0, 0, 3]]
    assert evaluation.metrics["accuracy"] == pytest.approx(100 * 8 / 9)

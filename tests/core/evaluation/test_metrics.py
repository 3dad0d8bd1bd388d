from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from cilcore.evaluation.metrics import MetricAccumulator, summarize_values


def make_accumulator(*steps):
    """Accumulate (classes, labels, predictions) steps, with one character per class name."""
    accumulator = MetricAccumulator()
    for classes, labels, predictions in steps:
        accumulator.add(list(classes), Counter(zip(labels, predictions, strict=True)))
    return accumulator


def test_metrics_for_task_sizes_3_1_1():
    accumulator = make_accumulator(
        ("abc", "aabc", "aabb"), ("d", "aabcdd", "aabcda"), ("e", "aabcdde", "aeeedde")
    )
    assert accumulator.accuracy_matrix == [[75], [100, 50], [25, 100, 100]]
    assert accumulator.accuracy_after_task == pytest.approx([75, 500 / 6, 400 / 7])
    assert accumulator.compute_summary_metrics() == pytest.approx(
        {
            "acc": (25 + 100 + 100) / 3,
            "forgetting": ((100 - 25) + (50 - 100)) / 2,
            "average_accuracy": (75 + 500 / 6 + 400 / 7) / 3,
            "performance_drop": 75 - 400 / 7,
            "macro_precision": (100 + 0 + 0 + 100 + 25) / 5,
            "macro_recall": (50 + 0 + 0 + 100 + 100) / 5,
            "macro_f1": (200 / 3 + 0 + 0 + 100 + 40) / 5,
        }
    )
    assert accumulator.compute_class_metrics()["b"].precision is None


def test_metrics_for_task_sizes_4_1_2():
    accumulator = make_accumulator(
        ("abcd", "abcd", "abcd"), ("e", "abcdee", "abeeee"), ("fg", "abcdeefg", "abcfegfg")
    )
    assert accumulator.accuracy_matrix == [[100], [50, 100], [75, 50, 100]]
    metrics = accumulator.compute_summary_metrics()
    assert metrics["acc"] == 75
    assert metrics["forgetting"] == (25 + 50) / 2
    assert metrics["macro_precision"] == pytest.approx(500 / 7)
    assert metrics["macro_recall"] == pytest.approx(550 / 7)
    assert metrics["macro_f1"] == pytest.approx((300 + 3 * 200 / 3) / 7)


def test_forgetting_is_none_for_single_task():
    assert make_accumulator(("ab", "ab", "aa")).compute_summary_metrics()["forgetting"] is None


def test_untested_class_is_excluded_from_means():
    accumulator = make_accumulator(("ab", "ab", "ab"), ("c", "ab", "ac"), ("d", "abd", "acd"))
    assert accumulator.accuracy_matrix[-1] == [50, None, 100]
    metrics = accumulator.compute_summary_metrics()
    assert (metrics["acc"], metrics["forgetting"]) == (75, 50)
    assert metrics["macro_recall"] == pytest.approx(200 / 3)


def test_metrics_are_none_without_test_samples():
    assert set(make_accumulator(("ab", "", "")).compute_summary_metrics().values()) == {None}


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("abcd")), min_size=1))
def test_macro_metrics_and_confusion_match_sklearn(pairs):
    labels, predictions = zip(*pairs, strict=True)
    accumulator = make_accumulator(("abcd", labels, predictions))
    expected = reference.precision_recall_fscore_support(
        labels, predictions, labels=sorted(set(labels)), average="macro", zero_division=0
    )
    actual = [
        accumulator.compute_summary_metrics()[f"macro_{name}"]
        for name in ("precision", "recall", "f1")
    ]
    assert actual == pytest.approx([100 * value for value in expected[:3]])
    confusion = reference.confusion_matrix(labels, predictions, labels=list("abcd"))
    assert accumulator.compute_confusion_matrix() == confusion.tolist()


def test_summarize_values_uses_sample_std():
    expected = {"n": 3, "mean": 4, "std": np.std([1, 4, 7], ddof=1)}
    assert summarize_values([1.0, None, 4.0, 7.0]) == pytest.approx(expected)
    assert summarize_values([5.0]) == {"n": 1, "mean": 5, "std": None}

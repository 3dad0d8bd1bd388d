import numpy as np
import pytest
import torch

import cilcore
from cilcore import Batch, Features, Outputs
from cilcore_etf.dot_regression import DotRegression
from cilcore_etf.head import EtfHead, simplex_frame
from cilcore_etf.sai import Sai
from support import make_pattern_task, make_tiny_learner


@pytest.mark.parametrize(("vertex_count", "feature_dim"), [(3, 3), (6, 192), (100, 768)])
def test_simplex_frame_gram_matches_equation_2(vertex_count, feature_dim):
    frame = simplex_frame(vertex_count, feature_dim).double().numpy()
    expected = (vertex_count * np.eye(vertex_count) - 1) / (vertex_count - 1)
    assert frame @ frame.T == pytest.approx(expected, abs=1e-6)


def solve_least_squares(features, targets, ridge):
    """Return P of equation 3, by ordinary least squares with √λ·I stacked below the features."""
    feature_dim = features.shape[1]
    stacked = np.vstack([features, np.sqrt(ridge) * np.eye(feature_dim)])
    padded = np.vstack([targets, np.zeros((feature_dim, targets.shape[1]))])
    return np.linalg.lstsq(stacked, padded, rcond=None)[0].T


@pytest.mark.parametrize("ridge", [0.0, 1e-3, 10.0])
@pytest.mark.parametrize("sample_count", [9, 200])
def test_sai_alignment_matches_least_squares(ridge, sample_count):
    features = np.random.default_rng(0).normal(size=(sample_count, 24))
    labels = np.arange(sample_count) % 4
    head, sai = EtfHead(EtfHead.Options(capacity=6), 24, True), Sai(Sai.Options(ridge=ridge), 24)
    head.grow(4)
    sai.fit(torch.from_numpy(features), torch.from_numpy(labels), 4)
    head.align(sai.linear_map())
    expected = solve_least_squares(features, head.frame.numpy()[labels], ridge)
    assert head.alignment.numpy() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("inputs", ["backbone", "adapted"])
def test_alignment_fits_task_and_previous_memory(inputs):
    overrides = {
        "backbone": {"use": "pixels", "side": 2},
        "buffer__size": 6,
        "train__tasks": "base",
    }
    learner = make_tiny_learner("aga", align__inputs=inputs, train__learning_rate=5, **overrides)
    model, second_task = learner.model, make_pattern_task({"c": 20})
    learner.learn(make_pattern_task({"a": 20, "b": 20}))
    examples = [*second_task.items, *learner.memory]
    learner.learn(second_task)

    pooled = model.embed(examples)
    adapted = (pooled + model.head.adapter.mlp(pooled)).detach()
    assert not torch.allclose(pooled, adapted, atol=1e-4)
    features = {"backbone": pooled, "adapted": adapted}[inputs].double().numpy()
    expected = solve_least_squares(features, model.head.frame[model.labels(examples)].numpy(), 1e-3)
    assert model.head.alignment.numpy() == pytest.approx(expected, abs=1e-4)
    embedding = model.head(Features(pooled)).embedding.detach().numpy()
    assert embedding == pytest.approx(adapted.numpy() @ expected.T, abs=1e-3)


@pytest.mark.parametrize(("ridge", "scale"), [(1e-3, 1), (0.0, 1), (1e-30, 1e6)])
def test_sai_handles_identical_samples(ridge, scale):
    features = scale * torch.from_numpy(np.random.default_rng(0).normal(size=512)).expand(5, -1)
    sai = Sai(Sai.Options(ridge=ridge), 512)
    sai.fit(features, torch.zeros(5, dtype=torch.long), 1)
    assert sai(features).flatten().tolist() == pytest.approx([1] * 5, abs=1e-5)


def test_incremental_sai_matches_joint_solve():
    classifier = {"use": "sai", "fit_on": "task"}
    disabled_components = {"head": None, "align": None, "loss": None, "buffer": None}
    learner = make_tiny_learner(
        "aga", backbone={"use": "pixels"}, classifier=classifier, **disabled_components
    )
    tasks = [
        make_pattern_task({"a": 9, "b": 4}),
        make_pattern_task({"c": 5}),
        make_pattern_task({"a": 3, "d": 7}, first=9),
    ]
    for task in tasks:
        learner.learn(task)
    examples, model = [example for task in tasks for example in task.items], learner.model
    features = model.embed(examples).double().numpy()
    expected = solve_least_squares(features, np.eye(4)[model.labels(examples)], 1e-3)
    assert model.classifier.linear_map().numpy() == pytest.approx(expected, abs=1e-9)


def test_adapter_initializes_to_identity():
    features = torch.randn(5, 64)
    assert torch.equal(make_tiny_learner("aga").model.head.adapt(features), features)


def test_aligned_frame_grows_from_min_vertex_count():
    learner = make_tiny_learner("aga", head__capacity=1)
    learner.learn(make_pattern_task({"a": 3, "b": 3}))
    assert len(learner.model.head.frame) == 3
    learner.learn(make_pattern_task(dict.fromkeys("cde", 3)))
    assert len(learner.model.head.frame) == 5
    assert learner.classify(learner.memory) == [example.label for example in learner.memory]


def test_unaligned_frame_rejects_class_beyond_capacity():
    learner = make_tiny_learner("aga", align=None, head__capacity=3)
    frame = learner.model.head.frame.clone()
    learner.learn(make_pattern_task(dict.fromkeys("abc", 2)))
    with pytest.raises(cilcore.InputError, match="at most 3 classes, got 4"):
        learner.learn(make_pattern_task({"d": 2}))
    assert torch.equal(learner.model.head.frame, frame)
    assert learner.model.classes == list("abc")


def test_dot_regression_matches_reference_value():
    outputs = Outputs(None, None, torch.tensor([[3.0, 4.0], [0.0, -2.0]]), torch.eye(2))
    loss = DotRegression(DotRegression.Options())
    value = loss(Batch(None, torch.tensor([0, 1]), None), outputs, None)
    assert value.item() == pytest.approx((0.4**2 / 2 + 2**2 / 2) / 2)

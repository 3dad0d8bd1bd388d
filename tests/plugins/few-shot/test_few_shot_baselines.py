import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import log_softmax, softmax
from torch import nn

import cilcore
from cilcore import Batch
from cilcore.pictures import stack
from cilcore.randomness import seeded
from cilcore_few_shot.fact import compute_reserve_loss
from cilcore_few_shot.savc_loss import compute_contrastive_loss
from support import CPU, get_tiny_baseline_overrides, make_pattern_task


@pytest.fixture(autouse=True)
def _seed_generators():
    with seeded(0):
        yield


def train_baseline(name, **overrides):
    name = f"baselines/{name}"
    method = cilcore.load_recipe(
        name, overrides=get_tiny_baseline_overrides(name) | overrides
    ).method
    learner, tasks = (
        cilcore.Learner(method, 0, CPU),
        [make_pattern_task({"a": 4, "b": 4}), make_pattern_task({"c": 4})],
    )
    for task in tasks:
        learner.learn(task)
    examples = [example for task in tasks for example in task.items]
    pooled = learner.model.embed(examples)
    return learner, examples, pooled, pooled.view(3, 4, -1).mean(dim=1)


def compute_cosines(rows, others):
    return F.normalize(rows, dim=1) @ F.normalize(others, dim=1).T


def test_cec_matches_torch_attention():
    learner, _, pooled, means = train_baseline("cec")
    attention, feature_dim = learner.model.head.attention, pooled.shape[1]
    reference = nn.MultiheadAttention(feature_dim, 1)
    reference.in_proj_weight, reference.out_proj = attention.qkv.weight, attention.out
    for query, actual in zip(pooled, learner.model.scores(pooled), strict=True):
        nodes = torch.cat([means, query[None]])
        adapted = attention.norm(nodes + reference(nodes, nodes, nodes)[0])
        torch.testing.assert_close(
            actual, 16 * compute_cosines(adapted[-1:], adapted[:-1])[0], atol=1e-4, rtol=0
        )


def test_cec_episode_includes_rotated_classes(monkeypatch):
    learner, examples, pooled, _ = train_baseline("cec")
    model, images = learner.model, stack([examples[i].image for i in (0, 4, 1, 5)], CPU)
    monkeypatch.setattr(torch, "randint", lambda *_: torch.tensor([1, 2]))
    batch = Batch(images, torch.tensor([0, 1, 0, 1]), None)
    actual = learner.trainers[1].losses[0](batch, model(images), model)
    rotated = torch.stack(
        [image.rot90(k, (1, 2)) for image, k in zip(images, [1, 2, 1, 2], strict=True)]
    )
    rotated_features = model.backbone(rotated).pooled
    prototypes, queries = (
        torch.cat([pooled[[0, 4]], rotated_features[:2]]),
        torch.cat([pooled[[1, 5]], rotated_features[2:]]),
    )
    expected = F.cross_entropy(
        model.head.compute_adapted_logits(queries, prototypes), torch.arange(4)
    )
    torch.testing.assert_close(actual, expected)


def test_fact_reserve_loss_matches_formula():
    sample_logits, mixup_logits = torch.tensor([[5.0, 1, 2, 3]]), torch.tensor([[1.0, 2, 4, 3]])
    expected = -log_softmax([1, 2, 3])[2] - log_softmax([1, 2, 4, 3])[2] - log_softmax([1, 2, 3])[1]
    assert compute_reserve_loss(
        sample_logits, torch.tensor([0]), mixup_logits, 2
    ).item() == pytest.approx(expected)


def test_fact_blends_scores_and_validates_mix_layer():
    learner, _, pooled, means = train_baseline("fact")
    virtual = learner.model.head.virtual.detach()
    indirect = softmax(
        (compute_cosines(pooled, virtual) @ compute_cosines(means, virtual).T).numpy(), axis=1
    )
    expected = 0.1 * indirect + 0.9 * softmax(16 * compute_cosines(pooled, means).numpy(), axis=1)
    np.testing.assert_allclose(learner.model.scores(pooled).exp(), expected, atol=1e-5)
    with pytest.raises(cilcore.InputError, match=r"did you mean 'network\.layer"):
        train_baseline("fact", **{"loss.mix_after": "network.layer9"})


def test_savc_contrastive_loss_excludes_other_positives():
    rows = torch.tensor([[2.0, 1, 0, 3], [1, 0, 0, 0]])
    positives = torch.tensor([[True, True, False, False], [True] * 4])
    expected = -(log_softmax([2, 0, 3])[0] + log_softmax([1, 0, 3])[0]) / 2 / 2
    assert compute_contrastive_loss(rows, positives).item() == pytest.approx(expected)


def test_savc_sums_rotation_cosines_and_frees_queue():
    learner, examples, pooled, _ = train_baseline("savc")
    backbone, images = learner.model.backbone, stack([e.image for e in examples], CPU)
    rotation_features = (
        backbone.network(backbone.normalize_images(images.rot90(k, (2, 3)))) for k in (0, 2)
    )
    expected = sum(
        compute_cosines(rows, rows.view(3, 4, -1).mean(dim=1)) for rows in rotation_features
    )
    torch.testing.assert_close(learner.model.scores(pooled), 16 * expected)
    assert not learner.trainers[0].losses[0].state_dict()

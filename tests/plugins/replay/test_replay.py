from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import expit, log_softmax, softmax

import cilcore
from cilcore import Batch, Example, Features, Task
from cilcore.pictures import stack
from cilcore_replay.herding import Herding, select_herding_indices
from support import CPU, make_pattern_task, make_tiny_learner

RNG = np.random.default_rng(0)


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def start_second_task(loss, head="linear", **overrides):
    """Return the model, the loss, a batch of new samples and exemplars, and its initial logits."""
    components = {"backbone": {"use": "pixels", "side": 2}, "head__use": head, "loss__use": loss}
    learner = make_tiny_learner("er", buffer__size=4, **components, **overrides)
    learner.learn(make_pattern_task({"a": 9, "b": 4}))
    learner.begin_task("cd")
    task = Task("cd", make_pattern_task({"c": 3, "d": 2}).items, learner.memory)
    model, loss = learner.model, learner.trainers[0].losses[0]
    examples = [*task.items, *task.memory]
    batch = Batch(
        stack([e.image for e in examples], CPU), model.labels(examples), torch.arange(9) > 4
    )
    teacher_logits = model(batch.images).logits.detach().numpy()
    loss.begin_task(task, model)
    return model, loss, batch, teacher_logits


def perturb_head(model):
    with torch.no_grad():
        model.head.weight += torch.tensor(RNG.normal(size=model.head.weight.shape))


def test_herding_matches_brute_force():
    rows, selected = normalize_rows(RNG.normal(size=(30, 5))), []
    for _ in range(12):
        compute_error = lambda i: np.linalg.norm(rows.mean(0) - rows[[*selected, i]].mean(0))  # noqa: E731
        selected.append(min(set(range(30)) - set(selected), key=compute_error))
    assert select_herding_indices(3 * torch.tensor(rows), 12) == selected


def test_herding_buffer_truncates_old_classes():
    def make_examples(**sizes):
        return [Example(f"{label}{n}", label, None) for label in sizes for n in range(sizes[label])]

    def embed_randomly(members):
        return torch.tensor(RNG.normal(size=(len(members), 4)))

    buffer = Herding(Herding.Options(size=200))
    first = buffer.select([], make_examples(a=500), embed_randomly)
    second = buffer.select(first, make_examples(b=3, c=1), embed_randomly)
    assert Counter(e.label for e in set(second)) == {"a": 196, "b": 3, "c": 1}
    assert [e for e in second if e.label == "a"] == first[:196]


def test_icarl_uses_teacher_targets_for_old_classes():
    model, loss, batch, teacher_logits = start_second_task("icarl")
    perturb_head(model)
    outputs = model(batch.images)
    probabilities, targets = expit(outputs.logits.detach().numpy()), np.eye(4)[batch.labels]
    targets[:, :2] = expit(teacher_logits[:, :2])
    expected = (
        -(targets * np.log(probabilities) + (1 - targets) * np.log(1 - probabilities)).sum(1).mean()
    )
    assert loss(batch, outputs, model).item() == pytest.approx(expected, rel=1e-4)


def test_lucir_matches_formula_and_freezes_old_prototypes():
    model, loss, batch, _ = start_second_task("lucir", "cosine", loss__margin=1.5)
    pooled, labels = model.backbone(batch.images).pooled, batch.labels.numpy()
    weights = model.head.weight.detach().numpy()
    np.testing.assert_allclose(
        weights[2], normalize_rows(normalize_rows(pooled.numpy()[:3]).mean(0)), atol=1e-6
    )

    perturbed = pooled + 0.1 * torch.tensor(RNG.normal(size=pooled.shape)).float()
    actual = loss(batch, model.head(Features(perturbed)), model)
    cosines = normalize_rows(perturbed.numpy()) @ normalize_rows(weights).T
    cross_entropy = -log_softmax(model.head.scale.item() * cosines, axis=1)[range(9), labels].mean()
    less_forget = (
        5
        * np.sqrt(2 / 2)
        * (1 - (normalize_rows(perturbed.numpy()) * normalize_rows(pooled.numpy())).sum(1)).mean()
    )
    ranking = np.maximum(0, 1.5 - cosines[range(9), labels, None] + cosines[:, 2:])[5:].mean()
    assert ranking > 0
    assert actual.item() == pytest.approx(cross_entropy + less_forget + ranking, rel=1e-4)
    actual.backward()
    assert model.head.weight.grad.any(dim=1).tolist() == [False, False, True, True]


def test_dgr_reweights_only_head_gradient():
    model, loss, batch, teacher_logits = start_second_task("dgr")
    perturb_head(model)
    pooled = model.backbone(batch.images).pooled.requires_grad_()
    outputs = model.head(Features(pooled))
    loss(batch, outputs, model).backward()

    f, z = pooled.detach().numpy(), outputs.logits.detach().numpy()
    errors = (softmax(z + np.log([2, 2, 3, 2]), axis=1) - np.eye(4)[batch.labels]) / 9
    gradient_norms = np.linalg.norm(errors.T @ f, axis=1)
    ratio = gradient_norms[2:].mean() / gradient_norms[:2].mean()
    old, new = min(1, ratio), min(1, ratio * np.exp(-13 / 18))
    factors = np.r_[
        old * gradient_norms[:2].min() / gradient_norms[:2],
        new * gradient_norms[2:].min() / gradient_norms[2:],
    ]
    lost_counts = np.array([9 - 2, 4 - 2])
    normalized_entropy, blend = (
        -(lost_counts / 9 @ np.log(lost_counts / 9)) / np.log(2),
        normalize_rows(lost_counts),
    )
    targets, blended = (
        softmax(teacher_logits[:, :2] / 2, axis=1),
        blend * z[:, :2] + (1 - blend) * teacher_logits[:, :2],
    )
    standard, aware = (softmax(logits / 2, axis=1) - targets for logits in (z[:, :2], blended))
    distillation_gradient = (
        0.7
        * np.sqrt(13 / 5)
        * 2
        * (normalized_entropy * standard + (1 - normalized_entropy) * blend * aware)
        / 9
    )
    distillation_gradient = np.pad(distillation_gradient, [(0, 0), (0, 2)])
    balance = np.linalg.norm(factors * gradient_norms) / np.linalg.norm(distillation_gradient.T @ f)
    expected = (factors * errors + balance * distillation_gradient).T @ f
    np.testing.assert_allclose(model.head.weight.grad, expected, atol=2e-4)
    np.testing.assert_allclose(
        pooled.grad,
        (errors + distillation_gradient) @ model.head.weight.detach().numpy(),
        atol=2e-4,
    )


def test_mean_replay_weights_classes_equally():
    settings = {"backbone": {"use": "pixels", "side": 2}, "align": None, "loss__use": "mean-replay"}
    learner = make_tiny_learner("aga", buffer=None, **settings)
    learner.learn(first := make_pattern_task({"a": 5, "b": 3}))
    learner.add_task("c")
    model, new = learner.model, make_pattern_task({"c": 4}).items
    batch = Batch(stack([e.image for e in new], CPU), model.labels(new), torch.zeros(4).bool())
    pooled = model.embed(first.items)
    rows = torch.cat([pooled[:5].mean(0, True), pooled[5:].mean(0, True), model.embed(new)])
    similarities = F.cosine_similarity(
        model.head.adapter(rows), model.head.frame[[0, 1, 2, 2, 2, 2]]
    )
    errors = (similarities - 1).square() / 2
    actual = learner.trainers[0].losses[0](batch, model(batch.images), model)
    torch.testing.assert_close(actual, (errors[0] + errors[1] + errors[2:].mean()) / 3)


def test_mean_replay_rejects_trainable_backbone():
    with pytest.raises(
        cilcore.RecipeError, match="'mean-replay' keeps class means, which go stale"
    ):
        make_tiny_learner("aga", loss__use="mean-replay")

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import softmax
from scipy.stats import entropy

import cilcore
from cilcore import Batch, Features, Outputs, Task
from cilcore.numerics import ClassMoments
from cilcore.randomness import seeded
from cilcore_prompts.frozen import forward_with_prefix
from cilcore_prompts.task_loss import TaskCrossEntropy
from cilcore_prompts.tuna import compute_orthogonality_penalty, merge_adapter_weights
from support import (
    CPU,
    are_tensors_equal,
    copy_state_dict,
    get_tiny_baseline_overrides,
    make_pattern_task,
)


@pytest.fixture(autouse=True)
def _seed_generator():
    with seeded(0):
        yield


def make_learner(name, tasks="", **overrides):
    name = f"baselines/{name}"
    method = cilcore.load_recipe(
        name, overrides=get_tiny_baseline_overrides(name) | overrides
    ).method
    learner = cilcore.Learner(method, 0, CPU)
    for classes in tasks.split():
        learner.add_task(classes)
    return learner


@pytest.mark.parametrize("name", ["l2p", "dualprompt", "tuna"])
def test_training_keeps_vit_and_earlier_task_parameters_frozen(name):
    learner = make_learner(name, **{"train.epochs": 2})
    backbone = learner.model.backbone
    frozen_state, features = copy_state_dict(backbone.network), None
    for task in (make_pattern_task({"a": 4, "b": 4}), make_pattern_task({"c": 4, "d": 4})):
        earlier_state = {
            key: tensor for key, tensor in copy_state_dict(backbone).items() if ".0" in key
        }
        learner.learn(task)
        assert are_tensors_equal(
            earlier_state,
            {
                key: tensor
                for key, tensor in copy_state_dict(backbone).items()
                if key in earlier_state
            },
        )
        before, features = features, learner.model.embed(make_pattern_task({"x": 1}).items)[:, -64:]
    assert are_tensors_equal(frozen_state, copy_state_dict(backbone.network))
    assert not torch.allclose(before, features)


def test_l2p_prepends_and_pools_nearest_prompts():
    backbone = make_learner("l2p", **{"backbone.chosen": 2}).model.backbone
    network, images = backbone.network, torch.rand(3, 3, 32, 32)
    actual, similarity_sums = backbone(images), []
    for image, pooled in zip(backbone.normalize_images(images), actual.pooled, strict=True):
        similarities = F.cosine_similarity(network(image[None]), backbone.keys)
        top_indices = similarities.argsort(descending=True)[:2]
        prompts = torch.cat([backbone.prompts[index] for index in top_indices])[None]
        with network.blocks.register_forward_pre_hook(
            lambda _, inputs, prompts=prompts: torch.cat([prompts, *inputs], dim=1)
        ):
            expected = network.forward_features(image[None])[0, :10].mean(dim=0)
        torch.testing.assert_close(pooled, expected)
        similarity_sums.append(similarities[top_indices].sum())
    torch.testing.assert_close(actual.penalty, -0.1 * torch.stack(similarity_sums).mean())


def test_prefix_attention_matches_prepended_tokens():
    block = make_learner("dualprompt").model.backbone.network.blocks[0]
    tokens, extra_tokens = torch.randn(2, 5, 64), torch.randn(2, 3, 64)
    _, *prefix = block.attn.qkv(block.norm1(extra_tokens)).chunk(3, dim=2)
    expected = block(torch.cat([extra_tokens, tokens], dim=1))[:, 3:]
    torch.testing.assert_close(
        forward_with_prefix(block, tokens, torch.stack(prefix, dim=1)), expected
    )


def test_dualprompt_selects_expert_by_nearest_key():
    backbone = make_learner("dualprompt", "ab cd").model.backbone.requires_grad_(False)
    images = torch.rand(2, 3, 32, 32) * torch.tensor([0.1, 1]).view(2, 1, 1, 1)
    assert torch.equal(*backbone.experts)
    for key, query in zip(
        backbone.keys, backbone.network(backbone.normalize_images(images)), strict=True
    ):
        key.copy_(query)
    before = backbone(images).pooled
    backbone.experts[1].add_(1)
    assert (backbone(images).pooled != before).any(dim=1).tolist() == [False, True]
    torch.testing.assert_close(backbone(images).pooled[1], backbone.train()(images).pooled[1])


def test_task_loss_masks_classes_absent_from_memory():
    model, loss = make_learner("l2p", "ab cd").model, TaskCrossEntropy(TaskCrossEntropy.Options())
    logits, batch = torch.tensor([[9.0, 1, 2, 3]]), Batch(None, torch.tensor([2]), None)
    for memory, columns in [((), [2, 3]), (make_pattern_task({"b": 1}).items, [1, 2, 3])]:
        loss.begin_task(Task("cd", make_pattern_task({"c": 1, "d": 1}).items, memory), model)
        actual = loss(batch, Outputs(None, logits, None), model)
        assert actual.item() == pytest.approx(np.log(np.exp(columns).sum()) - 2)


def test_tuna_merge_and_orthogonality_penalty():
    weights = torch.tensor([[1.0, -4, 2, 0], [2, 3, -2, 0], [-2.5, 2, -1, 0]])
    assert merge_adapter_weights(weights).tolist() == [2, 3, -2, 0]
    first, second = F.normalize(torch.randn(2, 3, 8, 4), dim=3)
    torch.testing.assert_close(
        compute_orthogonality_penalty(2 * first, second),
        (first @ second.mT).mean((1, 2)).abs().mean(),
    )


def test_tuna_identity_initialization_and_entropy_ensemble():
    model, images = make_learner("tuna", "ab cd").model, torch.rand(2, 3, 32, 32)
    unadapted = model.backbone.network(model.backbone.normalize_images(images))
    torch.testing.assert_close(model.backbone(images).pooled, unadapted.repeat(1, 3))
    pooled = torch.randn(9, 3, 64)
    cosines = F.normalize(pooled, dim=2) @ F.normalize(model.head.weight.detach()).T
    probabilities = softmax(20 * cosines.numpy(), axis=2)
    selected = entropy(probabilities[:, :2], axis=2).argmin(axis=1)
    assert set(selected) == {0, 1}
    actual = model.scores(pooled.flatten(1)).exp()
    np.testing.assert_allclose(
        actual, probabilities[range(9), selected] + probabilities[:, 2], atol=1e-5
    )


@pytest.mark.parametrize("steps", [0, 100])
def test_gaussian_replay_learns_single_class_task(steps):
    learner = make_learner("tuna", **{"loss.steps": steps, "train.learning_rate": 0})
    for sizes in ({"a": 8, "b": 8}, {"c": 8}):
        learner.learn(make_pattern_task(sizes))
    means = learner.trainers[0].losses[0].moments.means
    confidences = learner.model.head(Features(means)).logits.softmax(dim=1).diagonal()
    assert (confidences.min() > 0.8) == (steps > 0)


def test_gaussian_replay_handles_duplicate_images():
    learner = make_learner("tuna", "ab", **{"loss.steps": 1})
    loss, sampled = learner.trainers[0].losses[0], []
    learner.model.head.register_forward_pre_hook(lambda _, inputs: sampled.append(inputs[0].pooled))
    for duplicate_count in range(3, 23):
        means = torch.randn(2, 64)
        loss.moments = ClassMoments(64, torch.float32, with_covariances=True)
        loss.moments.grow(2)
        loss.moments.add(means.repeat(duplicate_count, 1), torch.arange(2).repeat(duplicate_count))
        loss._retrain_head(learner.model)
        standard_deviation = (sampled[-1].view(2, -1, 64) - means[:, None]).std().item()
        assert standard_deviation == pytest.approx(0.01, rel=0.05)


def test_solver_rejects_growing_feature_dim():
    with pytest.raises(cilcore.RecipeError, match="'lda' cannot follow backbone 'tuna'"):
        make_learner("tuna", **{"classifier.use": "lda"})

"""Tests that micro-batching, compilation and the feature cache do not change results."""

import pytest
import torch

import cilcore
from cilcore import Features
from cilcore.engine.feature_extractor import FeatureExtractor
from cilcore.runtime.micro_batching import forward_in_micro_batches
from cilcore_timm.backbones import Vit
from support import (
    CPU,
    METHODS,
    TINY,
    are_tensors_equal,
    copy_state_dict,
    get_tiny_baseline_overrides,
    make_pattern_task,
    make_tiny_learner,
    read_results,
    read_saved_tensors,
    write_class_directories,
)

FROZEN = {**TINY, "view.size": 128, "calibrate": False}  # A batch is then 36 images.


def train_and_copy_state(recipe, **overrides):
    tiny = METHODS[recipe][1] if recipe in METHODS else get_tiny_baseline_overrides(recipe)
    method = cilcore.load_recipe(recipe, overrides={**tiny, **overrides}).method
    learner = cilcore.Learner(method, 0, CPU)
    for task in (make_pattern_task({"a": 9, "b": 7}), make_pattern_task({"c": 5})):
        learner.learn(task)
    return copy_state_dict(learner.model)


@pytest.mark.parametrize("recipe", ["aga", "baselines/l2p-replay", "baselines/dgr"])
def test_uneven_micro_batches_match_full_batch(recipe):
    settings = {"buffer.size": 4, "train.epochs": 2}
    expected, micro_batched = (
        train_and_copy_state(recipe, **settings, **{"train.micro_batch": n}) for n in (0, 3)
    )
    torch.testing.assert_close(micro_batched, expected, atol=1e-4, rtol=1e-3)
    assert not are_tensors_equal(
        expected, train_and_copy_state(recipe, **settings, **{"train.learning_rate": 0})
    )


def test_micro_batches_checkpoint_and_merge_stages():
    weight, saved_tensors = torch.tensor(2.0, requires_grad=True), []

    def run_backbone(images):
        maps = (weight * images).exp()
        return Features(maps.sum(dim=(2, 3)), [maps], maps.mean())

    images = torch.rand(11, 3, 4, 4)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved_tensors.append(t) or t, lambda t: t
    ):
        features = forward_in_micro_batches(run_backbone, 4, images)
    activations = [t for t in saved_tensors if t.requires_grad and t.ndim == 4]
    assert [len(t) for t in activations] == [3]
    torch.testing.assert_close(list(features.stages), [(2 * images).exp()])
    features.penalty.backward()
    torch.testing.assert_close(weight.grad, (images * (2 * images).exp()).mean())


def test_compiled_training_matches_eager():
    graphs = []
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        compiled = train_and_copy_state("aga", **{"train.compile": True})
    assert graphs
    torch.testing.assert_close(compiled, train_and_copy_state("aga"), atol=1e-4, rtol=1e-3)


@pytest.fixture(name="batch_sizes")
def record_batch_sizes(monkeypatch):
    sizes, forward = [], Vit.forward
    monkeypatch.setattr(Vit, "forward", lambda self, x: sizes.append(len(x)) or forward(self, x))
    return sizes


def test_sweep_reuses_frozen_features(batch_sizes):
    write_class_directories("data", dict.fromkeys("abcd", 50))
    network = cilcore.load_recipe("aga", overrides=FROZEN).method.backbone.build(128).network
    torch.save(network.state_dict(), "weights.pth")
    backbone = {**TINY["backbone"], "pretrained": True, "weights": "weights.pth"}
    overrides = {**FROZEN, "backbone": backbone, "stream.tasks": [4], "data.copies": "off"}
    arguments = {"data": "data", "overrides": overrides, "device": "cpu"}
    cilcore.sweep("baselines/simplecil", "baselines/fecam", seeds=range(3), out="all", **arguments)
    assert sum(batch_sizes) == 36 * (5 + 2)  # The first run's 160 to train and 40 to test.
    run_directories = ["all/simplecil/seed-0", "all/simplecil/seed-1", "all/fecam/seed-0"]
    assert [read_results(f)["seconds"]["features_were_shared"] for f in run_directories] == [
        False,
        True,
        True,
    ]
    cilcore.run("baselines/fecam", seed=2, out="single", **arguments)
    assert are_tensors_equal(read_saved_tensors("all/fecam/seed-2"), read_saved_tensors("single"))


def test_backbone_change_invalidates_feature_cache(batch_sizes):
    method, examples = make_tiny_learner("aga").method, make_pattern_task({"a": 600}).items
    extractor = FeatureExtractor(use_cache=True)
    model = cilcore.Learner(method, 0, CPU, feature_extractor=extractor).model
    before = model.embed(examples)
    call_count = len(batch_sizes)
    model.embed(examples).zero_()
    assert torch.equal(model.embed(examples[::-1]), before.flip(0))
    assert len(batch_sizes) == call_count
    with torch.no_grad():
        model.backbone.network.norm.bias += 1
    torch.testing.assert_close(model.embed(examples), before + 1)

"""Tests clutter segmentation, the target-chip augmentation and ChipNet."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cilcore
from cilcore import Batch
from cilcore.randomness import seeded
from cilcore_sar.chipnet import ChipNet
from cilcore_sar.clutter import compute_target_mask, generate_clutter
from cilcore_sar.target_chip import TargetChip
from support import make_pattern_task, make_tiny_learner

NO_AUGMENTATION = {"turn": 0, "shift": 0, "gain": 1, "flip": "none", "size": 64}


@pytest.fixture(autouse=True)
def _seed_generator():
    with seeded(0):
        yield


def make_chips(count):
    """Return chips with a target, its shadow, uniform clutter and a bright spot in one corner."""
    chip = torch.full((count, 3, 64, 64), 0.1)
    chip[..., 32:44, 24:40], chip[..., 12:32, 24:40], chip[..., 58:, :6] = 0.8, 0.02, 0.9
    return chip


def test_target_mask_covers_target_and_shadow_only():
    mask = compute_target_mask(make_chips(1)[:, :1])[0, 0]
    assert mask[12:44, 24:40].all()
    assert not mask[52:].any()
    assert not mask[:, :16].any()


def test_generated_clutter_is_rayleigh_speckle():
    clutter = generate_clutter(torch.zeros(50, 1, 64, 64))
    assert clutter.mean() == pytest.approx(1, abs=0.03)
    assert clutter.std() == pytest.approx(np.sqrt(4 / np.pi - 1), abs=0.03)


def test_clutter_gain_is_bounded_and_target_unchanged():
    augmented = (
        TargetChip(TargetChip.Options(**NO_AUGMENTATION, power=0.5))
        .vary(make_chips(200).sqrt())
        .square()
    )
    torch.testing.assert_close(augmented[..., 12:44, 24:40], make_chips(200)[..., 12:44, 24:40])
    strips = augmented[:, 0, :50, :14].flatten(1)
    is_uniform = strips.std(dim=1) < 1e-6
    assert 80 < is_uniform.sum() < 120
    gains = strips[is_uniform, 0] / 0.1
    assert 1 / 1.6 <= gains.min() < 0.7
    assert 1.5 < gains.max() <= 1.6


def test_virtual_classes_rescale_target():
    options = TargetChip.Options(**NO_AUGMENTATION, new_ground=0, sizes=(0.5, 1.25), repeats=2)
    labels = torch.arange(30) % 2
    batch = TargetChip(options).augment(Batch(make_chips(30), labels, labels == 1))
    assert TargetChip.forms(options) == 3
    assert torch.equal(batch.labels // 3, labels.repeat(2))
    assert torch.equal(batch.from_memory, labels.repeat(2) == 1)
    widths = ((batch.images[:, 0, 34, 20:44] - 0.8).abs() < 1e-3).sum(dim=1)
    assert set(zip((batch.labels % 3).tolist(), widths.tolist(), strict=True)) == {
        (0, 16),
        (1, 8),
        (2, 20),
    }


def test_inner_crop_requires_window():
    image = F.pad(torch.zeros(1, 72, 72), [8] * 4, value=1)
    assert TargetChip(TargetChip.Options(window=88, size=64)).prepare(image, None).max() == 0
    assert TargetChip(TargetChip.Options(window=0, size=64)).prepare(image, None).max() == 1


def test_chipnet_shards_batch_and_is_flip_invariant():
    backbone, images = ChipNet(ChipNet.Options(channels=2), 32), torch.rand(6, 3, 32, 32)
    backbone.train()(images).pooled[2:4].sum().backward()
    has_gradient = [
        any(p.grad.any() for p in network.parameters()) for network in backbone.networks
    ]
    assert has_gradient == [False, True, False]
    pooled = backbone.eval()(images).pooled
    assert pooled.shape == (6, backbone.width) == (6, 3 * (8 + 8 + 16))
    torch.testing.assert_close(backbone(images.flip(3)).pooled, pooled)


def test_head_scores_exclude_virtual_classes():
    learner = make_tiny_learner("sar", classifier=None, train__tasks="all")
    learner.learn(task := make_pattern_task({"a": 3, "b": 3}))
    model, head = learner.model, learner.model.head
    pooled = model.embed(task.items)
    assert len(head.weight) == 10
    expected = head.scale * F.normalize(pooled) @ F.normalize(head.weight[[0, 5]]).T
    torch.testing.assert_close(model.scores(pooled), expected)
    with pytest.raises(cilcore.RecipeError, match="'sai' cannot align the virtual classes"):
        make_tiny_learner("sar", align__use="sai")


def test_solver_augmentations_are_balanced(monkeypatch):
    learner, arguments = make_tiny_learner("sar", classifier__variations=12), []
    monkeypatch.setattr(
        learner.model.classifier, "fit_varied", lambda *values: arguments.extend(values)
    )
    learner.learn(make_pattern_task({"a": 20, "b": 3}))
    features, _, _, augmented, sources = arguments
    assert sorted(Counter(sources.tolist()).values()) == [1] * 12 + [4] * 3
    assert (augmented - features[sources]).abs().amax(dim=1).min() > 1e-4

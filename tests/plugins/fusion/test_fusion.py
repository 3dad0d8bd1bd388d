import argparse
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from cilcore import InputError
from cilcore_fusion.backbones import Fusion, GfNet
from cilcore_fusion.checkpoint import resize_global_filter, resize_position_embedding
from cilcore_fusion.gfnet import GlobalFilter, Pyramid
from support import (
    REAL_DATA,
    are_tensors_equal,
    copy_state_dict,
    make_pattern_task,
    make_tiny_arguments,
    make_tiny_learner,
)

REFERENCE_PATH = REAL_DATA.parent / "gfnet-h-ti-reference.json"


def save_official_checkpoint(state):
    torch.save({"model": state, "epoch": 299, "args": argparse.Namespace(lr=1e-3)}, "gfnet.pth")


def make_gfnet(size):
    return GfNet(GfNet.Options(gfnet_weights=Path("gfnet.pth")), size).eval()


@pytest.mark.skipif(
    not REFERENCE_PATH.exists(), reason="needs the official code's reference features"
)
def test_features_match_official_implementation():
    def generate_normal_tensor(seed, shape, mean=0, std=1):
        values = np.random.RandomState(seed).standard_normal(shape) * std + mean
        return torch.from_numpy(values.astype(np.float32))

    reference = json.loads(REFERENCE_PATH.read_text())
    save_official_checkpoint(
        {
            name: generate_normal_tensor(seed, *arguments)
            for seed, (name, *arguments) in enumerate(reference["tensors"])
        }
    )
    backbone = make_gfnet(224)
    backbone.load_pretrained()
    with torch.no_grad():
        features = backbone(
            generate_normal_tensor(1000, (1, 3, 224, 224)) * backbone.std + backbone.mean
        ).pooled
    assert features[0].tolist() == pytest.approx(reference["features"], abs=1e-4)


def test_checkpoint_loads_at_other_sizes_and_in_run(cli):
    official = Pyramid(224).state_dict()
    save_official_checkpoint(
        {**official, "head.weight": torch.zeros(1000, 512), "head.bias": torch.zeros(1000)}
    )
    for size in (96, 256):
        backbone = make_gfnet(size)
        backbone.load_pretrained()
        assert torch.equal(
            backbone.network.blocks[2][7].mlp.fc1.weight, official["blocks.2.7.mlp.fc1.weight"]
        )
        assert backbone(torch.rand(1, 3, size, size)).pooled.isfinite().all()
    with pytest.raises(InputError, match="multiple of 32"):
        make_gfnet(88)

    arguments = make_tiny_arguments("dilhyfs", data__samples=20, stream__tasks=[10])
    assert "GFNet-H-Ti started untrained" in cli("run", *arguments).out
    assert "GFNet" not in cli("run", *arguments, "--set", "backbone.gfnet_weights=gfnet.pth").out


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("blocks.2.9.gamma", None, "1 missing"),
        ("blocks.2.10.gamma", torch.ones(256), "1 unexpected"),
        ("pos_embed", torch.ones(1, 3136, 96), "1 of the wrong shape"),
    ],
)
def test_mismatched_checkpoint_leaves_backbone_unchanged(name, tensor, message):
    state = {**Pyramid(32).state_dict(), name: tensor}
    save_official_checkpoint({key: value for key, value in state.items() if value is not None})
    backbone = make_gfnet(32)
    before = copy_state_dict(backbone)
    with pytest.raises(InputError, match=message):
        backbone.load_pretrained()
    assert are_tensors_equal(before, copy_state_dict(backbone))


def test_gfnet_weights_option_is_required(cli):
    stderr = cli("check", "aga", "--set", "backbone.use=fusion", status=2).err
    assert "backbone.gfnet_weights: is required" in stderr


def make_filter_weight(taps, side_length):
    """Return the global filter for a circular convolution with `taps`, keyed by (row, column)."""
    kernel = np.zeros((side_length, side_length, 1))
    for offset, tap in taps.items():
        kernel[offset] = tap
    return torch.view_as_real(torch.from_numpy(np.fft.rfft2(kernel, axes=(0, 1)))).float()


TAPS = {(0, 0): 0.5, (1, 0): -2.0, (-1, 1): 3.0}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("side_length", [3, 6, 7, 24])
def test_global_filter_matches_circular_convolution(side_length, autocast):
    layer = GlobalFilter(side_length, 1)
    maps = torch.randn(3, side_length, side_length, 1).bfloat16()
    layer.complex_weight.data = make_filter_weight(TAPS, side_length)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        actual = layer(maps if autocast else maps.float())
    expected = sum(tap * maps.float().roll(offset, dims=(1, 2)) for offset, tap in TAPS.items())
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("old_side_length", "new_side_length"), [(7, 3), (14, 6), (7, 8), (56, 24), (28, 33)]
)
def test_resize_global_filter_preserves_kernel(old_side_length, new_side_length):
    resized = resize_global_filter(make_filter_weight(TAPS, old_side_length), new_side_length)
    torch.testing.assert_close(
        resized, make_filter_weight(TAPS, new_side_length), atol=1e-4, rtol=0
    )


def test_resize_position_embedding_preserves_row_order():
    rows = torch.arange(8.0).repeat_interleave(8).view(1, 64, 1)
    resized = resize_position_embedding(rows, 4).view(4, 4)
    assert resized.std(dim=1).max() < 1e-5
    assert resized[:, 0].tolist() == pytest.approx([0.5, 2.5, 4.5, 6.5], abs=0.1)


def test_fusion_matches_equation_2_and_feeds_both_branches():
    backbone = Fusion(Fusion.Options(gfnet_weights=None, resnet_pretrained=False), 64).eval()
    resnet, pyramid, calls = backbone.resnet.network, backbone.gfnet.network, {}
    layers = [resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4]
    for module in [*layers, *pyramid.blocks, *pyramid.patch_embed]:
        module.register_forward_hook(
            lambda hooked_module, inputs, output: calls.update({hooked_module: (inputs[0], output)})
        )
    pooled = backbone(torch.rand(2, 3, 64, 64)).pooled

    for index, fusion in enumerate(backbone.fusions):
        resnet_maps = calls[layers[index]][1].permute(0, 2, 3, 1)
        gfnet_maps = calls[pyramid.blocks[index]][1]
        if index == 3:
            pooled_sum = resnet_maps.mean(dim=(1, 2)) + pyramid.norm(gfnet_maps).mean(dim=(1, 2))
            torch.testing.assert_close(pooled, fusion.scale * pooled_sum + fusion.shift)
        else:
            fused = (fusion.scale * (resnet_maps + gfnet_maps) + fusion.shift).permute(0, 3, 1, 2)
            torch.testing.assert_close(calls[layers[index + 1]][0], fused)
            torch.testing.assert_close(calls[pyramid.patch_embed[index + 1]][0], fused)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_only_base_task_trains_resnet_and_fusions(precision):
    learner = make_tiny_learner("dilhyfs", train__precision=precision)
    backbone = learner.model.backbone
    before = copy_state_dict(backbone)
    learner.learn(make_pattern_task({"a": 3, "b": 3}))
    after = copy_state_dict(backbone)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert {name.split(".")[0] for name in changed} == {"resnet", "fusions"}
    assert "resnet.network.conv1.weight" in changed
    learner.learn(make_pattern_task({"c": 5}))
    assert are_tensors_equal(after, copy_state_dict(backbone))

"""Tests that checkpoints load as in timm, and that patches cover the whole image."""

import argparse
import copy
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch

import cilcore
from cilcore import InputError
from cilcore_timm.backbones import Timm, Vit
from cilcore_timm.weights import read_tensors
from support import (
    are_tensors_equal,
    copy_state_dict,
    generate_pattern,
    run_tiny_recipe,
    write_class_directories,
)


def create_perturbed_state_dict(model, **arguments):
    """Perturb the constant-initialized tensors, so that a skipped tensor changes the features."""
    state = timm.create_model(model, **arguments).state_dict()
    for name, tensor in state.items():
        if tensor.is_floating_point() and (tensor.ndim == 1 or "bias" in name):
            tensor += 0.05 * torch.rand_like(tensor)
    return state


def load_backbone(model, size, file="weights.pth"):
    backbone = Timm(Timm.Options(model=model, weights=Path(file)), size)
    backbone.load_pretrained()
    return backbone


@pytest.mark.filterwarnings("ignore::UserWarning:timm")
@pytest.mark.parametrize(
    ("model", "arguments"),
    [
        ("levit_128s", {}),
        ("repvit_m0_9", {}),
        ("efficientvit_m0", {}),
        ("shvit_s1", {}),
        ("caformer_s18", {}),
        ("crossvit_tiny_240", {}),
        ("flexivit_small", {}),
        ("efficientformer_l1", {}),  # Its filter takes an index table from the network.
        ("fbnetc_100", {}),  # Its batch normalization has another eps when pretrained.
        ("shvit_s1", {"num_classes": 7}),
        ("shvit_s1", {"num_classes": 0}),
    ],
)
@torch.no_grad()
def test_features_equal_timm_pretrained(model, arguments):
    torch.save(create_perturbed_state_dict(model, **arguments), "weights.pth")
    config, images = timm.get_pretrained_cfg(model), torch.rand(1, 3, 96, 96)
    reference = timm.create_model(
        model,
        pretrained=True,
        pretrained_cfg_overlay={"file": "weights.pth"},
        num_classes=0,
        img_size=96 if config.fixed_input_size else None,
    )
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (config.mean, config.std))
    expected = reference.eval()((images - mean) / std)
    actual = load_backbone(model, 96)(images).pooled
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_missing_head_norm_is_not_treated_as_classifier():
    state = create_perturbed_state_dict("test_convnext")
    del state["head.norm.bias"]
    torch.save(state, "weights.pth")
    with pytest.raises(InputError, match=r"1 missing \(head\.norm\.bias\)"):
        load_backbone("test_convnext", 32)


def test_mismatch_at_fixed_size_names_published_size():
    torch.save(create_perturbed_state_dict("gmlp_ti16_224"), "weights.pth")
    with pytest.raises(InputError, match=r"view\.size 32 \(it is published at 224\)"):
        load_backbone("gmlp_ti16_224", 32)


def test_loading_leaves_no_global_hook_or_random_draw():
    torch.save(create_perturbed_state_dict("test_resnet"), "weights.pth")
    backbone = Timm(Timm.Options(model="test_resnet", weights=Path("weights.pth")), 32)
    generator_state = torch.get_rng_state()
    backbone.load_pretrained()
    assert torch.equal(torch.get_rng_state(), generator_state)
    network = torch.nn.Sequential(torch.nn.Linear(1, 1))
    assert not network.load_state_dict(network.state_dict()).missing_keys


@pytest.mark.parametrize("filename", ["3f1a9c07", "weights.safetensors", "weights.bin"])
@pytest.mark.parametrize("save", [safetensors.torch.save_file, torch.save])
def test_checkpoint_format_is_detected_by_content(save, filename):
    save({"weight": torch.arange(3)}, filename)
    assert read_tensors(Path(filename))["weight"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("key", ["state_dict", "model", "model_state_dict", "model_ema"])
def test_training_checkpoint_is_unwrapped(key):
    state = {"module.weight": torch.arange(3)}
    torch.save({key: state, "epoch": 3, "args": argparse.Namespace(lr=1)}, "last.pth")
    assert read_tensors(Path("last.pth"))["weight"].tolist() == [0, 1, 2]


def test_empty_checkpoint_is_rejected():
    torch.save({}, "weights.pth")
    with pytest.raises(InputError, match="no tensors"):
        load_backbone("test_resnet", 32)


@pytest.mark.parametrize(
    ("model", "size", "message"),
    [
        ("eva02_tiny_patch14_224", 96, "23% of every image.*multiple of 14, such as 84 or 98"),
        ("vit_tiny_patch16_224", 40, "such as 32 or 48"),
        ("test_convnext", 35, "such as 32 or 36"),
        ("pit_ti_224", 36, "set view.size to 32"),
    ],
)
def test_uncovered_image_edge_is_rejected(model, size, message):
    backbone = Timm(Timm.Options(model=model, pretrained=False), size)
    with pytest.raises(InputError, match=message):
        backbone.load_pretrained()


@pytest.mark.parametrize(
    ("model", "size"), [("test_vit", 48), ("test_convnext", 100), ("test_resnet", 33)]
)
def test_covered_image_is_accepted(model, size):
    backbone = Timm(Timm.Options(model=model, pretrained=False), size)
    before = copy_state_dict(backbone)
    assert backbone.load_pretrained() == {model: None}
    assert are_tensors_equal(before, copy_state_dict(backbone))


def test_saved_model_with_uncovered_edge_opens(monkeypatch):
    backbone = {"use": "timm", "model": "vit_tiny_patch16_224", "pretrained": False}
    data = write_class_directories("data", {"a": 4, "b": 4})
    with monkeypatch.context() as patch:
        patch.setattr("cilcore_timm.backbones.check_patch_coverage", lambda *_: None)
        run = run_tiny_recipe("aga", data, backbone=backbone, view__size=40, train__epochs=0)
    model = cilcore.load(run.folder / "model", device="cpu")
    assert model.learner.model.backbone.network.patch_embed.grid_size == (2, 2)
    assert model.predict([generate_pattern("a", 0)], crops=True)[0].label in "ab"


@pytest.mark.parametrize(("autocast", "fused_call_count"), [(False, 6), (True, 0)])
def test_vit_selects_attention_without_mutation(monkeypatch, autocast, fused_call_count):
    backbone = copy.deepcopy(Vit(Vit.Options(model="test_vit", pretrained=False), 32))
    calls, attention = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention",
        lambda *args, **kwargs: calls.append(args) or attention(*args, **kwargs),
    )
    flag = backbone.network.blocks[0].attn.fused_attn
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        backbone(torch.rand(1, 3, 32, 32))
    assert len(calls) == fused_call_count
    assert backbone.network.blocks[0].attn.fused_attn is flag

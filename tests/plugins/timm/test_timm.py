import hashlib
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch

import cilcore
from cilcore import InputError
from cilcore.pictures import stack
from cilcore_timm.backbones import Timm, Vit
from support import (
    CPU,
    are_tensors_equal,
    copy_state_dict,
    make_pattern_task,
    run_tiny_recipe,
    write_class_directories,
)


def save_published_weights(model, filename="weights.safetensors", **arguments):
    """Create a network with its classifier, save its state dict to `filename`, and return it."""
    network = timm.create_model(model, **arguments).eval()
    save = torch.save if filename.endswith(".pth") else safetensors.torch.save_file
    save(network.state_dict(), filename)
    return network


def load_backbone(model, size, filename="weights.safetensors", cls=Timm, **options):
    backbone = cls(cls.Options(model=model, weights=Path(filename), **options), size)
    backbone.load_pretrained()
    return backbone


@pytest.mark.parametrize(
    ("model", "filename", "mean", "std"),
    [
        ("test_vit", "weights.safetensors", [0.5] * 3, [0.5] * 3),
        ("resnet18.tv_in1k", "weights.pth", [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ("test_convnext", "weights.safetensors", [0.5] * 3, [0.5] * 3),
    ],
)
def test_features_match_timm_with_pretrained_normalization(model, filename, mean, std):
    network, images = save_published_weights(model, filename), torch.rand(2, 3, 160, 160)
    normalized = (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    expected = network.forward_head(network.forward_features(normalized), pre_logits=True)
    torch.testing.assert_close(load_backbone(model, 160, filename)(images).pooled, expected)


def test_reloaded_model_normalizes_inputs_without_weights_file():
    save_published_weights("test_vit")
    digest = hashlib.sha256(Path("weights.safetensors").read_bytes()).hexdigest()
    backbone = {"model": "test_vit", "weights": "weights.safetensors"}
    run = run_tiny_recipe(
        "aga",
        write_class_directories("data", {"a": 3, "b": 3}),
        backbone={**backbone, "pretrained": True},
    )
    assert run.results["weights"] == [{"tag": "weights.safetensors", "sha256": digest}]
    Path("weights.safetensors").unlink()

    model = cilcore.load(run.folder / "model", device="cpu").learner.model
    examples = make_pattern_task({"a": 2}).items
    expected = model.backbone.network(
        torch.stack([example.image for example in examples]) / 127.5 - 1
    )
    torch.testing.assert_close(model.embed(examples), expected, atol=1e-4, rtol=0)
    training_features = model(stack([example.image for example in examples], CPU)).features.pooled
    torch.testing.assert_close(training_features, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"depth": 5}, "12 missing"),
        ({"depth": 7}, "12 unexpected"),
        ({"embed_dim": 32}, "do not match"),
        ({"patch_size": 32}, r"of the wrong shape \(patch_embed"),
    ],
)
def test_mismatched_weights_leave_backbone_unchanged(arguments, message):
    save_published_weights("test_vit", **arguments)
    backbone = Vit(Vit.Options(model="test_vit", weights=Path("weights.safetensors")), 32)
    before = copy_state_dict(backbone)
    with pytest.raises(InputError, match=message):
        backbone.load_pretrained()
    assert are_tensors_equal(before, copy_state_dict(backbone))


class CodeExecutingObject:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("content", [CodeExecutingObject(), [1, 2], {"epoch": 3}])
def test_invalid_checkpoint_is_rejected_without_executing_code(content):
    torch.save(content, "weights.pth")
    with pytest.raises(InputError, match=r"cannot read weights\.pth"):
        load_backbone("test_vit", 32, "weights.pth")
    assert not Path("ran").exists()


def test_depths_append_mean_pooled_tokens():
    network, images = save_published_weights("test_vit"), torch.rand(2, 3, 160, 160)
    tokens = []
    network.blocks[1].register_forward_hook(lambda _module, _inputs, output: tokens.append(output))
    class_token = network.forward_features(2 * images - 1)[:, 0]
    expected = torch.cat([class_token, network.norm(tokens[0])[:, 1:].mean(dim=1)], dim=1)
    backbone = load_backbone("test_vit", 160, cls=Vit, depths=(2,))
    torch.testing.assert_close(backbone(images).pooled, expected)
    assert backbone.width == 128


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (40, {"model": "vit_tiny_patch16_224"}, "multiple of 16"),
        (8, {}, "view.size 8"),
        (32, {"depths": (7,)}, "has 6 feature maps"),
    ],
)
def test_unsupported_size_or_depth_is_rejected(size, options, message):
    with pytest.raises(InputError, match=message):
        Vit(Vit.Options(**{"model": "test_vit", **options}), size)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("resnet18", "not a plain Vision Transformer"),
        ("vit_base_patch16_224.augreg_in12k", "did you mean 'vit_base_patch16_224.augreg_in"),
        ("someone/model", "Use 'hf-hub:someone/model'"),
    ],
)
def test_recipe_check_rejects_invalid_model_name(cli, model, message):
    assert message in cli("check", "aga", "--set", f"backbone.model={model}", status=2).err

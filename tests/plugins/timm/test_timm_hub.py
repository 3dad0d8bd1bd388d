"""Tests loading from repositories, with a local cache directory or a mock instead of the Hub."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import timm
import torch
from huggingface_hub import errors
from timm.models._hub import save_for_hf

import cilcore
from cilcore import InputError
from cilcore_timm.backbones import Timm, Vit
from support import (
    TINY,
    are_tensors_equal,
    copy_state_dict,
    generate_pattern,
    make_tiny_arguments,
    write_class_directories,
)


@pytest.fixture(autouse=True)
def _use_empty_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))


def cache_repository(repository, network, revision="main", safe_serialization=True):
    root, commit = Path("hub", f"models--{repository.replace('/', '--')}"), "a" * 40
    (root / "refs").mkdir(parents=True)
    (root / "refs" / revision).write_text(commit)
    save_for_hf(network, root / "snapshots" / commit, safe_serialization=safe_serialization)
    return root / "snapshots" / commit


def load_backbone(model, cls=Timm):
    backbone = cls(cls.Options(model=model), 32)
    backbone.load_pretrained()
    return backbone


def create_http_error(cls):
    return cls("refused", response=mock.MagicMock(headers={}))


def test_hub_model_reopens_without_cache(cli):
    overlay = {"mean": (0.1, 0.2, 0.3), "std": (0.5, 0.25, 1.0)}
    network = timm.create_model("test_vit", depth=2, num_classes=5, pretrained_cfg_overlay=overlay)
    cache_repository("someone/tuned", network)
    backbone = {**TINY["backbone"], "model": "hf-hub:someone/tuned", "pretrained": True}
    arguments = make_tiny_arguments("aga", backbone=backbone, train__parameters=["head"])
    cli(
        "run",
        *arguments,
        "--data",
        write_class_directories("data", {"a": 4, "b": 4}),
        "--out",
        "run",
    )
    reference = timm.create_model(backbone["model"], pretrained=True, num_classes=0, img_size=32)
    shutil.rmtree("hub")

    model, images = cilcore.load("run/model", device="cpu"), torch.rand(2, 3, 32, 32)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in overlay.values())
    expected = reference.eval()((images - mean) / std)
    torch.testing.assert_close(model.learner.model.backbone(images).pooled, expected)
    assert list(model.learner.starting_weights) == ["hf-hub:someone/tuned"]
    model.learn({"new": [generate_pattern("new", index) for index in range(3)]})
    assert cilcore.load(model.save()).classes == ["a", "b", "new"]


@pytest.mark.parametrize("safe_serialization", [True, False])
@pytest.mark.parametrize(
    ("model", "revision"),
    [
        ("test_resnet.r160_in1k", "main"),
        ("hf-hub:timm/test_resnet.r160_in1k", "main"),
        ("hf_hub:timm/test_resnet.r160_in1k@v2", "v2"),
        ("local-dir:{directory}", "main"),
    ],
)
def test_safetensors_and_pytorch_weights_load(model, revision, safe_serialization):
    network = timm.create_model("test_resnet")
    directory = cache_repository(
        "timm/test_resnet.r160_in1k", network, revision, safe_serialization
    )
    network.reset_classifier(0)
    backbone = load_backbone(model.format(directory=directory))
    assert are_tensors_equal(copy_state_dict(backbone.network), copy_state_dict(network))


def test_download_falls_back_to_pytorch_model_bin(monkeypatch):
    network = timm.create_model("test_resnet", num_classes=0)
    torch.save(network.state_dict(), "blob")
    download = mock.Mock(side_effect=[create_http_error(errors.RemoteEntryNotFoundError), "blob"])
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert are_tensors_equal(
        copy_state_dict(load_backbone("test_resnet").network), copy_state_dict(network)
    )
    filenames = [call.kwargs["filename"] for call in download.call_args_list]
    assert filenames == ["model.safetensors", "pytorch_model.bin"]


def test_weights_outside_hub_download_by_url(monkeypatch):
    with pytest.raises(InputError, match="Unset HF_HUB_OFFLINE"):
        load_backbone("legacy_seresnet18")
    network = timm.create_model("legacy_seresnet18", num_classes=0)
    monkeypatch.setattr("huggingface_hub.is_offline_mode", lambda: False)
    monkeypatch.setattr(
        "timm.models._hub.download_url_to_file",
        lambda _url, file, *_, **__: torch.save(network.state_dict(), file),
    )
    assert are_tensors_equal(
        copy_state_dict(load_backbone("legacy_seresnet18").network), copy_state_dict(network)
    )


@torch.no_grad()
def test_grayscale_model_matches_single_channel_features():
    overlay = {"mean": (0.4,), "std": (0.2,)}
    network = timm.create_model("test_resnet", in_chans=1, pretrained_cfg_overlay=overlay).eval()
    cache_repository("someone/gray", network)
    network.reset_classifier(0)
    images = torch.rand(2, 1, 32, 32)
    actual = load_backbone("hf-hub:someone/gray")(images.expand(-1, 3, -1, -1)).pooled
    torch.testing.assert_close(actual, network((images - 0.4) / 0.2))


def test_stored_config_is_replaced_when_model_changes():
    cache_repository("someone/first", timm.create_model("test_vit"))
    cache_repository("someone/second", timm.create_model("test_resnet"))
    stored = Timm.Options(model="hf-hub:someone/first").model_config
    assert Timm.Options(model="test_resnet", model_config=stored).model_config is None
    with pytest.raises(ValueError, match="not a plain Vision Transformer"):
        Vit.Options(model="hf-hub:someone/second", model_config=stored)


@pytest.mark.parametrize("content", ['{"model_type": "vit"}', '{"architecture": "new"}', "[]", "<"])
def test_non_timm_config_is_rejected(cli, content):
    directory = cache_repository("someone/other", timm.create_model("test_vit"))
    (directory / "config.json").write_text(content)
    outcome = cli("check", "aga", "--set", "backbone.model=hf-hub:someone/other", status=2)
    assert "no config.json that timm" in outcome.err


@pytest.mark.parametrize("model", ["test_resnet", "hf-hub:someone/absent"])
def test_offline_error_gives_advice(model):
    with pytest.raises(InputError, match=r"offline mode is on\. Unset HF_HUB_OFFLINE"):
        load_backbone(model)


@pytest.mark.parametrize("model", ["test_resnet", "hf-hub:someone/absent"])
@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (create_http_error(errors.GatedRepoError), "gated. Accept its terms at https.*HF_TOKEN"),
        (create_http_error(errors.RepositoryNotFoundError), "does not exist or is private"),
        (create_http_error(errors.RevisionNotFoundError), "no such revision"),
        (create_http_error(errors.RemoteEntryNotFoundError), "no such file"),
        (errors.LocalEntryNotFoundError("timed out"), "timed out. Check the connection"),
    ],
)
def test_download_error_gives_advice(monkeypatch, model, error, advice):
    monkeypatch.setattr("huggingface_hub.is_offline_mode", lambda: False)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", mock.Mock(side_effect=error))
    with pytest.raises(InputError, match=advice):
        load_backbone(model)

import hashlib
import json
from pathlib import Path

import pytest

import cilcore
from cilcore.builtin.linear import LinearHead
from support import PIXEL_CLASSIFIER, RecordingPlugin, train_tiny_model


@pytest.fixture
def model():
    return train_tiny_model("dilhyfs", **PIXEL_CLASSIFIER)


def get_predict_error(cli, model):
    return cli("predict", model, "known/test", status=2).err


@pytest.mark.parametrize("pattern", ["*.safetensors", "model.json"])
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[:-9],
        lambda content: b"",
        lambda content: content.replace(b"300", b"301", 1),
        lambda content: content[:-40] + bytes([content[-40] ^ 1]) + content[-39:],
    ],
)
def test_corrupted_file_is_rejected(cli, model, pattern, corrupt):
    (file,) = model.glob(pattern)
    file.write_bytes(corrupt(file.read_bytes()))
    message = get_predict_error(cli, model)
    assert file.name in message
    assert "altered" in message


def test_manifest_accepts_bom_and_crlf(model):
    file = model / "model.json"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert cilcore.load(model).classes == list("abc")


def rewrite_manifest(model, change):
    """Apply `change` to the manifest and update its checksum, to simulate another version."""
    manifest = json.loads((model / "model.json").read_text())
    del manifest["checksum"]
    change(manifest)
    checksum = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    (model / "model.json").write_text(json.dumps({**manifest, "checksum": checksum}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format=2), "has format 2"),
        (lambda m: m["state_versions"].update(classifier=7), "has state version 7"),
        (lambda m: m["recipe"].update(classifier={"use": "sai", "fit_on": "task"}), "do not match"),
        (lambda m: m["recipe"]["backbone"].update(use="os:system"), "no installed backbone"),
    ],
)
def test_incompatible_manifest_is_rejected(cli, model, change, message):
    rewrite_manifest(model, change)
    assert message in get_predict_error(cli, model)


def test_absent_and_unknown_state_versions_are_tolerated(model):
    assert cilcore.load(model).learner.model.confidence.is_calibrated
    rewrite_manifest(model, lambda manifest: manifest["state_versions"].pop("confidence"))
    rewrite_manifest(model, lambda manifest: manifest["state_versions"].update(future=3))
    loaded = cilcore.load(model)
    assert not loaded.learner.model.confidence.is_calibrated
    assert loaded.predict("known/test/b/100.png")[0].label == "b"


def test_missing_plugin_error_names_package(cli):
    plugin = RecordingPlugin(head_own=LinearHead)
    plugin.__name__ = "own-heads"
    directory = train_tiny_model("er", plugins=[plugin], head={"use": "own"})
    assert "install cilcore-own-heads" in get_predict_error(cli, directory)
    assert cilcore.load(directory, plugins=[plugin]).classes == list("abc")


def test_non_model_directory_is_rejected(cli, model):
    assert f"did you mean {model}" in get_predict_error(cli, model.parent)
    assert "not a saved model" in get_predict_error(cli, Path("absent"))

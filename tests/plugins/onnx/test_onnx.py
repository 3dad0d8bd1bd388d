import json
import runpy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import cilcore
import cilcore_onnx
from cilcore.builtin.pixels import Pixels
from cilcore.pictures import stack
from cilcore_fusion.gfnet import GlobalFilter
from support import (
    CPU,
    PIXEL_CLASSIFIER,
    REPOSITORY,
    TINY,
    TINY_RESNET,
    RecordingPlugin,
    generate_pattern,
    get_tiny_baseline_overrides,
    parametrize_methods,
    run_tiny_recipe,
    train_tiny_model,
    write_class_directories,
    write_voc,
)

pytestmark = pytest.mark.usefixtures("use_shallow_gfnet")
_BASELINES = ("l2p", "dualprompt", "tuna", "dml-pdi", "fecam", "cec", "fact", "savc")
OTHER_NETWORKS = ["pavement", *(f"baselines/{name}" for name in _BASELINES)]


def run_onnx(file, images):
    session = onnxruntime.InferenceSession(file)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, {"images": images}), strict=True))


def load_test_images(model):
    return stack([example.image for example in model.test_examples("known")], CPU).numpy()


@parametrize_methods
def test_onnx_runtime_matches_predict(cli, method):
    directory = train_tiny_model(method, {"7": 8, "b b": 8, "é": 8})
    assert not cli("export", directory, "m.onnx").err
    assert [path.name for path in Path().glob("*m.onnx*")] == ["m.onnx"]
    assert str(REPOSITORY).encode() not in Path("m.onnx").read_bytes()
    onnx.checker.check_model("m.onnx", full_check=True)
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load("m.onnx").metadata_props}
    assert metadata["classes"] == ["7", "b b", "é"]
    assert metadata["view"]["size"] == 32

    model = cilcore.load(directory, device="cpu")
    predictions, images = model.predict("known/test"), load_test_images(model)
    for rows in (slice(0, 1), slice(2, 5)):
        actual, expected = run_onnx("m.onnx", images[rows]), predictions[rows]
        probabilities = actual["probabilities"]
        assert [metadata["classes"][i] for i in probabilities.argmax(1)] == [
            a.label for a in expected
        ]
        np.testing.assert_allclose(
            probabilities.max(1), [a.confidence for a in expected], atol=1e-3
        )
        np.testing.assert_allclose(
            actual["familiarity"], [a.familiarity for a in expected], atol=0.01
        )


@pytest.mark.parametrize("name", OTHER_NETWORKS)
def test_other_architectures_match_predict(name):
    write_class_directories("known/train", dict.fromkeys("abc", 6))
    write_class_directories("known/test", dict.fromkeys("abc", 1), first=9)
    tiny_overrides = (
        get_tiny_baseline_overrides(name) if "/" in name else {**TINY, "backbone.depths": [2, 4]}
    )
    run = cilcore.run(
        name, data="known", overrides=tiny_overrides | {"calibrate": False}, device="cpu"
    )
    model = cilcore.load(run.folder / "model", device="cpu")
    cilcore_onnx.export(model, "m.onnx")
    probabilities = run_onnx("m.onnx", load_test_images(model))["probabilities"].max(1)
    np.testing.assert_allclose(
        probabilities, [a.confidence for a in model.predict("known/test")], atol=1e-3
    )


@pytest.mark.parametrize("side_length", [3, 4])
def test_global_filter_exports_odd_and_even_sizes(side_length):
    layer, maps = GlobalFilter(side_length, 5).eval(), torch.randn(4, side_length, side_length, 5)
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.onnx.export(layer, (maps,), dynamic_shapes=batch, dynamo=True)
    spectrum = np.fft.rfft2(maps, axes=(1, 2)) * (layer.complex_weight.detach().numpy() @ [1, 1j])
    expected = np.fft.irfft2(spectrum, (side_length, side_length), axes=(1, 2))
    for count in (1, 3):
        np.testing.assert_allclose(program(maps[:count])[0], expected[:count], atol=1e-6)


@parametrize_methods
def test_int8_is_accurate_and_batch_invariant(cli, method):
    directory = train_tiny_model(method)
    printed = cli("export", directory, "m.onnx", "--int8", "--data", "known").out
    model = cilcore.load(directory, device="cpu")
    images, initializers = load_test_images(model), onnx.load("m.onnx").graph.initializer
    actual = run_onnx("m.onnx", images)
    assert "familiarity" not in actual
    assert sum(tensor.data_type == onnx.TensorProto.INT8 for tensor in initializers) >= 8
    with torch.no_grad():
        float32_features = model.learner.model.backbone(torch.from_numpy(images)).pooled.numpy()
    error_norm = np.linalg.norm(actual["features"] - float32_features)
    assert 1e-5 < error_norm / np.linalg.norm(float32_features) < 0.05
    single_features = run_onnx("m.onnx", images[:1])["features"]
    np.testing.assert_allclose(single_features, actual["features"][:1], atol=1e-4)

    int8_accuracy = 100 * np.mean(actual["probabilities"].argmax(1) == np.arange(9) // 3)
    float32_accuracy = model.evaluate("known").metrics["accuracy"]
    rows = [line.split() for line in printed.splitlines()]
    assert ["accuracy", "(%)", f"{float32_accuracy:.1f}", f"{int8_accuracy:.1f}"] in rows


def test_int8_without_data_reports_skipped_steps():
    model = cilcore.load(train_tiny_model("er", buffer=None))
    report = cilcore_onnx.export(model, "m.onnx", int8=True)
    assert report.int8.accuracy is report.int8.agreement is None
    assert ["--data" in note for note in report.notes] == [True, True]


def test_mismatched_export_is_not_written():
    class InconsistentBackbone(Pixels):
        def forward(self, images):
            return super().forward(1 - images if torch.compiler.is_exporting() else images)

    plugins = [RecordingPlugin(backbone_inconsistent=InconsistentBackbone)]
    directory = train_tiny_model(
        "dilhyfs", plugins=plugins, **{**PIXEL_CLASSIFIER, "backbone": {"use": "inconsistent"}}
    )
    with pytest.raises(cilcore.CilcoreError, match="differ from the model's"):
        cilcore_onnx.export(cilcore.load(directory, plugins=plugins), "m.onnx")
    assert not Path("m.onnx").exists()


@pytest.mark.parametrize("arguments", [["notes.txt"], ["absent/m.onnx"], ["m.onnx", "--data", "."]])
def test_export_rejects_invalid_arguments(cli, arguments):
    assert (
        "error:"
        in cli("export", train_tiny_model("dilhyfs", **PIXEL_CLASSIFIER), *arguments, status=2).err
    )


@pytest.mark.parametrize("kind", ["chip", "target-chip", "boxes", "square"])
def test_example_matches_predict(cli, capsys, kind):
    if kind == "boxes":
        for n, label in enumerate("ab" * 6):
            save = Image.fromarray(generate_pattern(label, n)).save
            write_voc(f"voc/{n}.png", f"voc/{n}.xml", [(label, 0, 0, 30, 20)], (32, 32), save)
        directory = run_tiny_recipe("er", "voc", backbone=TINY_RESNET).folder / "model"
    else:
        view = {"use": kind, **({"power": 0.5, "window": 24} if "chip" in kind else {})}
        directory = train_tiny_model("dilhyfs", view=view, **PIXEL_CLASSIFIER)
    files = [f"{label}.png" for label in "abz"]
    for file in files:
        Image.fromarray(generate_pattern(file[0], 50)[:25]).save(file)
    cli("export", directory, "m.onnx")
    runpy.run_path(REPOSITORY / "examples/predict_with_onnx.py")["main"]("m.onnx", *files)
    rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    predictions = cilcore.load(directory).predict(files, crops=True)
    assert [row[1] for row in rows] == [prediction.label for prediction in predictions]
    assert [float(row[2]) for row in rows] == pytest.approx(
        [a.confidence for a in predictions], abs=5e-3
    )


@pytest.mark.parametrize(
    "encode",
    [
        lambda pixels: np.dstack([pixels, pixels[::-1, :, 0]]),
        lambda pixels: pixels[..., 0].astype(np.uint16) * 16,
    ],
    ids=["alpha", "12-bit"],
)
def test_example_decodes_like_core(encode):
    for label in "ab":
        Path("data", label).mkdir(parents=True)
        for index in range(3):
            Image.fromarray(encode(generate_pattern(label, index))).save(
                f"data/{label}/{index}.png"
            )
    overrides = {"backbone": {"use": "pixels"}, "data.copies": "off"}
    run = run_tiny_recipe("aga", "data", **overrides)
    intensity, (expected, *_) = cilcore.load(run.folder / "model").intensity, run.test_examples()
    read_pixels = runpy.run_path(REPOSITORY / "examples/predict_with_onnx.py")["read_pixels"]
    actual = torch.from_numpy(read_pixels(f"data/{expected.id}", intensity)).permute(2, 0, 1)
    torch.testing.assert_close(actual.expand(3, -1, -1), stack([expected.image], CPU)[0])
    with pytest.raises(SystemExit, match="trained on float values"):
        read_pixels(f"data/{expected.id}", {**intensity, "encoding": "float"})

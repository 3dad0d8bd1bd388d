import csv
import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cilcore
from cilcore.builtin.folders import Folders
from support import (
    PIXEL_CLASSIFIER,
    RecordingPlugin,
    generate_pattern,
    parametrize_methods,
    read_predictions,
    run_tiny_recipe,
    train_tiny_model,
    write_class_directories,
    write_voc,
)


def parse_csv_output(output):
    return list(csv.DictReader(io.StringIO(output.out)))


@parametrize_methods
def test_moved_model_reproduces_run_predictions(cli, method):
    model_directory = train_tiny_model(method)
    expected = {row["id"]: row["prediction"] for row in read_predictions(model_directory.parent)}
    shutil.rmtree("known/train")
    moved = shutil.move(model_directory, "elsewhere")
    rows = parse_csv_output(cli("predict", moved, "known", "--format", "csv"))
    assert list(rows[0]) == ["id", "prediction", "confidence"]
    assert {row["id"]: row["prediction"] for row in rows} == expected
    assert all(1 / 3 <= float(row["confidence"]) <= 1 for row in rows)


def test_output_formats_agree_and_csv_escapes_formulas(cli):
    model_directory = train_tiny_model("dilhyfs", {"=1+1": 8, "b, c": 8}, **PIXEL_CLASSIFIER)
    files = ["known/test/=1+1/100.png", "known/test/b, c/100.png"]
    json_rows = json.loads(cli("predict", model_directory, *files, "--format", "json").out)
    assert [(row["id"], row["prediction"]) for row in json_rows] == [
        (files[0], "=1+1"),
        (files[1], "b, c"),
    ]
    rows = parse_csv_output(cli("predict", model_directory, *files, "--format", "csv"))
    assert [row["prediction"] for row in rows] == ["'=1+1", "b, c"]
    assert [float(row["confidence"]) for row in rows] == [row["confidence"] for row in json_rows]
    assert rows[1]["confidence"] in cli("predict", model_directory, *files).out


@parametrize_methods
def test_input_types_give_same_prediction(method):
    model, pixels = cilcore.load(train_tiny_model(method), device="cpu"), generate_pattern("b", 100)
    inputs = [
        "known/test/b/100.png",
        Image.fromarray(pixels),
        Image.fromarray(pixels).convert("RGBA"),
        pixels,
        pixels[None],
        pixels / 255,
        pixels.astype(np.uint16) * 257,
        torch.from_numpy(pixels).permute(2, 0, 1),
    ]
    first, *others = (model.predict(input_)[0] for input_ in inputs)
    assert {prediction.label for prediction in others} == {first.label}
    confidences = [prediction.confidence for prediction in others]
    assert confidences == pytest.approx([first.confidence] * len(others), abs=1e-3)


@pytest.mark.parametrize(
    ("invalid_input", "message"),
    [
        ("absent.png", "does not exist"),
        (np.zeros((3, 32, 32), np.uint8), "not an image"),
        (generate_pattern("a", 0) - 200.0, "negative values"),
        (np.full((32, 32), np.nan), "not finite"),
        ([7], "not a path, image or array"),
        (7, "not a path, image or array"),
        ([], "found no image"),
    ],
)
def test_invalid_input_is_rejected(invalid_input, message):
    with pytest.raises(cilcore.InputError, match=message):
        cilcore.load(train_tiny_model("dilhyfs", **PIXEL_CLASSIFIER)).predict(invalid_input)


def test_partial_failure_reports_errors_and_predictions(cli):
    directory, file = train_tiny_model("dilhyfs", **PIXEL_CLASSIFIER), Path("known/test/a/101.png")
    file.write_bytes(file.read_bytes()[:200])
    output = cli("predict", directory, "known/test", "absent.png", "--format", "csv", status=2)
    assert [row["prediction"] for row in parse_csv_output(output)] == list("aabbbccc")
    assert "a/101.png" in output.err
    assert "absent.png does not exist" in output.err
    with pytest.raises(cilcore.InputError) as caught:
        cilcore.load(directory).predict("known/test")
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, cilcore.PartialPredictionError)
    assert (len(error.predictions), list(error.errors)) == (8, ["a/101.png"])


def test_readers_that_share_read_one_are_all_tried():
    class Prefixed(Folders):
        prefix = b"first"

        @classmethod
        def read_one(cls, file):
            if file.read_bytes() == cls.prefix:
                return cilcore.Picture(
                    torch.from_numpy(generate_pattern("b", 100)).permute(2, 0, 1)
                )
            return None

    class Other(Prefixed):
        prefix = b"other"

    Path("first.bin").write_bytes(b"first")
    Path("other.bin").write_bytes(b"other")
    plugin = RecordingPlugin(data_first=Prefixed, data_other=Other)
    model = cilcore.load(train_tiny_model("dilhyfs", **PIXEL_CLASSIFIER), plugins=[plugin])
    assert [prediction.label for prediction in model.predict(["first.bin", "other.bin"])] == [
        "b",
        "b",
    ]


def write_annotated_image(name, labels, number):
    """Write a row of patterns as one image, with a VOC box for each."""
    pixels = np.concatenate([generate_pattern(label, number) for label in labels], axis=1)
    boxes = [(label, 32 * i, 0, 32 * i + 32, 32) for i, label in enumerate(labels)]
    size, save = (32 * len(labels), 32), Image.fromarray(pixels).save
    write_voc(f"{name}/images/{number}.png", f"{name}/Annotations/{number}.xml", boxes, size, save)


def test_box_model_requires_boxes(cli):
    for number in range(10):
        write_annotated_image("roads", "abc", number)
    model_directory = (
        run_tiny_recipe("dilhyfs", "roads", stream__tasks=[3], **PIXEL_CLASSIFIER).folder / "model"
    )
    write_annotated_image("new", "ca", 20)

    def predict_rows(*arguments):
        rows = parse_csv_output(cli("predict", model_directory, *arguments, "--format", "csv"))
        return [(row["id"], row["prediction"]) for row in rows]

    assert predict_rows("new") == [("images/20.png#0", "c"), ("images/20.png#1", "a")]
    assert predict_rows("new/images/20.png")[1] == ("new/images/20.png#1", "a")
    shutil.rmtree("new/Annotations")
    for path in ("new", "new/images/20.png"):
        assert "trained on boxes" in cli("predict", model_directory, path, status=2).err
    assert predict_rows("new", "--box", "32,0,64,32") == [("images/20.png#0", "a")]
    assert "64 x 32" in cli("predict", model_directory, "new", "--box", "0,0,99,9", status=2).err
    assert "four numbers" in cli("predict", model_directory, "new", "--box", "0,0,9", status=2).err
    assert predict_rows(write_class_directories("cut", {"b": 1}, 30), "--crops") == [
        ("b/30.png", "b")
    ]


def test_unknown_option_rejects_novel_samples(cli):
    model_directory = train_tiny_model("dilhyfs", dict.fromkeys("abc", 30), **PIXEL_CLASSIFIER)
    write_class_directories("new", {"a": 20, "strange": 20}, first=200)
    assert "unknown" not in cli("predict", model_directory, "new").out
    rows = parse_csv_output(cli("predict", model_directory, "new", "--unknown", "--format", "csv"))
    labels = [row["prediction"] for row in rows]
    assert labels[:20].count("a") >= 17
    assert labels[20:] == ["unknown"] * 20
    assert {row["nearest"] for row in rows} <= set("abc")


def test_uncalibrated_model_warns_and_rejects_unknown_option(cli):
    model_directory = train_tiny_model("dilhyfs", calibrate=False, **PIXEL_CLASSIFIER)
    assert "not calibrated" in cli("predict", model_directory, "known/test").err
    assert (
        "cannot answer" in cli("predict", model_directory, "known/test", "--unknown", status=2).err
    )


def test_voc_presets_share_one_annotation_search(monkeypatch):
    searches = []
    monkeypatch.setattr("cilcore_boxes.voc.find_annotation_file", lambda *a: searches.append(a))
    model = cilcore.load(train_tiny_model("dilhyfs", **PIXEL_CLASSIFIER))
    model.predict("known/test/a/100.png")
    assert len(searches) == 1

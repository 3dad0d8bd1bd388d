import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import cilcore
from cilcore import InputError
from cilcore.builtin.folders import Folders
from cilcore.data.dataset import Dataset
from cilcore.data.plan import make_plan
from cilcore.events import ignore
from support import (
    are_tensors_equal,
    generate_noise,
    read_predictions,
    read_results,
    read_saved_tensors,
    save_image,
)

RECIPE = """
view = { use = "square", size = 8 }
backbone = { use = "pixels", side = 2 }
classifier = { use = "lda" }
data.copies = "off"
"""
BRIGHTNESS = {"dim": 0.5, "medium": 0.75, "bright": 1.0}
LABELS = list(BRIGHTNESS)


def generate_pixels(label, index):
    """Return uint8 [16, 16]. Only the brightness determines the class."""
    return ((80 + generate_noise((label, index), 16, 16) * 0.6) * BRIGHTNESS[label]).astype(
        np.uint8
    )


def make_depth_encoder(bits):
    return lambda pixels: pixels.astype(np.uint16) << (bits - 8)


ENCODERS = {
    "8-bit": lambda pixels: pixels,
    **{f"{bits}-bit": make_depth_encoder(bits) for bits in (10, 12, 14, 16)},
    "16-bit, replicated": lambda pixels: pixels.astype(np.uint16) * 257,
    "8-in-16": lambda pixels: pixels.astype(np.uint16),
    "12-bit color": lambda pixels: np.dstack([make_depth_encoder(12)(pixels)] * 3),
    "float-1": lambda pixels: (pixels / 255.1).astype(np.float32),
    "float-255": lambda pixels: pixels.astype(np.float32),
}


def convert_to_decibels(pixels):
    return (20 * np.log10(pixels / 255)).astype(np.float32)


def write_images(root, encode, indices=range(6), labels=LABELS):
    for label in labels:
        Path(root, label).mkdir(parents=True, exist_ok=True)
        for index in indices:
            cv2.imwrite(f"{root}/{label}/{index}.tif", encode(generate_pixels(label, index)))
    return root


def run_recipe(data, **overrides):
    Path("recipe.toml").write_text(RECIPE)
    overrides = {f"data.{key}": value for key, value in overrides.items()}
    return cilcore.run("recipe.toml", data=data, overrides=overrides, device="cpu")


def train_model(encode, **overrides):
    run = run_recipe(write_images("data", encode), test=False, **overrides)
    return cilcore.load(run.folder / "model", device="cpu")


def predict_labels(model, encode, **options):
    queries = [encode(generate_pixels(label, 100)) for label in LABELS]
    return [prediction.label for prediction in model.predict(queries, **options)]


@pytest.mark.parametrize("name", ENCODERS)
def test_training_examples_match_8_bit(name):
    run = run_recipe(write_images("data", ENCODERS[name]))
    examples = run.test_examples()
    assert examples
    for example in examples:
        pixels = generate_pixels(example.label, int(Path(example.id).stem))
        white = 255 if example.image.dtype == torch.uint8 else 1
        mean = example.image.float().mean().item() / white
        assert mean == pytest.approx(pixels.mean() / 255, abs=0.005)


def test_8_bit_model_converts_files_arrays_and_tensors():
    model = train_model(ENCODERS["8-bit"])
    assert model.intensity == {"encoding": "8-bit", "range": [0, 255], "clip": False}
    for name, encode in ENCODERS.items():
        assert predict_labels(model, encode) == LABELS, name
        directory = write_images(name, encode, [100, 101])
        assert all(p.id.startswith(p.label) for p in model.predict(directory)), name
        assert model.evaluate(directory).metrics["accuracy"] == 100, name
    for dtype in (torch.int64, torch.bfloat16):
        assert predict_labels(model, lambda p, d=dtype: torch.from_numpy(p).to(d)) == LABELS


def test_10_bit_model_converts_other_depths():
    model = train_model(make_depth_encoder(10))
    assert model.intensity["range"] == [0, 1023]
    for name in ENCODERS.keys() - {"8-in-16"}:
        assert predict_labels(model, ENCODERS[name]) == LABELS, name


def test_lower_depth_in_same_dtype_requires_intensity_range():
    model = train_model(make_depth_encoder(16))
    with pytest.raises(InputError, match=r"input 0 .*lower bit depth"):
        predict_labels(model, make_depth_encoder(12))
    assert predict_labels(model, make_depth_encoder(12), intensity_range=(0, 4095)) == LABELS


@pytest.mark.parametrize(
    "encode",
    [
        convert_to_decibels,
        lambda p: convert_to_decibels(p) + 48.13,
        lambda p: (p / 127.5 - 1).astype(np.float32),
    ],
)
def test_8_bit_model_rejects_other_scales_by_name(encode):
    model, directory = train_model(ENCODERS["8-bit"]), write_images("query", encode, [100])
    for method in (model.predict, model.evaluate, model.learn):
        with pytest.raises(InputError, match=r"dim/100\.tif.*intensity"):
            method(directory)


def test_decibel_model_accepts_only_decibels():
    model = train_model(convert_to_decibels)
    assert predict_labels(model, convert_to_decibels) == LABELS
    for name in ("8-bit", "12-bit", "float-1", "float-255"):
        with pytest.raises(InputError, match="another intensity scale") as error_info:
            predict_labels(model, ENCODERS[name])
        assert not error_info.value.predictions


def test_stated_range_is_stored_and_applied(cli):
    def encode(pixels):
        return pixels.astype(np.uint16) * 4 + 7000

    model = train_model(encode, intensity_range=[7000, 8020])
    assert model.intensity == {"encoding": "integer", "range": [7000, 8020], "clip": True}
    assert predict_labels(model, encode) == predict_labels(model, ENCODERS["8-bit"]) == LABELS
    directory, query = model.save("saved"), write_images("query", lambda p: encode(p) * 2, [100])
    arguments = ["predict", directory, query, "--format", "json", "--intensity-range"]
    rows = json.loads(cli(*arguments, "14000,16040").out)
    assert [row["prediction"] for row in rows] == sorted(LABELS)
    assert "does not fit" in cli(*arguments, "0,255", status=2).err
    assert "LOW < HIGH" in cli(*arguments, "9,1", status=2).err


def test_learn_converts_new_class_to_model_scale():
    run = run_recipe(write_images("data", ENCODERS["8-bit"], labels=["dim", "bright"]), test=False)
    model = cilcore.load(run.folder / "model", device="cpu")
    new_data = write_images("more", make_depth_encoder(12), labels=["medium"])
    model.learn(new_data)
    model = cilcore.load(model.save(), device="cpu")
    assert predict_labels(model, ENCODERS["8-bit"]) == LABELS
    assert model.learn(new_data).already_learned == 6


def test_mixed_dtypes_are_converted():
    write_images("data", make_depth_encoder(12), range(6, 10))
    assert predict_labels(train_model(ENCODERS["8-bit"]), ENCODERS["8-bit"]) == LABELS


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (make_depth_encoder(10), make_depth_encoder(16)),
        (ENCODERS["float-1"], ENCODERS["float-255"]),
        (ENCODERS["float-1"], convert_to_decibels),
    ],
)
def test_mixed_scales_in_one_dtype_are_rejected(first, second):
    write_images("data", second, range(6, 12))
    with pytest.raises(InputError, match=r"mixed .*bright/0\.tif"):
        train_model(first)


def test_dark_class_keeps_its_brightness():
    write_images("data", make_depth_encoder(10), labels=["dim"])
    run = run_recipe(write_images("data", make_depth_encoder(14), labels=["bright"]))
    assert read_results(run.folder)["data"]["intensity"][""]["range"] == [0, 16383]
    assert all(e.image.max() < 0.04 for e in run.test_examples() if e.label == "dim")


def test_test_split_does_not_set_scale():
    write_images("data/train", make_depth_encoder(10))
    first = run_recipe(str(Path(write_images("data/test", make_depth_encoder(10), [100])).parent))
    shutil.rmtree("data/test")
    write_images("data/test", make_depth_encoder(14), [100])
    second = run_recipe("data")
    assert are_tensors_equal(read_saved_tensors(first.folder), read_saved_tensors(second.folder))
    assert second.metrics["macro_recall"] == 100


@pytest.mark.parametrize("encode", [make_depth_encoder(12), convert_to_decibels])
def test_cached_run_decodes_one_image_and_follows_stated_range(encode, monkeypatch):
    save_image("data/dim/black.png", np.zeros((16, 16), np.uint8))
    names, read = [], Folders.read
    monkeypatch.setattr(Folders, "read", lambda self, name: names.append(name) or read(self, name))
    first = read_saved_tensors(run_recipe(write_images("data", encode)).folder)
    names.clear()
    assert are_tensors_equal(read_saved_tensors(run_recipe("data").folder), first)
    assert len(names) == 1
    stated = read_saved_tensors(run_recipe("data", intensity_range=[-50, 5000]).folder)
    assert not are_tensors_equal(stated, first)


@pytest.mark.parametrize("encode", [convert_to_decibels, make_depth_encoder(12)])
def test_test_fold_does_not_change_the_model(encode):
    first = run_recipe(write_images("data", encode))
    name = read_predictions(first.folder)[0]["id"]
    pixels = cv2.imread(f"data/{name}", cv2.IMREAD_UNCHANGED)
    pixels[:4] = -70 if encode is convert_to_decibels else 5000
    cv2.imwrite(f"data/{name}", pixels)
    second = run_recipe("data")
    assert (
        read_results(first.folder)["data"]["intensity"]
        == read_results(second.folder)["data"]["intensity"]
    )
    assert are_tensors_equal(read_saved_tensors(first.folder), read_saved_tensors(second.folder))


def test_shared_dataset_estimates_the_range_of_each_fold():
    Path("recipe.toml").write_text(RECIPE)
    recipe = cilcore.load_recipe("recipe.toml", data=write_images("data", convert_to_decibels))
    cv2.imwrite("data/dim/0.tif", convert_to_decibels(generate_pixels("dim", 0)) - 5)
    dataset, ranges = Dataset(recipe.sources, ignore), set()
    for fold in range(5):
        plan = make_plan(recipe.with_data_options(fold=fold), dataset, ignore)
        stored = np.stack([cv2.imread(f"data/{s.id}", cv2.IMREAD_UNCHANGED) for s in plan.train])
        range_ = dataset.get_intensity_scales(plan.train)[""].range
        assert (range_.low, range_.high) == (stored.min(), stored.max())
        assert dataset.compute_digests(plan.train) == (
            fresh := Dataset(recipe.sources, ignore)
        ).compute_digests(make_plan(plan.recipe, fresh, ignore).train)
        ranges.add(range_)
    assert len(ranges) > 1

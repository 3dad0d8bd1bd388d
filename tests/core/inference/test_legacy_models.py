"""Models and runs that record no intensity scale."""

import hashlib
import json
from pathlib import Path

import attrs
import numpy as np
import pytest

import cilcore
from cilcore import Box, InputError
from cilcore.builtin.folders import Folders
from support import (
    PIXEL_CLASSIFIER,
    generate_pattern,
    read_predictions,
    run_tiny_recipe,
    save_image,
    train_tiny_model,
    write_class_directories,
    write_voc,
)


def remove_intensity(run_directory):
    file = run_directory / "model" / "model.json"
    manifest = json.loads(file.read_text())
    del manifest["checksum"], manifest["intensity"]
    checksum = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    file.write_text(json.dumps({**manifest, "checksum": checksum}))
    results = json.loads((run_directory / "results.json").read_text())
    del results["data"]["intensity"]
    return cilcore.Run(run_directory, results)


def test_legacy_model_ignores_transparency():
    directory = train_tiny_model("dilhyfs", stream__tasks=[3], **PIXEL_CLASSIFIER)
    run = remove_intensity(directory.parent)
    expected = cilcore.load(directory).predict("known")
    for file in Path("known").rglob("*.png"):
        pixels = generate_pattern(file.parent.name, int(file.stem))
        save_image(file, np.dstack([pixels, pixels[..., 0]]))
    model = cilcore.load(directory)
    assert model.predict("known") == expected
    assert model.learn("known").already_learned == 24
    assert len(run.test_examples()) == 9


def test_legacy_box_applies_only_to_legacy_model(monkeypatch):
    scan = Folders.scan

    def set_boxes(**fields):
        def scan_with_boxes(self):
            catalog = scan(self)
            samples = [attrs.evolve(sample, **fields) for sample in catalog.samples]
            return attrs.evolve(catalog, samples=samples)

        monkeypatch.setattr(Folders, "scan", scan_with_boxes)

    set_boxes(box=Box(2, 2, 30, 30))
    directory = train_tiny_model("dilhyfs", stream__tasks=[3], **PIXEL_CLASSIFIER)
    set_boxes(box=Box(1, 1, 30, 30), legacy_box=Box(2, 2, 30, 30))
    assert cilcore.load(directory).learn("known", dry_run=True).already_learned == 0
    run = remove_intensity(directory.parent)
    assert cilcore.load(directory).learn("known").already_learned == 24
    assert len(run.test_examples()) == 9


def test_high_bit_depth_input_is_reported_and_accepts_range(cli):
    directory = train_tiny_model("dilhyfs", **PIXEL_CLASSIFIER)
    remove_intensity(directory.parent)
    save_image("deep.png", generate_pattern("b", 100)[..., 0].astype(np.uint16) * 16)
    assert "records no intensity scale" in cli("predict", directory, "deep.png").err
    model = cilcore.load(directory)
    assert model.intensity is None
    assert model.predict("deep.png", intensity_range=(0, 4095))[0].label == "b"
    with pytest.raises(InputError, match="unclear scale"):
        model.predict(generate_pattern("b", 100).astype(np.float32))


def test_legacy_scale_is_inferred_from_8_bit_exemplars():
    view = {"use": "square", "size": 32}
    directory = train_tiny_model("dilhyfs", view=view, buffer={"size": 24}, **PIXEL_CLASSIFIER)
    remove_intensity(directory.parent)
    model, pixels = cilcore.load(directory), generate_pattern("b", 100)
    (expected,), (actual,) = model.predict(pixels), model.predict(pixels.astype(np.uint16) * 16)
    assert (actual.label, actual.confidence) == ("b", pytest.approx(expected.confidence, abs=0.02))
    model.learn({"d": [generate_pattern("d", index) for index in range(3)]})
    assert json.loads((model.save() / "model.json").read_text())["intensity"] == {}


def test_dropped_transparency_is_reported(cli):
    directory = train_tiny_model("dilhyfs", **PIXEL_CLASSIFIER)
    remove_intensity(directory.parent)
    pixels = generate_pattern("b", 100)
    save_image("query/b/0.png", np.dstack([pixels, pixels[..., 0]]))
    for command in ("predict", "evaluate"):
        assert "transparency, which is dropped from b/0.png" in cli(command, directory, "query").err


def test_run_finds_test_examples_after_sample_list_changes():
    data = write_class_directories("data", dict.fromkeys("abc", 10))
    run = remove_intensity(
        run_tiny_recipe("dilhyfs", data, stream__tasks=[3], **PIXEL_CLASSIFIER).folder
    )
    first, *others = (row["id"] for row in read_predictions(run.folder))
    save_image(data / first, generate_pattern("z", 0))
    with pytest.raises(InputError, match="the data has changed"):
        run.test_examples()
    (data / first).unlink()
    write_class_directories("data", {"a": 2}, first=50)
    assert {example.id for example in run.test_examples()} == set(others)
    other = write_class_directories("other", dict.fromkeys("abc", 10), first=10)
    with pytest.raises(InputError, match="the data has changed"):
        run.test_examples(other)


def test_legacy_voc_model_and_run_recognize_their_samples(cli):
    def write_data(offset):
        objects = [
            ("a", 2 + offset, 2 + offset, 30, 30),
            ("b", 31 + offset, 10 + offset, 60, 45),
        ]
        for index in range(10):
            write_voc(f"voc/{index}.png", f"voc/{index}.xml", objects, (64, 48))

    write_data(offset=1)  # A legacy crop starts at (xmin, ymin), and not at (xmin - 1, ymin - 1).
    run = remove_intensity(run_tiny_recipe("aga", "voc", backbone={"use": "pixels"}).folder)
    (run.folder / "results.json").write_text(json.dumps(run.results))
    write_data(offset=0)
    model, expected = cilcore.load(run.folder / "model"), read_predictions(run.folder)
    assert {e.id for e in model.evaluate("voc").examples} == {row["id"] for row in expected}
    assert model.learn("voc").already_learned == 20 - len(expected)
    assert len(run.test_examples()) == len(expected) > 0
    assert "Saved in" in cli("report", run.folder).out

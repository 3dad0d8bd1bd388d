"""Tests the SAR readers, the simulated chips and the basic views."""

import hashlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import cilcore
from cilcore import Batch, Box, InputError
from cilcore.pictures import read_picture
from cilcore_sar.generated import GeneratedSar, Vehicle, apply_speckle, compute_reflectivity
from cilcore_sar.mstar import Mstar
from cilcore_sar.views import Chip, LeakyPaddedChip
from support import (
    PIXEL_CLASSIFIER,
    REAL_DATA,
    generate_noise,
    make_plan_for_data,
    needs_real_data,
    run_tiny_recipe,
    save_image,
    write_voc,
)

SETUP_2 = ["BTR70", "2S1", "BRDM2", "BMP2", "ZIL131", "T62", "D7", "BTR60", "T72", "ZSU234"]


def write_chip(path, pixels=None):
    save_image(path, generate_noise(path, 8, 8) if pixels is None else pixels)


def write_phoenix(path, magnitudes=None, native=b"", **fields):
    if magnitudes is None:
        magnitudes = np.random.default_rng(list(path.encode())).random((3, 5))
    data = np.stack([magnitudes, np.full_like(magnitudes, 6.0)]).astype(">f4").tobytes()
    fields = {
        "PhoenixHeaderLength": "00512",
        "native_header_length": len(native),
        "Chip_MD5_CheckSum": hashlib.md5(native + data).hexdigest(),
        "NumberOfColumns": magnitudes.shape[1],
        "NumberOfRows": magnitudes.shape[0],
        "TargetType": "t72_tank",
        "TargetSerNum": "132",
        "DesiredDepression": "17",
        **fields,
    }
    lines = "".join(f"{name}= {value}\n" for name, value in fields.items())
    header = f"\n[PhoenixHeaderVer01.04]\n{lines}[EndofPhoenixHeader]\n".encode().ljust(512)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(header + native + data)


def make_mstar_reader(path="data"):
    return Mstar(Mstar.Options(path=Path(path)))


def scan_labels_and_splits(source):
    return {sample.id: (sample.label, sample.side) for sample in source.scan().samples}


@pytest.mark.parametrize("native", [b"", b"\xff" * 37])
@pytest.mark.parametrize("name", ["HB03787.015", "chip.mag", "chip"])
def test_phoenix_magnitudes_ignore_suffix_and_native_header(name, native):
    magnitudes = np.arange(15).reshape(3, 5) / 8
    write_phoenix(f"data/{name}", magnitudes, native)
    assert scan_labels_and_splits(make_mstar_reader()) == {name: ("T72", "train")}
    assert make_mstar_reader().read(name).tolist() == [magnitudes.tolist()]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content[:-1], "truncated"),
        (lambda content: content[:100], "truncated"),
        (lambda content: content.replace(b"Rows= 3", b"Rows= x"), "NumberOfRows= 'x'"),
        (lambda content: content.replace(b"Rows= 3", b"Rows= 0"), "empty"),
        (lambda content: content[:-1] + b"!", "Chip_MD5_CheckSum"),
    ],
)
def test_corrupt_phoenix_error_names_file(corrupt, message):
    write_phoenix("data/a.000")
    Path("data/a.000").write_bytes(corrupt(Path("data/a.000").read_bytes()))
    with pytest.raises(InputError, match=rf"a\.000 .*{message}"):
        make_mstar_reader().read("a.000")


def test_phoenix_scan_keeps_standard_serials_and_angles():
    write_phoenix("data/x/train.015", np.ones((2, 2)))
    write_phoenix("data/y/again.015", np.ones((2, 2)))
    write_phoenix(
        "data/test.001", TargetType="brdm2_truck", TargetSerNum="E-71", DesiredDepression=15
    )
    write_phoenix("data/serial.016", TargetSerNum="812")
    write_phoenix("data/angle.015", DesiredDepression=30)
    write_phoenix("data/slicy.015", TargetType="slicey")
    write_chip("data/T72/preview.JPG")
    assert scan_labels_and_splits(make_mstar_reader()) == {
        "x/train.015": ("T72", "train"),
        "test.001": ("BRDM2", "test"),
    }
    assert len(notes := make_mstar_reader().scan().notes) == 5
    assert "previews beside Phoenix files: 1 (T72/preview.JPG)" in notes[0]


def test_mstar_accepts_class_name_variants():
    expected = {
        "train/BRDM_2/a.png": ("BRDM2", "train"),
        "TEST/BTR-60/a.png": ("BTR60", "test"),
        "17_DEG/COL2/SCENE1/ZSU_23_4/a.png": ("ZSU234", "train"),
        "TARGETS/TEST/15_DEG/bmp2/SN_9563/a.png": ("BMP2", "test"),
        "train/2s1_gun/a.png": ("2S1", "train"),
        "train/Own truck/a.png": ("Own truck", "train"),
    }
    excluded = [
        "train/BMP2/SN_9566/a.png",
        "30_DEG/2S1/a.png",
        "test/T72/A04/a.png",
        "train/SLICY/a.png",
    ]
    for name in [*expected, *excluded]:
        write_chip(f"data/{name}")
    assert Mstar.recognises(Path("data"))
    assert scan_labels_and_splits(make_mstar_reader()) == expected


@pytest.fixture
def class_sized_noise_directory():
    generator = np.random.default_rng(0)
    for name, size in {"BTR70": 128, "2S1": 158, "D7": 177, "ZIL131": 192}.items():
        for split, count in (("train", 30), ("test", 30)):
            for index in range(count):
                pixels = generator.integers(0, 256, (size, size), dtype=np.uint8)
                write_chip(f"noise/{split}/{name}/{index}.png", pixels)
    return "noise"


def test_chip_size_leaks_label_only_with_padding(class_sized_noise_directory):
    settings = {
        "backbone": {"use": "pixels", "side": 16},
        "classifier.projection": 300,
        "train.epochs": 0,
    }

    def measure_accuracy(recipe):
        overrides = {**settings, "stream.class_order": [], "stream.tasks": [4]}
        return cilcore.run(recipe, data=class_sized_noise_directory, overrides=overrides).metrics[
            "acc"
        ]

    assert measure_accuracy("papers/dilhyfs-padding-leak") == 100
    assert measure_accuracy("papers/dilhyfs-setup2") < 40


@pytest.mark.parametrize("method", ["aga", "dilhyfs"])
def test_mstar_window_applies_to_every_recipe(method):
    for name, size in {"BTR70": 128, "ZIL131": 192}.items():
        pixels = np.pad(np.full((88, 88), 255, np.uint8), (size - 88) // 2)
        write_chip(f"data/{name}/0.png", pixels)
    run = run_tiny_recipe(method, "data", backbone={"use": "pixels"}, buffer={"size": 2})
    for example in cilcore.load(run.folder / "model").learner.memory:
        assert example.image.min().item() == pytest.approx(example.image.max().item(), abs=1e-5)
        assert example.image.min() > 0


def test_chip_view_resizes_without_padding():
    view, gray = Chip(Chip.Options(size=8, power=0.5)), torch.full((3, 5, 7), 0.25)
    torch.testing.assert_close(view.prepare(gray, None), torch.full((1, 8, 8), 0.5))
    image = torch.rand(1, 20, 20)
    torch.testing.assert_close(view.prepare(image, Box(4, 17, 12, 19)), image[:, 12:, 4:12].sqrt())


def test_leaky_view_pads_but_trains_on_center_crop():
    view = LeakyPaddedChip(LeakyPaddedChip.Options(size=32, training_crop=8))
    padded = view.prepare(torch.ones(3, 12, 13), None)
    assert padded.sum() == 3 * 12 * 13
    torch.testing.assert_close(
        view.augment(Batch(padded[None], None, None)).images, torch.ones(1, 3, 32, 32)
    )


def test_scatterer_rotation_and_rayleigh_speckle():
    vehicle = Vehicle(np.array([20.0, 5.0]), np.array([[15.5, 0.5]]), np.ones(1), np.zeros(1))
    peaks = [
        divmod(compute_reflectivity(vehicle, aspect)[1].argmax(), 96) for aspect in (0, np.pi / 2)
    ]
    assert peaks == [(48, 63), (63, 47)]
    clutter = apply_speckle((np.ones((96, 96)), np.zeros((96, 96))), np.random.default_rng(0))
    assert clutter.std() / clutter.mean() == pytest.approx(np.sqrt(4 / np.pi - 1), abs=0.02)
    source = GeneratedSar(GeneratedSar.Options())
    assert torch.equal(source.read("vehicle-c/000001"), source.read("vehicle-c/000001"))


def test_opensarship_groups_polarizations():
    for label in ("Cargo", "Search and Rescue vessel"):
        for position in range(5):
            for polarization in ("vv", "vh"):
                name = f"Visual_{label}_x{position}_y{len(label)}_{polarization}.tif"
                write_chip(f"data/scene/Patch_Uint8/{name}")
                write_chip(f"data/scene/Patch_RGB/{name}")
    plan = make_plan_for_data("data", "sai-mstar")
    assert plan.classes == ["Cargo", "Search and Rescue vessel"]
    train, test = (Counter(s.id[:-7] for s in samples) for samples in (plan.train, plan.test))
    assert (len(train), len(test), {*train.values(), *test.values()}) == (8, 2, {2})


def test_sar_acd_groups_duplicates_across_labels():
    for index in range(10):
        chip = np.random.default_rng(index).integers(0, 256, (40, 50), dtype=np.uint8)
        copies = {"A220/a": chip, "A220/b": np.rot90(chip), "A320321/c": chip.T[::-1, ::-1]}
        for name, copy in copies.items():
            write_chip(f"data/{name}{index}.jpg", np.ascontiguousarray(copy))
    plan = make_plan_for_data("data")
    assert plan.classes == ["A220", "A320/321"]
    assert sorted(Counter(Path(sample.id).stem[1] for sample in plan.test).values()) == [3, 3]


def test_sar_aircraft_uses_image_sets_split():
    for index in range(4):
        objects = [(label, 1, 1, 9, 9) for label in ("A320/321", "other", "A220")]
        write_voc(f"data/JPEGImages/{index:07}.jpg", f"data/Annotations/{index:07}.xml", objects)
    Path("data/ImageSets/Main").mkdir(parents=True)
    Path("data/ImageSets/Main/test.txt").write_bytes(b"\xef\xbb\xbf0000001\r\n0000003.jpg \r\n")
    Path("data/ImageSets/Main/val.txt").write_text("0000002")
    plan = make_plan_for_data("data", "dilhyfs")
    assert plan.recipe.sources[""].data.name == "sar-aircraft"
    assert plan.classes == ["A220", "A320/321", "other"]
    assert {Path(sample.picture).stem for sample in plan.test} == {"0000001", "0000003"}


def test_phoenix_and_8_bit_intensity_mismatch_is_rejected():
    for target_type, label, serial in [("t72_tank", "T72", "132"), ("t62_tank", "T62", "A51")]:
        for index in range(4):
            write_phoenix(f"phoenix/{label}.00{index}", TargetType=target_type, TargetSerNum=serial)
            write_chip(f"jpeg/{label}/{index}.jpg")
    for own, other, name in [("phoenix", "jpeg", "T62/0.jpg"), ("jpeg", "phoenix", "T62.000")]:
        run = run_tiny_recipe(
            "dilhyfs", own, data__test=False, stream__tasks=[2], **PIXEL_CLASSIFIER
        )
        model = cilcore.load(run.folder / "model")
        assert len(model.predict(own)) == 8
        for method in (model.predict, model.evaluate, model.learn):
            with pytest.raises(InputError, match=f"{name}.*another intensity scale"):
                method(other)


@needs_real_data("mstar")
@pytest.mark.parametrize("recipe", ["dilhyfs", "sai-mstar"])
def test_real_mstar_defaults_to_setup_2(recipe):
    plan = make_plan_for_data(REAL_DATA / "mstar", recipe)
    assert plan.classes == SETUP_2
    assert [len(task.items) for task in plan.tasks] == [1063, *[5] * 6]
    assert len(plan.test) == 2425


@needs_real_data("mstar-raw")
@needs_real_data("mstar")
def test_real_phoenix_files_match_jpeg_copies():
    source = make_mstar_reader(REAL_DATA / "mstar-raw")
    samples = source.scan().samples
    assert [sample.id for sample in samples] == ["BMP2_HB03787.000", "BTR70_HB03787.004"]
    for sample in samples:
        copy = read_picture(REAL_DATA / "mstar/train" / sample.label / "hb03787.jpeg")
        assert np.corrcoef(source.read(sample.picture).flatten(), copy.flatten())[0, 1] > 0.9


@needs_real_data("opensarship")
def test_real_opensarship_has_351_ships():
    source = cilcore.load_recipe("dilhyfs", data=REAL_DATA / "opensarship").sources[""].data.build()
    assert len({sample.group for sample in source.scan().samples}) == 351


def test_split_words_inside_other_names_are_not_splits():
    expected = {
        "latest/mstar_train/T72/a.png": ("T72", "train"),
        "latest/mstar_train/Valiant/a.png": ("Valiant", "train"),
        "latest/mstar_train/test rig/a.png": ("test rig", "train"),
        "latest/mstar_test/Strainer/a.png": ("Strainer", "test"),
        "latest/constrained/T72/a.png": ("T72", None),
    }
    for name in [*expected, "latest/mstar_test/stray.png"]:
        write_chip(f"data/{name}")
    assert scan_labels_and_splits(make_mstar_reader()) == expected

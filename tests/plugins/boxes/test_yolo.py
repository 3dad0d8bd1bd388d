"""Tests YOLO data.yaml files and label rows."""

import shutil
from pathlib import Path

import pytest

from cilcore import InputError
from cilcore_boxes.yolo import Yolo
from support import generate_noise, save_image, scan_data

BOX_ROW = "0 0.7 0.7 0.2 0.4"
BOX = (12, 10, 16, 18)


def write_text(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def write_samples(*paths, row=BOX_ROW):
    for path in paths:
        save_image(f"{path}.png", generate_noise(path, 20, 20))
        write_text(f"{path.replace('images', 'labels')}.txt", row)


def read_splits(data):
    return {sample.picture: sample.side for sample in scan_data(data, copies="off").samples}


@pytest.mark.parametrize(
    ("file", "path"),
    [
        ("config/pets.yaml", "{cwd}/datasets/pets"),
        ("config/pets.yaml", "../datasets/pets"),
        ("config/pets.yaml", "..\\Datasets\\pets"),
        ("config/pets.yaml", "D:\\project\\datasets\\pets"),
        ("pets.yaml", "pets"),
        ("datasets/pets/data.yaml", "/content/elsewhere"),
        ("datasets/pets/data.yaml", "../datasets/pets"),
    ],
)
def test_path_key_locates_data(file, path):
    write_samples(*(f"datasets/pets/images/{name}/1" for name in "abc"))
    path = path.format(cwd=Path.cwd())
    write_text(file, f"path: {path}\ntrain: images/a\nval: images\\b\nnames: [x]")
    splits = {name.removeprefix("datasets/pets/"): s for name, s in read_splits(file).items()}
    assert splits == {"images/a/1.png": "train", "images/b/1.png": "val"}


@pytest.mark.parametrize("data", ["data", "data/data.yaml"])
@pytest.mark.parametrize(
    "locations",
    [
        "train: [../a/images, ../b/images]\nval: ../c/images\ntest: ../test/images",
        "train: [a, b]\nvalidation: /content/drive/c/images\ntest: null",
        "Train: lists/first.txt\nValidation: [lists/second.txt]",
    ],
)
def test_only_listed_locations_are_read(data, locations):
    write_samples(*(f"data/{name}/images/1" for name in ("a", "b", "c", "old/a")))
    write_text("data/lists/first.txt", "./a/images/1.png\n\nb\\images\\1.png\n")
    write_text("data/lists/second.txt", "C:\\data\\c\\images\\1.png")
    write_text("data/data.yaml", f"{locations}\nnames: [x]")
    expected = {"a/images/1.png": "train", "b/images/1.png": "train", "c/images/1.png": "val"}
    assert read_splits(data) == expected
    notes = scan_data(data, copies="off").catalog.notes
    assert "images left out, as data.yaml does not list them: 1 (old/a/images/1.png)" in notes


def test_locations_may_span_directory_trees():
    write_samples("first/images/1", "second/images/1", "third/images/1")
    write_text("list/val.txt", str(Path("second/images/1.png").absolute()))
    write_text("project/data.yaml", "train: ../first/images\nval: ../list/val.txt\nnames: [x]")
    expected = {"first/images/1.png": "train", "second/images/1.png": "val"}
    assert read_splits("project/data.yaml") == expected


def test_cvat_exports_combine_under_one_directory():
    for directory, subset in (("first", "Train"), ("second", "Validation")):
        write_samples(f"data/{directory}/images/{subset}/1")
        write_text(f"data/{directory}/{subset}.txt", f"data/images/{subset}/1.png")
        write_text(f"data/{directory}/data.yaml", f"{subset}: {subset}.txt\npath: .\nnames: [x]")
    assert list(read_splits("data").values()) == ["train", "val"]


def test_copied_directory_overrides_path_key():
    write_samples("original/images/train/1")
    write_text("original/data.yaml", f"path: {Path.cwd()}/original\ntrain: images/train\nnc: 1")
    shutil.copytree("original", "copy")
    write_samples("copy/images/train/2")
    assert len(read_splits("copy")) == 2


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("data/data.yaml", "train: images/train\nval: images/valid"),
        ("config/data.yaml", "path: /absent\nval: images/valid"),
    ],
)
def test_missing_location_is_rejected(file, text):
    write_samples("data/images/train/1", "data/images/val/2")
    write_text(file, f"{text}\nnames: [x]")
    with pytest.raises(InputError, match="`val: images/valid` does not exist"):
        read_splits(file)


def test_detector_output_is_excluded_without_config():
    write_samples("data/images/1")
    for stem in "12":
        save_image(f"data/runs/detect/predict2/{stem}.png", generate_noise(stem, 20, 20))
        write_text(f"data/runs/detect/predict2/labels/{stem}.txt", "1 0.5 0.5 0.5 0.5")
    assert read_splits("data") == {"images/1.png": None}


def test_every_text_file_is_counted():
    write_samples("data/images/1")
    write_samples("data/images/background", row="")
    write_text("data/labels/deleted.txt", BOX_ROW)
    write_text("data/README.txt", "A data set")
    assert sorted(scan_data("data").catalog.notes) == [
        "annotations left out, as they have no image: 1 (labels/deleted.txt)",
        "images whose annotation has no object: 1 (images/background.png)",
        "text files left out, as they are not labels: 1 (README.txt)",
    ]


@pytest.mark.parametrize("file", ["data/data.yaml", "config/pose.yaml"])
@pytest.mark.parametrize(
    ("shape", "row", "legacy_box"),
    [
        ("[2, 2]", f"{BOX_ROW} 0.65 0.6 0.75 0.8", (4, 8, 15, 16)),
        ("[1, 3]", f"{BOX_ROW} 0.65 0.6 2", None),
        ("[2, 3]", f"{BOX_ROW} 0.65 0.6 2 0 0 0", (0, 0, 20, 14)),
        (None, f"{BOX_ROW} 0.65 0.6 2 0 0 0", (0, 0, 20, 14)),
        (None, "0 0.7 0.5 0.8 0.7 0.7 0.9 0.6 0.7", None),
    ],
    ids=["xy", "one keypoint", "visibility", "unstated visibility", "oriented box"],
)
def test_pose_and_polygon_rows_give_their_box(file, shape, row, legacy_box):
    write_samples("data/images/train/1", row=row)
    keypoints = f"kpt_shape: {shape}" if shape else ""
    write_text(file, f"path: ../data\ntrain: images/train\nnames: [x]\n{keypoints}")
    for data in (file, "data"):
        (sample,) = scan_data(data, copies="off").samples
        assert (sample.box, sample.legacy_box) == (BOX, legacy_box)
    assert Yolo.read_one(Path("data/images/train/1.png")).boxes == {0: BOX}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("", r"look like boxes with keypoints.*kpt_shape: \[2, 2\]"),
        ("kpt_shape: [5, 3]", "kpt_shape requires 19 values after the class, got 8"),
        ("kpt_shape: [2, 4]", "kpt_shape must be"),
    ],
)
def test_wrong_keypoint_shape_is_rejected(config, message):
    write_samples(*(f"data/images/{n}" for n in range(10)), row=f"{BOX_ROW} 0.65 0.6 0.75 0.8")
    write_text("data/data.yaml", f"names: [x]\n{config}")
    with pytest.raises(InputError, match=message):
        read_splits("data")

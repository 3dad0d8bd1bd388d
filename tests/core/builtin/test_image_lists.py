"""Tests the lists, metadata files and directory names that define labels, splits and groups."""

import json
import os
import unicodedata
from pathlib import Path

import pytest
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

import cilcore
from cilcore import InputError
from cilcore.layouts import PictureIndex, side_of
from cilcore.recipe.loader import load_data
from support import generate_noise, save_image, write_class_directories


def write_data(images, files=()):
    for name in images:
        save_image(f"data/{name}", generate_noise(name, 4, 4))
    for name, text in dict(files).items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text(text, encoding="utf-8")


def scan_catalog(data="data"):
    return load_data(data, cilcore.Registry()).build().scan()


def get_labels(catalog):
    return {s.id: f"{s.label} {s.side or ''}".strip() for s in catalog.samples}


def make_label_studio_task(image, *choices):
    result = {"type": "choices", "from_name": "kind", "value": {"choices": choices}}
    return {"id": 1, "data": {"image": image}, "annotations": [{"result": [result]}]}


SHARDS = {
    "batch1/a 1.png": "big cat train",
    "batch2/2.png": "dog train",
    "batch1/3.png": "dog test",
}
SPLIT = {"train/1.png": "cat train", "train/2.png": "dog train", "test/1.png": "dog test"}
FLAT = {"1.png": "cat", "2.png": "dog", "a b.png": "dog"}
CLASSES = {"cat/1.png": "cat train", "dog/1.png": "dog train", "dog/2.png": "dog test"}
LIST_TEMPLATES = {
    "train.txt": "batch1/a 1.png {0}\nbatch2/2.png {1}",
    "test.txt": "batch1/3.png {1}",
}


def make_text_lists(cat, dog):
    return {name: text.format(cat, dog) for name, text in LIST_TEMPLATES.items()}


LAYOUTS = {
    "text": (SHARDS, make_text_lists("big cat", "dog")),
    "text, zero-based": (SHARDS, {**make_text_lists(0, 1), "classes.txt": "big cat\ndog\n"}),
    "text, one-based": (SHARDS, {**make_text_lists(1, 2), "labels.txt": "big cat\ndog\n"}),
    "text, numbered names": (SHARDS, {**make_text_lists(2, 3), "labels.txt": "3 dog\n2 big cat"}),
    "text, JSON names": (
        SHARDS,
        {**make_text_lists(7, 9), "id2label.json": '{"7":"big cat","9":"dog"}'},
    ),
    "text, label first": (
        SHARDS,
        {
            "meta/train.txt": "big cat\tbatch1\\a 1.png\ndog\tbatch2/2.png",
            "meta/test.txt": "dog 3.png",
        },
    ),
    "text, split last": (
        SHARDS,
        {"all.txt": "# v1\nbatch1/a 1.png big cat train\nbatch2/2.png dog train\n3.png dog test"},
    ),
    "text, directory names": (
        CLASSES,
        {"train_list.txt": "cat/1.png 0\ndog/1.png 1", "test_list.txt": "dog/2.png 1"},
    ),
    "text, qualified split name": (
        CLASSES,
        {"train.txt": "cat/1.png cat\ndog/1.png dog", "test_hard.txt": "dog/2.png dog"},
    ),
    "qualified split directory": (
        {"train/a/1.png": "a train", "train/b/1.png": "b train", "test_hard/a/1.png": "a test"},
        {},
    ),
    "text, CSV names": (
        SHARDS,
        {**make_text_lists(0, 1), "classes.csv": 'id,name,count\n0,"big cat",1\n1,dog,2'},
    ),
    "directory column": (
        {"x/1.png": "cat", "y/1.png": "dog"},
        {"a.csv": "folder,file,label\nx,1.png,cat\ny,1.png,dog"},
    ),
    "binary attributes": (
        {"cat/1.png": "cat", "dog/1.png": "dog"},
        {"info.csv": "file,blurry,dark\ncat/1.png,1,1\ndog/1.png,0,0"},
    ),
    "groups of absent images": (
        {"cat/1.png": "cat", "dog/1.png": "dog"},
        {"groups.csv": "path,group\ncat/1.png,x\ncat/9.png,x"},
    ),
    "text, split only": (CLASSES, {"meta/train.txt": "cat/1\ndog/1", "meta/test.txt": "dog/2"}),
    "headerless CSV": (FLAT, {"labels.csv": "1.png,cat\n2.png,dog\na b.png,dog"}),
    "JSON object": (FLAT, {"labels.json": json.dumps(FLAT)}),
    "Hugging Face": (
        SPLIT,
        {
            "train/metadata.jsonl": '{"file_name":"1.png","label":"cat"}\n'
            '{"file_name":"2.png","label":"dog"}\n',
            "test/metadata.csv": "file_name,label\n1.png,dog",
        },
    ),
    "Hugging Face captions": (
        {"cat/1.png": "cat", "dog/1.png": "dog"},
        {"metadata.csv": "file_name,text\ncat/1.png,a pet\ndog/1.png,a pet"},
    ),
    "Roboflow": (
        {**SPLIT, "train/3.png": None, "train/4.png": None},
        {
            "train/_classes.csv": "filename, cat, dog, Unlabeled\n1.png, 1, 0, 0\n2.png, 0, 1, 0\n"
            "3.png, 0, 0, 1\n4.png, 1, 1, 0",
            "test/_classes.csv": "filename, dog\n1.png, 1",
        },
    ),
    "one-hot": (
        {"1.png": "A+", "2.png": "A-"},
        {"truth.csv": "image,A+,A-\n1,1.0,0.0\n2,0.0,1.0"},
    ),
    "Label Studio CSV": (
        FLAT,
        {
            "project-1.csv": "annotation_id,annotator,choice,id,image,lead_time\n"
            "1,1,cat,2,/data/upload/3/0a1b2c3d-1.png,2.5\n"
            "2,1,dog,1,/data/upload/3/ffffffff-2.png,1\n"
            "3,1,dog,3,/data/local-files/?d=data/a%20b.png,1"
        },
    ),
    "Label Studio JSON": (
        FLAT,
        {
            "export.json": json.dumps(
                [make_label_studio_task(f"s3://b/{k}", v) for k, v in FLAT.items()]
            )
        },
    ),
    "CUB": (
        {f"images/{name}": label for name, label in CLASSES.items()},
        {
            "images.txt": "1 cat/1.png\n2 dog/1.png\n3 dog/2.png",
            "train_test_split.txt": "3 0\n1 1\n2 1",
            "image_class_labels.txt": "1 1\n2 2\n3 2",
            "classes.txt": "1 cat\n2 dog",
            "bounding_boxes.txt": "1 0 0 4 4\n2 0 0 4 4",
            "parts/parts.txt": "1 back\n2 beak\n3 belly",
        },
    ),
    "Tiny ImageNet": (
        {
            "train/n1/images/a.png": "n1 train",
            "train/n2/images/b.png": "n2 train",
            "val/images/c.png": "n2 val",
            "test/images/d.png": None,
        },
        {
            "val/val_annotations.txt": "c.png\tn2\t0\t0\t3\t3",
            "train/n1/n1_boxes.txt": "a.png\t0\t0\t3\t3",
        },
    ),
    "phase column": (
        CLASSES,
        {"info.csv": "file,phase\ncat/1.png,train\ndog/1.png,Training\ndog/2.png,test"},
    ),
    "boolean split column": (
        CLASSES,
        {"a.csv": "path,label,is_test\n1.png,cat,False\n1.png,dog,False\n2.png,dog,True"},
    ),
    "class named test": (
        {"test/1.png": "test", "control/1.png": "control", "test track/1.png": "control"},
        {"a.csv": "path,label\ntest/1.png,test\ncontrol/1.png,control\ntest track/1.png,control"},
    ),
    "class id table": (
        {"cat/1.png": "cat", "dog/2.png": "dog"},
        {"labels.csv": "id,label\n1,dog\n2,cat", "log.csv": "epoch,loss\n1,0.5\n2,0.4"},
    ),
    "class named train": (
        {f"{c}/{view}/1.png": c for c in ("bus", "train") for view in ("front", "rear")},
        {},
    ),
    "split words in class names": (
        {f"{c}/{n}/1.png": c for c in ("train station", "crash_test", "test_tube") for n in "ab"},
        {},
    ),
    "split words in site names": ({"a/test track/1.png": "a", "b/crash_test/1.png": "b"}, {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_gives_stated_labels_and_splits(layout):
    expected, files = LAYOUTS[layout]
    write_data(expected, files)
    catalog = scan_catalog()
    assert get_labels(catalog) == {name: label for name, label in expected.items() if label}
    assert not catalog.unreadable


INVALID_LAYOUTS = {
    "anomaly detection": (["x/train/good/1.png", "x/test/good/1.png", "x/test/cut/1.png"], {}),
    "classes could be": ([f"{s}/train/{c}/1.png" for s in ("x", "y") for c in "ab"], {}),
    "training split, or a class": (["train/a/1.png", "train/b/1.png", "x/1.png"], {}),
    "'images' is not a class": (["images/1.png", "figures/2.png"], {}),
    "multi-label": (["1.png"], {"_classes.csv": "filename,a,b\n1.png,1,1"}),
    "line 4: the one-hot column a": (
        FLAT,
        {"_classes.csv": "filename,a,b\n1.png,1,0\n2.png,0,1\na b.png,n/a,0"},
    ),
    "from 0 or from 1": (["1.png"], {"train.txt": "1.png 1", "classes.txt": "a\nb\nc"}),
    "no name for the labels 5": (["1.png"], {"train.txt": "1.png 5", "classes.txt": "a\nb"}),
    "several values": (SHARDS, {"train.txt": "batch2/2.png 1 0 1"}),
    "image 'x/9.png' does not exist": (SHARDS, {"train.txt": "x/9.png cat"}),
    "metadata.parquet": (SHARDS, {"metadata.parquet": ""}),
    "kind, view": (SHARDS, {"metadata.csv": "file_name,kind,view\nbatch2/2.png,a,b"}),
    "line 2 as JSON": (SHARDS, {"metadata.jsonl": '{"file_name": "3.png"}\n{"file'}),
    "different directories": (["1.png"], {"a.csv": "path,label\nx/1.png,a\ny/1.png,a"}),
    "also listed for training": (
        CLASSES,
        {
            "train1.txt": "cat/1\ndog/1",
            "test1.txt": "dog/2",
            "train2.txt": "dog/2",
            "test2.txt": "dog/1",
        },
    ),
}


@pytest.mark.parametrize("cause", INVALID_LAYOUTS)
def test_invalid_layout_is_rejected_with_cause(cause):
    write_data(*INVALID_LAYOUTS[cause])
    with pytest.raises(InputError, match=cause):
        scan_catalog()


@pytest.mark.parametrize(
    ("name", "split"),
    [
        *(
            (name, "train")
            for name in ("TrainImages", "instances_train2017", "train_val", "trainset")
        ),
        *((name, "test") for name in ("Test Set", "seg_test", "test-dev2017", "test_01")),
        *((name, None) for name in ("test tube", "test_track", "bullet train", "latest")),
    ],
)
def test_side_of_parses_split_name(name, split):
    assert side_of(name) == split


@pytest.mark.parametrize(
    ("path", "list_directory", "expected"),
    [
        ("north/images/2.png", "", []),
        ("C:\\old\\north\\images\\2.png", "", []),
        ("east/images/2.png", "", []),
        ("images/2.png", "north", []),
        ("2.png", "north/images", []),
        ("north/cover.png", "", []),
        ("cover.png", "north/images", []),
        ("C:\\old\\SOUTH\\images\\2.PNG", "", ["south/images/2.png"]),
        ("images/2", "", ["south/images/2.png"]),
        ("images/1.png", "", ["north/images/1.png", "south/images/1.png"]),
        (unicodedata.normalize("NFD", "été/é.png"), "", ["été/é.png"]),
    ],
)
def test_path_never_resolves_to_another_directory(path, list_directory, expected):
    images = [
        "north/images/1.png",
        "south/images/1.png",
        "south/images/2.png",
        "cover.png",
        "été/é.png",
    ]
    assert PictureIndex(Path("data"), images).find(path, Path("data", list_directory)) == expected


def test_missing_training_image_does_not_resolve_to_test_split():
    images = ["train/1.png", "train/2.png", "test/3.png", "test/4.png"]
    write_data(images, {"train.csv": "id,label\n1,a\n2,b\n3,a"})
    assert list(scan_catalog().unreadable) == ["train.csv, line 4"]


def test_group_columns_are_joined_and_other_columns_reported():
    rows = ["p1,l1", "p1,l2", "p2,l2", "p3,", "unknown,", "unknown,"]
    lines = [f"{n}.png,a,{row},40" for n, row in enumerate(rows)]
    text = "\n".join(["path,label,Patient ID,lesion_id,age", *lines])
    write_data([f"{n}.png" for n in range(6)], {"a.csv": text})
    catalog = scan_catalog()
    assert [s.group for s in catalog.samples] == [*["0.png"] * 3, "3.png", None, None]
    assert "read the column Patient ID as the group" in catalog.notes
    assert catalog.notes[-1].endswith("1 (age)")


def test_non_image_files_are_counted():
    write_data(["a/1.png", "b/1.png"], {"a/1.dcm": "", "a/2.dcm": "", "notes.txt": "hello"})
    (note,) = scan_catalog().notes
    assert note.endswith("(.dcm, .txt): 3 (notes.txt, a/1.dcm, a/2.dcm)")


def test_non_utf8_directory_is_named(cli):
    write_class_directories("data", {"a": 1})
    try:
        save_image(os.fsdecode(b"data/caf\xe9/1.png"), generate_noise(0, 4, 4))
    except (OSError, UnicodeError):
        pytest.skip("this file system requires Unicode names")
    assert "caf\\xe9/1.png" in cli("init", "data", status=2).err


def test_nested_torch_datasets_keep_class_names():
    first, second = (
        ImageFolder(write_class_directories(n, dict.fromkeys(n, 1))) for n in ("ab", "cd")
    )
    dataset = Subset(first + Subset(second, [1, 0]), [3, 0, -2])
    assert [sample.label for sample in scan_catalog(dataset).samples] == ["c", "a", "d"]

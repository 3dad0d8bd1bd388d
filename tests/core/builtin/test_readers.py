"""Tests the readers of class directories, CSV lists and torch Datasets on common layouts."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset
from torchvision import datasets, transforms

import cilcore
from cilcore import InputError
from support import (
    PIXEL_CLASSIFIER,
    generate_noise,
    generate_pattern,
    make_plan_for_data,
    read_predictions,
    run_tiny_recipe,
    save_image,
    scan_data,
    write_class_directories,
)


def write_images(*names):
    for name in names:
        save_image(f"data/{name}", generate_noise(name, 8, 8))


def read_labels(data="data", **options):
    return {s.id: f"{s.label} {s.side or ''}".strip() for s in scan_data(data, **options).samples}


LAYOUTS = {
    "wrapped": {"pets/all/cat/1.png": "cat", "pets/all/dog/1.png": "dog", "cover.png": None},
    "nested": {"cat/images/1.png": "cat", "dog/day 1/am/1.png": "dog"},
    "repeated split directories": {
        "seg_train/seg_train/sea/1.png": "sea train",
        "seg_train/seg_train/ice/1.png": "ice train",
        "seg_test/seg_test/sea/1.png": "sea test",
        "seg_test/seg_test/ice/1.png": "ice test",
        "seg_pred/seg_pred/1.png": None,
    },
    "splits inside classes": {
        "cat/Training/1.png": "cat train",
        "cat/Testing/1.png": "cat test",
        "dog/train/1.png": "dog train",
    },
    "one class, two splits": {"fox/train/1.png": "fox train", "fox/test/1.png": "fox test"},
    "one class, one split": {"test/fox/1.png": "fox test"},
    "one class per split": {
        "train/cat/1.png": "cat train",
        "test/cat/day/1.png": "cat test",
        "test/cat/night/1.png": "cat test",
    },
    "unlabeled test": {
        "train/cat/1.png": "cat train",
        "valid/cat/1.png": "cat val",
        "test/images/1.png": None,
        "test/2.png": None,
    },
    "class named train": {"train/images/1.png": "train", "car/images/1.png": "car"},
    "companions": {
        "benign/b (1).png": "benign",
        "benign/b (1)_mask.png": None,
        "benign/b (1)_mask_1.png": None,
        "benign/thumbnails/b (1).jpg": None,
        "benign/._b (1).png": None,
        "normal/images/n.jpg": "normal",
        "normal/Masks/n.png": None,
        "normal/@eaDir/n.jpg/SYNOPHOTO_THUMB_M.jpg": None,
    },
    "sibling mask directory": {"images/a/1.png": "a", "images/b/1.png": "b", "masks/a/1.png": None},
    "class named mask": {"mask/1.png": "mask", "mask/2_mask.png": "mask", "bare/1.png": "bare"},
    "case variants": {"train/Big Cat/1.png": "Big Cat train", "test/big_cat/1.png": "Big Cat test"},
    "Unicode variants": {
        "train/Cafe\u0301/1.png": "Café train",
        "test/Café\u00a0/1.png": "Café test",
    },
    "letters": {"A/1.png": "A", "a_/1.png": "a_", "b/1.png": "b"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_class_directories_give_labels_and_splits(layout):
    write_images(*LAYOUTS[layout])
    assert read_labels() == {name: label for name, label in LAYOUTS[layout].items() if label}
    assert bool(scan_data("data").catalog.notes) == (None in LAYOUTS[layout].values())


def test_same_stem_file_is_skipped_only_if_mask():
    write_images("a/1.jpg", "a/2.jpg", "a/2.png")
    save_image("data/a/1.png", 255 * np.eye(8, dtype=np.uint8))
    assert list(read_labels()) == ["a/1.jpg", "a/2.jpg", "a/2.png"]


def test_captions_and_sidecars_are_ignored():
    write_images("a/1.png", "b/2.png")
    Path("data/a/1.txt").write_text("a photograph of 2 cats")
    Path("data/b/2.xml").write_text("<xmpmeta/>")
    assert read_labels() == {"a/1.png": "a", "b/2.png": "b"}


def test_flat_split_directories_are_not_classes():
    write_images("train/1.png", "test/1.png")
    with pytest.raises(InputError, match="no labelled sample"):
        read_labels()


def test_validation_split_is_only_a_test_fallback():
    for first, split in enumerate(("train", "val")):
        write_class_directories(f"data/{split}", {"a": 1, "b": 1}, first)
    assert [sample.id for sample in make_plan_for_data("data").test] == [
        "val/a/1.png",
        "val/b/1.png",
    ]
    write_class_directories("data/test", {"a": 1}, 2)
    plan = make_plan_for_data("data")
    assert (len(plan.train), [sample.id for sample in plan.test]) == (2, ["test/a/2.png"])


EXPECTED_LABELS = {"img/1.png": "A320/321 train", "img/2.png": "b train", "img/3.png": "b test"}


@pytest.mark.parametrize(
    "text",
    [
        "path,label,split\nimg/1.png,A320/321,train\nimg/2.png,b,train\nimg/3.png,b,test\n",
        "\ufeffMy list\r\n\r\nFile Name ; CLASS;Set\r\n img\\1.PNG ; A320/321 ;Train\r\n;;\r\n"
        "./img/2.png;b;training\r\nimg/3.png;b;TEST\r\n",
        'id\tspecies\tsplit\tnote\n1\tA320/321\ttrain\n2\tb\ttrain\n3\tb\ttest\t"a\nb"\n3\tb\ttest',
        "image,label,split\nC:\\old\\img\\1.png,A320/321,train\n/old/img/2.png,b,train\n3.png,b,test"
        "\n4.png,,test",
    ],
)
@pytest.mark.parametrize("data_path", ["data", "data/list.csv"])
def test_csv_dialects_are_parsed(text, data_path):
    write_images(*EXPECTED_LABELS, "img/4.png")
    Path("data/list.csv").write_bytes(text.encode())
    assert read_labels(data_path) == EXPECTED_LABELS


def test_list_names_set_splits_and_result_files_are_ignored():
    write_images("train/1.png", "train/2.png", "test/1.png")
    Path("data/train.csv").write_text("id,diagnosis\n1,a\n2,b")
    Path("data/test.csv").write_text("id,diagnosis\n1,b")
    Path("data/sample_submission.csv").write_text("id,label\n1,a")
    Path("data/predictions.csv").write_text("id,label,prediction\ntest/1.png,a,a")
    assert read_labels() == {
        "test/1.png": "b test",
        "train/1.png": "a train",
        "train/2.png": "b train",
    }


def test_list_groups_images_outside_its_directory():
    write_images("1.png", "2.png", "3.png")
    Path("lists").mkdir()
    rows = "".join(f"../data/{n}.png,a,{group}\n" for n, group in enumerate("xyx", 1))
    Path("lists/all.csv").write_text(f"path,label,group\n{rows}")
    groups = [sample.group for sample in scan_data("lists/all.csv").samples]
    assert groups == ["../data/1.png", "../data/2.png", "../data/1.png"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n1.png,a\n1.png,b", "line 3: 1.png is listed as 'a' and 'b'"),
        ("path,label\n1.png,a\n9.png,b", "line 3: image '9.png' does not exist"),
        ("path,label,split\n1.png,a,holdout", "line 2: the split must be"),
        ("path,class,category\n1.png,a,b", "data.label_column"),
        ("scan,finding,age\n1.png,a,4", "data.path_column"),
        ("name,age\nAda,4", "needs a header"),
        ("1.png,a,x\n2.png,b,y", "line 1: expected `path label`"),
        ("filename,class,xmin\n1.png,a,4", "has the column xmin"),
        ("path,label\n1.png,é", "save it as UTF-8"),
        ("path,label\n1.png,Cat\n2.png,cat", "data.spellings"),
    ],
)
def test_invalid_list_is_rejected_with_cause(text, message):
    write_images("1.png", "2.png")
    Path("data/list.csv").write_bytes(text.encode("cp1252"))
    with pytest.raises(InputError, match=message):
        read_labels()


def test_rare_label_spelling_is_merged_unless_disabled():
    write_images(*(f"{n}.png" for n in range(6)))
    rows = "".join(f"{n}.png,{'cat' if n else 'CAT'},4\n" for n in range(6))
    Path("data/list.csv").write_text(f"scan,finding,age\n{rows}")
    columns = {"path_column": "scan", "label_column": "Finding"}
    assert set(read_labels(**columns).values()) == {"cat"}
    assert set(read_labels(**columns, spellings="keep").values()) == {"cat", "CAT"}


def test_label_is_not_interpreted_as_path_or_formula():
    labels = ["../../up", "=cmd()", "C:\\x"]
    for n in range(15):
        save_image(f"work/data/{n}.png", generate_pattern(labels[n % 3], n))
    rows = "".join(f"{n}.png,{labels[n % 3]}\n" for n in range(15))
    Path("work/data/list.csv").write_text(f"path,label\n{rows}")
    run = run_tiny_recipe("dilhyfs", "work/data", out="work/out", **PIXEL_CLASSIFIER)
    assert {row["prediction"] for row in read_predictions(run.folder)} == {
        "../../up",
        "'=cmd()",
        "C:\\x",
    }
    assert [path.name for path in Path().iterdir()] == ["work"]


@pytest.mark.parametrize("transform", [None, transforms.ToTensor()])
def test_torchvision_dataset_matches_directory_reader(transform):
    write_class_directories("data/train", dict.fromkeys("abc", 5))
    write_class_directories("data/test", dict.fromkeys("abc", 2), 5)
    pair = tuple(datasets.ImageFolder(f"data/{split}", transform) for split in ("train", "test"))
    first, second = (
        run_tiny_recipe("dilhyfs", data, **PIXEL_CLASSIFIER) for data in ("data", pair)
    )
    assert first.results["confusion_matrix"] == second.results["confusion_matrix"]
    model = cilcore.load(first.folder / "model")
    assert model.evaluate(Subset(pair[1], [0, 5])).results["per_class"]["c"]["recall"] == 100
    with pytest.raises(InputError, match="takes a torch Dataset"):
        cilcore.run(second.folder / "recipe.toml")


def test_tensor_dataset_is_split_and_rejects_normalized_input():
    images = np.stack([generate_pattern(str(n % 2), n) for n in range(20)])
    images, labels = torch.from_numpy(images).permute(0, 3, 1, 2) / 255, 7 + torch.arange(20) % 2
    run = run_tiny_recipe("dilhyfs", TensorDataset(images, labels), **PIXEL_CLASSIFIER)
    assert run.results["confusion_matrix"] == {"classes": ["7", "8"], "counts": [[2, 0], [0, 2]]}
    with pytest.raises(InputError, match="Remove Normalize"):
        run_tiny_recipe("dilhyfs", TensorDataset(images - 0.5, labels), **PIXEL_CLASSIFIER)


def test_learn_rejects_ambiguous_nested_directory(cli):
    model_directory = (
        run_tiny_recipe(
            "dilhyfs", write_class_directories("data", {"a": 5, "b": 5}), **PIXEL_CLASSIFIER
        ).folder
        / "model"
    )
    write_class_directories("new/fox", {"monday": 1, "tuesday": 1})
    assert "is 'fox' one class" in cli("learn", model_directory, "new", status=2).err
    Path("new/fox").rename("new/train")
    assert "tuesday" in cli("learn", model_directory, "new").out

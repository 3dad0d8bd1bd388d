"""Tests that VOC, YOLO and COCO layouts of the same boxes give the same samples."""

import json
from pathlib import Path

import pytest

import cilcore
from cilcore import InputError
from cilcore.pictures import crop
from support import (
    PIXEL_CLASSIFIER,
    generate_noise,
    run_tiny_recipe,
    save_image,
    scan_data,
    write_voc,
)

WIDTH, HEIGHT = 61, 47
NAMES = ["no", "A320/321"]
BOXES = {
    "train": {"p1": [(0, 3, 4, 20, 31), (1, 10, 0, 61, 47)], "p2": [(1, 7, 9, 8, 30)], "p3": []},
    "val": {"p1": [(0, 0, 0, 33, 21)]},
}
EXPECTED = sorted(
    (
        split,
        f"{name}.png#{index}",
        NAMES[label],
        generate_noise([split, name], HEIGHT, WIDTH)[y0:y1, x0:x1].tolist(),
    )
    for split, images in BOXES.items()
    for name, boxes in images.items()
    for index, (label, x0, y0, x1, y1) in enumerate(boxes)
)


def write_images(directory):
    for split, images in BOXES.items():
        for name, boxes in images.items():
            save_image(
                f"data/{directory.format(split=split)}/{name}.png",
                generate_noise([split, name], HEIGHT, WIDTH),
            )
            yield split, name, boxes


def write_text(path, text):
    Path("data", path).parent.mkdir(parents=True, exist_ok=True)
    Path("data", path).write_bytes(text.encode())


def write_voc_layout(images="{split}/JPEGImages", labels="{split}/Annotations"):
    for split, name, boxes in write_images(images):
        objects = [(NAMES[label], x0 + 1, y0 + 1, x1, y1) for label, x0, y0, x1, y1 in boxes]
        file = f"data/{labels.format(split=split)}/{name}.xml"
        write_voc("unused.png", file, objects, (WIDTH, HEIGHT))


def write_yolo_layout(
    images="images/{split}", labels="labels/{split}", names=None, polygons=False, convert_text=str
):
    write_text(*(names or ("data.yaml", convert_text("nc: 2\nnames: [no, A320/321]\n"))))
    for split, name, boxes in write_images(images):
        lines = []
        for label, x0, y0, x1, y1 in boxes:
            pixels = [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]
            pixels = [x0, y0, x1, y0, x1, y1] if polygons else pixels
            normalized = (f"{value / (WIDTH, HEIGHT)[i % 2]:.6f}" for i, value in enumerate(pixels))
            lines.append(f"{label} {' '.join(normalized)}\n")
        write_text(f"{labels.format(split=split)}/{name}.txt", convert_text("".join(lines)))


def write_coco_layout(
    images="{split}2017", file="annotations/instances_{split}2017.json", convert_text=str
):
    categories = [{"id": 7, "name": "no"}, {"id": 3, "name": "A320/321"}]
    files = {split: {"images": [], "annotations": [], "categories": categories} for split in BOXES}
    for image_id, (split, name, boxes) in enumerate(write_images(images)):
        files[split]["images"].append(
            {"id": image_id, "file_name": f"{name}.png", "width": WIDTH, "height": HEIGHT}
        )
        files[split]["annotations"] += [
            {"image_id": image_id, "category_id": (7, 3)[label], "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for label, x0, y0, x1, y1 in boxes
        ]
    for split, content in files.items():
        write_text(file.format(split=split), convert_text(json.dumps(content, indent=1)))


def convert_to_windows_text(text):
    return "\ufeff\r\n" + text.replace("\n", " \r\n\r\n")


LAYOUTS = {
    "voc": write_voc_layout,
    "voc beside": lambda: write_voc_layout("{split}", "{split}"),
    "yolo": write_yolo_layout,
    "yolo by split": lambda: write_yolo_layout(
        "{split}/Images", "{split}/LABELS", ("data.yml", "names:\n  1: A320/321\n  0: no")
    ),
    "yolo beside": lambda: write_yolo_layout(
        "{split}", "{split}", ("train/classes.txt", convert_to_windows_text("no\nA320/321"))
    ),
    "yolo darknet": lambda: write_yolo_layout(
        "obj_{split}_data", "obj_{split}_data", ("obj.names", "no\nA320/321\n")
    ),
    "yolo polygons": lambda: write_yolo_layout(polygons=True),
    "yolo on windows": lambda: write_yolo_layout(convert_text=convert_to_windows_text),
    "coco": write_coco_layout,
    "coco beside": lambda: write_coco_layout("{split}", "{split}/_annotations.coco.json"),
    "coco under images": lambda: write_coco_layout("Images/{split}", "Annotations/{split}.JSON"),
    "coco on windows": lambda: write_coco_layout(convert_text=convert_to_windows_text),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_same_crops_labels_and_splits(layout):
    LAYOUTS[layout]()
    source, actual = scan_data("data"), []
    assert type(source.reader).__name__.lower() == layout.split()[0]
    for sample in source.samples:
        patch = crop(source.reader.read(sample.picture), sample.box)
        actual.append((sample.side, Path(sample.id).name, sample.label, patch[0].tolist()))
    assert sorted(actual) == EXPECTED


@pytest.mark.parametrize(
    "write_layout", [write_voc_layout, write_yolo_layout, write_coco_layout, LAYOUTS["coco beside"]]
)
def test_predict_finds_boxes_in_each_format(write_layout):
    write_layout()
    model = cilcore.load(run_tiny_recipe("dilhyfs", "data", **PIXEL_CLASSIFIER).folder / "model")
    image_path = next(file for file in Path("data").rglob("p1.png") if "val" in str(file))
    (annotated,), (explicit,) = (
        model.predict(image_path),
        model.predict(image_path, boxes=[(0, 0, 33, 21)]),
    )
    assert annotated == explicit


def test_yolo_config_maps_directories_to_splits():
    for name in "ab":
        save_image(f"data/images/{name}/1.png", generate_noise(name, 20, 20))
        write_text(f"labels/{name}/1.txt", "0 0.5 0.5 0.5 0.5")
    write_text("data.yaml", "train: [../images/b]\nval: Images/a/\ntest:\nnames: [x]")
    assert [sample.side for sample in scan_data("data/data.yaml").samples] == ["val", "train"]


def test_yolo_lists_set_splits_and_indices_are_labels():
    for name in "ab":
        save_image(f"data/images/{name}.png", generate_noise(name, 20, 20))
        write_text(f"labels/{name}.txt", "3 0.5 0.5 0.5 0.5 0.91")
    write_text("train.txt", "/old/root/images/a.png\n")
    write_text("valid.txt", "./images/b.png\n./images/a.png\n")
    actual = [(s.label, s.side, s.box) for s in scan_data("data").samples]
    assert actual == [("3", "train", (5, 5, 15, 15)), ("3", "val", (5, 5, 15, 15))]


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("labels/train/p2.txt", "0 0,5 0,5 0,2 0,2", "p2.txt, line 1: expected"),
        (
            "labels/train/p2.txt",
            "\n0 10 10 20 20",
            "p2.txt, line 2: coordinates must be normalized",
        ),
        ("labels/train/p2.txt", "2 0.5 0.5 0.2 0.2", "class 2 has no name"),
        ("classes.txt", "x\ny", "name the classes differently"),
        ("data.yaml", "names: [[a]]", "class names in .*data.yaml"),
    ],
)
def test_invalid_yolo_input_is_rejected(file, text, message):
    write_yolo_layout()
    write_text(file, text)
    with pytest.raises(InputError, match=message):
        scan_data("data")


def test_coco_excludes_crowds_captions_and_unlabeled_images():
    write_coco_layout()
    file = Path("data/annotations/instances_train2017.json")
    content = json.loads(file.read_text())
    write_text("annotations/captions_train2017.json", json.dumps({**content, "annotations": [{}]}))
    content["annotations"][0]["iscrowd"] = 1
    file.write_text(json.dumps(content))
    save_image("data/test2017/t.png", generate_noise("t", 9, 9))
    unlabeled = {"images": [{"id": 1, "file_name": "t.png"}], "categories": []}
    write_text("annotations/test.json", json.dumps(unlabeled))
    source = scan_data("data")
    assert [s.id for s in source.samples] == [
        "train2017/p1.png#1",
        "train2017/p2.png#0",
        "val2017/p1.png#0",
    ]
    assert source.test_split == "val"
    assert len(scan_data(file).samples) == 2


def test_conflicting_coco_files_are_rejected():
    write_coco_layout()
    text = Path("data/annotations/instances_val2017.json").read_text()
    write_text("annotations/val2017_fixed.json", text.replace("33", "30"))
    with pytest.raises(InputError, match="differently"):
        scan_data("data")

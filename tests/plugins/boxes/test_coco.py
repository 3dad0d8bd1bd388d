"""Tests COCO categories and excluded objects."""

import json
from pathlib import Path

import pytest

from cilcore import InputError
from cilcore_boxes.coco import Coco
from support import generate_noise, save_image


def write_coco(split, categories, objects):
    save_image(f"data/{split}/1.png", generate_noise(split, 20, 20))
    content = {
        "images": [{"id": 1, "file_name": "1.png"}],
        "categories": [{"id": id_, "name": name} for id_, name in categories],
        "annotations": [{"image_id": 1, "bbox": [1, 1, 5, 5], **fields} for fields in objects],
    }
    Path(f"data/{split}/_annotations.coco.json").write_text(json.dumps(content))


def scan_data():
    return Coco(Coco.Options(path=Path("data"))).scan()


def test_same_named_categories_stay_distinct_across_splits():
    categories = [(0, "truck"), (1, "crane"), (2, "truck"), (3, "crane")]
    write_coco("train", categories, [{"category_id": id_} for id_ in (1, 2, 3)])
    write_coco("valid", categories, [{"category_id": 3}])
    labels = [sample.label for sample in scan_data().samples]
    assert labels == ["crane (id 1)", "truck", "crane (id 3)", "crane (id 3)"]


def test_duplicate_category_id_is_rejected():
    write_coco("train", [(1, "crane"), (1, "truck")], [{"category_id": 1}])
    with pytest.raises(InputError, match="category id 1 is both 'crane' and 'truck'"):
        scan_data()


def test_excluded_objects_are_counted_once():
    changes = [{"iscrowd": 1}, {"category_id": 9}, {}, {"image_id": 7}, {"image_id": 7}]
    write_coco("train", [(1, "x")], [{"category_id": 1, **change} for change in changes])
    Path("data/settings.json").write_text("{}")
    catalog = scan_data()
    assert [sample.id for sample in catalog.samples] == ["train/1.png#2"]
    assert sorted(catalog.notes) == [
        "JSON files left out, as they are not COCO boxes: 1 (settings.json)",
        "boxes left out, as their category id is not declared: 1 (train/1.png#1)",
        "boxes left out, as their image is not listed: 2 (image 7#0, image 7#1)",
        "boxes left out, as they are crowds: 1 (train/1.png#0)",
    ]

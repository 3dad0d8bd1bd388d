"""Tests the road damage readers and the synthetic pavement."""

from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from cilcore_pavement.generated import GeneratedPavement
from cilcore_pavement.renderer import generate_scene
from support import (
    REAL_DATA,
    make_plan_for_data,
    make_tiny_arguments,
    needs_real_data,
    read_predictions,
    run_tiny_recipe,
    write_voc,
)


def test_rdd2022_sets_tasks_and_excludes_unusable_samples(cli, tmp_path):
    for number, label in enumerate(["D00", "D10", "D20", "D40", "Repair"] * 5 + ["D0w0"]):
        name = f"Japan_{number:06}"
        paths = f"RDD/Japan/train/images/{name}.jpg", f"RDD/Japan/train/annotations/xmls/{name}.xml"
        write_voc(*paths, [(label, 1, 1, 20, 20)])
    (tmp_path / "RDD/Japan/test/images").mkdir(parents=True)
    Image.new("RGB", (40, 30)).save("RDD/Japan/test/images/Japan_000099.jpg")
    output = cli("run", *make_tiny_arguments(), "--data", "RDD")
    assert "D00, D10, D20 | D40 | Repair" in output.err
    assert "stray label 'D0w0': 1 (Japan/train/images/Japan_000025.jpg#0)" in output.err
    predictions = read_predictions("runs/aga")
    assert [row["id"].startswith("Japan/train/") for row in predictions] == [True] * 5


@pytest.mark.parametrize("seed", range(3))
def test_uav_pdd2023_groups_by_photo_number(seed):
    for number in range(10):
        for name in (f"lr_{number:05}_top_left", f"r180_{number:05}_bottom_right"):
            objects = [("transverse crack", 1, 1, 9, 9), ("Pothole", 1, 1, 9, 9)]
            write_voc(f"data/JPEGImages/{name}.jpg", f"data/Annotations/{name}.xml", objects)
    plan = make_plan_for_data("data", seed=seed)
    train, test = (
        {s.picture.split("_")[1] for s in samples} for samples in (plan.train, plan.test)
    )
    assert (len(train), len(test)) == (8, 2)
    assert plan.classes == ["Transverse crack", "Pothole"]


def test_generic_voc_data_keeps_all_labels():
    write_voc(
        "data/street1.jpg", "data/street1.xml", [("Pothole", 1, 1, 9, 9), ("Drain", 1, 1, 9, 9)]
    )
    assert make_plan_for_data("data").classes == ["Drain", "Pothole"]


def test_generated_image_depends_only_on_name_and_variant():
    def read_image(**options):
        return GeneratedPavement(GeneratedPavement.Options(**options)).read("Pothole/000001")

    assert torch.equal(read_image(samples=50), read_image(samples=500))
    assert not torch.equal(read_image(), read_image(variant=1))


def test_generated_crack_angles_match_classes():
    def compute_median_angle(label):
        lines = [
            generate_scene(label, np.random.default_rng(n)).strokes[0].points for n in range(50)
        ]
        return np.median([np.degrees(np.arctan2(*abs(line[-1] - line[0])[::-1])) for line in lines])

    angles = [
        compute_median_angle(f"{kind} crack") for kind in ("Transverse", "Oblique", "Longitudinal")
    ]
    assert angles == pytest.approx([13, 45, 77], abs=8)


def test_generated_pavement_shows_forgetting_without_buffer():
    run = run_tiny_recipe("aga", None, backbone={"use": "pixels"}, data__samples=600, buffer=None)
    assert run.results["accuracy_matrix"][0][0] > 60
    assert run.metrics["forgetting"] > 50


@needs_real_data("rdd2022")
def test_real_rdd2022_split_is_grouped_and_stratified():
    groups = REAL_DATA / "rdd2022-groups.csv"
    plan = make_plan_for_data(
        REAL_DATA / "rdd2022" / "China_Drone", **{"data.copies": "exact", "data.groups": groups}
    )
    totals = Counter(sample.label for sample in [*plan.train, *plan.test])
    assert totals == {"D00": 1426, "D10": 1263, "Repair": 769, "D20": 293, "D40": 86}
    test_counts = Counter(sample.label for sample in plan.test)
    assert all(0.15 < test_counts[label] / total < 0.25 for label, total in totals.items())
    groups_by_path = dict(line.split(",") for line in groups.read_text().split())
    train, test = (
        {groups_by_path[f"China_Drone/{s.picture}"] for s in samples}
        for samples in (plan.train, plan.test)
    )
    assert not train & test


@needs_real_data("uav-pdd2023-sample")
def test_real_uav_pdd2023_has_68_boxes_in_two_tasks():
    plan = make_plan_for_data(REAL_DATA / "uav-pdd2023-sample")
    assert plan.recipe.sources[""].data.name == "uav-pdd2023"
    assert len(plan.train) + len(plan.test) == 68
    assert [len(task.classes) for task in plan.tasks] == [3, 3]

import hashlib
import os
import subprocess
import sys

import attrs
import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw

from cilcore.data.deduplication import scenes
from support import generate_noise, generate_texture, make_plan_for_data, save_image, scan_data

SIDE_LENGTH = 128


def warp_frame(scene, corners):
    """Return the view of `scene` whose corners are `corners`, clockwise from the top left."""
    square = np.float32([[0, 0], [1, 0], [1, 1], [0, 1]]) * SIDE_LENGTH
    homography = cv2.getPerspectiveTransform(np.float32(corners), square)
    return cv2.warpPerspective(scene, homography, (SIDE_LENGTH, SIDE_LENGTH))


def render_road_frame(road, distance):
    corners = np.array([[10, 0], [190, 0], [165, 150], [35, 150]])
    return warp_frame(road, corners + np.array([0, distance]))


def write_unrelated_images(count):
    for index in range(count):
        save_image(
            f"data/{'ab'[index % 2]}/other_{index}.png",
            generate_texture(index, SIDE_LENGTH, SIDE_LENGTH),
        )


def write_road_sequences(count, frame_count=3, step=30):
    for ride in range(count):
        road = generate_texture(f"road {ride}", 150 + frame_count * step, 200)
        for frame in range(frame_count):
            image = render_road_frame(road, frame * step)
            save_image(f"data/{'ab'[ride % 2]}/ride{ride}_{frame:03}.jpg", image, quality=90)


def list_sequence_groups(source):
    groups = {}
    for sample in source.samples:
        groups.setdefault(sample.group, []).append(sample.id[2:].partition("_")[0])
    return sorted(members for members in groups.values() if len(members) > 1)


def test_perspective_frames_form_one_group_per_sequence():
    write_unrelated_images(20)
    write_road_sequences(6)
    assert list_sequence_groups(scan_data("data")) == [[f"ride{ride}"] * 3 for ride in range(6)]


@pytest.mark.parametrize(("angle", "margin"), [(12, 25), (-37, 40), (150, 35)])
def test_rotated_and_cropped_copy_joins_its_original(angle, margin):
    write_unrelated_images(10)
    original = Image.fromarray(generate_texture("original", 240, 240))
    original.save("data/a/copy_0.png")
    rotated = original.rotate(angle, Image.Resampling.BILINEAR)
    rotated.crop((margin, margin, 220, 220)).resize((256, 256)).save("data/a/copy_1.jpg")
    assert list_sequence_groups(scan_data("data")) == [["copy", "copy"]]


def test_moving_logo_does_not_link_images():
    for index in range(20):
        image = Image.fromarray(generate_texture(index, 256, 256))
        position = tuple((generate_noise(index, 2) // 3).tolist())
        ImageDraw.Draw(image).text(
            position, "Stock 2K&9", fill=255, font_size=24, stroke_width=2, stroke_fill=0
        )
        save_image(f"data/{'ab'[index % 2]}/{index}.png", np.array(image))
    assert scan_data("data").duplicate_report.overlaps == []


def test_shaking_fixed_camera_is_not_one_scene():
    background = generate_texture("conveyor", 160, 160)
    for index in range(40):
        top, left = generate_noise(index, 2) // 10
        frame = background[top:, left:][:SIDE_LENGTH, :SIDE_LENGTH].copy()
        frame[40:70, 40:70] = generate_noise(index, 30, 30)
        save_image(f"data/{'ab'[index % 2]}/{index}.png", frame)
    source = scan_data("data")
    assert "fixed camera" in source.duplicate_report.notes[0]
    assert len({sample.group for sample in source.samples}) > 30


@pytest.mark.parametrize("unrelated_class_count", [0, 8], ids=["all-data", "whole-classes"])
def test_long_chain_is_cut_without_leaking_overlapping_frames(unrelated_class_count):
    write_road_sequences(2, frame_count=60, step=50)
    for index in range(40 * unrelated_class_count):
        save_image(
            f"data/c{index % unrelated_class_count}/{index}.png", generate_noise(index, 8, 8)
        )
    source = scan_data("data")
    assert "segments" in source.duplicate_report.notes[0]
    for fold in range(5):
        splits = source.split(attrs.evolve(source.reader.options, split_seed=0, fold=fold))
        train, test = (
            {(s.label, int(s.id[-7:-4])) for s in split if "ride" in s.id} for split in splits
        )
        assert {label for label, _ in test} == {"a", "b"}
        assert len(train) > 80
        assert not [key for key in test for step in (-1, 1) if (key[0], key[1] + step) in train]


def test_chain_boundary_counts_as_leak_in_own_split():
    road = generate_texture("road", 150 + 80 * 50, 200)
    for frame in range(80):
        split = "test" if frame >= 70 else "train"
        save_image(
            f"data/{split}/{'ab'[frame % 2]}/{frame}.png", render_road_frame(road, 50 * frame)
        )
    assert "test/a/70.png" in make_plan_for_data("data").leaked


@pytest.mark.parametrize("sequence_count", [0, 20])
def test_large_set_is_searched_in_full_only_if_probe_finds_scenes(monkeypatch, sequence_count):
    monkeypatch.setattr(scenes, "MIN_PROBE_SIZE", 40)
    monkeypatch.setattr(scenes, "PROBE_FACTOR", 0)
    extracted, extract = [], scenes.extract_keypoints
    monkeypatch.setattr(
        scenes,
        "extract_keypoints",
        lambda *arguments: extracted.append(1) or extract(*arguments),
    )
    write_unrelated_images(80 - 3 * sequence_count)
    write_road_sequences(sequence_count)
    assert len(list_sequence_groups(scan_data("data"))) == sequence_count
    assert len(extracted) == 3 * 80 if sequence_count else len(extracted) < 55


@pytest.mark.parametrize(
    "name_format",
    [
        "{stem}_jpg.rf.{hash}.jpg",
        "{stem}_png.rf.{hash}_jpg.rf.{hash}.jpg",
        "x_original_{stem}.jpg_{hash:.8}-0a1b-4c2d-8e3f-{hash:.12}.jpg",
    ],
)
def test_augmented_file_names_group_versions_within_a_class(name_format):
    for label in "ab":
        for stem in range(4):
            for version in range(3):
                digest = hashlib.md5(f"{label}{stem}{version}".encode()).hexdigest()
                save_image(
                    f"data/{label}/{name_format.format(stem=stem, hash=digest)}",
                    generate_noise(digest, 8, 8),
                )
    samples = scan_data("data").samples
    assert [sum(s.group == other.group for s in samples) for other in samples] == [3] * 24


PRINT_MATCHES = """
from pathlib import Path

import cilcore
from cilcore.data.deduplication.keypoints import extract_keypoints
from cilcore.pictures import read_picture

for path in sorted(Path("data").glob("*/*")):
    print(extract_keypoints(read_picture(path))[["x", "y", "angle", "level"]].tolist())
print(cilcore.audit("data"))
"""
BASELINE_CPU_ENVIRONMENT = {
    "ATEN_CPU_CAPABILITY": "default",
    "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR",
    "OPENCV_CPU_DISABLE": "AVX512-SKX,AVX2,FMA3,FP16,AVX,SSE4.2,SSE4.1",
    "OPENCV_IPP": "disabled",
    "OMP_NUM_THREADS": "3",
}


def test_keypoints_and_scenes_do_not_depend_on_processor():
    write_road_sequences(4)
    for index in range(12):
        colors = np.dstack([generate_texture((index, channel), 420, 560) for channel in range(3)])
        save_image(f"data/a/{index}.png", colors[: 70 + 35 * index])
    outputs = [
        subprocess.check_output(
            [sys.executable, "-c", PRINT_MATCHES],
            env={**os.environ, "CILCORE_CACHE_GB": "0", **settings},
            text=True,
        )
        for settings in ({}, BASELINE_CPU_ENVIRONMENT)
    ]
    assert "overlap" in outputs[0]
    assert outputs[0] == outputs[1]


def test_rotated_frames_sharing_a_narrow_strip_form_one_group():
    write_road_sequences(3)
    scene = generate_texture("strip", 384, 730)
    save_image("data/a/strip_0.png", scene[:, :384])
    save_image("data/a/strip_1.png", np.rot90(scene[:, 346:]))
    assert ["strip", "strip"] in list_sequence_groups(scan_data("data"))

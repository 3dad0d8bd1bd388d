import csv
import json
import os
import statistics
import subprocess
import sys

import attrs
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from cilcore.data.deduplication.neighbors import find_neighbor_pairs
from cilcore.data.deduplication.thumbnails import quantize_descriptors
from support import (
    REAL_DATA,
    generate_noise,
    generate_pattern,
    generate_texture,
    make_plan_for_data,
    needs_real_data,
    save_image,
    scan_data,
    write_class_directories,
)


def write_unrelated_images(count=20, side_length=160):
    for index in range(count):
        save_image(
            f"data/{'ab'[index % 2]}/other {index}.png",
            generate_texture(index, side_length, side_length),
        )


@pytest.mark.parametrize("side_length", [40, 200])
def test_transformed_copies_form_one_duplicate_set(side_length):
    write_unrelated_images(side_length=side_length)
    original = generate_texture("original", side_length, side_length + 20)
    save_image("data/a/copy 0.png", original)
    for transposition in Image.Transpose:
        Image.fromarray(original).transpose(transposition).save(
            f"data/a/copy {transposition.name}.png"
        )
    save_image("data/a/copy again.bmp", original)
    save_image("data/a/copy lossy.jpg", original, quality=70)
    save_image("data/a/copy deep.png", original.astype(np.uint16) * 16)
    Image.fromarray(original).resize((2 * side_length, 2 * side_length + 40)).save(
        "data/b/copy large.png"
    )
    (duplicates,) = scan_data("data").duplicate_report.duplicates
    assert len(duplicates) == 12
    assert all("copy" in name for name in duplicates)
    assert scan_data("data", copies="exact").duplicate_report.duplicates == [
        ["a/copy 0.png", "a/copy again.bmp"]
    ]


@pytest.mark.parametrize("side_length", [100, 256])
def test_overlapping_frames_stay_in_one_split(side_length):
    write_unrelated_images(side_length=side_length)
    for flight in range(10):
        strip = generate_texture(f"flight {flight}", side_length + 20, 3 * side_length)
        for frame in range(4):
            image = strip[3 * frame :, frame * side_length * 2 // 5 :][:side_length, :side_length]
            save_image(f"data/{'ab'[flight % 2]}/{frame} of {flight}.jpg", image // 2 + 10 * frame)
    flights = [
        {name[-5] for name in group} for group in scan_data("data").duplicate_report.overlaps
    ]
    assert sorted(map(sorted, flights)) == [[str(flight)] for flight in range(10)]
    for seed in range(3):
        plan = make_plan_for_data("data", seed=seed)
        train, test = (
            {s.id[-5] for s in split if " of " in s.id} for split in (plan.train, plan.test)
        )
        assert test
        assert not train & test
    assert not scan_data("data", copies="duplicates").duplicate_report.overlaps


def generate_disc(index, noise_amplitude):
    image, (x, y) = Image.new("L", (128, 128), 100), generate_noise(index, 2) // 4
    ImageDraw.Draw(image).ellipse((x, y, x + 44, y + 44), fill=200)
    return np.array(image) + generate_noise(index, 128, 128) % noise_amplitude


def generate_watermarked_image(index):
    image = Image.fromarray(generate_texture(index, 200, 200))
    ImageDraw.Draw(image).text((10, 150), "stock photo", fill=255, font_size=30)
    ImageDraw.Draw(image).rectangle((0, 0, 200, 20), fill=0)
    return np.array(image)


@pytest.mark.parametrize(
    "generate_image",
    [
        lambda n: generate_pattern("a", n),
        lambda n: generate_pattern("a", n, side=128),
        lambda n: generate_noise(n, 96, 96),
        lambda n: generate_disc(n, noise_amplitude=10),
        lambda n: np.full((100, 100), n, np.uint8),
        lambda n: generate_noise(n, 1, 2),
        generate_watermarked_image,
    ],
)
def test_similar_distinct_images_are_not_grouped(generate_image):
    for index in range(40):
        save_image(f"data/a/{index}.png", generate_image(index))
    report = scan_data("data").duplicate_report
    assert (report.duplicates, report.overlaps, report.notes) == ([], [], [])


def test_static_background_does_not_empty_test_split():
    for index in range(60):
        scene = generate_texture("conveyor", 128, 128)
        scene[50:60, 50:60] = generate_noise(index, 10, 10)
        save_image(f"data/{'ab'[index % 2]}/{index}.png", scene)
    assert "one fixed camera" in scan_data("data").duplicate_report.notes[0]
    assert len(make_plan_for_data("data").test) == 12


def test_neighbor_search_finds_known_pairs():
    descriptors = torch.randn(3000, 4, 32, generator=torch.Generator().manual_seed(0))
    descriptors[1500:1600, 0] = descriptors[:100, 3] + 0.1 * descriptors[1500:1600, 0]
    pairs = find_neighbor_pairs(
        quantize_descriptors(descriptors), neighbor_count=2, min_similarity=0.9
    ).tolist()
    assert len(pairs) >= 95
    assert all(second == first + 1500 for first, second in pairs)


@needs_real_data("rdd2022")
def test_rdd2022_split_has_little_leakage():
    with (REAL_DATA / "rdd2022-groups.csv").open() as file:
        reference = {row["path"]: row["group"] for row in csv.DictReader(file)}
    source, leak_fractions = scan_data(REAL_DATA / "rdd2022"), []
    for seed in range(5):
        train, test = source.split(attrs.evolve(source.reader.options, split_seed=seed))
        train_groups = {reference[sample.picture] for sample in train}
        test_images = {sample.picture for sample in test}
        leak_fractions.append(
            statistics.mean(reference[name] in train_groups for name in test_images)
        )
        assert len(test_images) > 400
    assert statistics.mean(leak_fractions) < 0.1


def test_rotated_copies_are_found_among_similar_outlines():
    write_class_directories("data", {"a": 150})
    for index in range(10):
        Image.open(f"data/a/{index}.png").rotate(90).save(f"data/a/{index}-turned.png")
    duplicates = sorted(map(sorted, scan_data("data").duplicate_report.duplicates))
    assert duplicates == [[f"a/{n}-turned.png", f"a/{n}.png"] for n in range(10)]


PRINT_CANDIDATE_PAIRS = """
import cilcore
from cilcore.data.deduplication import duplicates, neighbors, overlaps

def print_neighbor_pairs(*arguments, **keywords):
    print((pairs := neighbors.find_neighbor_pairs(*arguments, **keywords)).tolist())
    return pairs

duplicates.find_neighbor_pairs = overlaps.find_neighbor_pairs = print_neighbor_pairs
cilcore.audit("data")
"""
BASELINE_CPU_ENVIRONMENT = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_CBWR": "COMPATIBLE",
    "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR",
    "OMP_NUM_THREADS": "1",
}


def test_candidate_pairs_do_not_depend_on_processor():
    write_unrelated_images(40)
    for index in range(60):
        save_image(f"data/a/{index}.png", generate_pattern("a", index, side=136))
    Image.new("L", (160, 160), 77).save("data/a/blank.png")
    outputs = [
        subprocess.check_output(
            [sys.executable, "-c", PRINT_CANDIDATE_PAIRS],
            env={**os.environ, "CILCORE_CACHE_GB": "0", **settings},
        ).splitlines()
        for settings in ({}, BASELINE_CPU_ENVIRONMENT)
    ]
    assert [len(json.loads(line)) > 0 for line in outputs[0]] == [True] * 3
    assert outputs[0] == outputs[1]

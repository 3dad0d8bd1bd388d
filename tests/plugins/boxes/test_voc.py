"""Tests Pascal VOC coordinates, ImageSets and EXIF orientation."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cilcore import Box, InputError
from cilcore.pictures import crop
from cilcore_boxes.voc import Voc
from support import (
    generate_noise,
    make_plan_for_data,
    make_tiny_arguments,
    read_predictions,
    write_voc,
)


def make_reader():
    return Voc(Voc.Options(path=Path("data")))


def test_invalid_boxes_are_corrected_or_excluded():
    objects = [
        ("plain", 1, 2, 11, 12),
        ("inverted", 11, 12, 1, 2),
        ("flat", 0, 5, 0, 9),
        ("fractional", 1.4, 1.5, 10.6, 12.0),
        ("overflowing", -5, 20, 99, 99),
        ("outside", 50, 50, 60, 60),
        ("", 1, 2, 3, 4),
        ("blank", "", 2, 3, 4),
        (" A320/321 ", 1, 2, 3, 4),
    ]
    write_voc("data/JPEGImages/a.jpg", "data/Annotations/a.xml", objects)
    write_voc("data/JPEGImages/empty.jpg", "data/Annotations/empty.xml", [])
    catalog = make_reader().scan()
    assert [(s.id.removeprefix("JPEGImages/a.jpg"), s.label, s.box) for s in catalog.samples] == [
        ("#0", "plain", Box(0, 1, 11, 12)),
        ("#1", "inverted", Box(0, 1, 11, 12)),
        ("#3", "fractional", Box(0, 1, 11, 12)),
        ("#4", "overflowing", Box(0, 19, 40, 30)),
        ("#8", "A320/321", Box(0, 1, 3, 4)),
    ]
    notes = "\n".join(catalog.notes)
    assert "cover no pixel: 2 (JPEGImages/a.jpg#2, JPEGImages/a.jpg#5)" in notes
    assert "edge: 2 (JPEGImages/a.jpg#1, JPEGImages/a.jpg#4)" in notes
    assert "coordinate: 2 (JPEGImages/a.jpg#6, JPEGImages/a.jpg#7)" in notes


@pytest.mark.parametrize(("size", "box"), [((64, 32), (1, 1, 16, 16)), ((32, 64), (17, 1, 32, 16))])
def test_box_crop_follows_exif_rotation(size, box):
    pixels, exif = np.zeros((32, 64), dtype=np.uint8), Image.Exif()
    pixels[:16, :16], exif[274] = 255, 6

    def write_image(path):
        Image.fromarray(pixels).save(path, exif=exif)

    write_voc("data/a.jpg", "data/a.xml", [("white", *box)], size, write_image)
    source = make_reader()
    (sample,) = source.scan().samples
    patch = crop(source.read(sample.picture), sample.box)
    assert patch.shape == (1, 16, 16)
    assert patch.min() > 240


def test_size_mismatch_excludes_image():
    write_voc(
        "data/a.png", "data/a.xml", [("x", 1, 2, 3, 4)], (80, 60), Image.new("L", (40, 30)).save
    )
    catalog = make_reader().scan()
    assert not catalog.samples
    assert "annotated at another size: 1 (a.png)" in catalog.notes[0]


@pytest.mark.parametrize("layout", ["data/{site}/{kind}/1", "data/{kind}/{site}/1"])
def test_file_names_may_repeat_across_directories(layout):
    for site in ("north", "south"):
        image, annotation = (layout.format(site=site, kind=kind) for kind in ("images", "xml"))
        write_voc(f"{image}.JPG", f"{annotation}.xml", [(site, 1, 2, 3, 4)])
    samples = make_reader().scan().samples
    assert len(samples) == 2
    assert all(sample.label in sample.picture for sample in samples)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("</annotation>", "", "cannot read the annotation"),
        ("<annotation>", '<!DOCTYPE a [<!ENTITY e "x">]><annotation>', "EntitiesForbidden"),
        ("<xmin>1<", "<xmin>1,5<", "bndbox/xmin must be a number"),
    ],
)
def test_malformed_annotation_error_names_file(old, new, message):
    write_voc("data/a.jpg", "data/a.xml", [("x", 1, 2, 3, 4)])
    Path("data/a.xml").write_text(Path("data/a.xml").read_text().replace(old, new))
    with pytest.raises(InputError, match=message) as caught:
        make_plan_for_data("data")
    assert "a.xml" in str(caught.value)


def test_boxes_of_one_image_share_a_split(cli):
    for index in range(10):
        objects = [(label, 0, 0, 10 + index, 20) for label in "aab"]
        write_voc(f"data/{index}.jpg", f"data/{index}.xml", objects)
    cli("run", *make_tiny_arguments(), "--data", "data")
    ids = [row["id"] for row in read_predictions("runs/aga")]
    assert (len(ids), len({id_.split("#")[0] for id_ in ids})) == (6, 2)


def test_coordinates_are_one_based_and_inclusive():
    objects = [("all", 1, 1, 40, 30), ("pixel", 7, 9, 7, 9), ("zero", 0, 0, 5, 5)]
    write_voc("data/a.png", "data/a.xml", objects)
    catalog = make_reader().scan()
    assert [(sample.box, sample.legacy_box) for sample in catalog.samples] == [
        ((0, 0, 40, 30), (1, 1, 40, 30)),
        ((6, 8, 7, 9), None),
        ((0, 0, 5, 5), None),
    ]
    assert not catalog.notes
    assert Voc.read_one(Path("data/a.png")).boxes == dict(enumerate(s.box for s in catalog.samples))


def test_difficult_objects_are_counted_and_keep_their_index():
    write_voc("data/a.png", "data/a.xml", [(label, 2, 2, 9, 9) for label in "abcd"])
    text = Path("data/a.xml").read_text()
    for value in ("1", "0", " True ", ""):
        text = text.replace("<pose/>", f"<difficult>{value}</difficult>", 1)
    Path("data/a.xml").write_text(text)
    catalog = make_reader().scan()
    assert [sample.id for sample in catalog.samples] == ["a.png#1", "a.png#3"]
    assert catalog.notes == ["boxes left out, as they are marked difficult: 2 (a.png#0, a.png#2)"]
    assert list(Voc.read_one(Path("data/a.png")).boxes) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({"Main/train": "a", "Main/val": "b", "Main/test": "c"}, "train train test"),
        ({"Main/trainval": "a\nb\nc", "Main/val": "c", "Main/test": ""}, "train train test"),
        ({"Main/train": "a\nb", "Main/val": "c", "Main/test": "absent"}, "train train test"),
        ({"Train": "JPEGImages\\a.png Annotations\\a.xml", "valid": "B.png"}, "train test"),
        ({"Main/test": "b"}, "None test None None"),
    ],
)
def test_image_sets_select_and_split_images(lists, expected):
    for stem in "abcd":
        write_voc(
            f"data/JPEGImages/{stem}.png", f"data/Annotations/{stem}.xml", [("x", 1, 1, 4, 4)]
        )
    Path("data/ImageSets/Main").mkdir(parents=True)
    for name, text in lists.items():
        Path(f"data/ImageSets/{name}.txt").write_text(text)
    catalog = make_reader().scan()
    assert " ".join(str(sample.side) for sample in catalog.samples) == expected
    assert any("no list in ImageSets" in note for note in catalog.notes) == ("None" not in expected)


def encode_exif(type_code, count, value):
    entry = struct.pack("<HHI4s", 274, type_code, count, value)
    return b"II*\0" + struct.pack("<IH", 8, 1) + entry + bytes(4)


@pytest.mark.parametrize("suffix", ["jpg", "png", "trailing.png", "webp", "tiff", "avif", "heic"])
def test_full_box_covers_rotated_image(suffix):
    image, exif = Image.fromarray(generate_noise(suffix, 32, 64, 3)), Image.Exif()
    exif[274] = 6

    def write_image(path):
        if suffix != "trailing.png":
            return image.save(path, exif=exif.tobytes())
        image.save(path)
        content, chunk = Path(path).read_bytes(), b"eXIf" + encode_exif(3, 1, b"\6")
        chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        return Path(path).write_bytes(content[:-12] + chunk + content[-12:])

    write_voc(
        f"data/a.{suffix}", f"data/a.{suffix}.xml", [("x", 1, 1, 99, 99)], (0, 0), write_image
    )
    source = make_reader()
    (sample,) = source.scan().samples
    assert sample.box == (0, 0, 32, 64)
    assert source.read(sample.picture).shape == (3, 64, 32)


@pytest.mark.parametrize(
    "exif",
    [encode_exif(2, 2, b"6"), encode_exif(7, 1, b"\6"), encode_exif(4, 1, b"\6"), b"II*", b"none"],
    ids=["ascii", "undefined", "long", "truncated", "garbage"],
)
def test_box_grid_matches_pixels_with_malformed_exif(exif):
    def write_image(path):
        Image.new("L", (64, 32)).save(path, exif=b"Exif\0\0" + exif)

    write_voc("data/a.jpg", "data/a.xml", [("x", 1, 1, 99, 99)], (0, 0), write_image)
    source = make_reader()
    (sample,) = source.scan().samples
    assert source.read(sample.picture).shape[1:] == (sample.box.bottom, sample.box.right)

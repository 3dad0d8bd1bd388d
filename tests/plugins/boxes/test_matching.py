"""Tests that scanning and prediction assign the same annotation to each image."""

import json
from pathlib import Path
from unicodedata import normalize

import pytest

from cilcore import InputError
from cilcore_boxes.coco import Coco
from cilcore_boxes.voc import Voc
from cilcore_boxes.yolo import Yolo
from support import generate_noise, save_image

parametrize_readers = pytest.mark.parametrize("reader", [Voc, Yolo, Coco])


def write_images(directory, stems="123"):
    for stem in stems:
        save_image(f"data/{directory}/{stem}.png", generate_noise(stem, 20, 20))


def write_annotations(reader, directory, stems="123", *, width=4, tags="", prefix="", name="coco"):
    """Write one box (0, 0, width, 10) for each stem, so that `width` identifies the source."""
    directory = Path("data", directory)
    directory.mkdir(parents=True, exist_ok=True)
    edges = f"<xmin>1</xmin><ymin>1</ymin><xmax>{width}</xmax><ymax>10</ymax>"
    for stem in stems:
        if reader is Voc:
            item = f"<object><name>x</name><bndbox>{edges}</bndbox></object>"
            text = f"<annotation>{tags.format(stem=stem)}{item}</annotation>"
            (directory / f"{stem}.xml").write_text(text, encoding="utf-8")
        elif reader is Yolo:
            (directory / f"{stem}.txt").write_text(f"0 {width / 40} 0.25 {width / 20} 0.5")
    if reader is Coco:
        content = {
            "images": [{"id": stem, "file_name": f"{prefix}{stem}.png"} for stem in stems],
            "categories": [{"id": 1, "name": "x"}],
            "annotations": [
                {"image_id": stem, "category_id": 1, "bbox": [0, 0, width, 10]} for stem in stems
            ],
        }
        (directory / f"{name}.json").write_text(json.dumps(content))


def scan_data(reader):
    return reader(reader.Options(path=Path("data"))).scan()


def assert_widths(reader, expected):
    """Assert that both scan and read_one give exactly {directory: (stems, width)}."""
    widths = {
        Path(directory, f"{stem}.png").as_posix(): width
        for directory, (stems, width) in expected.items()
        for stem in stems
    }
    assert {sample.picture: sample.box.right for sample in scan_data(reader).samples} == widths
    actual = {
        path.relative_to("data").as_posix(): image.boxes[0].right
        for path in Path("data").rglob("*.png")
        if (image := reader.read_one(path))
    }
    assert actual == widths


@parametrize_readers
@pytest.mark.parametrize(
    ("images", "annotations"),
    [
        ("IMAGES", "ANNOTATIONS"),
        ("Images/Train", "LABELS/train"),
        ("train_images", "train-labels"),
        ("images/a/b/c", "labels/a/b/c"),
        ("train/images", "train/annotations/xmls"),
        ("flight1", "ground truth"),
        ("JPEGImages/site/day", "Annotations"),
        ("JPEGImages-trainval", "Annotations/Horizontal Bounding Boxes"),
        ("", "labels"),
        ("images", ""),
        ("", ""),
    ],
)
def test_new_image_does_not_take_same_named_annotation(reader, images, annotations):
    write_images(images)
    write_annotations(reader, annotations)
    assert_widths(reader, {images: ("123", 4)})
    for other_directory in ("flight2", "flight3/images", f"{images or '.'}/flight4"):
        write_images(other_directory, "2")
    assert_widths(reader, {images: ("123", 4)})


@parametrize_readers
@pytest.mark.parametrize("other_directory", ["flight2", "flight2/images", "images/flight2"])
def test_annotation_of_deleted_image_is_counted(reader, other_directory):
    write_images("images", "13")
    write_images(other_directory, "2")
    write_annotations(reader, "labels")
    assert_widths(reader, {"images": ("13", 4)})
    assert any("unrelated directory: 1 (" in note for note in scan_data(reader).notes)


@parametrize_readers
@pytest.mark.parametrize("layout", ["{site}/{role}", "{role}/{site}", "{site}_{role}", "{site}"])
def test_annotations_match_within_each_site(reader, layout):
    directories = {}
    for site, width in (("north", 4), ("south", 6)):
        directories[site] = layout.format(site=site, role="images")
        write_images(directories[site], "12" if site == "north" else "123")
        stems = "123" if site == "north" else "12"
        write_annotations(reader, layout.format(site=site, role="labels"), stems, width=width)
    assert_widths(reader, {directories["north"]: ("12", 4), directories["south"]: ("12", 6)})


@parametrize_readers
@pytest.mark.parametrize("images", ["JPEGImages", "flight1"])
@pytest.mark.parametrize(
    "preview_directory", ["AnnotationsVisualization", "vis", "Annotations/preview"]
)
def test_visualizations_are_not_annotated(reader, images, preview_directory):
    write_images(images)
    write_images(preview_directory)
    write_annotations(reader, "Annotations")
    assert_widths(reader, {images: ("123", 4)})


@parametrize_readers
def test_ambiguous_image_directory_is_rejected(reader):
    write_images("flight1")
    write_images("flight2")
    write_annotations(reader, "Annotations")
    for call in (lambda: scan_data(reader), lambda: reader.read_one(Path("data/flight2/1.png"))):
        with pytest.raises(InputError, match=r"could annotate any of .*flight1.*flight2"):
            call()


@parametrize_readers
def test_names_match_across_unicode_normal_forms(reader):
    stems = [normalize("NFD", "café")]
    write_images(normalize("NFD", "images/Zürich"), stems)
    write_annotations(reader, "labels/Zürich", ["café"], prefix="D:\\data\\Zürich\\")
    assert_widths(reader, {normalize("NFD", "images/Zürich"): (stems, 4)})


@pytest.mark.parametrize(
    "tags",
    [
        "<folder>flight2</folder><filename>{stem}.png</filename>",
        "<path>C:\\Users\\me\\Flight2\\{stem}.png</path>",
    ],
)
def test_voc_stated_directory_selects_image(tags):
    write_images("flight1")
    write_images("flight2", "12")
    write_annotations(Voc, "Annotations", tags=tags)
    assert_widths(Voc, {"flight2": ("12", 4)})


def test_voc_stated_filename_applies_when_no_image_has_the_stem():
    write_images("images", ["IMG_1", "2", "IMG_2"])
    write_annotations(Voc, "Annotations", "12", tags="<filename>IMG_{stem}.png</filename>")
    assert_widths(Voc, {"images": (["IMG_1", "2"], 4)})


@pytest.mark.parametrize("prefix", ["north/images/", "north\\images\\", "/old/north/images/"])
def test_coco_stated_directory_must_match(prefix):
    write_images("north/images", "1")
    write_images("south/images")
    write_annotations(Coco, "annotations", prefix=prefix)
    assert_widths(Coco, {"north/images": ("1", 4)})


def test_coco_split_files_may_share_one_image_directory():
    write_images("train")
    write_annotations(Coco, "annotations", "12", name="custom_train")
    write_annotations(Coco, "annotations", "3", name="custom_val")
    assert_widths(Coco, {"train": ("123", 4)})
    assert [sample.side for sample in scan_data(Coco).samples] == ["train", "train", "val"]


def test_yolo_caption_does_not_hide_labels():
    write_images("images")
    write_annotations(Yolo, "labels")
    Path("data/images/1.txt").write_text("a photograph of a road")
    assert_widths(Yolo, {"images": ("123", 4)})


@parametrize_readers
@pytest.mark.parametrize("site", ["test track", "test_track", "crash_test"])
def test_site_name_is_not_a_split(reader, site):
    for name, stems in ((site, "12"), ("highway", "34")):
        write_images(name, stems)
        write_annotations(reader, name, stems, name=name)
    assert [sample.side for sample in scan_data(reader).samples] == [None] * 4

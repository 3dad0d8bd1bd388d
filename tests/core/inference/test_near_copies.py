from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

import cilcore
from support import generate_noise, generate_texture, save_image, write_voc

PIXELS = {"backbone": {"use": "pixels"}, "view.size": 16, "classifier": {"use": "lda"}}


def train_model(data="known", **overrides):
    overrides = {**PIXELS, "data.test": False, **overrides}
    return cilcore.load(cilcore.run("general", data=data, overrides=overrides).folder / "model")


def list_tested_ids(model, data="query"):
    return sorted(example.id for example in model.evaluate(data).examples)


def write_textures(root, indices, side_length=96):
    for index in indices:
        save_image(
            f"{root}/{'ab'[index % 2]}/{index}.png",
            generate_texture(index, side_length, side_length + 20),
        )


COPY_TRANSFORMS = {
    "recompressed": lambda image: image,
    "enlarged": lambda image: image.resize((2 * image.width, 2 * image.height)),
    "brightened": lambda image: image.point(lambda value: 0.8 * value + 40).convert("RGB"),
    **{
        method.name: lambda image, method=method: image.transpose(method)
        for method in Image.Transpose
    },
}


@pytest.mark.parametrize("side_length", [24, 96, 400])
def test_evaluate_excludes_every_kind_of_near_copy(side_length):
    write_textures("known", range(len(COPY_TRANSFORMS)), side_length)
    write_textures("query", range(100, 106), side_length)
    for index, (name, transform) in enumerate(COPY_TRANSFORMS.items()):
        label = "ab"[index % 2]
        transform(Image.open(f"known/{label}/{index}.png")).save(
            f"query/{label}/{name}.jpg", quality=90
        )
    assert list_tested_ids(train_model()) == sorted(
        f"{'ab'[i % 2]}/{i}.png" for i in range(100, 106)
    )


def test_cli_counts_near_copies_of_later_tasks(cli):
    write_textures("known", range(6))
    write_textures("query", range(100, 102))
    model = train_model()
    for index in range(3):
        save_image(f"query/c/{index}.jpg", pixels := generate_texture(f"c{index}", 96, 96))
        model.learn({"c": pixels})
    model.save("taught")
    assert "2 test samples" not in (notes := cli("evaluate", "taught", "query").err)
    assert "excluded 3 test samples that are near copies" in notes
    assert "near copies" not in cli("evaluate", "taught", "query", "--keep-learned").err


def test_recompressed_images_and_crops_of_boxes_are_excluded():
    objects = [("a", 1, 1, 8, 100), ("b", 41, 41, 120, 120)]
    for root, indices, suffix in (("known", range(4), "png"), ("query", range(2, 6), "jpg")):
        for index in indices:
            pixels = generate_texture(index, 128, 128)
            paths = f"{root}/{index}.{suffix}", f"{root}/{index}.xml"
            write_voc(*paths, objects, (128, 128), lambda path, p=pixels: save_image(path, p))
    model = train_model()
    assert list_tested_ids(model) == ["4.jpg#0", "4.jpg#1", "5.jpg#0", "5.jpg#1"]
    for index in (0, 9):
        save_image(f"crops/b/{index}.jpg", generate_texture(index, 128, 128)[40:120, 40:120])
    assert list_tested_ids(model, "crops") == ["b/9.jpg"]


def render_conveyor(index):
    frame = generate_texture("conveyor", 128, 128)
    frame[44:84, 44:84] = generate_texture(index, 40, 40)
    return frame


def render_stroke(index):
    image = Image.new("L", (28, 28))
    ImageDraw.Draw(image).line((generate_noise(index, 6) % 24 + 2).tolist(), fill=255, width=3)
    return np.array(image)


@pytest.mark.parametrize(
    "render", [render_conveyor, render_stroke, lambda index: np.full((40, 40), index, np.uint8)]
)
def test_similar_new_images_are_still_tested(render):
    for index in range(60):
        save_image(
            f"{'known' if index < 40 else 'query'}/{'ab'[index % 2]}/{index}.png", render(index)
        )
    assert len(list_tested_ids(train_model())) == 20


def test_fixed_camera_copy_is_excluded():
    for index in range(42):
        save_image(
            f"{'known' if index < 40 else 'query'}/{'ab'[index % 2]}/{index}.png",
            render_conveyor(index),
        )
    Image.open(Path("known/a/0.png")).save("query/a/copy.jpg", quality=95)
    assert list_tested_ids(train_model()) == ["a/40.png", "b/41.png"]


def test_inputs_by_class_name_are_grouped_like_a_directory():
    write_textures("known", range(6))
    originals = [generate_texture(f"fox{index}", 96, 96) for index in range(5)]
    images = [*originals, *(pixels[:, ::-1] // 2 * 2 for pixels in originals[:4])]
    for index, pixels in enumerate(images):
        save_image(f"new/fox/{index}.png", pixels)
    for data in ("new", {"fox": images}, {"fox": "new/fox"}):
        model = train_model()
        model.learn(data)
        reference = model.learner.model.confidence
        counts = reference.groups[reference.labels == 2].unique(return_counts=True)[1]
        assert sorted(counts.tolist()) == [1, 2, 2, 2, 2]
    pixels = generate_texture("later", 96, 96)
    model.learn({"fox": [pixels, pixels[::-1]]})
    reference = model.learner.model.confidence
    assert len(reference.groups[reference.labels == 2].unique()) == 6

import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from cilcore import InputError
from cilcore.pictures import SUFFIXES, from_memory, read_picture
from support import generate_noise


def read_array(name):
    return read_picture(Path(name)).permute(1, 2, 0).numpy()


def create_exif(*entries):
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)


@pytest.mark.parametrize("suffix", [".heic", ".avif", ".jfif", ".jp2", ".tga", ".qoi", ".pcx"])
def test_format_is_listed_and_decoded(suffix):
    Image.new("RGB", (32, 24), (200, 100, 50)).save(f"a{suffix}")
    assert suffix in SUFFIXES
    assert read_array(f"a{suffix}") == pytest.approx(np.tile([200, 100, 50], (24, 32, 1)), abs=4)


def test_suffixes_exclude_documents_and_data_files():
    assert SUFFIXES.isdisjoint({".pdf", ".eps", ".h5", ".mpg", ".wmf", ".pcd", ".grib"})


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
def test_16_bit_color_keeps_depth_and_channel_order(suffix):
    pixels = np.random.default_rng(0).integers(0, 1024, (6, 9, 3), dtype=np.uint16)
    cv2.imwrite(f"a{suffix}", pixels[..., ::-1])
    assert np.array_equal((read_array(f"a{suffix}") * 65535).round(), pixels)
    with Image.open(f"a{suffix}") as image:
        assert torch.equal(from_memory(image, "a"), read_picture(Path(f"a{suffix}")))


@pytest.mark.parametrize(("dtype", "channel_count"), [("float32", 3), ("float64", 1)])
def test_float_tiff_without_pillow_mode_is_decoded(dtype, channel_count):
    pixels = np.random.default_rng(0).random((6, 9, channel_count)).astype(dtype)
    cv2.imwrite("a.tif", pixels[..., ::-1], [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    assert read_array("a.tif") == pytest.approx(pixels)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "array", "tensor", "16-bit"])
def test_transparency_is_composited_over_gray(mode):
    rgba = np.array([[[0, 0, 0, 255], [255] * 4, [0] * 4, [255, 255, 255, 0]]], np.uint8)
    if mode == "array":
        pixels = from_memory(rgba, "a") / 255
    elif mode == "tensor":
        pixels = from_memory(torch.from_numpy(rgba).permute(2, 0, 1) / 255, "a")
    elif mode == "16-bit":
        cv2.imwrite("a.png", rgba.astype(np.uint16) * 257)
        pixels = read_picture(Path("a.png"))
    else:
        Image.fromarray(rgba).convert(mode).save("a.png")
        pixels = read_picture(Path("a.png")) / 255
    assert pixels[0, 0].tolist() == pytest.approx([0, 1, 0.5, 0.5], abs=0.01)


@pytest.mark.parametrize(("mode", "key"), [("L", 7), ("RGB", (7, 7, 7))])
def test_color_key_is_transparent(mode, key):
    Image.fromarray(np.array([[0, 7, 255]], np.uint8)).convert(mode).save("a.png", transparency=key)
    assert read_array("a.png")[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize("alpha", [0, 255])
def test_opaque_or_unused_alpha_leaves_colors(alpha):
    pixels = generate_noise("a", 5, 5, 3)
    Image.fromarray(np.dstack([pixels, np.full((5, 5), alpha, np.uint8)])).save("a.png")
    assert np.array_equal(read_array("a.png"), pixels)


@pytest.mark.parametrize("suffix", [".tif", ".gif", ".png", ".webp"])
def test_multi_frame_file_is_rejected(suffix):
    first, *others = (Image.fromarray(generate_noise(index, 8, 8)) for index in range(3))
    first.save(f"a{suffix}", save_all=True, append_images=others)
    with pytest.raises(InputError, match=rf"a\{suffix}: it has 3 pages or frames"):
        read_array(f"a{suffix}")


def test_previews_and_overviews_are_not_pages():
    image, preview = Image.fromarray(generate_noise("a", 8, 8, 3)), Image.new("RGB", (4, 4))
    image.save("a.jpg", "MPO", save_all=True, append_images=[preview])
    assert read_array("a.jpg").shape == (8, 8, 3)
    image, overview = image.copy(), preview.copy()
    overview.encoderinfo = {"tiffinfo": {254: 1}}
    image.save("a.tif", save_all=True, append_images=[overview])
    assert np.array_equal(read_array("a.tif"), image)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".png", ".tif", ".heic"])
def test_orientation_matches_pillow(orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(generate_noise("a", 16, 24, 3)).save(f"a{suffix}", exif=exif.tobytes())
    with Image.open(f"a{suffix}") as image:
        expected = np.array(ImageOps.exif_transpose(image))
    assert np.array_equal(read_array(f"a{suffix}"), expected)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_16_bit_color_is_oriented(suffix):
    pixels = np.random.default_rng(0).integers(0, 65536, (6, 9, 3), dtype=np.uint16)
    orientation = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)
    if suffix == ".png":
        exif = np.frombuffer(create_exif(orientation)[6:], np.uint8)
        cv2.imwriteWithMetadata("a.png", pixels[..., ::-1], [cv2.IMAGE_METADATA_EXIF], [exif])
    else:
        cv2.imwrite("a.tif", pixels[..., ::-1])
        planar_configuration = struct.pack("<HHIHH", 0x011C, 3, 1, 1, 0)
        content = Path("a.tif").read_bytes()
        Path("a.tif").write_bytes(content.replace(planar_configuration, orientation))
    assert np.array_equal((read_array(f"a{suffix}") * 65535).round(), np.rot90(pixels, -1))


@pytest.mark.parametrize(
    "orientation",
    [struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0), struct.pack("<HHI4s", 0x0112, 2, 2, b"6")],
)
def test_mistyped_exif_tags_do_not_stop_orientation(orientation):
    image = Image.fromarray(generate_noise("a", 8, 16))
    image.save("plain.jpg")
    image.save("a.jpg", exif=create_exif(orientation, struct.pack("<HHI4s", 0x011B, 2, 3, b"96")))
    expected = np.rot90(read_array("plain.jpg"), -1)
    assert np.array_equal(read_array("a.jpg"), expected)
    with Image.open("a.jpg") as opened:
        assert np.array_equal(from_memory(opened, "a").permute(1, 2, 0), expected)

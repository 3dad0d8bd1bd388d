"""Classifies images with an exported model, using only onnxruntime and Pillow.

    cilcore export runs/aga/model model.onnx
    python examples/predict_with_onnx.py model.onnx IMAGE...

For a model that was trained on boxes, each image must be the crop of one box. Images must be
encoded like the training images; Pillow reads 16-bit and float data only in grayscale.
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def read_pixels(file, intensity):
    """Return [height, width, channels], with the model's intensity range mapped to [0, 1]."""
    image = ImageOps.exif_transpose(Image.open(file))
    encoding = {"I": "integer", "F": "float"}.get(image.mode[0], "8-bit")
    if encoding != (expected := intensity["encoding"] if intensity else "8-bit"):
        sys.exit(f"{file} has {encoding} values, but the model was trained on {expected} values")
    if encoding != "8-bit":
        low, high = intensity["range"]
        pixels = (np.asarray(image, np.float32)[..., None] - low) / (high - low)
        return pixels.clip(0, 1) if intensity["clip"] else pixels
    rgba = np.asarray(image.convert("RGBA"), np.float32)
    pixels, opacity = rgba[..., :3], rgba[..., 3:] / 255
    # An alpha channel of zeros is unused. A model with no intensity metadata ignores alpha.
    if intensity and (opacity.any() or pixels.min() == pixels.max()):
        pixels = (pixels * opacity + 127.5 * (1 - opacity)).round()  # over mid-gray
    return pixels / 255


def preprocess_image(pixels, view, is_box):
    """Apply the view "square", "chip" or "target-chip", and return [3, size, size] in [0, 1]."""
    size, window = view["size"], view["window"]
    if window and not is_box:
        for crop_size in (window, round(window * view.get("inner", 1))):
            top, left = (max(0, length - crop_size) // 2 for length in pixels.shape[:2])
            pixels = pixels[top : top + crop_size, left : left + crop_size]
    height = width = size
    if view["use"] in ("chip", "target-chip"):
        amplitude = pixels.mean(axis=2, keepdims=True)
        pixels = np.sign(amplitude) * np.abs(amplitude) ** view["power"]
    elif view["use"] != "square":
        sys.exit(f"this example does not support the view {view['use']!r}")
    elif view["fit"] == "pad" or (view["fit"] == "auto" and is_box):
        longest = max(pixels.shape[:2])
        height, width = (max(1, round(length * size / longest)) for length in pixels.shape[:2])
    image = np.zeros((3, size, size), np.float32)
    top, left = (size - height) // 2, (size - width) // 2
    image[:, top : top + height, left : left + width] = [
        Image.fromarray(channel).resize((width, height), Image.Resampling.BILINEAR)
        for channel in pixels.transpose(2, 0, 1)
    ]
    return image


def main(model, *files):
    session = onnxruntime.InferenceSession(model)
    encoded_metadata = session.get_modelmeta().custom_metadata_map
    metadata = {key: json.loads(text) for key, text in encoded_metadata.items()}
    decoded = (read_pixels(file, metadata.get("intensity")) for file in files)
    images = [
        preprocess_image(pixels, metadata["view"], metadata["trained_on_boxes"])
        for pixels in decoded
    ]
    (probabilities,) = session.run(["probabilities"], {"images": np.stack(images)})
    for file, row in zip(files, probabilities, strict=True):
        print(file, metadata["classes"][row.argmax()], f"{row.max():.4f}", sep="\t")


if __name__ == "__main__":
    main(*sys.argv[1:])

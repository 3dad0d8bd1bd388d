"""Decodes image files, Pillow images and arrays to tensors of shape [1 or 3, height, width].

8-bit images give uint8. Wider integers give float32, divided by 65,535, and floats keep their
values. `cilcore.data.intensity` then maps those to the intensity scale of the data set.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError
from torch import Tensor

from cilcore.errors import InputError

pillow_heif.register_heif_opener()

DECODING_VERSION = 3
"""Part of every cache key. Increment it when a file would decode to other pixels."""
UINT16_MAXIMUM = 65535
INTEGER_MAXIMA = (255, 1023, 4095, 16383, UINT16_MAXIMUM)
"""The white levels of 8, 10, 12, 14 and 16 bits."""

# Pillow only identifies or writes these, or needs an external program to render them.
_UNDECODABLE_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "PALM", "PDF", "WMF"}
# Usually Gerber files, Windows patches, point clouds and Visio templates.
_AMBIGUOUS_SUFFIXES = {".gbr", ".msp", ".pcd", ".vst"}
SUFFIXES = frozenset(
    suffix
    for suffix, image_format in Image.registered_extensions().items()
    if image_format not in _UNDECODABLE_FORMATS and suffix not in _AMBIGUOUS_SUFFIXES
)
"""The lower-case suffixes of the supported image formats, such as ".png"."""
_DECODING_ERRORS = (
    *(OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError, IndexError),
    *(struct.error, Image.DecompressionBombError),
)
# Their other frames are previews, depth maps or layers of one primary image.
_FORMATS_WITH_PRIMARY_IMAGE = {"HEIF", "MPO", "PSD"}
_TIFF_OVERVIEW_OR_MASK = 0b101

_dropped_features = ContextVar[set[str] | None]("dropped_features", default=None)


@contextmanager
def use_legacy_decoding(is_enabled: bool) -> Iterator[set[str]]:
    """Decode, in this thread, as for a model that records no intensity scale.

    Such a model was trained on the first frame of each file, without alpha and with 8-bit color.

    Yields:
        A set that receives the name of each feature that this decoding drops.
    """
    dropped_features: set[str] = set()
    token = _dropped_features.set(dropped_features if is_enabled else None)
    try:
        yield dropped_features
    finally:
        _dropped_features.reset(token)


def _should_decode(feature: str) -> bool:
    """Return whether to decode a `feature` that an image has. If not, record it as dropped."""
    if (dropped_features := _dropped_features.get()) is not None:
        dropped_features.add(feature)
    return dropped_features is None


@contextmanager
def open_picture(path: Path) -> Iterator[Image.Image]:
    """Open an image file with Pillow for a `with` block, reading only its header.

    Raises:
        InputError: The format is unsupported, or decoding fails, on opening or within the block.
            The message names `path`.
    """
    try:
        with Image.open(path) as image:
            if image.format in _UNDECODABLE_FORMATS:
                raise ValueError(f"the {image.format} format is not supported")
            yield image
    except _DECODING_ERRORS as error:
        raise InputError(f"cannot read the image {path}: {error}") from error


def read_picture(path: Path, *, upright: bool = True) -> Tensor:
    """Decode an image file. Transparent pixels are composited over mid gray.

    Args:
        path: The file.
        upright: Whether to apply the EXIF orientation.

    Returns:
        [1 or 3, height, width]: uint8 for an 8-bit image, and otherwise float32. Wider integers are
        divided by 65,535, and floats keep their values.

    Raises:
        InputError: The file is corrupt or unsupported, or has several pages or frames.
    """
    try:
        with open_picture(path) as image:
            if (frame_count := _count_frames(image)) > 1 and _should_decode("later frames"):
                _check_frame_count(frame_count)
            if _should_decode_16_bit_color(image):
                pixels = _decode_16_bit_color(image, path)
            else:
                pixels = _convert_pillow_image(image)
            return _to_tensor(_orient(pixels, image) if upright else pixels)
    except InputError as error:
        # Pillow has no mode for a TIFF of float color or of float64.
        if isinstance(error.__cause__, UnidentifiedImageError) and _is_tiff(path):
            try:
                return _to_tensor(_convert_array(_decode_with_opencv(path)))
            except ValueError as cause:
                raise InputError(f"cannot read the image {path}: {cause}") from cause
        raise


def from_pillow(image: Image.Image) -> Tensor:
    """Convert the current frame of a Pillow image, ignoring its EXIF orientation.

    Returns:
        [1 or 3, height, width], with the dtype and scale of `read_picture`.
    """
    return _to_tensor(_convert_pillow_image(image))


def from_memory(array: object, name: str) -> Tensor:
    """Convert an in-memory image to a tensor.

    Args:
        array: A Pillow image, whose EXIF orientation is applied, a channels-last NumPy array or a
            channels-first tensor. An array or tensor is 2-D, or has 1, 3 or 4 channels.
        name: The image's name in error messages.

    Returns:
        [1 or 3, height, width], with the dtype and scale of `read_picture`.

    Raises:
        InputError: `array` has an unsupported type, shape or dtype, or non-finite values.
    """
    try:
        if isinstance(array, Image.Image):
            if (filename := getattr(array, "filename", "")) and _should_decode_16_bit_color(array):
                return read_picture(Path(filename))
            return _to_tensor(_orient(_convert_pillow_image(array), array))
        return _to_tensor(_convert_array(_get_channels_last(array, name)))
    except _DECODING_ERRORS as error:
        raise InputError(f"cannot read {name}: {error}") from error


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, from 1 to 8, whichever type the tag is stored as."""
    value = image.getexif().get(ExifTags.Base.Orientation, 1)
    if isinstance(value, bytes):
        value = value[0] if value else 1
    with suppress(TypeError, ValueError):
        if 1 <= (orientation := int(value)) <= 8:
            return orientation
    return 1


def _orient(pixels: NDArray[Any], image: Image.Image) -> NDArray[Any]:
    # ImageOps.exif_transpose also rewrites the EXIF block, which fails on any mistyped tag.
    orientation = 1 if image.format == "TIFF" else get_orientation(image)  # The decoders do TIFF.
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


def _count_frames(image: Image.Image) -> int:
    if image.format in _FORMATS_WITH_PRIMARY_IMAGE or not getattr(image, "is_animated", False):
        return 1
    if image.format != "TIFF":
        return int(getattr(image, "n_frames", 1))
    subfile_types = [
        page.getexif().get(ExifTags.Base.NewSubfileType, 0)
        for page in ImageSequence.Iterator(image)
    ]
    image.seek(0)
    return 1 + sum(not flags & _TIFF_OVERVIEW_OR_MASK for flags in subfile_types[1:])


def _check_frame_count(frame_count: int) -> None:
    if frame_count > 1:
        raise ValueError(f"it has {frame_count} pages or frames; save each as a separate file")


def _is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def _should_decode_16_bit_color(image: Image.Image) -> bool:
    return _has_16_bit_color(image) and _should_decode("16-bit color")


def _has_16_bit_color(image: Image.Image) -> bool:
    """Return whether Pillow would reduce this image, which is not loaded yet, to 8 bits."""
    tiles = getattr(image, "tile", ())
    if image.mode not in ("RGB", "RGBA") or not tiles:
        return False
    if image.format == "TIFF":
        return bool(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 8)) > 8)
    if image.format == "PPM":
        return bool(tiles[0].args[-1] == UINT16_MAXIMUM)
    return image.format == "PNG" and ";16" in tiles[0].args


def _decode_16_bit_color(image: Image.Image, path: Path) -> NDArray[Any]:
    pixels = _decode_with_opencv(path)
    # A TIFF's fourth channel can be another spectral band.
    return _convert_array(pixels if image.has_transparency_data else pixels[..., :3])


def _decode_with_opencv(path: Path) -> NDArray[Any]:
    """Return [height, width, channels] at the file's own depth, in RGB or RGBA order."""
    import cv2  # Slow to import, and 8-bit data does not need it here.

    try:
        _, pages = cv2.imdecodemulti(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error as error:
        raise ValueError(f"OpenCV cannot decode it: {error.err}") from error
    if not pages:
        raise ValueError("it is damaged, or its sample format is not supported")
    _check_frame_count(sum(page.shape == pages[0].shape for page in pages))
    pixels = np.atleast_3d(pages[0])
    return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]] if pixels.shape[2] >= 3 else pixels


def _convert_pillow_image(image: Image.Image) -> NDArray[Any]:
    image.load()
    has_alpha = image.has_transparency_data and _should_decode("transparency")
    if image.mode.startswith(("I", "F")):  # Pillow's `convert` would clip these at 255.
        pixels = np.atleast_3d(np.array(image))
        if has_alpha:
            is_opaque = pixels != image.info["transparency"]
            pixels = _composite(pixels, is_opaque * UINT16_MAXIMUM)
        return _to_float32(pixels)
    mode = ("L" if image.mode in ("1", "L", "LA", "La") else "RGB") + "A" * has_alpha
    pixels = np.atleast_3d(np.array(image if image.mode == mode else image.convert(mode)))
    return _composite(pixels[..., :-1], pixels[..., -1:]) if has_alpha else pixels


def _get_channels_last(array: object, name: str) -> NDArray[Any]:
    if isinstance(array, Tensor):
        tensor = array.float() if array.is_floating_point() else array
        array = (tensor.movedim(0, -1) if tensor.ndim == 3 else tensor).detach().cpu().numpy()
    if not isinstance(array, np.ndarray):
        raise InputError(f"{name} is a {type(array).__name__}, not a path, image or array")
    pixels = np.atleast_3d(array)
    if array.ndim not in (2, 3) or pixels.shape[2] not in (1, 3, 4) or not array.size:
        raise InputError(
            f"{name} is not an image: an array must be [height, width] or [height, width, "
            "channels], and a tensor [channels, height, width], with 1, 3 or 4 channels"
        )
    if _dropped_features.get() is not None and pixels.dtype not in (np.uint8, np.uint16):
        is_integral = pixels.max() > 1 and (pixels == pixels.round()).all()
        if pixels.dtype.kind != "f" or is_integral:
            raise InputError(
                f"{name} has an unclear scale, and the model records none: give uint8, uint16, "
                "or floats from 0 to 1"
            )
    return pixels.copy()


def _convert_array(pixels: NDArray[Any]) -> NDArray[Any]:
    if pixels.dtype.kind == "b":
        pixels = pixels.astype(np.uint8) * 255
    if pixels.dtype.kind not in "uif":
        raise ValueError(f"its dtype must be an integer or a float, got {pixels.dtype}")
    color = pixels[..., :3]
    if pixels.shape[2] == 4 and _should_decode("transparency"):
        color = _composite(color, pixels[..., 3:])
    return color if color.dtype == np.uint8 else _to_float32(color)


def _to_float32(pixels: NDArray[Any]) -> NDArray[np.float32]:
    values = pixels.astype(np.float32)
    if not np.isfinite(values).all():
        raise ValueError("some of its pixels are not finite")
    return values if pixels.dtype.kind == "f" else values / np.float32(UINT16_MAXIMUM)


def _composite(color: NDArray[Any], alpha: NDArray[Any]) -> NDArray[Any]:
    """Blend `color` over mid gray, against which both black and white are visible."""
    opaque = _estimate_white_level(alpha)
    # Some programs write an alpha channel of zeros that they do not use.
    is_unused = not alpha.any() and color.min() != color.max()
    if is_unused or alpha.min() == opaque:
        return color
    white = _estimate_white_level(color) if color.any() else opaque
    opacity = alpha.astype(np.float32) / opaque
    blended = color * opacity + white / 2 * (1 - opacity)
    result: NDArray[Any] = blended if color.dtype.kind == "f" else blended.round()
    return result.astype(color.dtype)


def _estimate_white_level(values: NDArray[Any]) -> float:
    peak = float(values.max())
    if values.dtype.kind == "f" and peak < 2:
        return 1
    return next((maximum for maximum in INTEGER_MAXIMA if peak <= maximum), peak)


def _to_tensor(pixels: NDArray[Any]) -> Tensor:
    # `ascontiguousarray` would keep the negative stride of a flipped axis of length 1.
    is_usable = pixels.flags.c_contiguous and min(pixels.strides) >= 0
    return torch.from_numpy(pixels if is_usable else pixels.copy()).permute(2, 0, 1)

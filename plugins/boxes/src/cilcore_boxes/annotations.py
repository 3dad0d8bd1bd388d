"""Converts the annotations of any format to pixel boxes and samples."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
from PIL import Image

from cilcore import Box, Sample
from cilcore.files import ScanLog
from cilcore.pictures import get_orientation, open_picture

Edges = tuple[float, float, float, float]
"""Left, top, right and bottom. An unreadable edge is NaN."""

_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
_PNG_METADATA = frozenset({"exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"})
_PNG_TRAILER_BYTES = 2**17


@attrs.frozen
class AnnotatedObject:
    """One object, as its annotation states it."""

    label: str
    edges: Edges
    exclusion_reason: str | None = None
    """Why the object is excluded from training and evaluation, or None if it is not."""
    legacy_edges: Edges | None = None
    """The edges for `Sample.legacy_box`, if they differ from `edges`."""


@attrs.frozen
class Annotation:
    """The objects of one image, independent of the file format."""

    size: tuple[float, float] | None
    """The image's width and height, if the annotation states them."""
    objects: Sequence[AnnotatedObject]
    is_normalized: bool = False
    """Whether the edges are fractions of the image's width and height, rather than pixels."""
    is_one_based: bool = False
    """Whether the edges are inclusive pixel indices that start at 1."""


@attrs.frozen
class Frame:
    """The pixel grid that an image's box coordinates refer to."""

    width: int
    height: int
    is_upright: bool
    """Whether the grid is that of the image after its EXIF rotation."""


def infer_frame(image_path: Path, annotation: Annotation) -> Frame | None:
    """Return the grid that `annotation` refers to, or None if its size fits neither orientation.

    Annotation tools differ on whether coordinates precede the EXIF rotation, so `annotation.size`
    decides. Without a size, the coordinates refer to the upright image.
    """
    with open_picture(image_path) as image:
        width, height = image.size
        is_transposed = _has_swapped_axes(image, image_path)
    upright_size = (height, width) if is_transposed else (width, height)
    if annotation.size in (None, upright_size):
        return Frame(*upright_size, is_upright=True)
    return Frame(width, height, is_upright=False) if annotation.size == (width, height) else None


def _has_swapped_axes(image: Image.Image, path: Path) -> bool:
    """Return whether the upright image's size is the transpose of `image.size`."""
    if image.format == "TIFF":  # Pillow reports the rotated size. So does the HEIC plugin.
        return False
    # For a PNG, `get_orientation` decodes all pixels, to reach an eXIf chunk that may follow them.
    if image.format == "PNG" and _PNG_METADATA.isdisjoint(image.info):
        return _has_trailing_exif(path) and get_orientation(image) in _TRANSPOSING_ORIENTATIONS
    return get_orientation(image) in _TRANSPOSING_ORIENTATIONS


def _has_trailing_exif(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _PNG_TRAILER_BYTES))
        return b"eXIf" in file.read()


def make_samples(
    image_name: str, annotation: Annotation, frame: Frame, scan_log: ScanLog
) -> Iterator[Sample]:
    """Yield a sample for each valid box, rounded to whole pixels and clipped to `frame`.

    Args:
        image_name: The image's path relative to the data root. A sample's id is `image_name#N`,
            where N is the object's index in `annotation`, counting the excluded objects too.
        annotation: The image's objects.
        frame: The pixel grid that the coordinates refer to.
        scan_log: Counts the boxes that are excluded, corrected or rounded.
    """
    scales = (frame.width, frame.height) * 2 if annotation.is_normalized else (1,) * 4
    for index, item in enumerate(annotation.objects):
        sample_id = f"{image_name}#{index}"
        if item.exclusion_reason:
            scan_log.add(f"boxes left out, as {item.exclusion_reason}", sample_id)
            continue
        if not item.label or not all(map(math.isfinite, item.edges)):
            scan_log.add("boxes left out, as they lack a name or a coordinate", sample_id)
            continue
        rounded = _round_edges(item.edges, scales)
        if (box := _clip_box(rounded, frame, is_one_based=annotation.is_one_based)) is None:
            scan_log.add("boxes left out, as they cover no pixel", sample_id)
            continue
        is_inside = 0 <= rounded.left <= rounded.right <= frame.width
        if not (is_inside and 0 <= rounded.top <= rounded.bottom <= frame.height):
            scan_log.add(
                "boxes corrected, as they were inverted or crossed the image edge", sample_id
            )
        elif rounded != item.edges and not annotation.is_normalized:
            scan_log.add("boxes rounded to whole pixels", sample_id)
        legacy_box = _clip_box(_round_edges(item.legacy_edges or item.edges, scales), frame)
        legacy_box = None if legacy_box == box else legacy_box
        yield Sample(
            id=sample_id, label=item.label, picture=image_name, box=box, legacy_box=legacy_box
        )


def _round_edges(edges: Edges, scales: Sequence[int]) -> Box:
    return Box(*(math.floor(edge * scale + 0.5) for edge, scale in zip(edges, scales, strict=True)))


def _clip_box(box: Box, frame: Frame, *, is_one_based: bool = False) -> Box | None:
    """Return the part of `box` inside `frame`, with sorted edges, or None if it is empty."""
    (left, right), (top, bottom) = sorted(box[::2]), sorted(box[1::2])
    left, top = max(left - is_one_based, 0), max(top - is_one_based, 0)
    right, bottom = min(right, frame.width), min(bottom, frame.height)
    return Box(left, top, right, bottom) if left < right and top < bottom else None

"""Parses YOLO label files: boxes, polygons, oriented boxes and poses."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import attrs

from cilcore import InputError
from cilcore.limits import SMALL_FILE, read_text
from cilcore_boxes.annotations import AnnotatedObject, Annotation, Edges

_MAX_COORDINATE = 2
_MIN_POSE_EVIDENCE_ROWS = 10


@attrs.frozen
class Row:
    """One line of a label file."""

    class_index: int
    values: Sequence[float]
    location: str
    """The file and line number, for error messages."""


def read_rows(file: Path) -> list[Row]:
    """Return the rows of `file`. Raise InputError for a line that is not a class and numbers."""
    rows = []
    for line_number, line in enumerate(read_text(file, SMALL_FILE).splitlines(), 1):
        if not (tokens := line.split()):
            continue
        location = f"{file}, line {line_number}"
        try:
            label, *values = map(float, tokens)
            if len(values) < 4 or label % 1 or label < 0:
                raise ValueError
        except ValueError:
            raise InputError(
                f"{location}: expected `class x y width height`, got {line!r:.80}"
            ) from None
        _check_coordinates(values[:4], location)
        rows.append(Row(int(label), values, location))
    return rows


def is_label_file(file: Path) -> bool:
    """Return whether `file` parses as YOLO labels, as an empty file does and a caption does not."""
    with contextlib.suppress(InputError):
        read_rows(file)
        return True
    return False


def convert_rows(
    rows: Iterable[Row], names: Mapping[int, str], keypoint_value_count: int
) -> Annotation:
    """Return the annotation that `rows` state.

    Args:
        rows: The rows of one file.
        names: The class names by index. If empty, the indices are the names.
        keypoint_value_count: The number of values after each box, or 0 if it is not stated.
    """
    objects = []
    for row in rows:
        if names and row.class_index not in names:
            raise InputError(
                f"{row.location}: class {row.class_index} has no name; "
                f"{len(names)} class names are defined"
            )
        label = names.get(row.class_index, str(row.class_index))
        objects.append(_convert_row(row, label, keypoint_value_count))
    return Annotation(None, objects, is_normalized=True)


def _convert_row(row: Row, label: str, keypoint_value_count: int) -> AnnotatedObject:
    values, count = row.values, len(row.values)
    x, y, width, height = values[:4]
    box = _compute_bounds([x - width / 2, y - height / 2, x + width / 2, y + height / 2])
    if count <= 5:  # One extra value is a detector's confidence.
        return AnnotatedObject(label, box)
    if keypoint_value_count and count - 4 - keypoint_value_count not in (0, 1):
        raise InputError(
            f"{row.location}: kpt_shape requires {4 + keypoint_value_count} values after the "
            f"class, got {count}"
        )
    if keypoint_value_count or _has_visibility_flags(values):
        is_polygon_length = count % 2 == 0 and all(map(math.isfinite, values))
        legacy_edges = _compute_bounds(values) if is_polygon_length else None
        return AnnotatedObject(label, box, legacy_edges=legacy_edges)
    if count % 2:
        raise InputError(
            f"{row.location}: expected `class x y width height` or a class and a polygon, "
            f"got {count} values after the class"
        )
    _check_coordinates(values, row.location)
    return AnnotatedObject(label, _compute_bounds(values))


def _has_visibility_flags(values: Sequence[float]) -> bool:
    """Return whether `values` is a box and (x, y, visibility) triples, and cannot be a polygon."""
    flags = set(values[6::3])
    is_possible = len(values) % 3 == 1 and flags <= {0, 1, 2}
    return is_possible and (2 in flags or len(values) % 2 == 1 or not any(values[4:]))


def check_rows_are_not_poses(rows: Sequence[Row]) -> None:
    """Raise InputError if rows that have no `kpt_shape` are evidently boxes with (x, y) keypoints.

    Such rows have one length, and their points lie inside the box of the first four values. Read
    as a polygon, (width, height) would be a vertex far from all the others.
    """
    rows = [row for row in rows if len(row.values) > 5 and not _has_visibility_flags(row.values)]
    if len(rows) < _MIN_POSE_EVIDENCE_ROWS or len({len(row.values) for row in rows}) > 1:
        return
    pose_count = 0
    for row in rows:
        x, y, width, height = row.values[:4]
        is_inside = [
            abs(point_x - x) <= 0.55 * width and abs(point_y - y) <= 0.55 * height
            for point_x, point_y in zip(row.values[2::2], row.values[3::2], strict=False)
            if point_x or point_y
        ]
        fits_image = min(x, 1 - x) >= 0.49 * width and min(y, 1 - y) >= 0.49 * height
        pose_count += fits_image and len(is_inside) > 1 and not is_inside[0] and all(is_inside[1:])
    if pose_count > 0.6 * len(rows):
        raise InputError(
            f"{rows[0].location}: these labels look like boxes with keypoints, not polygons; "
            f"state `kpt_shape: [{(len(rows[0].values) - 4) // 2}, 2]` in data.yaml"
        )


def _compute_bounds(points: Sequence[float]) -> Edges:
    xs, ys = points[::2], points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def _check_coordinates(values: Iterable[float], location: str) -> None:
    if any(abs(value) > _MAX_COORDINATE for value in values):
        raise InputError(f"{location}: coordinates must be normalized to [0, 1], not in pixels")

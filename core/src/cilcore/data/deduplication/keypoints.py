"""Extracts ORB keypoints, and verifies geometrically that two images show one scene.

ORB's descriptors are bits, so matching is integer arithmetic that is identical on every CPU.
Only OpenCV's smoothing rounds: without FMA instructions, one keypoint in 10,000 differs in a bit.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cilcore.pictures import resize

MIN_SIDE_LENGTH = 64
"""Smaller images have too few keypoints to match."""
WORKING_SIDE_LENGTHS = (128, 384)
"""An image is resized until its area lies between those of these squares."""
PIXELS_PER_KEYPOINT = 32
LEVEL_SCALE = 1.2
CONTRAST_WINDOW, CONTRAST_FLOOR = 31, 3
MAX_DISTANCE_RATIO = 0.9
MIN_INLIERS = 18
FAINT_CONTRAST, MIN_FAINT_INLIERS = 1.25, 4
"""Some inliers must have at most 1.25 times the median contrast: a shared shape is no scene."""
INLIER_TOLERANCE = 3.05
"""In pixels. No integer offset has this length, so rounding decides no inlier."""
MIN_SPREAD, MIN_SPREAD_FRACTION = 19, 0.18
"""The inliers' deviation along their narrow axis must reach either: in pixels, or over the width
of the images' overlap. That of a logo, or of one rigid target on other clutter, does not."""
MAX_AREA_RATIO = 9

_FIELDS = ("x", "y", "column", "row", "angle", "level", "is_faint")
KEYPOINT = np.dtype(
    [
        ("bits", np.uint8, 32),
        *((name, np.int16) for name in _FIELDS),
    ]
)
type Keypoints = NDArray[np.void]
"""[K] records of KEYPOINT: x and y in the view, column and row in the image, and degrees."""


class ViewSettings(NamedTuple):
    """How one view of an image is resized, and where its keypoints are detected."""

    factors: tuple[float, float] = (1, 1)
    """On the height and the width."""
    max_keypoints: int = 1000
    level_count: int = 6
    edge_distance: int = 16
    inner_fraction: float = 0
    """The side length of the central rectangle that gets no keypoints."""


VIEWS = {
    "full": ViewSettings(),
    # ORB tolerates little tilt. This makes a near road look as it does from further back.
    "foreshortened": ViewSettings(factors=(0.52, 0.83), max_keypoints=500),
    # Adjacent frames may share only a narrow strip.
    "border": ViewSettings(level_count=2, edge_distance=8, inner_fraction=0.6),
}


def extract_keypoints(image: Tensor, view: str = "full") -> Keypoints:
    """Describe the corners in one of VIEWS of a [1 or 3, height, width] image, strongest first."""
    if min(image.shape[1:]) < MIN_SIDE_LENGTH:
        return np.zeros(0, KEYPOINT)
    factors, max_keypoints, level_count, edge_distance, inner_fraction = VIEWS[view]
    gray, contrast = _normalize_contrast(_resize_to_grayscale(image, factors))
    count = min(max_keypoints, gray.size // PIXELS_PER_KEYPOINT)
    detector = cv2.ORB.create(count, LEVEL_SCALE, level_count, edgeThreshold=edge_distance)
    mask = None
    if inner_fraction:
        top, left = (round(length * (1 - inner_fraction) / 2) for length in gray.shape)
        mask = np.full_like(gray, 255)
        mask[top:-top, left:-left] = 0
    detections, bits = detector.detectAndCompute(gray, mask)
    keypoints = np.zeros(len(detections), KEYPOINT)
    if not detections:
        return keypoints
    x, y, angle, level, response = np.array(
        [(*point.pt, point.angle, point.octave, point.response) for point in detections]
    ).T
    keypoints["bits"], keypoints["level"] = bits, level
    keypoints["x"], keypoints["y"], keypoints["angle"] = np.rint([x, y, angle])
    keypoints["column"], keypoints["row"] = np.rint([x / factors[1], y / factors[0]])
    local_contrast = contrast[keypoints["y"], keypoints["x"]]
    keypoints["is_faint"] = local_contrast <= FAINT_CONTRAST * np.median(local_contrast)
    return np.asarray(keypoints[np.lexsort((x, y, level, -response))], KEYPOINT)


def _resize_to_grayscale(image: Tensor, factors: tuple[float, float]) -> NDArray[np.uint8]:
    if image.dtype != torch.uint8:
        extent = (image.max() - image.min()).clamp(min=1e-30)
        image = (255 * (image - image.min()) / extent).round().byte()
    side_length = math.sqrt(image[0].numel())
    scale = min(max(side_length, WORKING_SIDE_LENGTHS[0]), WORKING_SIDE_LENGTHS[1]) / side_length
    height, width = (
        max(1, round(scale * f * n)) for f, n in zip(factors, image.shape[1:], strict=True)
    )
    pixels = resize(image, height, width).permute(1, 2, 0).contiguous().numpy()
    return np.asarray(
        cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if len(image) == 3 else pixels[..., 0]
    )


def _normalize_contrast(gray: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Return the normalized image, in which faint texture has keypoints, and the local contrast."""
    area = CONTRAST_WINDOW**2

    def sum_windows(values: NDArray[np.uint8]) -> NDArray[np.int32]:
        window = (CONTRAST_WINDOW, CONTRAST_WINDOW)
        return np.asarray(cv2.boxFilter(values, cv2.CV_32S, window, normalize=False), np.int32)

    detail = gray.astype(np.int32) * area - sum_windows(gray)
    contrast = sum_windows((np.abs(detail) // area).astype(np.uint8)) + CONTRAST_FLOOR * area
    return np.clip(128 + 40 * detail // contrast, 0, 255).astype(np.uint8), contrast


def match_keypoints(first: Keypoints, second: Keypoints) -> tuple[Keypoints, Keypoints]:
    """Return the one-to-one matches that pass the ratio test, as two aligned arrays."""
    if min(len(first), len(second)) < MIN_INLIERS:
        return first[:0], second[:0]
    bits, others = (np.ascontiguousarray(keypoints["bits"]) for keypoints in (first, second))
    distances, nearest = cv2.batchDistance(bits, others, cv2.CV_32S, normType=cv2.NORM_HAMMING, K=2)
    rows = np.flatnonzero(distances[:, 0] < MAX_DISTANCE_RATIO * distances[:, 1])
    rows = rows[np.argsort(distances[rows, 0], kind="stable")]
    rows = rows[np.unique(nearest[rows, 0], return_index=True)[1]]
    return first[rows], second[nearest[rows, 0].astype(np.intp)]


def has_moved(source: Keypoints, target: Keypoints) -> NDArray[np.bool_]:
    """Flag the matches that change position. The others are overlays or static background."""
    return np.abs(_get_positions(target) - _get_positions(source)) > INLIER_TOLERANCE


def are_consistent(
    source: Keypoints, target: Keypoints, rows: NDArray[np.intp], other_rows: NDArray[np.intp]
) -> NDArray[np.bool_]:
    """Flag the pairs of matches whose offset follows the rotation and scale of the first match."""

    def compute_similarity(indices: NDArray[np.intp]) -> NDArray[np.complex128]:
        level, angle = (target[key][indices] - source[key][indices] for key in ("level", "angle"))
        return np.asarray(np.exp(math.log(LEVEL_SCALE) * level + 1j * np.pi / 180 * angle))

    def compute_offset(keypoints: Keypoints) -> NDArray[np.complex128]:
        x, y = (keypoints[key][other_rows] - keypoints[key][rows] for key in "xy")
        return np.asarray(x + 1j * y.astype(np.float64))

    similarity = compute_similarity(rows)
    expected = similarity * compute_offset(source)
    # The limits are not round, so that no integer offset meets one within rounding.
    return np.asarray(
        (np.abs(compute_offset(target) - expected) < 0.3001 * np.abs(expected))
        & (np.abs(compute_similarity(other_rows) / similarity - 1) < 0.4001)
        & (np.abs(expected) > 2 * INLIER_TOLERANCE)
    )


def is_one_scene(source: Keypoints, target: Keypoints, extent: float) -> bool:
    """Test whether one plausible homography explains enough of two images' aligned matches.

    Args:
        source: The matched keypoints of one image.
        target: Their partners in the other image.
        extent: The side length of the smaller image, as `measure_extent` gives it.
    """
    if len(source) < MIN_INLIERS:
        return False
    # Discarding the matches that few others support lets RANSAC stop after a few iterations.
    rows = np.repeat(np.arange(len(source)), 24)
    other_rows = (rows + np.tile(np.arange(1, 25), len(source))) % len(source)
    agrees = are_consistent(source, target, rows, other_rows)
    is_supported = np.bincount(np.r_[rows[agrees], other_rows[agrees]], minlength=len(source)) > 1
    if is_supported.sum() < MIN_INLIERS // 2:
        return False
    start, end = (np.c_[k["x"], k["y"]].astype(np.float64) for k in (source, target))
    homography, _ = cv2.findHomography(
        start[is_supported], end[is_supported], cv2.RANSAC, INLIER_TOLERANCE, maxIters=300
    )
    if homography is None:
        return False
    errors = cv2.perspectiveTransform(start[None], homography)[0] - end
    is_inlier = np.linalg.norm(errors, axis=1) < INLIER_TOLERANCE
    # One corner is found again at each level of the pyramid, and counts once.
    inliers = [np.unique(points[is_inlier] // 4, axis=0) * 4 for points in (start, end)]
    faint_count = np.count_nonzero(is_inlier & (source["is_faint"] | target["is_faint"]))
    if min(map(len, inliers)) < MIN_INLIERS or faint_count < MIN_FAINT_INLIERS:
        return False
    variances = np.array([np.linalg.eigvalsh(np.cov(points.T)) for points in inliers])
    areas = np.sqrt(variances.clip(0).prod(axis=1))
    covariances = [np.cov(k["column"][is_inlier], k["row"][is_inlier]) for k in (source, target)]
    spread = math.sqrt(max(0, np.linalg.eigvalsh(np.array(covariances))[:, 0].max()))
    displacement = float(np.linalg.norm((end - start)[is_inlier].mean(axis=0)))
    is_spread = spread > min(MIN_SPREAD, MIN_SPREAD_FRACTION * (extent - displacement))
    # A strip that two frames share is narrow too, but lies at opposite edges of them.
    is_strip = displacement > 0.6 * extent
    return bool((is_spread or is_strip) and areas.max() < MAX_AREA_RATIO * areas.min())


def measure_extent(keypoints: Keypoints) -> float:
    """Estimate an image's side length from the positions of its keypoints."""
    return math.sqrt(int(keypoints["x"].max(initial=0)) * int(keypoints["y"].max(initial=0)))


def _get_positions(keypoints: Keypoints) -> NDArray[np.complex128]:
    return np.asarray(keypoints["column"] + 1j * keypoints["row"].astype(np.float64))

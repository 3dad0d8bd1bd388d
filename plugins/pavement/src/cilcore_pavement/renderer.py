"""Generates and renders synthetic asphalt with pavement distresses."""

from collections.abc import Sequence

import attrs
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from cilcore import Box

IMAGE_SIZE = 128
Points = NDArray[np.float64]
"""[N, 2], as x and y."""

_ANGLE_RANGES = {
    "Transverse crack": (0, 26),
    "Oblique crack": (22, 68),
    "Longitudinal crack": (64, 90),
}
"""Degrees from the horizontal. Adjacent classes overlap, as they do for human annotators."""


@attrs.frozen
class Stroke:
    """A polyline, or a filled polygon if `width` is 0, that scales brightness by 1 - `darkness`."""

    points: Points
    width: int
    darkness: float


@attrs.frozen
class Scene:
    """The strokes of one distress, and a loose bounding box like an annotator's."""

    strokes: Sequence[Stroke]
    box: Box


def generate_scene(label: str, generator: Generator) -> Scene:
    """Return the random geometry of one distress of class `label`."""
    center = IMAGE_SIZE / 2 + generator.uniform(-8, 8, 2)
    darkness = generator.uniform(0.15, 0.5)
    if label == "Alligator crack":
        strokes = [
            Stroke(
                _generate_crack(center + generator.uniform(-20, 20, 2), angle, 55, generator),
                1,
                darkness,
            )
            for angle in generator.uniform(0, 180, generator.integers(3, 8))
        ]
    elif label == "Pothole":
        outline = _generate_blob(center, generator.uniform(6, 22), generator)
        strokes = [Stroke(outline, 0, darkness), Stroke(outline, 1, darkness + 0.1)]
    elif label == "Repair" and generator.random() < 0.3:
        corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * generator.uniform(8, 35, 2)
        strokes = [Stroke(center + corners + generator.normal(0, 2, (4, 2)), 0, darkness)]
    else:
        angle = generator.uniform(*_ANGLE_RANGES.get(label, (0, 90))) * generator.choice([-1, 1])
        width = generator.integers(3, 7) if label == "Repair" else generator.integers(1, 4)
        line = _generate_crack(center, angle, generator.uniform(45, 100), generator)
        strokes = [Stroke(line, int(width), darkness)]
        for branch_point in line[generator.integers(len(line), size=generator.integers(3))]:
            strokes.append(
                Stroke(
                    _generate_crack(branch_point, generator.uniform(0, 180), 20, generator),
                    1,
                    darkness,
                )
            )
    points = np.concatenate([stroke.points for stroke in strokes])
    low = points.min(axis=0) - generator.uniform(3, 20, 2)
    high = points.max(axis=0) + generator.uniform(3, 20, 2)
    return Scene(strokes, Box(*(int(edge) for edge in np.clip([*low, *high], 0, IMAGE_SIZE))))


def render_scene(scene: Scene, generator: Generator) -> NDArray[np.uint8]:
    """Render `scene` on asphalt with stains and road markings, as [IMAGE_SIZE, IMAGE_SIZE, 3]."""
    clutter = [
        Stroke(
            _generate_blob(
                generator.uniform(0, IMAGE_SIZE, 2), generator.uniform(5, 25), generator
            ),
            0,
            darkness,
        )
        for darkness in generator.uniform(0.03, 0.15, generator.integers(3))
    ]
    if generator.random() < 0.2:
        x = generator.uniform(0, IMAGE_SIZE)
        clutter.append(
            Stroke(np.array([[x, 0], [x + generator.normal(0, 6), IMAGE_SIZE]]), 7, -0.5)
        )
    shading = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE), 128)
    draw = ImageDraw.Draw(shading)
    for stroke in [*clutter, *scene.strokes]:
        points, gray = stroke.points.ravel().tolist(), round(128 * (1 - stroke.darkness))
        if stroke.width:
            draw.line(points, fill=gray, width=stroke.width)
        else:
            draw.polygon(points, fill=gray)
    blurred = shading.filter(ImageFilter.GaussianBlur(generator.uniform(0.3, 1)))
    road = generator.uniform(90, 170) + sum(
        _generate_noise(grid_size, generator) * generator.uniform(2, 9)
        for grid_size in (4, 32, IMAGE_SIZE)
    )
    gray_road = road * np.asarray(blurred) / 128
    pixels: NDArray[np.float64] = gray_road[..., None] * generator.uniform(0.96, 1.04, 3)
    return pixels.clip(0, 255).astype(np.uint8)


def _generate_crack(center: Points, degrees: float, length: float, generator: Generator) -> Points:
    headings = np.radians(degrees + generator.normal(0, 22, 12))
    path = np.cumsum(np.stack([np.cos(headings), np.sin(headings)], axis=1), axis=0) * length / 12
    return np.asarray(path - path.mean(axis=0) + center)


def _generate_blob(center: Points, radius: float, generator: Generator) -> Points:
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    radii = radius * generator.uniform(0.7, 1.3, (12, 1)) * generator.uniform(0.6, 1.4, 2)
    return np.asarray(center + radii * np.stack([np.cos(angles), np.sin(angles)], axis=1))


def _generate_noise(grid_size: int, generator: Generator) -> NDArray[np.float32]:
    coarse = Image.fromarray(generator.standard_normal((grid_size, grid_size), dtype=np.float32))
    return np.asarray(coarse.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC))

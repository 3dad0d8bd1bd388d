"""Defines the data structures that components exchange.

A data source lists `Sample`s in a `Catalog`. A stream groups them into `Task`s. Each sample is
decoded and preprocessed into an `Example`, and examples are collated into a `Batch`. The backbone
maps its images to `Features`, and the head maps those to `Outputs`.

Shapes use B for the batch size, S for the view's side length and d for the feature dimension
(feature_dim, which components call `width`).
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import attrs
from torch import Tensor

Side = Literal["train", "val", "test"]
"""The name of a data split: training, validation or test."""


class Box(NamedTuple):
    """A bounding box in pixel coordinates, whose origin is the image's top left corner."""

    left: int
    """The first column, inclusive."""
    top: int
    """The first row, inclusive."""
    right: int
    """The end column, exclusive."""
    bottom: int
    """The end row, exclusive."""


@attrs.frozen(kw_only=True)
class Sample:
    """A reference to a labeled image, or to a labeled bounding box in one, before decoding."""

    id: str
    """The unique identifier: the image's path relative to the data, followed by `#N` for a box."""
    label: str
    """The class name."""
    picture: str
    """The image's name, which is passed to `DataSource.read`."""
    box: Box | None = None
    """The bounding box, or None if the sample is the whole image."""
    group: str | None = None
    """The group key. Splitting never separates a group, nor the samples of one image."""
    side: Side | None = None
    """The split, if the data set defines its own. Without a "test" split, "val" is tested."""
    legacy_box: Box | None = None
    """The box that is cropped for a model that records no intensity scale, if not `box`.

    Such a model was trained on that crop, and stores its digest.
    """

    @property
    def subject(self) -> str:
        """The key of the unit that splitting keeps together: `group`, or else `picture`."""
        return self.group or self.picture


@attrs.frozen
class Catalog:
    """The result of `DataSource.scan`: the samples, and diagnostics about the data set."""

    samples: Sequence[Sample]
    """All usable samples, of every split."""
    tasks: Sequence[Sequence[str]] = ()
    """The data set's default task schedule, if it has one: each task's class names."""
    notes: Sequence[str] = ()
    """Messages for the user about what the scan skipped or repaired."""
    unreadable: Mapping[str, str] = {}
    """For each unreadable file, an error message that names the file and the cause."""
    strays: Mapping[str, Sequence[str]] = {}
    """For each label that is not a class of the data set, the ids of its excluded samples."""


@attrs.frozen(eq=False)
class Example:
    """A sample after decoding and preprocessing by the view, before augmentation.

    The constructor's `image` argument is a tensor, or a function that loads one on demand.
    """

    id: str
    """The sample's `id`."""
    label: str
    """The class name."""
    _image: Tensor | Callable[[], Tensor]
    group: str | None = None
    """The group key, which related samples such as duplicates share."""
    digest: str = ""
    """A hash of the pixels before preprocessing, by which a model detects exact duplicates."""
    signatures: tuple[bytes, ...] = attrs.field(default=(), repr=False)
    """Perceptual hashes of the image and of any box, by which a model detects near duplicates."""

    @property
    def image(self) -> Tensor:
        """The pixels, [1 or 3, S, S]: uint8, or float32 in [0, 1]. An access may read the disk."""
        return self._image if isinstance(self._image, Tensor) else self._image()

    @property
    def subject(self) -> str:
        """The key of the unit that splitting keeps together: `group`, or else `id`."""
        return self.group or self.id


@attrs.frozen
class Picture:
    """A decoded image with its annotated bounding boxes, as input for prediction."""

    pixels: Tensor
    """The image, [1 or 3, height, width], in uint8 or float32."""
    boxes: Mapping[int, Box] = {}
    """The bounding boxes, by the number N in their ids' suffix `#N`."""
    unit: str | None = None
    """The physical unit of float pixels, as `DataSource.get_unit` returns it."""


@attrs.frozen
class Task[Item: (Sample, Example)]:
    """One increment of class-incremental learning: its classes and their training data.

    A stream yields `Task[Sample]`. The components that train receive `Task[Example]`.
    """

    classes: Sequence[str]
    """The names of the task's classes."""
    items: Sequence[Item]
    """The task's training samples or examples."""
    memory: Sequence[Item] = ()
    """The replay buffer's exemplars. The training loop sets this for its components."""


@attrs.frozen
class Batch:
    """The training data of one optimization step."""

    images: Tensor
    """The images, [B, 3, S, S], float32 in [0, 1]."""
    labels: Tensor
    """The class indices, [B]. Classes are indexed in the order in which they are learned."""
    from_memory: Tensor
    """A boolean mask, [B], that is true for the replay buffer's exemplars."""


@attrs.define  # torch.compile cannot trace the constructor of a frozen class.
class Features:
    """A backbone's output for a batch."""

    pooled: Tensor
    """The pooled feature vectors, [B, d]."""
    stages: Sequence[Tensor] = ()
    """The intermediate feature maps, each [B, channels, height, width], shallowest first."""
    penalty: Tensor | None = None
    """A scalar regularization term that training adds to the loss."""


@attrs.frozen
class Outputs:
    """A head's output for a batch."""

    features: Features
    """The backbone's output, from which the head computed the rest."""
    logits: Tensor
    """The class scores, [B, columns]: one column per class seen, and any for virtual classes."""
    embedding: Tensor
    """The vectors from which the logits were computed, [B, d]."""
    prototypes: Tensor | None = None
    """The unit-length class prototypes, [columns, d], if the head provides "prototypes"."""

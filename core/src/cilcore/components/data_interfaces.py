"""The plugin interfaces for data: sources of samples, and views that preprocess and augment them.

In tensor shapes, B is the batch size and S is `view.size`.
"""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import attrs
from torch import Tensor

from cilcore.components.interfaces import Component
from cilcore.components.options import option
from cilcore.files import sha256_of
from cilcore.pictures import read_picture
from cilcore.structures import Batch, Box, Catalog, Picture

Copies = Literal["all", "duplicates", "exact", "off"]
"""The level of deduplication: which related images are kept in the same split."""


def copies_option(default: Copies) -> Any:
    """Declare the `copies` option (deduplication), for a data source with another `default`."""
    return option(
        default,
        "The images to keep in the same split: 'exact' for identical ones; 'duplicates' adds "
        "flipped, rotated and resized copies; 'all' adds images of the same scene.",
    )


def check_intensity_range(values: Sequence[float]) -> None:
    """Raise ValueError unless `values` are two finite numbers in ascending order."""
    if len(values) != 2 or not -math.inf < values[0] < values[1] < math.inf:
        raise ValueError(f"must be [LOW, HIGH] with LOW < HIGH, got {list(values)}")


class DataSource(Component):
    """Lists labeled samples and decodes their images. The recipe's `[data]` table selects one.

    A subclass implements `scan` and `read`. Core splits, deduplicates and caches the samples. For
    files under a path, subclass Reader instead.
    """

    @attrs.frozen(kw_only=True)
    class Options(Component.Options):
        """The options that every data source accepts."""

        groups: Path | None = option(
            None,
            "A CSV file with the columns path and group. Each group stays in one split.",
            is_data_location=True,
        )
        split_seed: int | None = option(
            None, "Seed of the train/test split. Default: the run's seed.", minimum=0
        )
        folds: int = option(5, "Number of cross-validation folds.", minimum=2, maximum=1000)
        fold: int = option(0, "Zero-based index of the test fold.", minimum=0)
        test: bool = option(True, "If false, train on all the data, with no test split.")
        copies: Copies = copies_option("all")
        skip_unreadable: bool = option(False, "Skip unreadable files instead of failing.")
        intensity_range: tuple[float, ...] | None = option(
            None,
            "[LOW, HIGH]: the stored values of black and white in images that are not 8-bit, such "
            "as [0, 4095]. Default: estimated from the training images.",
            check=check_intensity_range,
        )
        spellings: Literal["auto", "merge", "keep"] = option(
            "auto",
            "Whether to merge labels that differ only in case or spacing. 'auto' merges only "
            "rare variants.",
        )

        def __attrs_post_init__(self) -> None:
            if self.fold >= self.folds:
                raise ValueError(f"fold must be less than folds ({self.folds}), got {self.fold}")

    generated: ClassVar[bool] = False
    """Whether the images are synthetic. The results record this."""
    window: ClassVar[int] = 0
    """The default of `view.window`, in pixels. Set it for chips that share one ground resolution,
    whose image size could otherwise leak their class."""

    @abstractmethod
    def scan(self) -> Catalog:
        """List the samples without decoding any image.

        Returns:
            A Catalog whose samples have unique ids, and are the same on every call.
        """

    @abstractmethod
    def read(self, picture: str) -> Tensor:
        """Decode one image. This must be deterministic and thread-safe.

        Args:
            picture: The image's name, as in `Sample.picture`.

        Returns:
            The whole image, uint8 or float32, of shape [1 or 3, height, width].
        """

    def get_unit(self, picture: str) -> str | None:
        """Return the physical unit of a float image, such as "Phoenix magnitude", or None.

        Values with a unit are not rescaled, and are never mixed with those of ordinary image files.

        Args:
            picture: The image's name, as in `Sample.picture`.
        """
        return None

    def fingerprint(self, picture: str) -> str | None:
        """Return a cache key for an image, or None (the default) to disable caching.

        Args:
            picture: The image's name, as in `Sample.picture`.

        Returns:
            A string that changes whenever `read(picture)` would return different pixels.
        """
        return None


class Reader(DataSource):
    """A data source for files under a path, which `--data` can select by format detection.

    A subclass implements `recognises` and `scan`. By default, `Sample.picture` is the path of an
    image file relative to `root`.

    Attributes:
        root: The path of the data, from `options.path`.
    """

    @attrs.frozen(kw_only=True)
    class Options(DataSource.Options):
        """The options that every reader accepts."""

        path: Path | None = option(
            None, "Path of the data. `--data` sets it.", is_data_location=True
        )

    specificity: ClassVar[int] = 0
    """The priority in reader detection: of those that recognize a path, the highest is used."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        assert options.path is not None, "options.path must be set before a reader is built"
        self.root = options.path

    @classmethod
    @abstractmethod
    def recognises(cls, path: Path) -> bool:
        """Detect the format: return whether this reader can read `path`.

        It may be called on any existing file or directory, so it should be fast.
        """

    def read(self, picture: str) -> Tensor:
        """Decode the image file `root / picture`, as `DataSource.read` specifies."""
        return read_picture(self.root / picture)

    def fingerprint(self, picture: str) -> str | None:
        """Return the `read` method's name and the file's SHA-256, or None if it is unreadable."""
        with contextlib.suppress(OSError):
            return f"{type(self).read.__qualname__} {sha256_of(self.root / picture)}"
        return None

    @classmethod
    def read_one(cls, file: Path) -> Picture | None:
        """Read a single file for prediction, without a data set.

        Args:
            file: An existing file.

        Returns:
            The image and its boxes, if `file` has this reader's own format or annotations that
            it can locate. Otherwise None (the default), and core tries the other readers and then
            the standard image formats.
        """
        return None


class View(Component):
    """Preprocesses and augments the backbone's input. The recipe's `[view]` table selects one.

    A subclass implements `prepare` (deterministic preprocessing), and may override `vary` or
    `augment` (random augmentation in training).
    """

    @attrs.frozen(kw_only=True)
    class Options(Component.Options):
        """The options that every view accepts."""

        size: int = option(224, "Side length of the images, in pixels.", minimum=1, maximum=2048)
        window: int | None = option(
            None,
            "Side length of a center crop that precedes resizing; 0 disables it. Default: set by "
            "the data source.",
            minimum=0,
        )

    @abstractmethod
    def prepare(self, picture: Tensor, box: Box | None) -> Tensor:
        """Preprocess one sample: crop it and resize it to the input size.

        This must be deterministic and must not modify `picture`. Its result is cached, and is
        used for both training and testing.

        Args:
            picture: The image, uint8 or float32, of shape [1 or 3, height, width]. If `box` is
                None, it is already center-cropped to any `options.window`.
            box: The sample's bounding box in `picture`, or None for the whole image.

        Returns:
            An image of shape [1 or 3, S, S].
        """

    @classmethod
    def forms(cls, options: Any) -> int:
        """Return F, the number of classes that `augment` makes of each real class (default: 1).

        Form 0 is the real class, and the others are virtual classes. Class c in form f has the
        label c·F + f, and the head has an output column for each label.

        Args:
            options: The view's options. This is called before the view is instantiated.
        """
        return 1

    def vary(self, images: Tensor) -> Tensor:
        """Apply random, label-preserving data augmentation. The default applies none.

        Args:
            images: float32 on a scale of 0 to 1, of shape [B, 3, S, S].

        Returns:
            The augmented images, of the same shape.
        """
        return images

    def augment(self, batch: Batch) -> Batch:
        """Augment a training batch. The default applies `vary` to its images.

        Override this to add images, or to assign the labels of virtual classes (see `forms`).

        Returns:
            A batch whose `images`, `labels` and `from_memory` have equal lengths.
        """
        return attrs.evolve(batch, images=self.vary(batch.images))

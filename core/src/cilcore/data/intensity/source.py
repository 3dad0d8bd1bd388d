"""Tracks the intensity scale of one data source as its images are decoded."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from cilcore.data.intensity.estimation import choose_ranges, estimate_scale, resolve_scale
from cilcore.data.intensity.scale import UNRECORDED, IntensityScale
from cilcore.data.intensity.statistics import (
    UINT8,
    IntensityRange,
    PixelStatistics,
    get_default_range,
)
from cilcore.structures import Sample

TRAIN_SPLIT = "train"


class SourceIntensity:
    """Decides each image's range from whole splits, so the order of decoding does not matter."""

    def __init__(
        self,
        stated: IntensityRange | None,
        model_scale: IntensityScale | None,
        emit_note: Callable[[str], None],
    ) -> None:
        """Convert images to `model_scale`, or if it is None, to the training images' scale."""
        self.statistics: dict[str, PixelStatistics] = {}
        """The statistics of the images that have been decoded or found in the cache, by name."""
        self.is_legacy = bool(model_scale and model_scale.is_legacy)
        self._stated, self._scale, self._emit_note = stated, model_scale, emit_note
        self._has_model_scale = model_scale is not None
        self._test_fold: set[str] = set()
        self._ranges: dict[str, IntensityRange] = {}
        self._split_by_image: dict[str, str] = {}
        self._labels: dict[str, set[str]] = defaultdict(set)

    def assign_splits(
        self, samples: Sequence[Sample], is_held_out: Callable[[Sample], bool]
    ) -> None:
        """Record which images the data's own split holds out. They never set the scale."""
        for sample in samples:
            self._labels[sample.picture].add(sample.label)
            if is_held_out(sample):
                self._split_by_image.setdefault(sample.picture, sample.side or "test")
            else:
                self._split_by_image[sample.picture] = TRAIN_SPLIT

    def set_training_images(self, names: Iterable[str]) -> bool:
        """Let only the images `names` set the scale. Return whether that discards the ranges."""
        candidates = {name for name, split in self._split_by_image.items() if split == TRAIN_SPLIT}
        previous, self._test_fold = self._test_fold, candidates.difference(names)
        if self._has_model_scale or not self._scale or previous == self._test_fold:
            return False
        self._scale, self._ranges = None, {}
        return True

    def predict_range(self, image: PixelStatistics) -> IntensityRange | None:
        """Return the range that `image` will probably get, so that one decoding can suffice."""
        if self._stated and image.encoding != UINT8:
            return self._stated
        if self.is_legacy or image.encoding == UINT8:
            return get_default_range(image.encoding)
        if self._scale and self._scale.encoding == image.encoding:
            return self._scale.range
        scale = estimate_scale([image])
        is_conventional = scale.range == get_default_range(image.encoding)
        return scale.range if is_conventional or scale.is_display_referred else None

    def resolve_ranges(
        self, names: Collection[str], measure: Callable[[Collection[str]], None]
    ) -> dict[str, IntensityRange]:
        """Return the final range of each of the images `names`.

        Args:
            names: Images that are already in `statistics`.
            measure: Adds images to `statistics`. It is not called for 8-bit data.
        """
        is_8_bit_scale = not self._scale or self._scale.encoding in (UINT8, UNRECORDED.encoding)
        if is_8_bit_scale and self._are_8_bit(names):
            return dict.fromkeys(names, get_default_range(UINT8))

        def measure_split(split: str) -> dict[str, PixelStatistics]:
            members = [name for name, other in self._split_by_image.items() if other == split]
            measure(members)
            return {name: self.statistics[name] for name in members}

        if not self._scale:
            images = measure_split(TRAIN_SPLIT)
            test_fold = {name: images.pop(name) for name in sorted(self._test_fold)}
            self._scale, self._ranges = resolve_scale(
                images, self._labels, self._stated, self._emit_note, test_fold
            )
        for split in sorted(
            {self._split_by_image[name] for name in names if name not in self._ranges}
        ):
            images = measure_split(split)
            self._ranges |= choose_ranges(
                images, self._labels, self._scale, self._stated, self._emit_note
            )
        return {name: self._ranges[name] for name in names}

    def get_scale(self, names: Collection[str]) -> IntensityScale:
        """Return the scale for a model that is trained on the prepared images `names`."""
        if self._scale and not self._are_8_bit(names):
            return self._scale
        images = {name: self.statistics[name] for name in names}
        return resolve_scale(images, self._labels, None, self._emit_note)[0]

    def list_conversions(
        self, names: Iterable[str]
    ) -> list[tuple[PixelStatistics, IntensityRange]]:
        """Return the statistics and the range of each of the prepared images `names`."""
        default = get_default_range(UINT8)
        return [(self.statistics[name], self._ranges.get(name, default)) for name in names]

    def _are_8_bit(self, names: Iterable[str]) -> bool:
        images = (self.statistics[name] for name in names)
        return all(image.encoding == UINT8 and not image.dropped for image in images)

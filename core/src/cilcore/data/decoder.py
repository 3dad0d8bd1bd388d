"""Decodes and preprocesses the images of one source, unless the disk cache has their crops.

An image is decoded once, or twice if its own values do not show the data set's intensity range.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import attrs
import safetensors.torch
import torch
from torch import Tensor

from cilcore.components.data_interfaces import DataSource, View
from cilcore.data.deduplication.signatures import compute_signatures
from cilcore.data.disk_cache import DiskCache, make_cache_key
from cilcore.data.intensity.source import SourceIntensity
from cilcore.data.intensity.statistics import IntensityRange, PixelStatistics, measure_pixels
from cilcore.data.preprocessing import compute_pixel_digest, map_in_threads, preprocess_sample
from cilcore.data.tensor_store import TensorStore
from cilcore.errors import InputError
from cilcore.events import Emit, Progress
from cilcore.image_decoding import DECODING_VERSION, use_legacy_decoding
from cilcore.recipe.schema import ComponentSpec
from cilcore.structures import Box, Example, Sample

SKIP_UNREADABLE_HINT = (
    "`cilcore audit` lists all such files, and data.skip_unreadable = true skips them"
)


@attrs.frozen
class _DecodedImage:
    """An image [channels, height, width] as its reader returns it, before intensity scaling."""

    pixels: Tensor
    statistics: PixelStatistics

    def scale(self, range_: IntensityRange | None) -> Tensor:
        return range_.apply(self.pixels, self.statistics.encoding) if range_ else self.pixels


@attrs.frozen
class _ViewProbe:
    """The part of every cache key that identifies the view, and the image it was computed from.

    `key` hashes the view's output on that image, so a change to the view's code finds no stale
    entry. `image` is retained so that it is not decoded a second time.
    """

    name: str
    image: _DecodedImage
    key: str


@attrs.frozen
class _Crop:
    """One preprocessed sample."""

    load_image: Callable[[], Tensor]
    digest: str
    signatures: tuple[bytes, ...]


class Decoder:
    """Decodes images in threads, and stores their samples' crops. Without a view it stores none."""

    def __init__(
        self,
        reader: DataSource,
        samples: Sequence[Sample],
        view: ComponentSpec[View] | None,
        as_boxes: bool,
        emit: Emit,
        intensity: SourceIntensity,
    ) -> None:
        self.cache = DiskCache()
        self._reader, self._as_boxes, self._emit = reader, as_boxes, emit
        self._intensity = intensity
        self._view = view.build() if view else None
        self._store = TensorStore(self.cache.directory)
        self._boxes: dict[str, list[Box | None]] = defaultdict(list)
        for sample in samples:
            self._boxes[sample.picture].append(self._get_box(sample))
        self._crops: dict[str, dict[Box | None, _Crop]] = {}
        self._crop_ranges: dict[str, IntensityRange] = {}
        self._probe = self._probe_view(view) if view and self.cache.directory else None

    @functools.cached_property
    def fingerprints(self) -> dict[str, str | None]:
        """The reader's fingerprint of each image, with the decoding version appended."""
        names = list(self._boxes)
        fingerprints = self._map_with_progress(self._reader.fingerprint, names, "reading files")
        version = "legacy" if self._intensity.is_legacy else DECODING_VERSION
        versioned = (fingerprint and f"{fingerprint} {version}" for fingerprint in fingerprints)
        return dict(zip(names, versioned, strict=True))

    def map_images[T](self, function: Callable[[Tensor], T]) -> tuple[dict[str, T], dict[str, str]]:
        """Apply `function` to every decoded image, and preprocess its samples in the same pass.

        Returns:
            The result for each readable image, and the error message for each other, by name.

        Raises:
            InputError: An image is unreadable, and `data.skip_unreadable` is false.
        """
        errors: dict[str, str] = {}

        def process_image(name: str, key: str | None) -> T | None:
            try:
                return function(self._decode(name, key) if self._view else self.read(name))
            except InputError as error:
                if not self._reader.options.skip_unreadable:
                    raise InputError(f"{error}. {SKIP_UNREADABLE_HINT}") from error
                errors[name] = str(error)
                return None

        results = self._map_with_keys(process_image, dict.fromkeys(self._boxes))
        pairs = zip(self._boxes, results, strict=True)
        return {name: result for name, result in pairs if result is not None}, errors

    def read(self, name: str) -> Tensor:
        """Decode an image, as `map_images` passes it to its function."""
        with use_legacy_decoding(self._intensity.is_legacy):
            return self._reader.read(name)

    def prepare(self, names: Iterable[str]) -> None:
        """Preprocess the samples of the images `names`, on the source's intensity scale."""
        self._measure_images(names := set(names))
        ranges = self._intensity.resolve_ranges(names, self._measure_images)
        stale = {n: ranges[n] for n in sorted(names) if self._crop_ranges.get(n) != ranges[n]}
        if stale:
            self._map_with_keys(lambda name, key: self._load(name, key, stale[name]), stale)

    def create_example(self, sample: Sample) -> Example:
        """Return the example of a sample whose image was passed to `prepare`."""
        crop = self._crops[sample.picture][self._get_box(sample)]
        return Example(
            sample.id, sample.label, crop.load_image, sample.group, crop.digest, crop.signatures
        )

    def _get_box(self, sample: Sample) -> Box | None:
        return sample.legacy_box if self._intensity.is_legacy and sample.legacy_box else sample.box

    def _probe_view(self, view: ComponentSpec[View]) -> _ViewProbe | None:
        """Run the view on the first cacheable image. None disables the caching of crops."""
        for name in filter(self._reader.fingerprint, self._boxes):
            try:
                image = self._read_and_measure(name)
                scaled = image.scale(self._intensity.predict_range(image.statistics))
                # A copy, in case the view writes to its input.
                crops, _ = self._preprocess(name, scaled.clone())
            except InputError:  # It is raised again, and reported, when the image is needed.
                if self._reader.options.skip_unreadable:
                    continue
                return None
            key = make_cache_key(view.to_table(), self._as_boxes, *map(compute_pixel_digest, crops))
            return _ViewProbe(name, image, key)
        return None

    def _make_key(self, name: str, final_range: IntensityRange | None) -> str | None:
        """Return the cache key of an image's crops, or None if they cannot be cached."""
        if not self._probe or not (fingerprint := self.fingerprints[name]):
            return None
        range_ = final_range and attrs.astuple(final_range)
        return make_cache_key(self._probe.key, fingerprint, self._boxes[name], range_)

    def _measure_images(self, names: Collection[str]) -> None:
        """Record the statistics of the images `names`, and preprocess with the predicted ranges."""
        if missing := sorted({name for name in names if name not in self._intensity.statistics}):
            self._map_with_keys(self._load, dict.fromkeys(missing))

    def _map_with_keys[T](
        self,
        function: Callable[[str, str | None], T],
        final_ranges: Mapping[str, IntensityRange | None],
    ) -> list[T]:
        """Call `function(name, cache_key)` for each image in `final_ranges`, in threads."""
        keys = {name: self._make_key(name, range_) for name, range_ in final_ranges.items()}
        results = self._map_with_progress(
            lambda name: function(name, keys[name]), list(keys), "decoding images"
        )
        self.cache.trim()
        return results

    def _map_with_progress[T](
        self, function: Callable[[str], T], names: list[str], title: str
    ) -> list[T]:
        results = []
        for result in map_in_threads(function, names):
            results.append(result)
            self._emit(Progress(title, len(results), len(names)))
        return results

    def _load(self, name: str, key: str | None, final_range: IntensityRange | None = None) -> None:
        """Store an image's statistics and crops, from the cache if it has the entry `key`."""
        if not key or not (content := self.cache.get(key)):
            self._decode(name, key, final_range)
            return
        tensors = safetensors.torch.load(content)
        header = json.loads(tensors["header"].numpy().tobytes())
        self._intensity.statistics[name] = PixelStatistics(*header["statistics"])
        if header["range"]:
            crops = [tensors[str(index)] for index in range(len(header["digests"]))]
            signatures = [tuple(map(bytes.fromhex, texts)) for texts in header["signatures"]]
            range_ = IntensityRange(*header["range"])
            self._store_crops(name, crops, header["digests"], signatures, range_)

    def _decode(
        self, name: str, key: str | None, final_range: IntensityRange | None = None
    ) -> Tensor:
        """Store and cache an image's statistics and crops, and return its unscaled pixels."""
        probe = self._probe
        image = probe.image if probe and probe.name == name else self._read_and_measure(name)
        self._intensity.statistics[name] = image.statistics
        range_ = final_range or self._intensity.predict_range(image.statistics)
        scaled = image.scale(range_)
        crops, digests = self._preprocess(name, scaled)
        if range_:
            signatures = compute_signatures(scaled, self._boxes[name])
            self._store_crops(name, crops, digests, signatures, range_)
        else:
            crops, signatures = [], []
        # Upscaling a small image again is faster than reading the result from disk.
        if key and sum(crop.nbytes for crop in crops) < 4 * image.pixels.nbytes:
            header = {
                "digests": digests,
                "signatures": [[value.hex() for value in values] for values in signatures],
                "statistics": attrs.astuple(image.statistics),
                "range": range_ and attrs.astuple(range_),
            }
            encoded = torch.frombuffer(bytearray(json.dumps(header).encode()), dtype=torch.uint8)
            tensors = {"header": encoded, **{str(index): crop for index, crop in enumerate(crops)}}
            self.cache.put(key, safetensors.torch.save(tensors))
        return image.pixels

    def _read_and_measure(self, name: str) -> _DecodedImage:
        with use_legacy_decoding(self._intensity.is_legacy) as dropped:
            pixels = self._reader.read(name)
        unit = None if pixels.dtype == torch.uint8 else self._reader.get_unit(name)
        return _DecodedImage(pixels, measure_pixels(pixels, unit, dropped))

    def _preprocess(self, name: str, pixels: Tensor) -> tuple[list[Tensor], list[str]]:
        """Return the view's output and the digest for each sample of an image."""
        assert self._view is not None
        results = [
            preprocess_sample(pixels, box, self._view, as_box=self._as_boxes)
            for box in self._boxes[name]
        ]
        return [crop for crop, _ in results], [digest for _, digest in results]

    def _store_crops(
        self,
        name: str,
        images: Sequence[Tensor],
        digests: Sequence[str],
        signatures: Sequence[tuple[bytes, ...]],
        range_: IntensityRange,
    ) -> None:
        crops = map(_Crop, map(self._store.put, images), digests, signatures)
        self._crops[name] = dict(zip(self._boxes[name], crops, strict=True))
        self._crop_ranges[name] = range_

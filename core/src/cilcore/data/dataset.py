"""Holds the sources of a recipe, and decodes each image once for all runs that use it."""

import json
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from cilcore.data.intensity.scale import IntensityScale
from cilcore.data.source import load_source
from cilcore.errors import InputError
from cilcore.events import Emit
from cilcore.files import sha256_of
from cilcore.recipe.schema import Source
from cilcore.structures import Example, Sample


class Dataset:
    """The scanned sources of a recipe, and a cache of the examples decoded from them.

    `as_boxes` and `model_scale` are passed to `load_source`.
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        emit: Emit,
        as_boxes: bool = False,
        model_scale: IntensityScale | None = None,
    ) -> None:
        for name, source in sources.items():
            if source.is_missing_path:
                flag = f"--data {name}=PATH" if name else "--data PATH"
                raise InputError(f"this recipe needs its {source.data.name} data: give {flag}")
        self.sources = {
            name: load_source(
                name, source.data, source.view, emit, as_boxes=as_boxes, model_scale=model_scale
            )
            for name, source in sources.items()
        }
        if not all(source.samples for source in self.sources.values()):
            raise InputError("none of the data's labelled images can be read")
        self.generated = any(source.reader.generated for source in self.sources.values())
        self._source_by_id = {
            s.id: source for source in self.sources.values() for s in source.samples
        }
        self._examples: dict[str, Example] = {}
        self._stale_examples: dict[str, Example] = {}
        """An earlier fold's examples. Features are cached by object, so equal ones are reused."""

    def split_source(self, name: str, options: Any) -> tuple[list[Sample], list[Sample]]:
        """Return a source's training and test samples. The former set its intensity scale."""
        source = self.sources[name]
        train, test = source.split(options)
        if source.intensity.set_training_images(sample.picture for sample in train):
            self._stale_examples |= self._examples
            self._examples.clear()
        return train, test

    def load_examples(self, samples: Iterable[Sample]) -> list[Example]:
        """Return the preprocessed example of each sample, decoding those not yet cached."""
        samples = list(samples)
        for source in self.sources.values():
            missing = [
                s
                for s in samples
                if s.id not in self._examples and self._source_by_id[s.id] is source
            ]
            source.decoder.prepare(sample.picture for sample in missing)
            for example in map(source.decoder.create_example, missing):
                stale = self._stale_examples.pop(example.id, example)
                self._examples[example.id] = stale if stale.digest == example.digest else example
        return [self._examples[sample.id] for sample in samples]

    def get_intensity_scales(self, train: Sequence[Sample]) -> dict[str, IntensityScale]:
        """Return each source's intensity scale, for a model that is trained on `train`."""
        self.load_examples(train)
        return {
            name: source.intensity.get_scale(
                {sample.picture for sample in train if self._source_by_id[sample.id] is source}
            )
            for name, source in self.sources.items()
        }

    def list_image_sizes(self, samples: Iterable[Sample]) -> list[tuple[Sequence[int], str]]:
        """Return the (height, width) and label of each whole image, for `measure_size_shortcut`."""
        pairs = ((self._source_by_id[s.id].get_effective_size(s), s.label) for s in samples)
        return [(size, label) for size, label in pairs if size]

    def is_leaked(self, sample: Sample, train_groups: Set[str | None]) -> bool:
        """Return whether training on `train_groups` exposes the scene of `sample`."""
        return self._source_by_id[sample.id].is_leaked(sample, train_groups)

    def compute_digests(self, samples: Iterable[Sample]) -> dict[str, str]:
        """Map each sample id to a string that changes with its pixels, label or group."""
        return {e.id: f"{e.digest} {e.label} {e.group}" for e in self.load_examples(samples)}

    def compute_fingerprint(self, *subsets: Sequence[Sample]) -> str:
        """Return a SHA-256 hash of the ids, labels and pixels in each subset of samples."""
        rows = [
            sorted((e.id, e.label, e.digest) for e in self.load_examples(subset))
            for subset in subsets
        ]
        return sha256_of(json.dumps(rows).encode())

"""Adapts a map-style torch Dataset of (image, label) items to a data source."""

import bisect
import threading
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from cilcore import Catalog, DataSource, InputError, Sample, Side
from cilcore.pictures import from_memory


class TorchDataset(DataSource):
    """A torch Dataset, or a (train, test) pair of them, passed as `cilcore.run(data=...)`.

    Items are (image, label), with a Pillow image, an array or a tensor in [0, 1]. Omit normalizing
    and random transforms. An integer label indexes the Dataset's `classes`, if any.
    """

    datasets: ClassVar[Mapping[Side | None, Any]] = {}

    def __init__(self, options: DataSource.Options) -> None:
        super().__init__(options)
        self._lock = threading.Lock()

    def scan(self) -> Catalog:
        if not self.datasets:
            raise InputError(
                "this recipe takes a torch Dataset: call cilcore.run(..., data=dataset)"
            )
        samples = []
        for split, dataset in self.datasets.items():
            for index in range(len(dataset)):
                sample_id = f"{split or 'item'}/{index:0{len(str(len(dataset)))}}"
                label = _format_label(
                    _get_label(dataset, index), _get_class_names(dataset, index), sample_id
                )
                samples.append(Sample(id=sample_id, label=label, picture=sample_id, side=split))
        return Catalog(samples)

    def read(self, picture: str) -> Tensor:
        prefix, index = picture.split("/")
        dataset = next(d for split, d in self.datasets.items() if (split or "item") == prefix)
        with self._lock:  # A Dataset need not be thread-safe.
            pixels = from_memory(_get_item(dataset, int(index))[0], picture)
        if pixels.min() < 0:
            raise InputError(
                f"{picture} has values below 0. Remove Normalize from the Dataset's transform: "
                "the backbone normalizes its input"
            )
        return pixels


def _get_item(dataset: Any, index: int) -> Sequence[Any]:
    item = dataset[index]
    if isinstance(item, Mapping) and "label" in item:
        item = item.get("image", item.get("img")), item["label"]
    if not isinstance(item, Sequence) or len(item) < 2:
        raise InputError(f"a Dataset's item must be (image, label), got a {type(item).__name__}")
    return item


def _unwrap(dataset: Subset[Any] | ConcatDataset[Any], index: int) -> tuple[Any, int]:
    """Return the inner Dataset that holds item `index`, and the item's index in it."""
    if isinstance(dataset, Subset):
        return dataset.dataset, int(dataset.indices[index]) % len(dataset.dataset)  # type: ignore[arg-type]
    dataset_index = bisect.bisect_right(dataset.cumulative_sizes, index)
    return dataset.datasets[dataset_index], index - (
        dataset.cumulative_sizes[dataset_index - 1] if dataset_index else 0
    )


def _get_class_names(dataset: Any, index: int) -> Sequence[object]:
    """Return the names for item `index`. Each member of a ConcatDataset numbers its own classes."""
    if getattr(dataset, "target_transform", None):
        return ()
    if (names := getattr(dataset, "classes", None)) is not None:
        return names  # type: ignore[no-any-return]
    if isinstance(dataset, Subset | ConcatDataset):
        return _get_class_names(*_unwrap(dataset, index))
    features = getattr(dataset, "features", None)  # Hugging Face's datasets.
    return getattr(features.get("label"), "names", ()) if isinstance(features, Mapping) else ()


def _get_label(dataset: Any, index: int) -> Any:
    """Use `targets` of torchvision's own classes, which saves decoding the image twice."""
    if type(dataset) in (Subset, ConcatDataset):
        return _get_label(*_unwrap(dataset, index))
    is_plain = type(dataset).__module__.startswith("torchvision.") and not getattr(
        dataset, "target_transform", None
    )
    if is_plain and len(targets := getattr(dataset, "targets", ())) == len(dataset):
        return targets[index]
    return _get_item(dataset, index)[1]


def _format_label(label: Any, names: Sequence[object], sample_id: str) -> str:
    label = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(label, list) and len(label) == 1:
        (label,) = label
    if not isinstance(label, str | int):
        raise InputError(
            f"the label of {sample_id} must be an integer or a string, got {label!r:.60}"
        )
    return str(names[label] if isinstance(label, int) and 0 <= label < len(names) else label)

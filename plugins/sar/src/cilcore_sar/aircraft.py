"""Reads SAR-AIRcraft-1.0 and SAR-ACD, two aircraft data sets from the Gaofen-3 satellite."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore import Catalog, Reader, Sample
from cilcore.files import ScanLog, find_files
from cilcore.grouping import leaders
from cilcore.layouts import find_pictures
from cilcore.names import make_alphanumeric_key
from cilcore.pictures import SUFFIXES, resize, unit_scale
from cilcore_boxes.voc import Voc, read_first_labels

TASKS = (("A220", "A330", "Boeing737"), ("A320/321", "ARJ21", "Boeing787"))
DUPLICATE_CORRELATION_THRESHOLD = 0.9
"""Thumbnails that correlate above this show one aircraft. SAR-ACD's duplicates exceed 0.93."""

_CLASSES = {make_alphanumeric_key(name): name for task in TASKS for name in task}


class SarAircraft(Voc):
    """Reads SAR-AIRcraft-1.0: bounding boxes in VOC layout, split by ImageSets/Main."""

    specificity = 20

    @classmethod
    def recognises(cls, path: Path) -> bool:
        label_keys = {make_alphanumeric_key(label) for label in read_first_labels(path)}
        return bool(label_keys) and label_keys <= {*_CLASSES, "other"}

    def scan(self) -> Catalog:
        return attrs.evolve(super().scan(), tasks=TASKS)


class SarAcd(Reader):
    """Reads SAR-ACD, which has one directory of chips per aircraft type.

    Most chips are flipped or rotated duplicates of others. Some were also cropped and changed in
    brightness, which the general deduplication misses. Chips with highly correlated thumbnails
    therefore form one group, which stays in one split.
    """

    specificity = 20

    @classmethod
    def recognises(cls, path: Path) -> bool:
        files = find_files(path, SUFFIXES) if path.is_dir() else ()
        directory_keys = {
            make_alphanumeric_key(file.parent.relative_to(path).as_posix()) for file in files
        }
        return len(directory_keys) > 1 and directory_keys <= _CLASSES.keys()

    def scan(self) -> Catalog:
        scan_log, thumbnails, samples = ScanLog(), {}, []
        for name in find_pictures(self.root, scan_log):
            with scan_log.reading(name):
                thumbnails[name] = _make_thumbnail(self.read(name))
        names = list(thumbnails)
        links = _find_similar_pairs(names, torch.stack(list(thumbnails.values()))) if names else ()
        for name, group in leaders(names, links).items():
            directory_name = (self.root / name).parent.name
            label = _CLASSES.get(make_alphanumeric_key(directory_name), directory_name)
            samples.append(Sample(id=name, label=label, picture=name, group=group))
        return Catalog(samples, TASKS, scan_log.notes(), scan_log.unreadable)


def _make_thumbnail(image: Tensor) -> Tensor:
    """Return a [32, 32] grayscale thumbnail with zero mean and unit L2 norm."""
    resized = resize(unit_scale(image).mean(dim=0, keepdim=True), 32, 32)[0]
    return F.normalize((resized - resized.mean()).flatten(), dim=0).view(32, 32)


def _find_similar_pairs(names: Sequence[str], thumbnails: Tensor) -> Iterator[tuple[str, str]]:
    """Yield the pairs whose [N, 32, 32] thumbnails correlate under a flip or 90° rotation."""
    for variants in (thumbnails, thumbnails.flip(2)):
        for rotation_count in range(4):
            correlations = (
                thumbnails.flatten(1) @ variants.rot90(rotation_count, (1, 2)).flatten(1).T
            )
            pairs = (correlations > DUPLICATE_CORRELATION_THRESHOLD).triu(1).nonzero().tolist()
            yield from ((names[first], names[second]) for first, second in pairs)

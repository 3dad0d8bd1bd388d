"""Reads public road damage data sets, with the classes and tasks on which they are studied."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import attrs

from cilcore import Catalog
from cilcore.files import ScanLog
from cilcore_boxes.image_sets import ImageSets
from cilcore_boxes.voc import Voc, list_first_xml_files

UAV_PDD2023_TASKS = (
    ("Alligator crack", "Longitudinal crack", "Transverse crack"),
    ("Oblique crack", "Pothole", "Repair"),
)


class Preset(Voc):
    """Reads a VOC data set that its file names identify. Labels outside `tasks` are excluded.

    ImageSets is ignored, since its splits separate the duplicates of one road section.
    """

    specificity = 20
    tasks: ClassVar[Sequence[Sequence[str]]]
    stem_pattern: ClassVar[re.Pattern[str]]
    """Matches a file's stem. Files with the same `group` capture show the same road section."""

    @classmethod
    def recognises(cls, path: Path) -> bool:
        matches = [
            bool(cls.stem_pattern.fullmatch(file.stem)) for file in list_first_xml_files(path)
        ]
        return 2 * sum(matches) > len(matches)

    def read_splits(self, files: Mapping[str, Path], scan_log: ScanLog) -> ImageSets:
        return ImageSets({}, set())

    def scan(self) -> Catalog:
        catalog, excluded_ids, samples = super().scan(), defaultdict(list), []
        classes = {name.casefold(): name for task in self.tasks for name in task}
        for sample in catalog.samples:
            if label := classes.get(sample.label.casefold()):
                match = self.stem_pattern.fullmatch(Path(sample.picture).stem)
                group = match["group"] if match else None
                samples.append(attrs.evolve(sample, label=label, group=group, side=None))
            else:
                excluded_ids[sample.label].append(sample.id)
        return attrs.evolve(catalog, samples=samples, tasks=self.tasks, strays=excluded_ids)


class Rdd2022(Preset):
    """Reads RDD2022 in three tasks: cracks (D00, D10, D20), potholes (D40) and repairs."""

    tasks = (("D00", "D10", "D20"), ("D40",), ("Repair",))
    stem_pattern = re.compile(
        r"(?P<group>(China_Drone|China_MotorBike|Czech|India|Japan|Norway|United_States)_\d+)"
    )


class UavPdd2023(Preset):
    """Reads UAV-PDD2023 in two tasks.

    The first has alligator, longitudinal and transverse cracks, and the second has oblique cracks,
    potholes and repairs. The quadrants and flipped copies of one photo number form one group, which
    stays in one split.
    """

    tasks = UAV_PDD2023_TASKS
    stem_pattern = re.compile(r"((lr|tb|r180)_)?(?P<group>\d+)_(top|bottom)_(left|right)")

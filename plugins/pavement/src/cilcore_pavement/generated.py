"""Provides synthetic pavement images as a data source."""

import attrs
import numpy as np
import torch
from torch import Tensor

from cilcore import Catalog, DataSource, Sample, option
from cilcore_pavement.presets import UAV_PDD2023_TASKS
from cilcore_pavement.renderer import Scene, generate_scene, render_scene

CLASS_FRACTIONS = {
    "Alligator crack": 0.10,
    "Longitudinal crack": 0.22,
    "Transverse crack": 0.28,
    "Oblique crack": 0.20,
    "Pothole": 0.09,
    "Repair": 0.11,
}


class GeneratedPavement(DataSource):
    """Renders asphalt with one boxed distress per image, in the classes and tasks of UAV-PDD2023.

    The classes are imbalanced and overlap: three of them differ only in the crack's angle, and most
    repairs have the shape of a crack.
    """

    @attrs.frozen(kw_only=True)
    class Options(DataSource.Options):
        samples: int = option(
            2000, "The approximate total number of samples.", minimum=12, maximum=1_000_000
        )
        variant: int = option(0, "The seed of the images.", minimum=0)

    generated = True
    options: Options

    def scan(self) -> Catalog:
        samples = []
        for label, fraction in CLASS_FRACTIONS.items():
            for index in range(max(2, round(fraction * self.options.samples))):
                name = f"{label}/{index:06}"
                box = self._generate_scene(name)[0].box
                samples.append(Sample(id=f"{name}#0", label=label, picture=name, box=box))
        return Catalog(samples, UAV_PDD2023_TASKS)

    def read(self, picture: str) -> Tensor:
        return torch.from_numpy(render_scene(*self._generate_scene(picture))).permute(2, 0, 1)

    def _generate_scene(self, name: str) -> tuple[Scene, np.random.Generator]:
        label, index = name.split("/")
        generator = np.random.default_rng(
            [self.options.variant, list(CLASS_FRACTIONS).index(label), int(index)]
        )
        return generate_scene(label, generator), generator

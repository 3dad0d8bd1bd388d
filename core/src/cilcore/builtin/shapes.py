"""Generates a synthetic data set that needs no plugin and no files."""

import attrs
import torch
from torch import Tensor

from cilcore import Catalog, DataSource, Sample, option

SIDE_LENGTH = 32
SHAPES = ("disc", "ring", "cross", "saltire", "bar", "pillar")


class Shapes(DataSource):
    """Six bright shapes on noise, randomly translated: a fast data set for testing a component."""

    @attrs.frozen(kw_only=True)
    class Options(DataSource.Options):
        samples: int = option(600, "The total number of samples.", minimum=12, maximum=1_000_000)

    generated = True
    options: Options

    def scan(self) -> Catalog:
        labels = (SHAPES[index % len(SHAPES)] for index in range(self.options.samples))
        names = ((label, f"{label}/{index:06}") for index, label in enumerate(labels))
        return Catalog([Sample(id=name, label=label, picture=name) for label, name in names])

    def read(self, picture: str) -> Tensor:
        label, index = picture.split("/")
        generator = torch.Generator().manual_seed(int(index))
        shifts = 0.4 * torch.rand(2, 1, generator=generator) - 0.2
        y, x = torch.meshgrid(*(torch.linspace(-1, 1, SIDE_LENGTH) + shifts), indexing="ij")
        distance_fields = {
            "disc": (x.hypot(y) - 0.4).relu(),
            "ring": x.hypot(y) - 0.65,
            "cross": x.abs().minimum(y.abs()),
            "saltire": x.abs() - y.abs(),
            "bar": y,
            "pillar": x,
        }
        noise = torch.rand(1, SIDE_LENGTH, SIDE_LENGTH, generator=generator)
        return 0.5 * noise + 0.5 * (distance_fields[label].abs() < 0.15)

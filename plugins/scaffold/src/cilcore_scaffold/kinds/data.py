"""Defines a data source, which lists samples and reads images.

To read files, subclass cilcore.Reader instead.
"""

import attrs
import torch
from torch import Tensor

from cilcore import Catalog, DataSource, Sample, option

COLORS = {"red": (1.0, 0.0, 0.0), "green": (0.0, 1.0, 0.0), "blue": (0.0, 0.0, 1.0)}


class TemplateComponent(DataSource):
    """Generates noise images, tinted with one color per class."""

    @attrs.frozen(kw_only=True)
    class Options(DataSource.Options):
        each: int = option(50, "The number of samples per class.", minimum=2)

    generated = True
    options: Options

    def scan(self) -> Catalog:
        """List the samples without decoding any image."""
        names = ((label, f"{label}/{n}") for label in COLORS for n in range(self.options.each))
        return Catalog([Sample(id=name, label=label, picture=name) for label, name in names])

    def read(self, picture: str) -> Tensor:
        """Return the [3, height, width] image that `picture` names.

        Several threads call this at once, so it uses a local random generator.
        """
        label, index = picture.split("/")
        seed = int(index) * len(COLORS) + list(COLORS).index(label)
        noise = torch.rand(3, 32, 32, generator=torch.Generator().manual_seed(seed))
        return 0.8 * noise + 0.2 * torch.tensor(COLORS[label]).view(3, 1, 1)

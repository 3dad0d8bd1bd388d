"""Provides the contracts' base class, their minimal recipe and their synthetic data."""

from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor

from cilcore.components.hookspecs import Kind, Registration
from cilcore.components.interfaces import Component
from cilcore.components.registry import Registry
from cilcore.recipe.merge import build_overrides_layer, merge_tables
from cilcore.recipe.parser import RecipeParser
from cilcore.recipe.schema import Recipe
from cilcore.structures import Example, Task

IMAGE_SIZE = 32
_BASE_RECIPE = {
    "data": {"use": "folders"},
    "view": {"use": "square", "size": IMAGE_SIZE},
    "backbone": {"use": "pixels"},
    "head": {"use": "linear"},
    "loss": {"use": "cross-entropy"},
    "train": {"epochs": 2, "batch_size": 8, "precision": "float32"},
    "buffer": {"use": "random", "size": 4},
}


class Contract:
    """The base class of the contracts.

    A subclass sets `component`, and optionally `options` and `recipe`.
    """

    kind: ClassVar[Kind]
    """The component kind, which each contract sets."""
    component: ClassVar[type[Component]]
    """The class under test."""
    options: ClassVar[Mapping[str, object]] = {}
    """The component's table in a recipe, without `use`."""
    recipe: ClassVar[Mapping[str, object]] = {}
    """Overrides by dotted key, for a base recipe of raw pixels, a linear head and a buffer."""
    _table_name: ClassVar[str | None] = None
    _default_overrides: ClassVar[Mapping[str, object]] = {}

    def make_tiny_recipe(self, **overrides: object) -> Recipe:
        """Build the minimal recipe that contains the component under test.

        Args:
            **overrides: Recipe tables or values, which take precedence over `options` and `recipe`.
        """
        registry = Registry([Registration(self.kind, "under-test", self.component, "")])
        component_layer = {self._table_name or self.kind: {"use": "under-test", **self.options}}
        table: Any = _BASE_RECIPE
        for layer in (self._default_overrides, self.recipe, component_layer, overrides):
            table = merge_tables(table, build_overrides_layer(layer))
        if self.kind == "view":
            table["view"].setdefault("size", IMAGE_SIZE)
        return RecipeParser(table, registry, files_must_exist=True).parse_recipe("contract")

    def test_options_have_descriptions(self) -> None:
        """Check that every option is declared with `cilcore.option`, and has a description."""
        for field in attrs.fields(self.component.Options):
            assert field.metadata.get("meaning"), f"declare {field.name} with cilcore.option"


def make_task(first_index: int = 0, /, **sample_counts: int) -> Task[Example]:
    """Generate a deterministic task of noisy images, with one pattern per class.

    Args:
        first_index: The index of each class's first sample. Each index has different noise.
        **sample_counts: The number of samples, by class name.
    """
    examples = []
    for label, sample_count in sample_counts.items():
        coarse = torch.rand(3, 4, 4, generator=torch.Generator().manual_seed(ord(label[0])))
        pattern = coarse.repeat_interleave(IMAGE_SIZE // 4, 1).repeat_interleave(IMAGE_SIZE // 4, 2)
        for index in range(first_index, first_index + sample_count):
            generator = torch.Generator().manual_seed(1000 * ord(label[0]) + index)
            image = 0.7 * pattern + 0.3 * torch.rand(pattern.shape, generator=generator)
            examples.append(Example(f"{label}/{index}", label, image, digest=f"{label}{index}"))
    return Task(list(sample_counts), examples)


def find_changed_tensors(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> list[str]:
    """Return the sorted keys whose tensors differ, or that only one state dict has."""
    common_keys = before.keys() & after.keys()
    differing = {name for name in common_keys if not torch.equal(before[name], after[name])}
    return sorted(differing | (before.keys() ^ after.keys()))

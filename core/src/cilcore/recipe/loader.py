"""Builds a validated Recipe from a recipe's name or path, `--data` and `--set`."""

from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import attrs
from torch.utils.data import Dataset

from cilcore.components.data_interfaces import DataSource
from cilcore.components.options import Table
from cilcore.components.registry import Registry
from cilcore.errors import InputError, format_suggestion
from cilcore.events import Note
from cilcore.recipe.merge import (
    build_overrides_layer,
    check_not_overridden,
    locate_recipe,
    merge_tables,
    read_layers,
)
from cilcore.recipe.parser import DEFAULT_USE, RecipeParser
from cilcore.recipe.precedence import apply_layer, get_table
from cilcore.recipe.reader_detection import resolve_reader
from cilcore.recipe.schema import ComponentSpec, Recipe, Source
from cilcore.structures import Side

AnyPath = str | PathLike[str]
Overrides = Mapping[str, object] | None
Data = AnyPath | Mapping[str, AnyPath] | Dataset[Any] | tuple[Dataset[Any], Dataset[Any]] | None


def load_recipe(
    source: AnyPath,
    *,
    data: Data = None,
    overrides: Overrides = None,
    registry: Registry | None = None,
    files_must_exist: bool = True,
) -> Recipe:
    """Load and validate a recipe, without reading any data or weights.

    Args:
        source: The path of a TOML file, or the name of a shipped recipe.
        data: Replaces the recipe's data, as `--data` does: a path, a mapping from source names to
            paths, a torch Dataset, or a (train, test) pair of Datasets.
        overrides: Maps dotted keys to values, as `--set` does.
        registry: The components and recipes to choose from. Default: those installed.
        files_must_exist: Whether a path option that does not exist is an error.

    Raises:
        RecipeError: The recipe is invalid. `problems` lists every problem.
        InputError: The recipe cannot be found or read, or `data` conflicts with it or with
            `overrides`.
    """
    registry = registry or Registry()
    path = locate_recipe(fspath(source), registry)
    layers = read_layers(path, registry)
    all_layers = [*layers, build_overrides_layer(overrides or {})]
    if "extends" in all_layers[-1]:
        raise InputError("extends cannot be overridden; set it in a recipe file")
    source_names = [
        name for layer in all_layers for name in get_table(get_table(layer, "data"), "sources")
    ]
    datasets = _get_torch_datasets(data)
    data_overrides = (
        {"data.use": "torch-dataset"} if datasets else _build_path_overrides(data, source_names)
    )
    for key, value in data_overrides.items():
        check_not_overridden(overrides, key, "--data", value)
    table = _merge_layers(
        [*layers, build_overrides_layer({**(overrides or {}), **data_overrides})], registry
    )
    recipe_name = Path(source).name.removesuffix(path.suffix)
    recipe = RecipeParser(table, registry, files_must_exist=files_must_exist).parse_recipe(
        recipe_name
    )
    # Not an error: a sweep applies the same overrides to recipes with and without a loss.
    if not recipe.method.stages and (train := get_table(all_layers[-1], "train")):
        keys = ", ".join(f"train.{key}" for key in train)
        registry.emit(Note(f"{recipe_name} has no [loss] and trains nothing, so it ignores {keys}"))
    if not datasets:
        return recipe
    only_source = recipe.sources[""]
    bound_source = Source(_bind_datasets(only_source.data, datasets), only_source.view)
    return attrs.evolve(recipe, sources={"": bound_source})


def load_data(
    data: Any, registry: Registry, overrides: Overrides = None
) -> ComponentSpec[DataSource]:
    """Resolve the data source for a path or for torch Datasets, without a recipe.

    Raises:
        InputError: No reader recognizes `data`, or `overrides` has an invalid key or one outside
            `data.`.
    """
    datasets = _get_torch_datasets(data)
    data_overrides = {"data.use": "torch-dataset"} if datasets else {"data.path": fspath(data)}
    table = build_overrides_layer({**(overrides or {}), **data_overrides})
    if invalid_keys := sorted(table.keys() - {"data"}):
        raise InputError(f"only keys that start with data. can be set here, got {invalid_keys[0]}")
    table["data"] = {**resolve_reader(table["data"], {}, registry), **table["data"]}
    spec = RecipeParser(table, registry, files_must_exist=True).parse_data()
    return _bind_datasets(spec, datasets) if datasets else spec


def _get_torch_datasets(data: object) -> dict[Side | None, object]:
    """Return the Datasets in `data` by split. The key None marks one without a split."""
    if data is None or isinstance(data, str | PathLike | Mapping):
        return {}
    datasets: dict[Side | None, object] = {None: data}
    if isinstance(data, tuple) and len(data) == 2:
        datasets = {"train": data[0], "test": data[1]}
    if not all(
        hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        for dataset in datasets.values()
    ):
        raise InputError(
            "data must be a path, a torch Dataset with __len__, or a (train, test) pair of Datasets"
        )
    return datasets


def _bind_datasets(spec: ComponentSpec[DataSource], datasets: object) -> ComponentSpec[DataSource]:
    """Attach `datasets` to a subclass of the source, since TOML cannot hold a Python object."""
    return attrs.evolve(spec, cls=type(spec.cls.__name__, (spec.cls,), {"datasets": datasets}))


def _build_path_overrides(data: Any, source_names: list[str]) -> dict[str, str]:
    """Convert `--data` to overrides of the sources' `path` keys."""
    if not isinstance(data, Mapping):
        if data is not None and source_names:
            raise InputError(f"give --data NAME=PATH for each source: {', '.join(source_names)}")
        return {} if data is None else {"data.path": fspath(data)}
    for name in data.keys() - source_names:
        hint = (
            format_suggestion(name, source_names)
            if source_names
            else "it has one source, so give only a path"
        )
        raise InputError(f"the recipe has no data source named {name!r}; {hint}")
    return {f"data.sources.{name}.path": fspath(path) for name, path in data.items()}


def _merge_layers(layers: list[Table], registry: Registry) -> Table:
    """Merge `layers` in order, detecting readers. The last layer holds the overrides."""
    table: Table = {}
    are_tasks_source_specific = False
    for layer in layers:
        data, inherited = get_table(layer, "data"), get_table(table, "data")
        table = {**table, "data": resolve_reader(data, inherited, registry)}
        table = apply_layer(table, layer, registry, is_override=layer is layers[-1])
        is_source_changed = inherited.get("use") != get_table(table, "data").get("use")
        # A stream.tasks that was written for another data source may be refitted to this one.
        if "tasks" in get_table(layer, "stream"):
            are_tasks_source_specific = "use" in data
        elif are_tasks_source_specific and is_source_changed:
            table = merge_tables(table, {"stream": {"refit": True}})
        for key, name in DEFAULT_USE.items():
            if get_table(table, key):
                table[key] = {"use": name, **table[key]}
    return table

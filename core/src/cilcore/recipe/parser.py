"""Parses a recipe's merged table into typed options, collecting all problems before raising."""

from typing import Any

import attrs

from cilcore.components import interfaces
from cilcore.components.data_interfaces import DataSource, View
from cilcore.components.hookspecs import Kind
from cilcore.components.options import (
    OptionStructurer,
    Table,
    find_unknown_keys,
    is_removed,
    resolve_recipe_path,
)
from cilcore.components.registry import Registry, format_install_hint
from cilcore.errors import InputError, RecipeError
from cilcore.recipe.compatibility import find_incompatibilities
from cilcore.recipe.merge import merge_tables
from cilcore.recipe.reader_detection import explain_missing_reader
from cilcore.recipe.schema import ComponentSpec, Method, Recipe, Source, Stage, TrainOptions

INTERFACES: dict[Kind, type[interfaces.Component]] = {
    "backbone": interfaces.Backbone,
    "head": interfaces.Head,
    "loss": interfaces.Loss,
    "buffer": interfaces.Buffer,
    "solver": interfaces.AnalyticSolver,
    "stream": interfaces.Stream,
    "data": DataSource,
    "view": View,
}
DEFAULT_USE = {"stream": "class-incremental", "view": "square", "buffer": "random"}
TOP_LEVEL_KEYS = [
    *("description", "extends", "requires", "seed", "data", "stream", "view", "backbone"),
    *("head", "align", "loss", "train", "buffer", "classifier", "calibrate", "suggested_for"),
]


class RecipeParser:
    """A single-use parser of one merged recipe table.

    A component with invalid options gets `options=None`, so that later checks still include it.

    Args:
        table: The recipe, with `extends` and overrides already merged.
        registry: Resolves each `use` key.
        files_must_exist: Whether a path option that does not exist is a problem.
    """

    def __init__(self, table: Table, registry: Registry, *, files_must_exist: bool) -> None:
        self._table, self._registry = table, registry
        self._structurer = OptionStructurer(files_must_exist=files_must_exist)
        self._problems = list(find_unknown_keys(table, TOP_LEVEL_KEYS, ""))
        self._unresolved_keys: set[str] = set()

    def parse_recipe(self, name: str) -> Recipe:
        """Parse the whole recipe and name it `name`. Raise RecipeError if it is invalid."""
        description = self._parse_value(self._table.get("description", ""), str, "description")
        self._parse_value(self._table.get("suggested_for", []), tuple[str, ...], "suggested_for")
        seed = self._parse_value(self._table.get("seed", 0), int, "seed")
        if seed is not None and seed < 0:
            self._problems.append(f"seed: must be at least 0, got {seed}")
        stream = self._parse_required("stream", "stream")
        view = self._parse_required("view", "view")
        sources = self._parse_sources(view)
        method = self.parse_method(sources[""].view if "" in sources else view)
        return Recipe(
            name=name,
            description=description,
            seed=seed,
            sources=sources,
            stream=stream,
            method=method,
        )

    def parse_method(self, view: ComponentSpec[View] | None = None) -> Method:
        """Parse every table but `[data]` and `[stream]`. Raise RecipeError if any is invalid.

        Args:
            view: The `[view]` table, if it is already parsed.
        """
        method = Method(
            view=view or self._parse_required("view", "view"),
            backbone=self._parse_required("backbone", "backbone"),
            head=self._parse_optional("head", "head"),
            align=self._parse_optional("align", "solver"),
            stages=self._parse_stages(),
            buffer=self._parse_optional("buffer", "buffer"),
            classifier=self._parse_optional("classifier", "solver"),
            calibrate=self._parse_value(self._table.get("calibrate", True), bool, "calibrate"),
        )
        self._problems += find_incompatibilities(method, self._unresolved_keys)
        return self._return_if_valid(method)

    def parse_data(self) -> ComponentSpec[DataSource]:
        """Parse only the `[data]` table. Raise InputError if it is invalid."""
        data = self._parse_source(self._table["data"], "data", None).data
        if self._problems:
            raise InputError("; ".join(line.removeprefix("data.path: ") for line in self._problems))
        return data

    def parse_view(self) -> ComponentSpec[View]:
        """Parse only the `[view]` table. Raise RecipeError if it is invalid."""
        view: ComponentSpec[View] = self._parse_required("view", "view")
        return self._return_if_valid(view)

    def _return_if_valid[T](self, result: T) -> T:
        """Return `result`, or raise RecipeError with all problems and any missing plugins."""
        requires = self._parse_value(self._table.get("requires", []), tuple[str, ...], "requires")
        if self._unresolved_keys:
            load_errors = self._registry.broken
            self._problems += [f"requires: {message}" for message in load_errors.values()]
            if missing := set(requires or ()) - self._registry.plugins - set(load_errors):
                self._problems.append(f"requires: {format_install_hint(missing)}")
        if self._problems:
            raise RecipeError(self._problems)
        return result

    def _parse_value(self, value: object, annotation: type, key: str) -> Any:
        """Structure `value`, or record its problems and return None."""
        try:
            return self._structurer(value, annotation, key)
        except RecipeError as error:
            self._problems += error.problems
            return None

    def _parse_sources(self, view: Any) -> dict[str, Source]:
        """Parse the data sources. A named source inherits defaults from `[data]` and `[view]`."""
        table = self._table.get("data", {})
        if not isinstance(table, dict) or "sources" not in table:
            return {"": self._parse_source(table, "data", view)}
        shared = dict(table)
        source_tables = shared.pop("sources")
        if self._parse_value(shared, DataSource.Options, "data") is None:
            shared = {}
        if (
            not isinstance(source_tables, dict)
            or not source_tables
            or not all(map(_is_named_table, source_tables.items()))
        ):
            self._problems.append("data.sources: expected tables such as [data.sources.NAME]")
            return {}
        sources = {}
        for name, explicit_keys in source_tables.items():
            key = f"data.sources.{name}"
            source_table, source_view = {**shared, **explicit_keys}, view
            if "view" in source_table and view and view.options:
                merged = merge_tables(view.to_table(), source_table.pop("view"))
                size = view.options.size
                source_view = self._parse_component(
                    merge_tables({"size": size}, merged), f"{key}.view", "view"
                )
                if source_view and source_view.options and source_view.options.size != size:
                    self._problems.append(f"{key}.view.size: must equal view.size ({size})")
            source_table.pop("view", None)
            sources[name] = self._parse_source(source_table, key, source_view)
        return sources

    def _parse_source(self, table: object, key: str, view: Any) -> Source:
        data: Any = None
        if isinstance(table, dict) and "use" not in table and isinstance(table.get("path"), str):
            self._unresolved_keys.add(key)
            reason = explain_missing_reader(resolve_recipe_path(table["path"]), self._registry)
            self._problems.append(f"{key}.path: {reason}")
        else:
            data = self._parse_component(table, key, "data")
        if data and view and view.options and view.options.window is None:
            view = view.with_options(window=data.cls.window)
        return Source(data, view)

    def _parse_required(self, key: str, kind: Kind) -> Any:
        value = self._table.get(key, {})
        if is_removed(value):
            self._problems.append(f"{key}.use: cannot be 'none', as every recipe needs a {key}")
            return None
        return self._parse_component(value, key, kind)

    def _parse_optional(self, key: str, kind: Kind) -> Any:
        value = self._table.get(key, "none")
        return None if is_removed(value) else self._parse_component(value, key, kind)

    def _parse_component(self, table: object, key: str, kind: Kind) -> ComponentSpec[Any] | None:
        """Resolve a table's `use` and parse its options. Return None if it cannot be resolved."""
        if not isinstance(table, dict):
            self._unresolved_keys.add(key)
            self._problems.append(f"{key}: expected a table with a `use` key, got {table!r}")
            return None
        options = dict(table)
        name = options.pop("use", DEFAULT_USE.get(key))
        try:
            if name is None:
                names = (entry.registration.name for entry in self._registry.list_entries(kind))
                raise InputError(f"is required; choose from: {', '.join(names)}")
            entry = self._registry.find(kind, str(name))
            cls = entry.load()
            if not issubclass(cls, INTERFACES[kind]):
                raise InputError(f"{name!r} is not a cilcore.{INTERFACES[kind].__name__}")
        except InputError as error:
            self._unresolved_keys.add(key)
            self._problems.append(f"{key}.use: {error}")
            return None
        return ComponentSpec(
            key, str(name), entry.plugin, cls, self._parse_value(options, cls.Options, key)
        )

    def _parse_losses(self, value: object, key: str) -> tuple[ComponentSpec[Any], ...]:
        tables = {key: value}
        if isinstance(value, list):
            tables = {f"{key}.{index}": table for index, table in enumerate(value)}
        specs = (
            self._parse_component(table, loss_key, "loss")
            for loss_key, table in tables.items()
            if not is_removed(table)
        )
        return tuple(spec for spec in specs if spec)

    def _parse_stages(self) -> tuple[Stage, ...]:
        """Parse the training stages, which inherit their defaults from `[train]` and `[loss]`."""
        losses = self._parse_losses(self._table.get("loss", "none"), "loss")
        shared = self._table.get("train", {})
        tables = shared.get("stages", [{}]) if isinstance(shared, dict) else []
        if isinstance(shared, dict):
            shared = {key: value for key, value in shared.items() if key != "stages"}
        defaults = self._parse_value(shared, TrainOptions, "train")
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            self._problems.append("train.stages: expected [[train.stages]] tables")
            return ()
        stages = []
        for index, table in enumerate(tables):
            key, stage_table = f"train.stages.{index}", dict(table)
            stage_losses = (
                self._parse_losses(stage_table.pop("loss"), f"{key}.loss")
                if "loss" in stage_table
                else losses
            )
            options = self._parse_value(
                {**shared, **stage_table} if defaults else stage_table, TrainOptions, key
            )
            if defaults and options and "epochs" in shared:
                options = attrs.evolve(options, epochs=min(options.epochs, defaults.epochs))
            if stage_losses:
                stages.append(Stage(options if defaults else defaults, stage_losses))
        return tuple(stages)


def _is_named_table(item: tuple[str, object]) -> bool:
    return bool(item[0]) and isinstance(item[1], dict)

"""The typed representation of a validated recipe, and its serialization to a TOML table."""

from collections.abc import Iterator, Mapping
from typing import Any, Generic, Literal, TypeVar

import attrs

from cilcore.components.data_interfaces import DataSource, Reader, View
from cilcore.components.interfaces import (
    AnalyticSolver,
    Backbone,
    Buffer,
    Component,
    Head,
    Loss,
    Stream,
)
from cilcore.components.options import Table, option, to_table
from cilcore.randomness import seeded

C_co = TypeVar("C_co", bound=Component, covariant=True)


@attrs.frozen
class ComponentSpec(Generic[C_co]):  # noqa: UP046 (mypy would infer that it is invariant)
    """The class and options of a component that a recipe selects, before it is instantiated.

    Attributes:
        key: The dotted key of its table, such as "head" or "train.stages.0.loss".
        name: The registered name, which is the table's `use`.
        plugin: The name of the plugin that registered it.
        cls: The component class.
        options: An instance of `cls.Options`.
    """

    key: str
    name: str
    plugin: str
    cls: type[C_co]
    options: Any

    def __str__(self) -> str:
        return f"{self.key} {self.name!r}"

    def build(self, *arguments: object) -> C_co:
        """Instantiate the component with its options, followed by `arguments`."""
        return self.cls(self.options, *arguments)

    def build_seeded(self, seed: int, *arguments: object) -> C_co:
        """Instantiate the component with a random state that depends only on `seed` and `key`."""
        with seeded(seed, "build", self.key):
            return self.build(*arguments)

    def with_options(self, **changes: object) -> "ComponentSpec[C_co]":
        """Return a copy with the options in `changes` replaced."""
        return attrs.evolve(self, options=attrs.evolve(self.options, **changes))

    def with_seeds(self, seed: int) -> "ComponentSpec[C_co]":
        """Return a copy in which each unset `*_seed` option is `seed`."""
        options = attrs.asdict(self.options, recurse=False).items()
        unset_names = [name for name, value in options if name.endswith("_seed") and value is None]
        return self.with_options(**dict.fromkeys(unset_names, seed))

    def to_table(self) -> Table:
        """Serialize the component to its recipe table."""
        return {"use": self.name, **to_table(self.options)}


def _check_parameter_prefixes(prefixes: tuple[str, ...]) -> None:
    if not prefixes or any(prefix.split(".")[0] not in ("backbone", "head") for prefix in prefixes):
        raise ValueError("must name 'backbone', 'head' or their submodules, such as 'head.adapter'")


@attrs.frozen(kw_only=True)
class TrainOptions:
    """The keys of `[train]`, and of each of its stages."""

    epochs: int = option(
        10, "Epochs per task. Overrides inherited stages, and caps the recipe's own.", minimum=0
    )
    batch_size: int = option(64, "Maximum number of samples per step.", minimum=1)
    micro_batch: int = option(
        0,
        "Maximum number of images whose activations are held at once; 0 for the whole batch.",
        minimum=0,
    )
    optimizer: Literal["sgd", "adamw"] = option("sgd", "The optimizer, recreated for every task.")
    learning_rate: float = option(0.01, "Initial learning rate of each task.", minimum=0)
    schedule: Literal["cosine", "constant"] = option(
        "cosine", "Learning rate schedule within a task."
    )
    momentum: float = option(0.9, "SGD's momentum, or AdamW's first β.", minimum=0, maximum=0.999)
    weight_decay: float = option(0.0, "Weight decay.", minimum=0)
    clip_norm: float = option(0.0, "Maximum gradient norm; 0 disables clipping.", minimum=0)
    tasks: Literal["all", "base", "later"] = option("all", "The tasks in which to train.")
    parameters: tuple[str, ...] = option(
        ("backbone", "head"),
        "Name prefixes of the modules to train; all others are frozen.",
        check=_check_parameter_prefixes,
    )
    precision: Literal["auto", "float32", "bfloat16"] = option(
        "auto",
        "The backbone's training precision. 'auto' is bfloat16 on hardware that supports it.",
    )
    compile: bool = option(False, "Compile the backbone with torch.compile for training.")


@attrs.frozen
class Stage:
    """One phase of gradient training, with its options and losses."""

    options: TrainOptions
    losses: tuple[ComponentSpec[Loss], ...]

    def trains_in_task(self, task: int) -> bool:
        """Return whether this stage trains in `task`, which is 1-based."""
        is_selected = self.options.tasks in ("all", "base" if task == 1 else "later")
        return is_selected and self.options.epochs > 0


@attrs.frozen(kw_only=True)
class Method:
    """The configuration that a saved model needs: a recipe without its data and stream."""

    view: ComponentSpec[View]
    backbone: ComponentSpec[Backbone]
    head: ComponentSpec[Head] | None
    align: ComponentSpec[AnalyticSolver] | None
    stages: tuple[Stage, ...]
    buffer: ComponentSpec[Buffer] | None
    classifier: ComponentSpec[AnalyticSolver] | None
    calibrate: bool

    def list_components(self) -> Iterator[ComponentSpec[Component]]:
        """Return an iterator over the components, in the order of the training loop."""
        losses = [loss for stage in self.stages for loss in stage.losses]
        leading_specs = [self.view, self.backbone, self.head, self.align, *losses]
        return (spec for spec in [*leading_specs, self.buffer, self.classifier] if spec)

    def to_table(self) -> Table:
        """Serialize the method to a recipe table that includes every default."""
        table: Table = {"calibrate": self.calibrate}
        table |= {
            spec.key: spec.to_table()
            for spec in self.list_components()
            if not issubclass(spec.cls, Loss)
        }
        stages = [
            {**to_table(stage.options), "loss": _serialize_losses(stage)} for stage in self.stages
        ]
        if len(stages) == 1:
            return {**table, "loss": stages[0].pop("loss"), "train": stages[0]}
        return {**table, "train": {"stages": stages}} if stages else table


def _serialize_losses(stage: Stage) -> Table | list[Table]:
    tables = [loss.to_table() for loss in stage.losses]
    return tables[0] if len(tables) == 1 else tables


@attrs.frozen
class Source:
    """A data source, and the view that preprocesses its images."""

    data: ComponentSpec[DataSource]
    view: ComponentSpec[View]

    @property
    def is_missing_path(self) -> bool:
        """Whether the source is a reader without a `path`, and so needs `--data`."""
        return issubclass(self.data.cls, Reader) and self.data.options.path is None


@attrs.frozen(kw_only=True)
class Recipe:
    """The validated configuration of an experiment."""

    name: str
    description: str
    seed: int
    sources: Mapping[str, Source]
    """The data sources by name. A single unnamed source has the name ""."""
    stream: ComponentSpec[Stream]
    method: Method

    def with_data_options(self, **changes: object) -> "Recipe":
        """Return a copy with the options in `changes` replaced in every data source."""
        sources = {
            name: Source(source.data.with_options(**changes), source.view)
            for name, source in self.sources.items()
        }
        return attrs.evolve(self, sources=sources)

    def to_table(self) -> Table:
        """Serialize the recipe to an equivalent table without `extends`."""
        specs: list[ComponentSpec[Component]] = [self.stream, *self.method.list_components()]
        source_tables = {}
        for name, source in self.sources.items():
            specs += [source.data, source.view]
            source_tables[name] = {**source.data.to_table(), "view": source.view.to_table()}
        return {
            "description": self.description,
            "requires": sorted({spec.plugin for spec in specs} - {"core"}),
            "seed": self.seed,
            "data": self.sources[""].data.to_table()
            if "" in source_tables
            else {"sources": source_tables},
            "stream": self.stream.to_table(),
            **self.method.to_table(),
        }

"""Gives a later layer's shared keys precedence over the stages and sources that it inherits.

Within one layer, a stage's keys shadow `[train]` and `[loss]`, and a named source's keys shadow
`[data]` and `[view]`. Across layers the later one wins, so that no override is silently shadowed.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import attrs

from cilcore.components.options import Table, is_removed
from cilcore.components.registry import Registry
from cilcore.errors import InputError
from cilcore.recipe.merge import merge_tables

_TASK_KINDS = {"all": {"base", "later"}, "base": {"base"}, "later": {"later"}}


def apply_layer(base: Table, layer: Table, registry: Registry, *, is_override: bool) -> Table:
    """Merge `layer` over `base`, and apply its shared keys to the inherited stages and sources.

    Args:
        base: The merged earlier layers. It is not modified.
        layer: One recipe file's table, or the overrides.
        registry: Provides each loss's options.
        is_override: Whether `layer` holds the overrides, whose stages no inherited `epochs` caps.
    """
    base, layer = copy.deepcopy((base, layer))
    _unshadow_sources(base, layer)
    train = get_table(layer, "train")
    stage_edits = train.get("stages", {})
    is_indexed = isinstance(stage_edits, dict)
    stages = _list_stages(base) if is_indexed else []
    excluded_indices = _restrict_tasks(stages, train.get("tasks"))
    for stage in stages:
        for key in train.keys() - {"tasks"}:
            stage.pop(key, None)
    if "loss" in layer and any("loss" in stage for stage in stages):
        _apply_loss(base, stages, layer.pop("loss"), registry)
    for index, stage in enumerate(stages):
        loss_edit = get_table(get_table(stage_edits, str(index)), "loss")
        if loss_edit and "use" not in loss_edit and "loss" not in stage:
            stage["loss"] = merge_tables(base.get("loss"), layer.get("loss", {}))
    merged = merge_tables(base, layer)
    if is_indexed or (is_override and "epochs" not in train):
        _lift_epoch_cap(merged, stage_edits)
    if excluded_indices and (stages := _list_stages(merged)):
        stages[:] = [stage for index, stage in enumerate(stages) if index not in excluded_indices]
    return dict(merged)


def get_table(table: Table, key: str) -> Table:
    """Return `table[key]` if that is a table, else an empty one. The parser reports other types."""
    value = table.get(key)
    return value if isinstance(value, dict) else {}


def _list_stages(table: Table) -> list[Table]:
    stages = get_table(table, "train").get("stages")
    is_valid = isinstance(stages, list) and all(isinstance(stage, dict) for stage in stages)
    return stages if stages and is_valid else []


def _unshadow_sources(base: Table, layer: Table) -> None:
    """Remove from the named sources of `base` the `[data]` and `[view]` keys that `layer` sets."""
    sources = get_table(get_table(base, "data"), "sources")
    view_name = get_table(layer, "view").get("use", get_table(base, "view").get("use"))
    for source in (get_table(sources, name) for name in sources):
        for key in get_table(layer, "data"):
            source.pop(key, None)
        view = get_table(source, "view")
        if view.get("use", view_name) == view_name:
            for key in get_table(layer, "view"):
                view.pop(key, None)


def _restrict_tasks(stages: list[Table], tasks: object) -> set[int]:
    """Apply `train.tasks` to `stages`, and return the indices of those that it excludes.

    If the stages already cover `tasks`, each is restricted to it: "base" removes a stage for later
    tasks, rather than repeating that stage in the base task.
    """
    if not (requested := _TASK_KINDS.get(str(tasks))):
        return set()
    covered = [_TASK_KINDS.get(str(stage.get("tasks")), requested) for stage in stages]
    is_restriction = requested <= set[str]().union(*covered)
    for stage, kinds in zip(stages, covered, strict=True):
        if not is_restriction or requested <= kinds:
            stage.pop("tasks", None)
    return {
        index for index, kinds in enumerate(covered) if is_restriction and not kinds & requested
    }


def _lift_epoch_cap(table: Table, stage_edits: Any) -> None:
    """Move `train.epochs` into the stages, so that it does not cap those in `stage_edits`."""
    stages, cap = _list_stages(table), get_table(table, "train").get("epochs")
    is_indexed = isinstance(stage_edits, dict)
    edits = [get_table(stage_edits, str(i)) for i in range(len(stages))] if is_indexed else stages
    if not any("epochs" in edit for edit in edits) or type(cap) is not int or cap < 0:
        return
    del table["train"]["epochs"]
    for stage, edit in zip(stages, edits, strict=True):
        if "epochs" not in edit and type(epochs := stage.get("epochs", cap)) is int:
            stage["epochs"] = min(epochs, cap)


def _apply_loss(base: Table, stages: list[Table], edit: Any, registry: Registry) -> None:
    """Apply a layer's `loss` to `base`, in which some of `stages` have their own."""
    shared_name = get_table(base, "loss").get("use")
    if not isinstance(edit, dict) or edit.get("use", shared_name) != shared_name:
        base["loss"] = edit
        for stage in stages:
            if not is_removed(stage.get("loss")):  # A disabled stage stays disabled.
                stage.pop("loss", None)
        return
    if all("loss" in stage for stage in stages):
        base.pop("loss", None)
    owners = [table for table in (base, *stages) if not is_removed(table.get("loss", "none"))]
    for key in (key for key in edit if key != "use"):
        is_applied = False
        for owner in owners:
            losses = owner["loss"] if isinstance(owner["loss"], list) else [owner["loss"]]
            for index, loss in enumerate(losses):
                if key == str(index) or key in _list_loss_options(loss, registry):
                    losses[index] = merge_tables(
                        loss, edit[key] if key == str(index) else {key: edit[key]}
                    )
                    is_applied = True
            owner["loss"] = losses if isinstance(owner["loss"], list) else losses[0]
        if not is_applied:  # The parser then reports the key.
            owner = owners[0] if owners else base
            owner["loss"] = merge_tables(owner.get("loss"), {key: edit[key]})


def _list_loss_options(loss: object, registry: Registry) -> Iterator[str]:
    """Yield the option names of the loss that a table selects, or none if the table is invalid."""
    if isinstance(loss, dict):
        with contextlib.suppress(InputError, AttributeError):
            cls: Any = registry.find("loss", str(loss.get("use"))).load()
            yield from attrs.fields_dict(cls.Options)

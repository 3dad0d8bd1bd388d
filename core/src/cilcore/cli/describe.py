"""Prints the output of the `list` and `show` commands."""

import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import attrs
import click

import cilcore
from cilcore.components.hookspecs import KINDS
from cilcore.components.options import format_choices, to_toml_value
from cilcore.components.registry import Registry, RegistryEntry
from cilcore.errors import InputError, format_suggestion
from cilcore.recipe.merge import format_toml, read_toml
from cilcore.tables import print_table


def print_list(registry: Registry, kind_filter: str | None) -> None:
    """Print one line for each component and shipped recipe, without importing any component.

    Args:
        registry: The installed plugins. Their load errors are printed to stderr.
        kind_filter: A component kind, "recipe", or None for all.
    """
    if kind_filter != "recipe":
        entries = [
            entry
            for kind in KINDS
            if kind_filter in (None, kind)
            for entry in registry.list_entries(kind)
        ]
        rows = [
            [
                entry.registration.kind,
                entry.registration.name,
                entry.plugin,
                entry.registration.summary,
            ]
            for entry in entries
        ]
        print_table([["KIND", "NAME", "PLUGIN", "SUMMARY"], *rows], text_columns=4)
    if kind_filter is None:
        click.echo()
    if kind_filter in (None, "recipe"):
        files = sorted(registry.recipes.items(), key=lambda item: (item[0].count("/"), item[0]))
        rows = [[name, str(read_toml(file).get("description", ""))] for name, file in files]
        print_table([["RECIPE", "DESCRIPTION"], *rows], text_columns=2)
    for message in [*registry.broken.values(), *registry.list_name_conflicts()]:
        click.echo(message, err=True)


def print_recipe_or_component(
    registry: Registry, name: str, data: Any, overrides: Mapping[str, object]
) -> None:
    """Print the resolved recipe with the path or name `name`, or else each such component.

    Raises:
        InputError: Nothing is named `name`, or `data` or `overrides` is given for a component.
    """
    if Path(name).is_file() or name.removesuffix(".toml") in registry.recipes:
        recipe = cilcore.load_recipe(
            name, data=data, overrides=overrides, registry=registry, files_must_exist=bool(data)
        )
        click.echo(format_toml(recipe.to_table()), nl=False)
        return
    entries = [entry for entry in registry.entries if entry.registration.name == name]
    if not entries:
        names = [*registry.recipes, *(entry.registration.name for entry in registry.entries)]
        raise InputError(
            f"no component or recipe is named {name!r}; {format_suggestion(name, names)}"
        )
    if data or overrides:
        raise InputError(f"--data and --set apply to a recipe, and {name!r} is a component")
    for index, entry in enumerate(entries):
        if index:
            click.echo()
        _print_component(entry)


def _print_component(entry: RegistryEntry) -> None:
    cls: Any = entry.load()
    click.echo(f"{entry.registration.name}: a {entry.registration.kind} of {entry.origin}")
    click.echo(f"\n{inspect.getdoc(cls)}\n")
    if cls.provides:
        click.echo(f"Provides: {', '.join(sorted(cls.provides))}\n")
    for capability, table in cls.needs.items():
        click.echo(f"Needs: {capability}, from [{table}]\n")
    print_table(
        [["OPTION", "DEFAULT", "DESCRIPTION"], *list_option_rows(cls.Options)], text_columns=3
    )


def list_option_rows(options_class: type, prefix: str = "") -> Iterator[list[str]]:
    """Yield [name, default, description] for each option, including those of nested tables."""
    for field in attrs.fields(attrs.resolve_types(options_class)):
        description = field.metadata.get("meaning", "")
        annotation = getattr(field.type, "__value__", field.type)  # Resolves a `type` alias.
        if get_origin(annotation) is Literal:
            description += f" One of: {', '.join(format_choices(annotation))}."
        yield [prefix + field.name, _format_default(field.default), description]
        for nested in filter(attrs.has, (field.type, *get_args(field.type))):
            yield from list_option_rows(nested, f"{prefix}{field.name}.")


def _format_default(value: object) -> str:
    if value is attrs.NOTHING:
        return "required"
    if value is None or attrs.has(type(value)):
        return "none" if value is None else ""
    return " ".join(format_toml({"value": to_toml_value(value)}).split()[2:])

"""The command-line options that several commands share."""

import os
import re
from collections.abc import Callable
from typing import Any

import click

from cilcore.errors import InputError

type Command = Callable[..., Any]


def make_set_option(help_text: str) -> Callable[[Command], Command]:
    """Return a decorator that adds `--set KEY=VALUE`, passed to the command as `overrides`."""

    def parse_overrides(_context: object, _option: object, values: tuple[str, ...]) -> object:
        from cilcore.recipe.merge import parse_assignments

        return parse_assignments(values)

    return click.option(
        "--set",
        "overrides",
        metavar="KEY=VALUE",
        multiple=True,
        callback=parse_overrides,
        help=help_text,
    )


def add_recipe_options(command: Command) -> Command:
    """Add `--data` and `--set`, passed to `command` as `data` and `overrides`."""

    def parse_paths(_context: object, _option: object, values: tuple[str, ...]) -> object:
        paths_by_source = {}
        for value in values:
            name, separator, path = value.partition("=")
            is_named = separator and re.fullmatch(r"[\w-]+", name) and not os.path.exists(value)
            paths_by_source[name if is_named else ""] = path if is_named else value
        if len(paths_by_source) < len(values) or (
            "" in paths_by_source and len(paths_by_source) > 1
        ):
            raise InputError("give --data PATH once, or --data NAME=PATH once for each source")
        return paths_by_source.get("", paths_by_source or None)

    add_data = click.option(
        "--data",
        metavar="[NAME=]PATH",
        multiple=True,
        callback=parse_paths,
        help="The data to use. Its format is detected.",
    )
    add_set = make_set_option("Override a key of the recipe, such as train.epochs=2.")
    return add_data(add_set(command))


data_overrides_option = make_set_option(
    "Set a data option, such as data.use=csv or data.label_column=kind."
)
device_option = click.option(
    "--device", default="auto", metavar="D", help="auto, cpu, mps, cuda or cuda:N."
)

"""Registers the command `cilcore new-plugin`."""

from pathlib import Path
from typing import get_args

import click

from cilcore import Kind, hookimpl
from cilcore_scaffold.generator import write_plugin


@click.command(name="new-plugin")
@click.argument("name")
@click.option("--kind", type=click.Choice(get_args(Kind)), default="loss", show_default=True)
def new_plugin(name: str, kind: Kind) -> None:
    """Create the package cilcore-NAME in the current directory, with a working component NAME."""
    directory = write_plugin(name, kind, Path())
    recipe_name = directory.name.removeprefix("cilcore-")
    click.echo(
        f"Wrote {directory}. Next:\n  pip install -e './{directory}[test]'\n  pytest {directory}\n"
        f"  cilcore run {recipe_name}"
    )


@hookimpl
def cilcore_commands() -> list[click.Command]:
    return [new_plugin]

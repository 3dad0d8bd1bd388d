"""Defines the `cilcore` command group, its error handling, and `list`, `show` and `check`."""

import functools
import io
import sys
from typing import Any

import click

import cilcore
from cilcore.cli import inference
from cilcore.cli.completion import add_name_completion
from cilcore.cli.inspection import audit, init
from cilcore.cli.options import add_recipe_options
from cilcore.cli.train import run, sweep
from cilcore.components.hookspecs import KINDS
from cilcore.errors import CilcoreError
from cilcore.runtime import allocator, torchrun


def main() -> None:
    """Run the command line. A CilcoreError or OSError prints one message and no traceback."""
    allocator.tune_allocator()
    _configure_output_encoding()
    rank = torchrun.get_rank()
    if rank and sys.argv[1:2] not in (["run"], ["sweep"]):
        sys.exit()  # The other commands are not distributed, so only rank 0 runs them.
    try:
        cli(prog_name="cilcore")
    except (CilcoreError, OSError) as error:
        click.echo(f"error{f' on rank {rank}' * bool(rank)}: {error}", err=True)
        sys.exit(error.exit_status if isinstance(error, CilcoreError) else 1)


def _configure_output_encoding() -> None:
    """Write redirected stdout as UTF-8, and escape any character that a stream cannot encode."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            is_data = stream is sys.stdout and not stream.isatty()
            stream.reconfigure(encoding="utf-8" if is_data else None, errors="backslashreplace")


class PluginCommandGroup(click.Group):
    """A command group that also offers the commands of the installed plugins."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *self._plugin_commands})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command = self.commands.get(cmd_name) or self._plugin_commands.get(cmd_name)
        if command and ctx.resilient_parsing:  # The shell is asking for completions.
            add_name_completion(command, cilcore.Registry())
        return command

    @functools.cached_property
    def _plugin_commands(self) -> dict[str, click.Command]:
        return cilcore.Registry().commands


@click.group(
    cls=PluginCommandGroup,
    commands=[run, sweep, init, audit, inference.predict, inference.evaluate, inference.learn],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="cilcore")
def cli() -> None:
    """Class-incremental image classification. To begin: cilcore run pavement"""


@cli.command(name="list")
@click.argument("kind", required=False, metavar="[KIND]", type=click.Choice([*KINDS, "recipe"]))
def list_components(kind: str | None) -> None:
    """List the installed components and recipes, or those of one KIND."""
    from cilcore.cli import describe

    describe.print_list(cilcore.Registry(), kind)


@cli.command()
@click.argument("name")
@add_recipe_options
def show(name: str, data: Any, overrides: dict[str, object]) -> None:
    """Show a component's options, or a resolved recipe."""
    from cilcore.cli import describe

    describe.print_recipe_or_component(
        cilcore.Registry([cilcore.ProgressBars()]), name, data, overrides
    )


@cli.command()
@click.argument("recipe")
@add_recipe_options
def check(recipe: str, data: Any, overrides: dict[str, object]) -> None:
    """Report every error in RECIPE, without reading data or weights."""
    registry = cilcore.Registry([cilcore.ProgressBars()])
    resolved = cilcore.load_recipe(recipe, data=data, overrides=overrides, registry=registry)
    missing_sources = [name for name, source in resolved.sources.items() if source.is_missing_path]
    flags = " ".join(f"--data {name}=PATH" if name else "--data PATH" for name in missing_sources)
    click.echo(f"{recipe} is valid" + (f"; to run, it needs {flags}" if flags else ""))

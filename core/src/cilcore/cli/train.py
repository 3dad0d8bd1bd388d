"""Defines the training commands, `run` and `sweep`. Under torchrun, only rank 0 prints."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import click

import cilcore
from cilcore.cli import formatting
from cilcore.cli.options import Command, add_recipe_options, device_option
from cilcore.errors import CilcoreError, InputError
from cilcore.runtime import torchrun

MAX_SEEDS = 1000


def _parse_seeds(_context: object, _option: object, text: str | None) -> list[int] | None:
    if text is None:
        return None
    seeds: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", item)
        seed_range = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not seed_range:
            raise InputError(
                f"--seeds must be an ascending range (0-9) or a list (1,4), got {text!r}"
            )
        if seed_range[MAX_SEEDS - len(seeds) :]:
            raise InputError(f"--seeds takes at most {MAX_SEEDS} seeds, got {text!r}")
        seeds += seed_range
    return seeds


def _parse_grid(_context: object, _option: object, axes: tuple[str, ...]) -> dict[str, object]:
    from cilcore.recipe.merge import parse_assignments

    grid: dict[str, object] = {}
    for axis in axes:
        key, _, values = (item.strip() for item in axis.partition("="))
        if not key or not values.strip(", ") or key in grid:
            raise InputError(
                f"--grid takes each KEY=V1,V2 once, such as buffer.size=100,200, got {axis!r}"
            )
        grid |= parse_assignments([f"{key}=[{values.strip(', ')}]"])
    return grid


def _add_run_options(command: Command) -> Command:
    option = click.option
    options = [
        option("--seed", type=int, metavar="N", help="The seed.  [default: the recipe's, or 0]"),
        option("--seeds", metavar="0-9", callback=_parse_seeds, help="Run once for each seed."),
        option("--folds", type=int, metavar="K", help="Run K-fold cross-validation."),
        option("--draws", type=int, metavar="N", help="Run once for each of N few-shot draws."),
        device_option,
        option("--resume", is_flag=True, help="Resume the run in --out, or the latest run."),
        option("--score-epochs", is_flag=True, help="Test after each epoch too, for the report."),
    ]
    for add_option in reversed(options):
        command = add_option(command)
    return add_recipe_options(command)


@contextlib.contextmanager
def _prepare_run(arguments: dict[str, Any]) -> Iterator[None]:
    """Move `seed` into the overrides, show progress bars, and add a resume hint to Ctrl-C."""
    from cilcore.recipe.merge import check_not_overridden

    if (seed := arguments.pop("seed")) is not None:
        if arguments["seeds"]:
            raise InputError("pass --seed or --seeds, not both")
        for overrides in (arguments["overrides"], arguments.get("grid")):
            check_not_overridden(overrides, "seed", "--seed", seed)
        arguments["overrides"]["seed"] = seed
    try:
        with cilcore.ProgressBars() as bars:
            arguments["plugins"] = [] if torchrun.get_rank() else [bars]
            yield
    except KeyboardInterrupt:
        raise CilcoreError("interrupted. To continue, repeat the command with --resume") from None


@click.command()
@click.argument("recipe")
@click.option("--out", metavar="DIR", help="A new or empty directory.  [default: runs/RECIPE]")
@_add_run_options
def run(**arguments: Any) -> None:
    """Train and test the tasks of RECIPE, a file or the name of a shipped recipe."""
    with _prepare_run(arguments):
        repeats = {name: arguments.pop(name) for name in ("seeds", "folds", "draws")}
        is_single = all(value is None for value in repeats.values())
        result = cilcore.run(**arguments) if is_single else cilcore.repeat(**repeats, **arguments)
    if torchrun.get_rank():
        return
    if isinstance(result, cilcore.Run):
        formatting.print_run(result)
    else:
        formatting.print_summary(result)


@click.command()
@click.argument("recipes", metavar="RECIPE...", nargs=-1, required=True)
@click.option(
    "--grid",
    metavar="KEY=V1,V2",
    multiple=True,
    callback=_parse_grid,
    help="Try each of these values.",
)
@click.option(
    "--out",
    metavar="DIR",
    help="The output directory. Finished runs in it are skipped.  [default: runs/sweep]",
)
@_add_run_options
def sweep(recipes: tuple[str, ...], **arguments: Any) -> None:
    """Run several recipes and settings on the same data, and compare each with the first."""
    with _prepare_run(arguments):
        result = cilcore.sweep(*recipes, **arguments)
    if torchrun.get_rank():
        return
    formatting.print_comparison(result.comparison)
    click.echo(f"Saved in {result.folder}, with the tables as table.md, table.csv and table.tex")
    if result.failures:
        lines = (f"\n  {name}: {cause}" for name, cause in result.failures.items())
        raise CilcoreError(f"{len(result.failures)} of the runs failed:{''.join(lines)}")

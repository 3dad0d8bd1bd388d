"""The commands that inspect a data set: `init` and `audit`."""

import json
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs
import click

import cilcore
from cilcore.cli.options import data_overrides_option
from cilcore.tables import print_table, printable

if TYPE_CHECKING:
    from cilcore.inspection.audit import Finding

MAX_PRINTED_CLASSES = 40
MAX_PRINTED_EXAMPLES = 4


@click.command()
@click.argument("path")
@click.option("--out", metavar="FILE", help="The recipe to write.  [default: NAME.toml]")
@click.option("--final", is_flag=True, help="Train on all the data, for deployment.")
@data_overrides_option
def init(path: str, out: str | None, final: bool, overrides: dict[str, object]) -> None:
    """Summarize the data at PATH, and generate a recipe for it."""
    with cilcore.ProgressBars() as bars:
        result = cilcore.init(path, out=out, final=final, overrides=overrides, plugins=[bars])
    split = "none" if final else "predefined" if result.has_own_split else "by group"
    click.echo(f"Layout: {result.layout}")
    click.echo(
        f"{sum(result.counts.values()):,} samples of {len(result.counts):,} classes, in "
        f"{result.pictures:,} images and {result.groups:,} groups. Split: {split}.\n"
    )
    task_by_label = {
        label: str(number) for number, task in enumerate(result.tasks, 1) for label in task
    }
    rows = [
        [name, f"{count:,}", task_by_label.get(name, "excluded")]
        for name, count in result.counts.items()
    ]
    overflow_rows = [[f"and {len(rows) - MAX_PRINTED_CLASSES:,} more", "", ""]] * (
        len(rows) > MAX_PRINTED_CLASSES
    )
    print_table([["Class", "samples", "task"], *rows[:MAX_PRINTED_CLASSES], *overflow_rows])
    click.echo()
    _print_findings(result.findings)
    click.echo(f"Wrote {result.recipe}. Next: {result.command}")


@click.command()
@click.argument("path")
@click.option("--recipe", metavar="RECIPE", help="Read the data as this recipe does.")
@click.option("--format", "output_format", type=click.Choice(["text", "json"]), default="text")
@data_overrides_option
def audit(path: str, recipe: str | None, output_format: str, overrides: dict[str, object]) -> None:
    """Find train/test leakage and other problems in the data at PATH."""
    with cilcore.ProgressBars() as bars:
        findings = cilcore.audit(path, recipe=recipe, overrides=overrides, plugins=[bars])
    if output_format == "json":
        rows = [
            attrs.asdict(finding, filter=lambda _, value: value is not None) for finding in findings
        ]
        click.echo(json.dumps({"findings": rows}, indent=2))
    elif findings:
        _print_findings(findings)
    else:
        click.echo("No problems found.")


def _print_findings(findings: Sequence["Finding"]) -> None:
    for finding in findings:
        examples = finding.examples[
            : None if finding.kind == "unreadable" else MAX_PRINTED_EXAMPLES
        ]
        click.echo(printable(f"{finding.kind}: {finding.summary}"))
        click.echo("".join(f"    {printable(example)}\n" for example in examples), nl=False)
        click.echo(textwrap.indent(textwrap.fill(finding.advice, 96), "  ") + "\n")

"""Defines the command `cilcore report`."""

from typing import Any

import click

import cilcore


@click.command(name="report")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "--out",
    metavar="FILE.html",
    help="[default: RUN/report.html; with several RUNs, ./report.html]",
)
@click.option("--figures", metavar="DIR", help="Also save each figure as a file in DIR.")
@click.option("--format", "figure_format", type=click.Choice(["svg", "pdf"]), default="svg")
@click.option("--data", metavar="PATH", help="The new path of the runs' data, if it has moved.")
@click.option("--device", default="auto", metavar="D", help="auto, cpu, mps, cuda or cuda:N.")
def report_command(runs: tuple[str, ...], **options: Any) -> None:
    """Write an HTML report for the directories of runs, repeated runs or sweeps."""
    from cilcore_report.page import report

    with cilcore.ProgressBars() as bars:
        file = report(*runs, plugins=[bars], **options)
    click.echo(f"Saved in {file}")

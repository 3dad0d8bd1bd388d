"""HTML reports of runs: the command `cilcore report`, and `cilcore_report.report`."""

from typing import TYPE_CHECKING

import click
import lazy_loader

from cilcore import hookimpl
from cilcore_report.command import report_command

if TYPE_CHECKING:
    from cilcore_report.page import report as report

__getattr__ = lazy_loader.attach(__name__, submod_attrs={"page": ["report"]})[0]


@hookimpl
def cilcore_commands() -> list[click.Command]:
    """Register `cilcore report`."""
    return [report_command]

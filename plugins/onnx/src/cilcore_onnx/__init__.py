"""Export to ONNX: the command `cilcore export`, and `cilcore_onnx.export`."""

from typing import TYPE_CHECKING

import click
import lazy_loader

from cilcore import hookimpl
from cilcore_onnx.command import export_command

if TYPE_CHECKING:
    from cilcore_onnx.exporter import export as export

__getattr__ = lazy_loader.attach(__name__, submod_attrs={"exporter": ["export"]})[0]


@hookimpl
def cilcore_commands() -> list[click.Command]:
    """Register `cilcore export`."""
    return [export_command]

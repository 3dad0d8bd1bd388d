"""Defines the command `cilcore export`."""

from typing import TYPE_CHECKING, Any

import click

import cilcore
from cilcore.tables import print_table

if TYPE_CHECKING:
    from cilcore_onnx.validation import QuantizationReport


@click.command(name="export")
@click.argument("model_directory", metavar="MODEL")
@click.argument("file", metavar="FILE.onnx")
@click.option("--int8", is_flag=True, help="Quantize the backbone, and compare it with float32.")
@click.option("--data", metavar="DATA", help="Labelled data to calibrate and evaluate --int8.")
@click.option("--source", metavar="NAME", help="The data source to use, if the model has several.")
def export_command(model_directory: str, file: str, source: str | None, **options: Any) -> None:
    """Export MODEL to one ONNX file, with its class names and preprocessing settings."""
    from cilcore_onnx.exporter import export

    with cilcore.ProgressBars() as bars:
        model = cilcore.load(model_directory, device="cpu", source=source, plugins=[bars])
        report = export(model, file, **options)
    if report:
        _print_report(report)
    click.echo(f"Saved in {file}")


def _print_report(report: "QuantizationReport") -> None:
    titles = {
        "megabytes": "size (MB)",
        "images_per_second": "images per second",
        "accuracy": "accuracy (%)",
        "agreement": "agreement with float32 (%)",
    }
    rows = [
        [title, *(f"{getattr(metrics, name):.1f}" for metrics in (report.float32, report.int8))]
        for name, title in titles.items()
        if getattr(report.int8, name) is not None
    ]
    print_table([["", "float32", "int8"], *rows])
    click.echo("\n".join(["", *report.notes]))

"""Renders the tables and figures as one self-contained HTML page."""

import base64
import io
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import attrs
import jinja2
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

import cilcore
from cilcore import InputError, Run
from cilcore.events import Progress
from cilcore.files import refuse_unless_free, write_atomically
from cilcore.tables import printable
from cilcore_report import figures as plots
from cilcore_report.analysis import analyze_run
from cilcore_report.leaks import get_leak_free_results

AnyPath = str | PathLike[str]
SIGNATURE = b'<meta name="generator" content="cilcore">'
CAPTIONS = {
    "accuracy": "Accuracy after each task. A band is one standard deviation over the runs.",
    "tasks": "Accuracy on each task, as later ones are learned.",
    "dynamics": "Learning curves by epoch. Dotted lines separate the tasks and stages.",
    "confusion": "Final confusion matrix, in percent of each row. New classes are orange.",
    "tsne": "t-SNE of the test samples' features. Any stars are prototypes or training means.",
    "grad-cam": "Grad-CAM: each sample, above the heatmap for its predicted class.",
}


@attrs.define
class FigureCollector:
    """Renders figures for the page, and also collects them in `files` if `suffix` is set."""

    suffix: str | None
    files: dict[str, bytes] = attrs.Factory(dict)

    def add_figures(
        self, prefix: str, figures_by_kind: Mapping[str, Figure | None]
    ) -> Iterator[dict[str, str]]:
        """Yield the caption and the data URI of each figure that is not None."""
        for kind, figure in figures_by_kind.items():
            if figure:
                if self.suffix:
                    self.files[f"{prefix}{kind}.{self.suffix}"] = plots.render_figure(
                        figure, self.suffix
                    )
                source = _make_data_uri(plots.render_figure(figure, "svg"), "svg+xml")
                yield {"caption": CAPTIONS[kind], "source": source}


def report(
    *runs: AnyPath,
    out: AnyPath | None = None,
    figures: AnyPath | None = None,
    figure_format: Literal["svg", "pdf"] = "svg",
    data: AnyPath | None = None,
    device: str = "auto",
    plugins: Iterable[object] = (),
) -> Path:
    """Write an HTML report, and return its path.

    Args:
        *runs: The directories of runs, repeated runs or sweeps.
        out: The HTML file. Default: `report.html` in the run's directory, or in the working
            directory if there are several.
        figures: A new or empty directory in which to save each figure as a file.
        figure_format: The format of those files.
        data: The new path of the runs' data, if it has moved.
        device: The device on which to load the models.
        plugins: Additional plugin objects.

    Raises:
        InputError: A directory has no finished run, `out` is invalid or would replace a file that
            is not a report, `figures` is not empty, or `data` is not the runs' data.
    """
    comparison, plugins = cilcore.compare(*runs), list(plugins)
    file = Path(out) if out else Path(runs[0] if len(runs) == 1 else "", "report.html")
    _check_output_file(file)
    if figures:
        refuse_unless_free(Path(figures), "choose another --figures")
    collector, groups = FigureCollector(figure_format if figures else None), comparison.groups
    emit, sections = cilcore.Registry(plugins).emit, []
    with plots.use_report_style():
        overview = list(
            collector.add_figures("", {"accuracy": plots.plot_accuracy_by_task(groups)})
        )
        for index, (name, group) in enumerate(groups.items()):
            emit(Progress("drawing", index, len(groups)))
            sections.append(
                _build_section(index + 1, name, group, collector, data, device, plugins)
            )
        emit(Progress("drawing", len(groups), len(groups)))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cilcore_report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["printable"] = printable
    page = environment.get_template("page.html").render(
        tables=list(comparison.tables()),
        caveats=comparison.caveats(),
        costs=list(_iterate_cost_rows(groups)),
        machines=sorted({_format_machine(run) for group in groups.values() for run in group}),
        overview=overview,
        sections=sections,
    )
    write_atomically(file, page.encode(errors="backslashreplace"))
    for name, content in collector.files.items():
        assert figures
        Path(figures).mkdir(parents=True, exist_ok=True)
        write_atomically(Path(figures, name), content)
    return file


def _check_output_file(file: Path) -> None:
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir() or not file.parent.is_dir():
        raise InputError(f"--out must be an .html file in an existing directory, got {file}")
    if file.exists() and SIGNATURE not in file.read_bytes():
        raise InputError(f"{file} exists, and is not an earlier report; choose another --out")


def _build_section(
    number: int,
    name: str,
    runs: Sequence[Run],
    collector: FigureCollector,
    data: AnyPath | None,
    device: str,
    plugins: Sequence[object],
) -> dict[str, Any]:
    """Return the template context for one group of runs."""
    run, notes, misclassified = runs[0], list(_iterate_notes(runs)), []
    figures_by_kind = {
        "tasks": plots.plot_accuracy_matrix(run),
        "dynamics": plots.plot_learning_curves(run),
        "confusion": plots.plot_confusion_matrix(runs),
    }
    try:
        analysis = analyze_run(run, data, device, plugins)
    except InputError as error:
        if data:
            raise
        notes.append(f"The figures that require the data and the model are omitted: {error}")
    else:
        figures_by_kind |= {
            "tsne": plots.plot_tsne(analysis),
            "grad-cam": plots.plot_grad_cam(analysis),
        }
        misclassified = [
            (item, _encode_jpeg_uri(item.example.image)) for item in analysis.misclassified
        ]
        if misclassified and not analysis.is_calibrated:
            notes.append("This model's confidence is not calibrated.")
        if analysis.sample_count < sum(
            row["test_count"] for row in run.results["per_class"].values()
        ):
            notes.append(
                f"The errors shown are from a subset of {analysis.sample_count:,} test samples."
            )
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:60]
    return {
        "name": name,
        "notes": notes,
        "results": run.results,
        "per_class": get_leak_free_results(run)["per_class"],
        "figures": list(collector.add_figures(f"{number}-{slug}-", figures_by_kind)),
        "misclassified": misclassified,
        "recipe": (run.folder / "recipe.toml").read_text("utf-8"),
    }


def _iterate_notes(runs: Sequence[Run]) -> Iterator[str]:
    results = runs[0].results
    if len(runs) > 1:
        yield (
            f"The confusion matrix sums the runs that have this class order. The rest is from the "
            f"first of the {len(runs)} runs, {runs[0].folder.name}."
        )
    if results["data"]["generated"]:
        yield "These results are from generated data."
    if leak_free := results["without_leaks"]:
        titles = {
            "accuracy_matrix": "the accuracy on each task",
            "confusion_matrix": "the confusion matrix",
            "per_class": "the table of classes",
        }
        biased = [title for key, title in titles.items() if key not in leak_free]
        biased += ["the accuracy by epoch", "the test images shown"]
        yield f"The metrics exclude leaked test samples, except in: {', '.join(biased)}."
    if shortcut := results["size_shortcut"]:
        yield f"Image size alone gives {shortcut['accuracy']:.1f}% accuracy."
    for weights in results["weights"]:
        if weights["sha256"] is None:
            yield f"{weights['tag']} was randomly initialized, with no pretrained weights."
    if any("accuracy_by_task" not in epoch for epoch in results.get("epochs", ())):
        yield "For the accuracy after each epoch, run with --score-epochs."


def _iterate_cost_rows(groups: Mapping[str, Sequence[Run]]) -> Iterator[list[str]]:
    """Yield table rows of mean time and memory per group, as in AGA's Table 5.

    Times that reused another run's features or base task are excluded.
    """
    yield ["", "base task (s)", "later tasks (s)", "testing (s)", "memory (MB)", "model (MB)"]
    for name, runs in groups.items():
        all_timings = (run.results["seconds"] for run in runs)
        seconds = [timing for timing in all_timings if not timing.get("features_were_shared")]
        columns = [
            [timing["learning"][0] for timing in seconds if not timing.get("base_was_shared")],
            [sum(timing["learning"][1:]) for timing in seconds],
            [sum(timing["saving_and_testing"]) for timing in seconds],
            [max(filter(None, run.results.get("megabytes", ())), default=0) for run in runs],
            [f.stat().st_size / 1e6 for run in runs for f in run.folder.glob("model/tensors-*")],
        ]
        means = (statistics.fmean(column) if any(column) else None for column in columns)
        cells = ("-" if mean is None else f"{mean:,.{int(mean < 100)}f}" for mean in means)
        yield [name, *cells]


def _format_machine(run: Run) -> str:
    return "{device} with {threads} threads".format(**run.results["machine"])


def _encode_jpeg_uri(image: Tensor) -> str:
    pixels = (255 * plots.convert_to_rgb(image)).astype("uint8")
    Image.fromarray(pixels).save(content := io.BytesIO(), "jpeg", quality=92)
    return _make_data_uri(content.getvalue(), "jpeg")


def _make_data_uri(content: bytes, subtype: str) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"

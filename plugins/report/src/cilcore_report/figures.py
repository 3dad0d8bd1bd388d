"""Plots results as matplotlib figures."""

import contextlib
import io
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from torch import Tensor

from cilcore import Run
from cilcore.pictures import unit_scale
from cilcore.tables import printable
from cilcore_report.analysis import ModelAnalysis
from cilcore_report.leaks import get_leak_free_results

COLORS = [
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#332288", "#882255", "#999933", "#555555"),
]
"""A colorblind-safe palette: Okabe and Ito's colors, and some of Paul Tol's."""
MARKERS, HIGHLIGHT_COLOR = "os^Dv", COLORS[1]
MAX_LABEL_COUNT, MAX_LABEL_LENGTH = 30, 32
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.parse_math": False,  # A class name may contain dollar signs.
    "svg.fonttype": "none",
    "svg.hashsalt": "cilcore",
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
    "legend.frameon": False,
    "grid.color": "#e6e6e6",
    "figure.constrained_layout.use": True,
}


@contextlib.contextmanager
def use_report_style() -> Iterator[None]:
    """Apply `STYLE`. Figures must be both created and saved inside this context."""
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        # An SVG stores text as text, and the viewer renders it with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def render_figure(figure: Figure, suffix: str) -> bytes:
    """Return `figure` as the bytes of an SVG or PDF file, with no timestamp."""
    metadata = {"Date" if suffix == "svg" else "CreationDate": None}
    figure.savefig(content := io.BytesIO(), format=suffix, metadata=metadata, dpi=150)
    return content.getvalue()


def plot_accuracy_by_task(groups: Mapping[str, Sequence[Run]]) -> Figure:
    """Plot each group's mean accuracy on all seen classes, with a ±1 standard deviation band."""
    axes = Figure((5.6, 3.2 + 0.1 * len(groups))).subplots()
    for index, runs in enumerate(groups.values()):
        rows = [get_leak_free_results(run)["accuracy_after_task"] for run in runs]
        table = np.array(rows, dtype=float)
        tasks, mean = 1 + np.arange(table.shape[1]), table.mean(axis=0)
        axes.plot(tasks, mean, **_get_series_style(index), markersize=4)
        if len(runs) > 1:
            std = table.std(axis=0, ddof=1)
            axes.fill_between(
                tasks, mean - std, mean + std, color=_get_color(index), alpha=0.12, lw=0
            )
    _configure_axes(axes, "after task", "accuracy on the classes seen (%)")
    return _add_legend(axes, axes.lines, list(groups), columns=2)


def plot_accuracy_matrix(run: Run) -> Figure:
    """Plot the accuracy on each task after each later task."""
    axes, matrix = Figure((5.6, 3.6)).subplots(), get_leak_free_results(run)["accuracy_matrix"]
    for task in range(len(matrix)):
        accuracies = np.array([row[task] for row in matrix[task:]], dtype=float)
        axes.plot(
            1 + np.arange(task, len(matrix)), accuracies, **_get_series_style(task), markersize=4
        )
    _configure_axes(axes, "after task", "accuracy (%)")
    return _add_legend(axes, axes.lines, _format_task_names(run), columns=2)


def plot_learning_curves(run: Run) -> Figure | None:
    """Plot the loss and any per-task test accuracy by epoch (AGA's Figure 5).

    Returns None if the run recorded no epochs.
    """
    if not (epochs := run.results.get("epochs")):
        return None
    is_scored = any("accuracy_by_task" in epoch for epoch in epochs)
    figure = Figure((5.6, 4.4 if is_scored else 3.2))
    *upper, lower = figure.subplots(1 + is_scored, sharex=True, squeeze=False)[:, 0]
    for _, stage in itertools.groupby(
        enumerate(epochs, 1), lambda e: (e[1]["task"], e[1]["stage"])
    ):
        epoch_numbers, records = zip(*stage, strict=True)
        lower.plot(epoch_numbers, [record["loss"] for record in records], ".-", color=COLORS[-1])
        for axes in figure.axes if epoch_numbers[0] > 1 else ():
            axes.axvline(epoch_numbers[0] - 0.5, color="#aaaaaa", linestyle=":")
    _configure_axes(lower, "epoch, over all tasks", "training loss")
    for axes in upper:
        by_task = itertools.zip_longest(*(epoch.get("accuracy_by_task", ()) for epoch in epochs))
        lines = [
            axes.plot(
                1 + np.arange(len(epochs)),
                np.array(row, float),
                **_get_series_style(task),
                markersize=3,
            )[0]
            for task, row in enumerate(by_task)
        ]
        _configure_axes(axes, "", "the head's test accuracy (%)")
        _add_legend(axes, lines, _format_task_names(run)[: len(lines)], columns=2)
    return figure


def plot_confusion_matrix(runs: Sequence[Run]) -> Figure:
    """Plot the row-normalized confusion matrix (AGA's Figure 6).

    The counts are summed over the runs that have the first run's class order.
    """
    classes = runs[0].results["confusion_matrix"]["classes"]
    matrices = (get_leak_free_results(run)["confusion_matrix"] for run in runs)
    counts = np.sum([m["counts"] for m in matrices if m["classes"] == classes], axis=0)
    percentages = 100 * counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    axes = Figure((5.6, 4.8)).subplots()
    base, count = len(runs[0].results["tasks"][0]), len(classes)
    axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100, interpolation="none")
    for row, column in zip(
        *np.nonzero(percentages >= 0.5) if count <= 16 else ((), ()), strict=True
    ):
        color = "white" if percentages[row, column] > 55 else "black"
        axes.text(
            column, row, f"{percentages[row, column]:.0f}", ha="center", va="center", color=color
        )
    if count <= MAX_LABEL_COUNT:
        axes.set_xticks(
            range(count),
            map(_truncate_label, classes),
            rotation=45,
            ha="right",
            rotation_mode="anchor",
        )
        axes.set_yticks(range(count), map(_truncate_label, classes))
        for name in (*axes.get_xticklabels()[base:], *axes.get_yticklabels()[base:]):
            name.set(color=HIGHLIGHT_COLOR, fontweight="bold")
    if new := count - base:
        corner = (base - 0.5, base - 0.5)
        axes.add_patch(
            Rectangle(corner, new, new, fill=False, color=HIGHLIGHT_COLOR, lw=1.5, clip_on=False)
        )
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    axes.set(xlabel="prediction", ylabel="label")
    return _get_figure(axes)


def plot_tsne(analysis: ModelAnalysis) -> Figure:
    """Plot the t-SNE of the test samples, with a star for each prototype (AGA's Figure 4)."""
    axes, handles = Figure((5.6, 4.8)).subplots(), []
    for label in range(len(analysis.classes)):
        xs, ys = analysis.points[analysis.point_labels == label].numpy().T
        handles.append(
            axes.scatter(xs, ys, s=12, alpha=0.7, linewidths=0, **_get_series_style(label))
        )
        for x, y in analysis.prototypes[label : label + 1].tolist():
            axes.scatter(
                x, y, s=220, marker="*", color=_get_color(label), edgecolors="black", zorder=3
            )
    axes.set_axis_off()
    return _add_legend(axes, handles, analysis.classes, columns=4)


def plot_grad_cam(analysis: ModelAnalysis) -> Figure | None:
    """Plot samples above their Grad-CAM overlays (AGA's Figure 7), or return None if none exist."""
    if not (count := len(analysis.heatmaps)):
        return None
    columns = math.ceil(count / math.ceil(count / 4))
    rows = 2 * math.ceil(count / columns)
    figure = Figure((5.6, rows * (5.6 / max(columns, 4) + 0.2)))
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    for index, (item, heatmap) in enumerate(analysis.heatmaps):
        image = convert_to_rgb(item.example.image)
        above, below = grid[2 * (index // columns) :, index % columns][:2]
        above.imshow(image)
        above.set_title(_truncate_label(item.example.label, 12), fontsize=8)
        below.imshow(0.5 * image + 0.5 * mpl.colormaps["inferno"](heatmap.numpy())[..., :3])
        color = "black" if item.prediction == item.example.label else HIGHLIGHT_COLOR
        below.set_title(f"→ {_truncate_label(item.prediction, 10)}", fontsize=8, color=color)
    return figure


def convert_to_rgb(image: Tensor) -> NDArray[np.float32]:
    """Convert an example's [1 or 3, S, S] image to an [S, S, 3] array in [0, 1]."""
    return unit_scale(image).expand(3, -1, -1).permute(1, 2, 0).clamp(0, 1).numpy()


def _format_task_names(run: Run) -> list[str]:
    return [f"{number}: {', '.join(task)}" for number, task in enumerate(run.results["tasks"], 1)]


def _get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def _get_series_style(index: int) -> dict[str, Any]:
    return {"color": _get_color(index), "marker": MARKERS[index // len(COLORS) % len(MARKERS)]}


def _truncate_label(name: str, length: int = MAX_LABEL_LENGTH) -> str:
    name = printable(name)
    return name if len(name) <= length else f"{name[: length // 2 - 1]}…{name[-length // 2 :]}"


def _configure_axes(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(axis="y")


def _add_legend(axes: Axes, handles: Sequence[Any], names: Sequence[str], columns: int) -> Figure:
    figure, labels = (
        _get_figure(axes),
        [_truncate_label(name, 2 * MAX_LABEL_LENGTH // columns) for name in names],
    )
    if len(names) <= MAX_LABEL_COUNT:
        legend = figure.legend(
            handles, ["name"] * len(names), loc="outside lower center", ncols=columns
        )
        # Set the labels afterwards, as matplotlib drops a label that starts with an underscore.
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)
    return figure


def _get_figure(axes: Axes) -> Figure:
    assert isinstance(axes.figure, Figure)
    return axes.figure

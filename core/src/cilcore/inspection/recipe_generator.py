"""Generates a starter recipe for a data set (`cilcore init`)."""

import os
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path

import attrs
import tomli_w

from cilcore.components.interfaces import Stream
from cilcore.components.registry import Registry
from cilcore.data.schedule import resolve_schedule
from cilcore.data.source import load_source
from cilcore.errors import InputError, format_truncated_list
from cilcore.events import ignore
from cilcore.files import write_atomically
from cilcore.inspection.audit import Finding, collect_findings
from cilcore.recipe.loader import Overrides, load_data
from cilcore.recipe.merge import INSTALL_RECIPES_HINT, read_toml


@attrs.frozen(kw_only=True)
class Start:
    """The result of `init`: a summary of the data set, and the generated recipe.

    Attributes:
        recipe: The path of the recipe file.
        layout: The name and summary of the detected reader.
        counts: The sample count of each class, in training order. Excluded classes come last.
        pictures: The number of images.
        groups: The number of groups, which a split never divides.
        has_own_split: Whether the data has a predefined train/test split.
        tasks: The class names of each task.
        findings: The result of the audit.
    """

    recipe: Path
    layout: str
    counts: Mapping[str, int]
    pictures: int
    groups: int
    has_own_split: bool
    tasks: Sequence[Sequence[str]]
    findings: Sequence[Finding]

    @property
    def command(self) -> str:
        """The shell command that runs the recipe."""
        return f"cilcore run {shlex.quote(os.fspath(self.recipe))}"


def init(
    path: str | PathLike[str],
    *,
    out: str | PathLike[str] | None = None,
    final: bool = False,
    overrides: Overrides = None,
    plugins: Iterable[object] = (),
) -> Start:
    """Audit a data set, and write a recipe for it.

    Args:
        path: The data, as for `--data`.
        out: The recipe file to create. By default NAME.toml in the working directory.
        final: Whether the recipe trains on all the data in one task, with no test set.
        overrides: Reader options by dotted key, such as {"data.use": "csv"}. They are saved.
        plugins: Plugin objects to register besides the installed ones.

    Raises:
        InputError: `out` exists, or the data is invalid or has fewer than two usable classes.
    """
    registry = Registry(plugins)
    data = load_data(path, registry, overrides)
    absolute_path = Path(os.path.abspath(Path(path).expanduser()))
    name = absolute_path.name if absolute_path.is_dir() else absolute_path.name.partition(".")[0]
    file = Path(out or f"{name}{'-final' * final}.toml")
    if file.exists() or not file.parent.is_dir():
        raise InputError(f"{file} already exists, or its directory does not; choose another --out")
    method = _select_base_recipe(data.name, registry)

    source = load_source("", data.with_options(skip_unreadable=True), None, registry.emit)
    counts = Counter(sample.label for sample in source.samples)
    train_labels = {s.label for s in source.samples if final or not source.is_held_out(s)}
    if len(classes := train_labels - source.rare_classes.keys()) < 2:
        listing = format_truncated_list(sorted(classes)) or 0
        raise InputError(
            f"at least 2 classes with enough samples are required; {path} has {listing}"
        )
    tasks = resolve_schedule(Stream.Options(), classes, source.catalog.tasks, 0, ignore)
    order = [label for task in tasks for label in task]
    summary = Start(
        recipe=file,
        layout=f"{data.name} ({registry.find('data', data.name).registration.summary})",
        counts={label: counts[label] for label in [*order, *sorted(counts.keys() - classes)]},
        pictures=len({sample.picture for sample in source.samples}),
        groups=len({sample.group for sample in source.samples}),
        has_own_split=bool(source.test_split),
        tasks=[order] if final else tasks,
        findings=collect_findings(source, data.cls.window),
    )
    relative_path = Path(os.path.relpath(data.options.path, file.parent.resolve()))
    data_path = absolute_path if Path(path).is_absolute() else relative_path
    options = data.to_table()
    overridden_keys = [key.removeprefix("data.") for key in overrides or ()]
    data_table = {key: options[key] for key in overridden_keys if key in options}
    data_table |= {"use": data.name, "path": data_path.as_posix()}
    write_atomically(file, "".join(_format_recipe(summary, method, data_table, final)).encode())
    return summary


def _select_base_recipe(reader: str, registry: Registry) -> str:
    """Return the shipped recipe whose `suggested_for` lists `reader`, or else "any"."""
    readers_by_recipe = {
        name: read_toml(file).get("suggested_for", ()) for name, file in registry.recipes.items()
    }
    for target in (reader, "any"):
        if names := sorted(
            name for name, readers in readers_by_recipe.items() if target in readers
        ):
            return names[0]
    raise InputError(f"init needs the shipped recipes; {INSTALL_RECIPES_HINT}")


def _format_recipe(
    summary: Start, method: str, data: Mapping[str, object], final: bool
) -> Iterator[str]:
    def format_setting(key: str, value: object, comment: str) -> str:
        return "" if key in data else f"# {comment}\n{tomli_w.dumps({key: value})}"

    yield format_setting("extends", method, "The method. `cilcore list recipe` shows the others.")
    yield f"\n[data]\n{tomli_w.dumps(data)}"
    if final:
        yield format_setting(
            "test", False, "All the data is learned, so the run reports no metrics."
        )
    elif not summary.has_own_split:
        yield format_setting(
            "folds", 5, "One fold is tested. Duplicates and overlaps stay in one split."
        )
        yield '# To keep each site, flight or patient in one split too:\n# groups = "groups.csv"\n'
    if any(finding.kind == "unreadable" for finding in summary.findings):
        yield format_setting("skip_unreadable", True, "`cilcore audit` lists these files.")
    order = [label for task in summary.tasks for label in task]
    exclusion_note = " Very rare or untrainable ones are excluded." * (
        len(order) < len(summary.counts)
    )
    yield "\n[stream]\n"
    yield f"# Classes per task.\ntasks = {[len(task) for task in summary.tasks]}\n"
    if exclusion_note or len(order) <= 20:
        yield format_setting(
            "class_order", order, f"The classes to learn, in order.{exclusion_note}"
        )

"""The commands that use a saved model: `predict`, `evaluate` and `learn`."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import cilcore
from cilcore.cli import formatting
from cilcore.cli.options import data_overrides_option, device_option
from cilcore.errors import InputError
from cilcore.files import refuse_unless_free
from cilcore.tables import print_table, write_rows

if TYPE_CHECKING:
    from cilcore.inference.prediction import Prediction
    from cilcore.inference.trained_model import TrainedModel

UNKNOWN_LABEL = "unknown"


def _add_model_options(command: Callable[..., None]) -> Callable[..., None]:
    add_source = click.option(
        "--source", metavar="NAME", help="The data source, if the model has several."
    )
    return click.argument("folder", metavar="MODEL")(add_source(device_option(command)))


@contextlib.contextmanager
def _open_model(load_arguments: dict[str, Any]) -> Iterator["TrainedModel"]:
    with cilcore.ProgressBars() as bars:
        yield cilcore.load(**load_arguments, plugins=[bars])


def _parse_boxes(_context: object, _option: object, texts: tuple[str, ...]) -> list[list[int]]:
    with contextlib.suppress(ValueError, OverflowError):
        boxes = [[round(float(edge)) for edge in text.split(",")] for text in texts]
        if all(len(box) == 4 for box in boxes):
            return boxes
    raise InputError(f"--box takes four numbers, LEFT,TOP,RIGHT,BOTTOM, got {' '.join(texts)!r}")


def _parse_range(_context: object, _option: object, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(value) for value in text.split(",")]
    except ValueError:
        raise InputError(f"--intensity-range must be LOW,HIGH, got {text!r}") from None


@click.command()
@_add_model_options
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--format", "output_format", type=click.Choice(["table", "csv", "json"]), default="table"
)
@click.option(
    "--box",
    "boxes",
    metavar="L,T,R,B",
    multiple=True,
    callback=_parse_boxes,
    help="A box to classify, in pixels.",
)
@click.option(
    "--crops", is_flag=True, help="Treat each image as one sample that is already cropped."
)
@click.option("--unknown", is_flag=True, help="Predict 'unknown' for out-of-distribution samples.")
@click.option(
    "--unknown-share",
    type=float,
    metavar="P",
    help="Implies --unknown; the fraction of training samples to reject.  [default: 0.05]",
)
@click.option(
    "--intensity-range",
    metavar="LOW,HIGH",
    callback=_parse_range,
    help="The stored values of black and white in images that are not 8-bit.",
)
def predict(
    paths: list[str],
    output_format: str,
    boxes: Any,
    crops: bool,
    unknown: bool,
    unknown_share: float | None,
    intensity_range: list[float] | None,
    **load_arguments: Any,
) -> None:
    """Classify image files, directories, or the bounding boxes in their annotation files."""
    unknown_fraction = 0.05 * unknown if unknown_share is None else unknown_share
    with _open_model(load_arguments) as model:
        if unknown_fraction and UNKNOWN_LABEL in model.classes:
            raise InputError("--unknown is ambiguous: the model has a class named 'unknown'")
        partial_error = None
        try:
            predictions = model.predict(
                paths,
                boxes=boxes,
                crops=crops,
                unknown=unknown_fraction,
                intensity_range=intensity_range,
            )
        except cilcore.PartialPredictionError as error:
            predictions, partial_error = error.predictions, error
    if predictions:
        _print_predictions(predictions, output_format, with_familiarity=bool(unknown_fraction))
    if partial_error:
        raise partial_error


def _print_predictions(
    predictions: Sequence["Prediction"], output_format: str, *, with_familiarity: bool
) -> None:
    rows: list[dict[str, Any]] = [
        {
            "id": prediction.id,
            "prediction": prediction.label or UNKNOWN_LABEL,
            "confidence": round(prediction.confidence, 4),
        }
        | (
            {"nearest": prediction.nearest, "familiarity": round(prediction.familiarity, 4)}
            if with_familiarity
            else {}
        )
        for prediction in predictions
    ]
    cells = [
        [f"{value:.4f}" if isinstance(value, float) else value for value in row.values()]
        for row in rows
    ]
    if output_format == "json":
        click.echo(json.dumps(rows, indent=2))
    elif output_format == "csv":
        write_rows(sys.stdout, [list(rows[0]), *cells])
    else:
        print_table([list(rows[0]), *cells], text_columns=2)


@click.command()
@_add_model_options
@click.argument("data")
@click.option("--out", metavar="DIR", help="Write results.json and predictions.csv here.")
@click.option(
    "--keep-learned", is_flag=True, help="Include the samples that the model was trained on."
)
@data_overrides_option
def evaluate(
    data: str,
    out: str | None,
    keep_learned: bool,
    overrides: dict[str, object],
    **load_arguments: Any,
) -> None:
    """Evaluate MODEL on labeled DATA, or on its test split if it has one."""
    if out:
        refuse_unless_free(Path(out))
    with _open_model(load_arguments) as model:
        evaluation = model.evaluate(data, keep_learned=keep_learned, overrides=overrides)
    formatting.print_evaluation(evaluation.results)
    if out:
        evaluation.save(out)
        click.echo(f"\nSaved in {out}")


@click.command()
@_add_model_options
@click.argument("data")
@click.option("--out", metavar="MODEL", help="Save to this directory instead of updating MODEL.")
@click.option("--classes", metavar="A,B", multiple=True, help="Learn only these classes of DATA.")
@click.option("--dry-run", is_flag=True, help="Show what would be learned, and change nothing.")
@click.option("--test", metavar="DATA", help="Print the accuracy on this data before and after.")
@data_overrides_option
def learn(
    data: str,
    out: str | None,
    test: str | None,
    classes: Any,
    dry_run: bool,
    overrides: dict[str, object],
    **load_arguments: Any,
) -> None:
    """Update MODEL with DATA: new classes, or more samples of existing ones."""
    from cilcore.inference.evaluation import compute_accuracy_by_class

    is_in_place = not out or Path(out).resolve() == Path(load_arguments["folder"]).resolve()
    if out and not is_in_place:
        refuse_unless_free(Path(out))
    with _open_model(load_arguments) as model:
        previous_model = model.learner.model
        test_examples = model.test_examples(test, overrides=overrides) if test else []
        lesson = model.learn(data, classes=classes, dry_run=dry_run, overrides=overrides)
        is_changed = model.learner.model is not previous_model
        saved_path = model.save(out) if is_changed or not (is_in_place or dry_run) else None
        formatting.print_learning_summary(lesson, dry_run)
        if test_examples := model.unlearned(test_examples):
            updated_accuracy = (
                compute_accuracy_by_class(model.learner.model, test_examples) if is_changed else {}
            )
            formatting.print_accuracy_change(
                compute_accuracy_by_class(previous_model, test_examples), updated_accuracy
            )
    if saved_path:
        backup_note = (
            f"; the previous model is in {Path(load_arguments['folder'], 'previous')}"
            if is_in_place
            else ""
        )
        click.echo(f"\nSaved in {out or load_arguments['folder']}{backup_note}")

"""Preprocesses inference inputs in batches, and predicts their classes."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import attrs
import torch

from cilcore.components.data_interfaces import Reader, View
from cilcore.components.interfaces import Model
from cilcore.data.deduplication.signatures import compute_signatures
from cilcore.data.intensity.conversion import choose_range, describe_conversion
from cilcore.data.intensity.scale import IntensityScale
from cilcore.data.intensity.statistics import IntensityRange, PixelStatistics, measure_pixels
from cilcore.data.preprocessing import map_in_threads, preprocess_sample
from cilcore.errors import InputError, format_truncated_list
from cilcore.events import Emit, Note, Progress, ignore
from cilcore.image_decoding import use_legacy_decoding
from cilcore.inference.inputs import Query, read_query
from cilcore.structures import Box, Example, Picture

QUERY_BATCH_SIZE = 512
_ANNOTATION_SUFFIXES = (".json", ".txt", ".xml", ".yaml", ".yml")
_MISSING_BOXES_MESSAGE = (
    "this model was trained on boxes, and cannot classify a whole image. {} no boxes: put an "
    "annotation file beside the image, give --box, or give --crops if it is already cropped"
)


@attrs.frozen
class Prediction:
    """A model's prediction for one sample."""

    id: str
    label: str | None
    """The predicted class, or None if open-set rejection (`unknown`) rejected the sample."""
    confidence: float
    """The probability, in [0, 1], that `nearest` is correct if the sample is of a known class."""
    nearest: str
    """The most likely of the known classes."""
    familiarity: float
    """The in-distribution score: the fraction of training samples that are less typical, or NaN."""


class PartialPredictionError(InputError):
    """Some inputs of `predict` could not be used. The others were classified.

    Attributes:
        predictions: The predictions for the usable inputs, in order.
        errors: For the id of each other input, a message that names it and the cause.
    """

    def __init__(self, predictions: Sequence[Prediction], errors: Mapping[str, str]) -> None:
        super().__init__(predictions, errors)
        self.predictions, self.errors = list(predictions), dict(errors)

    def __str__(self) -> str:
        return format_input_errors(self.errors)


def format_input_errors(errors: Mapping[str, str]) -> str:
    """Join the messages of unusable inputs, one on each line."""
    heading = [f"{len(errors)} inputs cannot be used:"] if len(errors) > 1 else []
    return "\n  ".join([*heading, *errors.values()])


def predict_examples(
    model: Model, examples: Sequence[Example], unknown: float = 0, emit: Emit = ignore
) -> list[Prediction]:
    """Classify `examples`. Those whose familiarity is below `unknown` get the label None."""
    classes, confidence = model.classes, model.confidence
    pooled = model.embed(examples, emit, "testing")
    confidences, indices = model.probabilities(pooled).max(dim=1)
    familiarities = torch.full((len(examples),), math.nan)
    if confidence.knows_familiarity:
        familiarities = confidence.familiarity(pooled.cpu().double())
    names = [classes[index] for index in indices.tolist()]
    rows = zip(examples, names, confidences.tolist(), familiarities.tolist(), strict=True)
    return [
        Prediction(e.id, None if familiarity < unknown else name, probability, name, familiarity)
        for e, name, probability, familiarity in rows
    ]


@attrs.frozen
class _PreparedQuery:
    """The examples of one input. There are none if it lacks the required boxes."""

    examples: Sequence[Example]
    statistics: PixelStatistics
    range: IntensityRange


@attrs.frozen(kw_only=True)
class QueryPreprocessor:
    """Preprocesses queries into examples, in the same way as the model's training data.

    Each image's intensity range depends on that image alone, and so does its prediction.
    """

    view: View
    readers: Collection[type[Reader]]
    trained_on_boxes: bool
    crops: bool
    scale: IntensityScale
    stated_range: IntensityRange | None = None
    boxes: Sequence[Box] = ()
    with_signatures: bool = False
    errors: dict[str, str] = attrs.field(factory=dict, init=False)
    """The message for each query so far that could not be used, by its id."""
    conversions: list[tuple[PixelStatistics, IntensityRange]] = attrs.field(
        factory=list, init=False
    )
    """The statistics and the intensity range of each image so far."""

    def iterate_batches(self, queries: Sequence[Query], emit: Emit) -> Iterator[list[Example]]:
        """Yield the examples in order, in batches. Unusable queries are added to `errors`."""
        boxless: list[str] = []
        skipped: list[str] = []
        by_range = defaultdict[tuple[str, IntensityRange], dict[str, PixelStatistics]](dict)
        for start in range(0, len(queries), QUERY_BATCH_SIZE):
            emit(Progress("reading images", start, len(queries)))
            batch, examples = queries[start : start + QUERY_BATCH_SIZE], list[Example]()
            for query, result in zip(
                batch, map_in_threads(self._try_prepare_query, batch), strict=True
            ):
                if result is None:
                    skipped.append(query.id)
                elif isinstance(result, str):
                    self.errors[query.id] = result
                elif not result.examples:
                    boxless.append(query.id)
                else:
                    examples += result.examples
                    self.conversions.append((result.statistics, result.range))
                    by_range[result.statistics.encoding, result.range][query.id] = result.statistics
            if examples:
                yield examples
        emit(Progress("reading images", len(queries), len(queries)))
        if not by_range and not self.errors:
            raise InputError(
                _MISSING_BOXES_MESSAGE.format(f"{format_truncated_list(boxless)} has")
                if boxless
                else "found no image"
            )
        if boxless:
            listing = format_truncated_list(boxless)
            emit(Note(f"skipped {len(boxless)} images that have no boxes: {listing}"))
        if non_images := [id_ for id_ in skipped if not id_.lower().endswith(_ANNOTATION_SUFFIXES)]:
            listing = format_truncated_list(non_images)
            emit(Note(f"skipped {len(non_images)} files that are not images: {listing}"))
        for (_, range_), images in by_range.items():
            if text := describe_conversion(images, range_, self.scale):
                emit(Note(text))

    def _try_prepare_query(self, query: Query) -> _PreparedQuery | str | None:
        """Return the examples, or an error message, or None for a file that is not an image."""
        try:
            return self._prepare_query(query)
        except InputError as error:
            return str(error)
        except OSError as error:
            return f"cannot read {query.id}: {error}"

    def _prepare_query(self, query: Query) -> _PreparedQuery | None:
        with use_legacy_decoding(self.scale.is_legacy) as dropped:
            decoded = read_query(query, self.readers)
        if decoded is None:
            return None
        boxes = self._select_boxes(decoded, query.id)
        if not boxes and not query.is_from_directory:
            raise InputError(_MISSING_BOXES_MESSAGE.format(f"{query.id} has"))
        statistics = measure_pixels(decoded.pixels, decoded.unit, dropped)
        name = query.id if isinstance(query.content, Path) else f"input {query.id}"
        range_ = choose_range({name: statistics}, self.scale, self.stated_range)
        pixels, examples = range_.apply(decoded.pixels, statistics.encoding), []
        signatures = {}
        if self.with_signatures:
            signatures = dict(zip(boxes, compute_signatures(pixels, boxes.values()), strict=True))
        for id_, box in boxes.items():
            image, digest = preprocess_sample(pixels, box, self.view, as_box=self.trained_on_boxes)
            examples.append(Example(id_, "", image, None, digest, signatures.get(id_, ())))
        return _PreparedQuery(examples, statistics, range_)

    def _select_boxes(self, decoded: Picture, name: str) -> dict[str, Box | None]:
        """Return the box of each sample by id. The box None stands for the whole image."""
        height, width = decoded.pixels.shape[1:]
        for box in self.boxes:
            if not (0 <= box.left < box.right <= width and 0 <= box.top < box.bottom <= height):
                raise InputError(
                    f"the box {','.join(map(str, box))} is not left,top,right,bottom within "
                    f"{name}, which is {width} x {height}"
                )
        boxes = dict(enumerate(self.boxes)) or ({} if self.crops else decoded.boxes)
        if boxes or (self.trained_on_boxes and not self.crops):
            return {f"{name}#{index}": box for index, box in boxes.items()}
        return {name: None}

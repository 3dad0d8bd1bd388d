"""Validates an exported graph against its model, and an int8 graph against the float32 graph."""

import time
from collections.abc import Iterator, Sequence

import attrs
import onnx
import torch
from torch import Tensor

from cilcore import CilcoreError, Example, Model
from cilcore.pictures import stack
from cilcore_onnx.graph import Runtime

BATCH_SIZE = 16
TOLERANCE = 0.01
"""The limit on a probability's absolute error. Float32 rounding is usually 1000 times smaller."""


@attrs.frozen
class GraphMetrics:
    """The metrics of one graph. A percentage is None if there were no samples to measure it on."""

    megabytes: float
    images_per_second: float
    accuracy: float | None
    agreement: float | None


@attrs.frozen
class QuantizationReport:
    """The metrics before and after quantization, and notes on how they were measured."""

    float32: GraphMetrics
    int8: GraphMetrics
    notes: Sequence[str]


def iterate_batches(examples: Sequence[Example]) -> Iterator[Tensor]:
    """Yield the examples' images as [B, 3, S, S] CPU tensors in [0, 1]."""
    for start in range(0, len(examples), BATCH_SIZE):
        yield stack([e.image for e in examples[start : start + BATCH_SIZE]], torch.device("cpu"))


def _generate_noise(count: int, image_size: int) -> Tensor:
    return torch.rand(count, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))


def verify_graph(graph: onnx.ModelProto, model: Model, image_size: int) -> None:
    """Compare ONNX Runtime's probabilities with the model's, at batch sizes 1 and 3.

    Raises:
        CilcoreError: A probability differs by `TOLERANCE` or more.
    """
    runtime = Runtime(graph)
    for images in _generate_noise(4, image_size).split([1, 3]):
        expected = model.probabilities(model.embed([Example("", "", image) for image in images]))
        if not (max_error := (runtime(images) - expected).abs().max()) < TOLERANCE:
            raise CilcoreError(
                f"the exported probabilities differ from the model's by {max_error:.2g}; "
                f"the tolerance is {TOLERANCE}"
            )


def measure_graphs(
    graphs: Sequence[onnx.ModelProto],
    image_size: int,
    examples: Sequence[Example],
    labels: Tensor | None,
) -> Iterator[GraphMetrics]:
    """Yield the metrics of each graph.

    Args:
        graphs: The graphs to measure. Agreement is with the predictions of the first.
        image_size: The side length of the input images.
        examples: The samples for accuracy and agreement. May be empty.
        labels: [N] class indices of `examples`, or None to skip accuracy.
    """
    reference, noise = None, _generate_noise(BATCH_SIZE, image_size)
    for graph in graphs:
        runtime, accuracy, agreement = Runtime(graph), None, None
        if examples:
            predictions = torch.cat(
                [runtime(images).argmax(dim=1) for images in iterate_batches(examples)]
            )
            reference = predictions if reference is None else reference
            agreement = _compute_match_percentage(predictions, reference)
            accuracy = None if labels is None else _compute_match_percentage(predictions, labels)
        seconds = min(_time_inference(runtime, noise) for _ in range(4))
        yield GraphMetrics(graph.ByteSize() / 1e6, BATCH_SIZE / seconds, accuracy, agreement)


def _compute_match_percentage(reference: Tensor, other: Tensor) -> float:
    return 100 * (reference == other).double().mean().item()


def _time_inference(runtime: Runtime, images: Tensor) -> float:
    start = time.perf_counter()
    runtime(images)
    return time.perf_counter() - start

"""Exports a trained model to one ONNX file."""

import json
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import onnx

from cilcore import Example, InputError, Labelled, TrainedModel
from cilcore.files import write_atomically
from cilcore_onnx.graph import serialize_graph, trace_model
from cilcore_onnx.quantization import (
    find_quantizable_convolutions,
    quantize_convolutions,
    quantize_linear_layers,
)
from cilcore_onnx.validation import (
    QuantizationReport,
    iterate_batches,
    measure_graphs,
    verify_graph,
)

MAX_CALIBRATION_IMAGES = 64


def export(
    model: TrainedModel,
    file: str | PathLike[str],
    *,
    int8: bool = False,
    data: Labelled | None = None,
) -> QuantizationReport | None:
    """Export `model` to ONNX, atomically replacing any existing `file`.

    Args:
        model: The model to export.
        file: A path that ends in `.onnx`, in an existing directory.
        int8: Whether to quantize the backbone.
        data: Labelled data, as for `TrainedModel.evaluate`, on which to calibrate and evaluate
            the quantization. Requires `int8`.

    Returns:
        With `int8`, the size, throughput and accuracy before and after quantization. Else None.

    Raises:
        InputError: `file` is invalid, `data` is given without `int8`, or the graph reaches 2 GiB.
        CilcoreError: Tracing fails, or the graph's probabilities differ from the model's.
    """
    path, network, image_size = Path(file), model.learner.model, model.view.options.size
    if path.suffix.lower() != ".onnx" or path.is_dir() or not path.parent.is_dir():
        raise InputError(f"file must be an .onnx file in an existing directory, got {path}")
    if data is not None and not int8:
        raise InputError("--data requires --int8: it is only used to calibrate and evaluate int8")
    test_examples = [] if data is None else model.test_examples(data)
    # Int8 rounding error would give every sample a low familiarity, so that output is omitted.
    graph = trace_model(
        network, image_size, with_familiarity=network.confidence.knows_familiarity and not int8
    )
    verify_graph(graph, network, image_size)
    report = None
    if int8:
        graph, report = _quantize_graph(graph, model, data, test_examples)
    metadata = {
        "classes": model.classes,
        "view": model.view.to_table(),
        "trained_on_boxes": model.trained_on_boxes,
        "intensity": model.intensity,
        "calibrated": network.confidence.is_calibrated,
    }
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()})
    write_atomically(path, serialize_graph(graph))
    return report


def _quantize_graph(
    graph: onnx.ModelProto,
    model: TrainedModel,
    data: Labelled | None,
    test_examples: Sequence[Example],
) -> tuple[onnx.ModelProto, QuantizationReport]:
    """Return the int8 graph and its comparison with `graph`, excluding calibration samples."""
    quantized, notes, exemplars = graph, [], model.learner.memory
    if find_quantizable_convolutions(graph):
        if calibration_examples := _subsample_examples(
            exemplars or _read_training_examples(model, data)
        ):
            quantized = quantize_convolutions(graph, iterate_batches(calibration_examples))
            calibration_digests = {example.digest for example in calibration_examples}
            test_examples = [
                example for example in test_examples if example.digest not in calibration_digests
            ]
        else:
            notes.append("The convolutions stay in float32: calibrating them requires --data.")
    quantized = quantize_linear_layers(quantized)

    test_examples = [example for example in test_examples if example.label in model.classes]
    if test_examples:
        notes.append(f"Measured on {len(test_examples):,} held-out samples.")
    elif exemplars:
        notes.append(
            f"Measured on the model's {len(exemplars)} exemplars. Accuracy requires --data."
        )
    else:
        notes.append("Accuracy was not measured: it requires --data with test samples.")
    labels = model.learner.model.labels(test_examples) if test_examples else None
    float32_metrics, int8_metrics = measure_graphs(
        [graph, quantized], model.view.options.size, test_examples or exemplars, labels
    )
    return quantized, QuantizationReport(float32_metrics, int8_metrics, notes)


def _read_training_examples(model: TrainedModel, data: Labelled | None) -> Sequence[Example]:
    """Return the samples of `data` that the model trained on, or else half the training split."""
    examples = [] if data is None else model.read(data, "train").items
    learned = model.learner.learned
    return [e for e in examples if e.digest in learned.get(e.label, ())] or examples[::2]


def _subsample_examples(examples: Sequence[Example]) -> Sequence[Example]:
    """Return at most `MAX_CALIBRATION_IMAGES` examples, stratified by class."""
    by_class = sorted(examples, key=lambda example: example.label)
    return by_class[:: 1 + len(examples) // MAX_CALIBRATION_IMAGES]

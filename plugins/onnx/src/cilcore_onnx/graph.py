"""Traces a model into an ONNX graph, and runs such a graph."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

import onnx
import onnxruntime
import torch
from google.protobuf.message import EncodeError  # type: ignore[import-untyped]
from torch import Tensor, nn

from cilcore import CilcoreError, InputError, Model

MAX_FILE_BYTES = 2**31
"""The size limit of a protobuf message."""
_TOO_LARGE_MESSAGE = "the model does not fit in one ONNX file, whose limit is 2 GiB"


class Predictor(nn.Module):
    """Maps images to probabilities, pooled features and optionally familiarity, in float32."""

    def __init__(self, model: Model, with_familiarity: bool) -> None:
        super().__init__()
        self.model = model.in_float32()
        self.outputs = ["probabilities", "features", *["familiarity"] * with_familiarity]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        pooled, confidence = self.model.backbone(images).pooled, self.model.confidence
        outputs = (confidence.probabilities(self.model.block_scores(pooled)), pooled)
        has_familiarity = "familiarity" in self.outputs
        return (*outputs, confidence.familiarity(pooled)) if has_familiarity else outputs


def trace_model(model: Model, image_size: int, *, with_familiarity: bool) -> onnx.ModelProto:
    """Trace `model` into a graph whose input `images` is [batch, 3, S, S], in [0, 1].

    Args:
        model: The model to trace.
        image_size: S, the side length of the input images.
        with_familiarity: Whether to add the output `familiarity`.

    Raises:
        InputError: The tensors reach `MAX_FILE_BYTES`.
        CilcoreError: torch cannot export the model.
    """
    predictor = Predictor(model, with_familiarity).eval()
    # Fail early on a lower bound. Only the trace shows which other tensors are exported.
    _check_size(sum(tensor.nbytes for tensor in predictor.model.backbone.parameters()))
    try:
        with suppress_warnings():
            program = torch.onnx.export(
                predictor,
                (torch.zeros(2, 3, image_size, image_size),),
                input_names=["images"],
                output_names=predictor.outputs,
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise CilcoreError(f"torch cannot export this model: {cause}") from error
    assert program is not None
    constants = (value.const_value for value in program.model.graph.initializers.values())
    _check_size(sum(tensor.nbytes for tensor in constants if tensor is not None))
    graph: onnx.ModelProto = program.model_proto
    # The exporter's annotations hold stack traces, which contain local paths.
    for proto in (graph.graph, *graph.graph.node, *graph.graph.initializer):
        del proto.metadata_props[:]
    del graph.graph.value_info[:]
    return graph


def serialize_graph(graph: onnx.ModelProto) -> bytes:
    """Return the content of an ONNX file.

    Raises:
        InputError: If its tensors, nodes and metadata together reach `MAX_FILE_BYTES`.
    """
    try:
        content: bytes = graph.SerializeToString()
    except EncodeError as error:
        raise InputError(_TOO_LARGE_MESSAGE) from error
    _check_size(len(content))
    return content


def _check_size(byte_count: int) -> None:
    if byte_count >= MAX_FILE_BYTES:
        raise InputError(f"{_TOO_LARGE_MESSAGE}: its size is at least {byte_count:,} bytes")


@contextlib.contextmanager
def suppress_warnings() -> Iterator[None]:
    """Suppress the exporter's and the quantizer's warnings, which a user cannot act on."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


class Runtime:
    """Runs a graph in ONNX Runtime, on the CPU."""

    def __init__(self, graph: onnx.ModelProto) -> None:
        self._session = onnxruntime.InferenceSession(
            serialize_graph(graph), providers=["CPUExecutionProvider"]
        )

    def __call__(self, images: Tensor, output: str = "probabilities") -> Tensor:
        return torch.from_numpy(self._session.run([output], {"images": images.numpy()})[0])

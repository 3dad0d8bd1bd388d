"""Quantizes a graph's backbone to int8, keeping each output independent of the rest of its batch.

The classifier stays in float32, since a ridge solution would amplify its rounding error.
"""

import copy
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper
from onnx.helper import make_node
from onnxruntime.quantization import QuantType, quantize_static
from torch import Tensor

from cilcore_onnx.graph import suppress_warnings

_CONSTANTS: dict[str, NDArray[Any]] = {
    "int8.last_axis": np.array([-1]),
    "int8.tiny": np.array(1e-20, np.float32),
    "int8.step": np.array(1 / 127, np.float32),
    "int8.zero": np.array(128, np.uint8),
}


def _get_backbone_nodes(graph: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return the nodes up to `features`. In topological order, the classifier's come later."""
    nodes = list(graph.graph.node)
    return nodes[: 1 + next(i for i, node in enumerate(nodes) if "features" in node.output)]


def find_quantizable_convolutions(graph: onnx.ModelProto) -> list[str]:
    """Return the node names of the backbone's convolutions, except stems and patch embeddings.

    Quantizing those would lose much accuracy and save little time.
    """
    shapes = {tensor.name: tensor.dims for tensor in graph.graph.initializer}

    def is_quantizable(node: onnx.NodeProto) -> bool:
        _, in_channels, kernel_size, *_ = shapes.get(node.input[1], (0, 0, 0))
        # A patch embedding has an even kernel size, and a sliding-window convolution an odd one.
        return bool(kernel_size % 2) and in_channels != 3

    return [
        node.name
        for node in _get_backbone_nodes(graph)
        if node.op_type == "Conv" and is_quantizable(node)
    ]


def quantize_convolutions(graph: onnx.ModelProto, batches: Iterable[Tensor]) -> onnx.ModelProto:
    """Return `graph` with statically quantized convolutions.

    An int8 convolution is fast only with fixed activation ranges. These are calibrated on
    `batches`, each [B, 3, S, S] in [0, 1].
    """
    feeds = ({"images": images.numpy()} for images in batches)
    with tempfile.TemporaryDirectory() as temp_directory, suppress_warnings():
        onnx.save(graph, source := Path(temp_directory, "float32.onnx"))
        quantize_static(
            source,
            target := Path(temp_directory, "int8.onnx"),
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            nodes_to_quantize=find_quantizable_convolutions(graph),
            activation_type=QuantType.QUInt8,
            per_channel=True,
            # With all 8 bits, the sums overflow on x86 processors that lack VNNI.
            reduce_range=True,
        )
        return onnx.load(target)


def quantize_linear_layers(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Return `graph` with dynamically quantized linear layers, which need no calibration data.

    Each input row gets its own scale at run time. ONNX Runtime's dynamic quantizer would use one
    scale for the whole batch.
    """
    graph = copy.deepcopy(graph)
    tensors = {tensor.name: tensor for tensor in graph.graph.initializer}
    backbone, nodes = {node.name for node in _get_backbone_nodes(graph)}, []
    added = dict(_CONSTANTS)
    for node in graph.graph.node:
        weight = tensors.get(node.input[1]) if node.op_type == "MatMul" else None
        if node.name in backbone and weight and len(weight.dims) == 2:
            added |= _quantize_weight(weight)
            nodes += _make_int8_matmul(*node.input, *node.output)
        else:
            nodes.append(node)
    tensors |= {name: numpy_helper.from_array(array, name) for name, array in added.items()}
    used = {name for node in nodes for name in node.input}
    del graph.graph.node[:], graph.graph.initializer[:]
    graph.graph.node.extend(nodes)
    graph.graph.initializer.extend(tensor for name, tensor in tensors.items() if name in used)
    return graph


def _quantize_weight(weight: onnx.TensorProto) -> dict[str, NDArray[Any]]:
    """Quantize a weight per column to [-64, 64]. Larger values overflow on x86 without VNNI."""
    values = numpy_helper.to_array(weight)
    scales = np.abs(values).max(axis=0) / 64 + _CONSTANTS["int8.tiny"]
    return {
        f"{weight.name}.int8": np.round(values / scales).astype(np.int8),
        f"{weight.name}.steps": scales * _CONSTANTS["int8.step"],
    }


def _make_int8_matmul(rows: str, weight: str, product: str) -> list[onnx.NodeProto]:
    """Return the nodes that replace `product = MatMul(rows, weight)` with an int8 product."""
    nodes: list[onnx.NodeProto] = []

    def add_node(operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{product}.{len(nodes)}"
        nodes.append(make_node(operator, inputs, [name], name, **attributes))
        return name

    row_maxima = add_node(
        "Add", add_node("ReduceMax", add_node("Abs", rows), "int8.last_axis"), "int8.tiny"
    )
    quantized = add_node(
        "QuantizeLinear", add_node("Div", rows, row_maxima), "int8.step", "int8.zero"
    )
    sums = add_node("MatMulInteger", quantized, f"{weight}.int8", "int8.zero")
    scaled = add_node("Mul", add_node("Cast", sums, to=onnx.TensorProto.FLOAT), f"{weight}.steps")
    return [*nodes, make_node("Mul", [scaled, row_maxima], [product], f"{product}.int8")]

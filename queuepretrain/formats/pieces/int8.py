"""An ONNX graph with 8-bit weights and products, made of standard operators only."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from queuepretrain.models.fast.int8 import WEIGHT_LEVELS

LEVELS = 127
CONSTANTS: dict[str, np.ndarray] = {
    "int8.last_axis": np.array([-1], np.int64),
    "int8.one": np.array(1, np.float32),
    "int8.per_level": np.array(1 / LEVELS, np.float32),
    "int8.least": np.array(1e-12, np.float32),
    "int8.zero": np.array(128, np.uint8),
}


def quantise(path: Path) -> None:
    """In place. Each token has its own scale, so a vector does not depend on the rest of its batch.

    onnxruntime's own quantiser has one scale for a whole batch, which leaves CLIP's text vectors at a cosine of 0.87.
    """
    model = onnx.load(path)
    graph = model.graph
    matrices = {one.name: one for one in graph.initializer if len(one.dims) == 2 and one.data_type == TensorProto.FLOAT}
    added, nodes = dict(CONSTANTS), list[NodeProto]()
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in matrices:
            nodes += _product(node, *_stored(matrices[node.input[1]], 0, WEIGHT_LEVELS, added))
        elif node.op_type == "Gather" and node.input[0] in matrices and not any(one.i for one in node.attribute):
            nodes += _rows(node, *_stored(matrices[node.input[0]], 1, LEVELS, added))
        else:
            nodes.append(node)
    used = {name for node in nodes for name in node.input}
    kept = [one for one in graph.initializer if one.name in used]
    kept += [numpy_helper.from_array(value, name) for name, value in added.items() if name in used]
    smaller = helper.make_graph(nodes, graph.name, graph.input, graph.output, kept)
    path.with_name(path.name + ".data").unlink(missing_ok=True)  # where a graph past 2 GB keeps its weights
    onnx.save(helper.make_model(smaller, opset_imports=model.opset_import, ir_version=model.ir_version), path)


def _stored(matrix: TensorProto, axis: int, levels: int, added: dict[str, np.ndarray]) -> tuple[str, str]:
    """Puts its integers, and its scales over `axis`, into `added`, and returns their names."""
    values = numpy_helper.to_array(matrix)
    scales = np.maximum(np.abs(values).max(axis, keepdims=True), 1e-12) / levels
    names = f"{matrix.name}.int8.{axis}", f"{matrix.name}.scales.{axis}"
    added[names[0]], added[names[1]] = np.rint(values / scales).astype(np.int8), scales
    return names


def _product(node: NodeProto, weight: str, scales: str) -> Iterator[NodeProto]:
    tokens, out = node.input[0], node.output[0]
    yield helper.make_node("Abs", [tokens], [f"{out}.sizes"])
    yield helper.make_node("ReduceMax", [f"{out}.sizes", "int8.last_axis"], [f"{out}.largest"])
    yield helper.make_node("Max", [f"{out}.largest", "int8.least"], [f"{out}.range"])
    yield helper.make_node("Mul", [f"{out}.range", "int8.per_level"], [f"{out}.step"])
    yield helper.make_node("Div", [tokens, f"{out}.step"], [f"{out}.steps"])
    yield helper.make_node("QuantizeLinear", [f"{out}.steps", "int8.one", "int8.zero"], [f"{out}.bytes"])
    yield helper.make_node("MatMulInteger", [f"{out}.bytes", weight, "int8.zero"], [f"{out}.sums"])
    yield helper.make_node("Cast", [f"{out}.sums"], [f"{out}.floats"], to=TensorProto.FLOAT)
    yield helper.make_node("Mul", [f"{out}.floats", scales], [f"{out}.scaled"])
    yield helper.make_node("Mul", [f"{out}.scaled", f"{out}.step"], [out])


def _rows(node: NodeProto, table: str, scales: str) -> Iterator[NodeProto]:
    rows, out = node.input[1], node.output[0]
    yield helper.make_node("Gather", [table, rows], [f"{out}.bytes"])
    yield helper.make_node("Gather", [scales, rows], [f"{out}.step"])
    yield helper.make_node("Cast", [f"{out}.bytes"], [f"{out}.floats"], to=TensorProto.FLOAT)
    yield helper.make_node("Mul", [f"{out}.floats", f"{out}.step"], [out])

"""An ONNX graph with 8-bit weights and products, made of standard operators only."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper

from queuepretrain.extras import require
from queuepretrain.models.fast.int8 import WEIGHT_LEVELS, Channels

Inputs = dict[str, np.ndarray]

LEVELS = 127
CONSTANTS: dict[str, np.ndarray] = {
    "int8.last_axis": np.array([-1], np.int64),
    "int8.one": np.array(1, np.float32),
    "int8.per_level": np.array(1 / LEVELS, np.float32),
    "int8.least": np.array(1e-12, np.float32),
    "int8.zero": np.array(128, np.uint8),
}


def quantise(path: Path, ordinary: Sequence[Inputs] = ()) -> None:
    """In place. Each token has its own scale, so a vector does not depend on the rest of its batch.

    onnxruntime's own quantiser has one scale for a whole batch, which leaves CLIP's text vectors at a cosine of 0.87.
    With `ordinary` inputs, which have no padding, each product's channels are first evened out.
    """
    channels = _observed(path, ordinary) if ordinary else {}
    model = onnx.load(path)
    graph = model.graph
    matrices = {one.name: one for one in graph.initializer if len(one.dims) == 2 and one.data_type == TensorProto.FLOAT}
    added, nodes = dict(CONSTANTS), list[NodeProto]()
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in matrices:
            tokens, weight, out = node.input[0], numpy_helper.to_array(matrices[node.input[1]]), node.output[0]
            if tokens in channels:
                nodes += _evened_product(tokens, weight, out, channels[tokens], added)
            else:
                nodes += _product(tokens, weight, out, added)
        elif node.op_type == "Gather" and node.input[0] in matrices and not any(one.i for one in node.attribute):
            table = numpy_helper.to_array(matrices[node.input[0]])
            nodes += _rows(node, *_stored(node.input[0], table, 1, LEVELS, added))
        else:
            nodes.append(node)
    used = {name for node in nodes for name in node.input}
    kept = [one for one in graph.initializer if one.name in used]
    kept += [numpy_helper.from_array(value, name) for name, value in added.items() if name in used]
    smaller = helper.make_graph(nodes, graph.name, graph.input, graph.output, kept)
    path.with_name(path.name + ".data").unlink(missing_ok=True)  # where a graph past 2 GB keeps its weights
    onnx.save(helper.make_model(smaller, opset_imports=model.opset_import, ir_version=model.ir_version), path)


def _observed(path: Path, ordinary: Sequence[Inputs]) -> dict[str, Channels]:
    """By the name of each tensor that is multiplied by a weight."""
    model, probe = onnx.load(path, load_external_data=False), path.with_suffix(".probe")
    weights = {one.name for one in model.graph.initializer}
    products = [node for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    names = sorted({node.input[0] for node in products})
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    probe.write_bytes(model.SerializeToString())  # beside the graph, whose weights may be in a file of their own
    session = require("onnxruntime", "onnx").InferenceSession(probe, providers=["CPUExecutionProvider"])
    runs = [session.run(names, inputs) for inputs in ordinary]
    del session  # Windows cannot delete an open file
    probe.unlink()
    return {
        name: Channels.of(torch.cat([torch.from_numpy(one).flatten(0, -2) for one in seen]))
        for name, *seen in zip(names, *runs, strict=True)
    }


def _stored(name: str, values: np.ndarray, axis: int, levels: int, added: dict[str, np.ndarray]) -> tuple[str, str]:
    """Puts a matrix's integers, and its scales over `axis`, into `added`, and returns their names."""
    scales = np.maximum(np.abs(values).max(axis, keepdims=True), 1e-12) / levels
    names = f"{name}.int8", f"{name}.scales"
    added[names[0]], added[names[1]] = np.rint(values / scales).astype(np.int8), scales
    return names


def _evened_product(
    tokens: str, matrix: np.ndarray, out: str, channels: Channels, added: dict[str, np.ndarray]
) -> Iterator[NodeProto]:
    means, excess = channels.means.numpy(), channels.excess.numpy()
    added |= {f"{tokens}.means": means, f"{tokens}.factors": 1 / excess, f"{out}.usual": means @ matrix}
    yield helper.make_node("Sub", [tokens, f"{tokens}.means"], [f"{out}.centred"])
    yield helper.make_node("Mul", [f"{out}.centred", f"{tokens}.factors"], [f"{out}.evened"])
    yield from _product(f"{out}.evened", matrix * excess[:, None], f"{out}.rest", added)
    yield helper.make_node("Add", [f"{out}.rest", f"{out}.usual"], [out])


def _product(tokens: str, matrix: np.ndarray, out: str, added: dict[str, np.ndarray]) -> Iterator[NodeProto]:
    """`tokens` @ `matrix` [in, out]."""
    weight, scales = _stored(out, matrix, 0, WEIGHT_LEVELS, added)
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

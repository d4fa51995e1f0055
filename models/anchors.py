"""Cuts a model into stretches that each start from ONNX Runtime's values.

A whole model may amplify rounding, as one that quantises its activations does: a value that lands
on the other side of a half moves by a whole step. A stretch is too short for that, so every node
can be held to the default tolerance.
"""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper

# A stretch ends at the first input of each of these.
OPERATORS = {"DynamicQuantizeLinear", "Conv", "ConvTranspose", "LayerNormalization"}


def needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    needed, nodes = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    return nodes[::-1]


def anchor(whole: Path, inputs: dict[str, np.ndarray], model: Path) -> list[dict[str, np.ndarray]]:
    """Makes each cut value an output, and has its readers take an input in its place."""
    network = onnx.load(whole)
    graph, nodes = network.graph, needed_nodes(network.graph)
    inner = {name for node in nodes for name in node.output} - {it.name for it in graph.output}
    ends = dict.fromkeys(node.input[0] for node in nodes if node.op_type in OPERATORS)
    cuts = [name for name in ends if name in inner]
    graph.output.extend(map(helper.make_empty_tensor_value_info, cuts))
    values = onnxruntime.InferenceSession(network.SerializeToString()).run(cuts, inputs)
    given = {f"{name}:given": value for name, value in zip(cuts, values, strict=True)}
    for node in nodes:
        node.input[:] = [f"{it}:given" if f"{it}:given" in given else it for it in node.input]
    for name, value in given.items():
        dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
        graph.input.append(helper.make_tensor_value_info(name, dtype, value.shape))
    onnx.save(network, model)
    return [inputs | given]

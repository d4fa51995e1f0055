"""Expected outputs from running a model wholly in f64, for which ONNX Runtime lacks the kernels."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
import runtime
from onnx import TensorProto, numpy_helper


def widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64) if array.dtype == np.float32 else array


def widen(graph: onnx.GraphProto) -> None:
    """Turns each f32 into an f64, in a graph without subgraphs."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(each.t for each in attributes if each.HasField("t"))]:
        tensor.CopyFrom(
            numpy_helper.from_array(widened(numpy_helper.to_array(tensor)), tensor.name)
        )
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.DOUBLE
    for value in [*graph.input, *graph.output, *graph.value_info]:
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.DOUBLE


def replace_outputs(binary: Path, folder: Path) -> None:
    model, data = onnx.load(folder / "model.onnx"), folder / "test_data_set_0"
    widen(model.graph)
    with tempfile.TemporaryDirectory() as name:
        scratch, inputs = Path(name), runtime.read_tensors(data, "input")
        onnx.save(model, scratch / "model.onnx")
        runtime.write_tensors(scratch, "input", {key: widened(x) for key, x in inputs.items()})
        files: list[Path | str] = ["--inputs", scratch, "--outputs", scratch]
        command = [binary, "run", "--ref", scratch / "model.onnx", *files]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        outputs = runtime.read_tensors(scratch, "output")
    runtime.write_tensors(data, "output", {key: y.astype(np.float32) for key, y in outputs.items()})

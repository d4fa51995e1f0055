"""Write broken models, each in a folder with the parts of the message that must refuse it.

Usage: python tests/broken/write.py FOLDER
"""

import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

EXAMPLE = (Path(__file__).parents[2] / "models/example.onnx").read_bytes()


def parsed(nodes: str, inputs: str = "float[4] x", constants: str = "") -> onnx.ModelProto:
    stored = f"<{constants}>" if constants else ""
    header = '<ir_version: 10, opset_import: ["": 21]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => (y) {stored} {{ {nodes} }}")


def with_weights(shape: list[int], location: str | None = None) -> onnx.ModelProto:
    """The 16 bytes that the model holds, or the file, under a shape that may not fit them."""
    model = parsed("y = Add (x, w)", constants="float[4] w = {1, 2, 3, 4}")
    weights = model.graph.initializer[0]
    weights.dims[:] = shape
    if location:
        weights.ClearField("float_data")
        weights.data_location = onnx.TensorProto.EXTERNAL
        weights.external_data.add(key="location", value=location)
    return model


def nested(depth: int) -> onnx.ModelProto:
    leaf = "b () => (y) { y = Neg (x) }"
    nodes = "y = Neg (x)"
    for _ in range(depth):
        nodes = f"y = If (c) <then_branch = b () => (y) {{ {nodes} }}, else_branch = {leaf}>"
    return parsed(nodes, "float[4] x, bool c")


def filled(*sizes: int) -> onnx.ModelProto:
    listed = f"int64[{len(sizes)}] sizes = {{{', '.join(map(str, sizes))}}}"
    return parsed("y = Expand (x, sizes)", constants=listed)


def indexing(nodes: str) -> onnx.ModelProto:
    """The input `at` holds 9."""
    return parsed(nodes, "int64[1] at", "float[4] x = {1, 2, 3, 4}, float[1] one = {1}")


CASES: dict[str, tuple[bytes | onnx.ModelProto, *tuple[str, ...]]] = {
    "empty": (b"", "model.onnx", "empty"),
    "cut_off": (EXAMPLE[: len(EXAMPLE) // 2], "model.onnx", "cut off"),
    "huge_field": (b"\x08\x0a\x3a\xff\xff\xff\xff\x7f", "model.onnx", "cut off"),
    "lfs_pointer": (b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
    "web_page": (b"<!DOCTYPE html><title>Not found</title>", "web page"),
    "checkpoint": (pickle.dumps({"weights": [1.0]}), "PyTorch checkpoint"),
    "external_missing": (with_weights([4], "absent"), 'initializer "w"', "absent"),
    "external_short": (with_weights([1 << 30, 4], "input_0.pb"), 'initializer "w"', "too short"),
    "external_outside": (with_weights([4], "../empty/model.onnx"), "outside the model's folder"),
    "cycle": (parsed("a = Add (x, y)  y = Relu (a)"), "cycle", 'Add "a"'),
    "undefined": (parsed("y = Add (x, ghost)"), 'Add "y"', '"ghost" is not defined'),
    "data_against_shape": (with_weights([1 << 30, 4]), 'initializer "w"', "shape"),
    "shapes_disagree": (
        parsed("y = Add (x, z)", "float[4] x, float[3] z"),
        'Add "y"',
        "[4] and [3]",
    ),
    "past_any_memory": (filled(1 << 40, 4), 'Expand "y"', "memory"),
    "output_past_memory": (filled(1 << 30, 4), "y: ", "memory"),
    "input_past_memory": (parsed("y = Relu (x)", "float[4000000000] x"), '"x"', "memory"),
    "intermediate_past_memory": (
        parsed(
            "a_big = Expand (x, sizes)  b_big = CumSum (a_big, zero)  y = ReduceMax (b_big)",
            constants="int64[2] sizes = {1000000000, 4}, int64 zero = {0}",
        ),
        "_big: ",
        "memory",
    ),
    "nesting": (nested(31), "limit of 30"),
    "index_of_gather": (indexing("y = Gather (x, at)"), "y: ", "out of range"),
    "index_of_elements": (indexing("y = GatherElements (x, at)"), "y: ", "out of range"),
    "index_of_scatter": (indexing("y = ScatterElements (x, at, one)"), "y: ", "out of range"),
}


def main(root: Path) -> None:
    shutil.rmtree(root, ignore_errors=True)
    for name, (model, *message) in CASES.items():
        folder = root / name
        folder.mkdir(parents=True)
        contents = model if isinstance(model, bytes) else model.SerializeToString()
        (folder / "model.onnx").write_bytes(contents)
        (folder / "message.txt").write_text("\n".join(message))
        onnx.save_tensor(numpy_helper.from_array(np.array([9])), folder / "input_0.pb")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

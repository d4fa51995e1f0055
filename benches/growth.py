"""Time ten times the nodes: python benches/growth.py BINARY [CHAIN...]

Each model is one deep chain, whose early values are all read again at its end.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

COUNTS = 10_000, 100_000
MOST_GROWTH, MOST_SECONDS = 12, 20
TRIES = 3
X = np.linspace(-1, 1, 64, dtype=np.float32).reshape(8, 8)
SHIFT = np.roll(np.eye(8, dtype=np.float32), 1, 0)

# An operator's constant operands, and what it does.
STEPS: dict[str, tuple[list[np.ndarray], Callable[[np.ndarray], np.ndarray]]] = {
    "Neg": ([], np.negative),
    "Tanh": ([], np.tanh),
    "Transpose": ([], np.transpose),
    "Softmax": ([], lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True)),
    "MatMul": ([SHIFT], lambda x: x @ SHIFT),
    "Add": ([X], lambda x: x + X),
    "Reshape": ([np.array([-1, 8])], lambda x: x),
    "Slice": ([np.array([1]), np.array([2**62])], lambda x: x[1:]),
}

# The operators that take turns, how their values are read again, and the input's rows.
CHAINS: dict[str, tuple[list[str], str, int | str]] = {
    "pointwise": (["Neg"], "Max", "n"),
    "layers": (["MatMul", "Add", "Tanh", "Softmax"], "Max", "n"),
    "views": (["Transpose", "Reshape"], "Max", 8),
    "concat": (["MatMul", "Neg"], "Concat", "n"),
    "outputs": (["Add", "Tanh"], "outputs", 8),
    "slices": (["Slice"], "outputs", "n"),
}


def write_chain(folder: Path, name: str, count: int) -> None:
    operators, ending, rows = CHAINS[name]
    nodes, values = [], [X]
    constants: list[onnx.TensorProto] = []
    for at in range(count // 2 if ending == "Max" else count):
        operands, apply = STEPS[operator := operators[at % len(operators)]]
        reads = [f"c{at}_{position}" for position in range(len(operands))]
        constants += map(numpy_helper.from_array, operands, reads)
        nodes.append(helper.make_node(operator, [f"v{at}", *reads], [f"v{at + 1}"]))
        values.append(apply(values[-1]))
    named = {f"v{at}": value for at, value in enumerate(values)}
    if ending == "Max":
        last, *earlier = reversed(named)
        for other in earlier:
            nodes.append(helper.make_node("Max", [last, other], [last := f"max_{other}"]))
        outputs = {last: np.max(values, axis=0)}
    elif ending == "Concat":
        nodes.append(helper.make_node("Concat", list(named), ["y"], axis=0))
        outputs = {"y": np.concatenate(values)}
    else:
        outputs = dict(list(named.items())[1::50])
    x = helper.make_tensor_value_info("v0", onnx.TensorProto.FLOAT, [rows, 8])
    ports = [onnx.ValueInfoProto(name=output) for output in outputs]
    (data := folder / "test_data_set_0").mkdir(parents=True)
    graph = helper.make_graph(nodes, name, [x], ports, constants)
    onnx.save(helper.make_model(graph), folder / "model.onnx")
    for kind, arrays in ("input", [X]), ("output", list(outputs.values())):
        for at, array in enumerate(arrays):
            onnx.save_tensor(numpy_helper.from_array(array), data / f"{kind}_{at}.pb")


def seconds(command: list[str]) -> float:
    """Of the processor, which other work on the machine changes less than the clock's."""
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, f"{command} failed"
    return usage.ru_utime + usage.ru_stime


def holds(binary: str, name: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        commands = []
        for count in COUNTS:
            write_chain(folder := Path(scratch, str(count)), name, count)
            commands.append([binary, "test", "--cpu", str(folder)])
        small, large = np.min([list(map(seconds, commands)) for _ in range(TRIES)], axis=0)
    print(f"| {name} | {small:.2f} | {large:.2f} | {large / small:.1f}x |", flush=True)
    return large <= min(MOST_GROWTH * small, MOST_SECONDS)


if __name__ == "__main__":
    raise SystemExit(not all([holds(sys.argv[1], name) for name in sys.argv[2:] or CHAINS]))

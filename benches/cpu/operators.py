"""Time common ONNX operators alone on hipwright's cpu target and on ONNX Runtime, slowest first.

Usage: python benches/cpu/operators.py BINARY [PATTERN] [--threads N]

Each figure is the fastest of several runs, and every output is checked against ONNX Runtime's.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import peer
from compare import ALLOWED_ERROR, output_of
from onnx import helper, numpy_helper

RANDOM = np.random.default_rng(0)
SECONDS = 0.05


@dataclass
class Varying:
    """An input that arrives at run time. Plain arrays are constants."""

    values: np.ndarray


Operand = Varying | np.ndarray | None


def weights(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)


def floats(*shape: int) -> Varying:
    return Varying(RANDOM.standard_normal(shape, np.float32))


def fractions(*shape: int) -> Varying:
    return Varying(RANDOM.random(shape, np.float32))


def indices(bound: int, *shape: int) -> Varying:
    return Varying(RANDOM.integers(0, bound, shape))


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def model_of(
    operator: str, *operands: Operand, outputs: int = 1, **attributes: object
) -> tuple[onnx.ModelProto, peer.Inputs]:
    named = {f"x{at}": operand for at, operand in enumerate(operands) if operand is not None}
    inputs = {name: each.values for name, each in named.items() if isinstance(each, Varying)}
    names = [f"x{at}" if f"x{at}" in named else "" for at in range(len(operands))]
    results = [f"y{at}" for at in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, **attributes)],  # type: ignore[arg-type]
        operator,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [
            numpy_helper.from_array(x, name)
            for name, x in named.items()
            if isinstance(x, np.ndarray)
        ],
    )
    opsets = [helper.make_opsetid("", 20)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), inputs


def cases() -> dict[str, tuple[onnx.ModelProto, peer.Inputs]]:
    image, rows, cube = floats(1, 64, 112, 112), floats(1024, 768), floats(64, 128, 128)
    positive, channels = fractions(1024, 768), np.ones(64, np.float32)
    double = np.array([1, 1, 2, 2], np.float32)
    corners = RANDOM.random((1, 2000, 2), np.float32)
    boxes = Varying(np.concatenate([corners, corners + np.float32(0.1)], axis=2))
    places = Varying(RANDOM.permutation(1024)[:256, None])
    shuffles = Varying(RANDOM.permuted(np.tile(np.arange(768), (1024, 1)), axis=1))
    regions = Varying(boxes.values[0, :64] * 100)
    unary = "Relu Sigmoid Tanh Erf Exp Gelu Softplus Elu HardSwish Mish Sin Atan Softmax LogSoftmax"
    reductions = "ReduceSum", "ReduceMax", "ReduceL2"
    return {
        **{name: model_of(name, rows) for name in unary.split()},
        **{
            f"{name} axis {at}": model_of(name, cube, ints(at))
            for name in reductions
            for at in range(3)
        },
        **{f"ArgMax axis {at}": model_of("ArgMax", cube, axis=at) for at in (0, 2)},
        **{f"CumSum axis {at}": model_of("CumSum", rows, np.array(at)) for at in (0, 1)},
        **{
            f"Transpose {order}": model_of("Transpose", cube, perm=list(map(int, order)))
            for order in ("021", "102", "210")
        },
        **{
            f"Resize {mode}": model_of("Resize", floats(1, 64, 56, 56), None, double, mode=mode)
            for mode in ("nearest", "linear", "cubic")
        },
        **{
            name: model_of(
                name,
                floats(100, 1, 256),
                *(weights(gates * 256, 256)[None] for _ in "WR"),
                hidden_size=256,
            )
            for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4))
        },
        "ReduceMean, all axes": model_of("ReduceMean", positive),
        "Log": model_of("Log", positive),
        "Pow": model_of("Pow", positive, np.array(1.7, np.float32)),
        "Add, by channel": model_of("Add", image, weights(64, 1, 1)),
        "Where": model_of("Where", Varying(rows.values > 0), rows, positive),
        "Cast to f16": model_of("Cast", rows, to=onnx.TensorProto.FLOAT16),
        "QuantizeLinear": model_of("QuantizeLinear", rows, np.array(0.05, np.float32)),
        "DynamicQuantizeLinear": model_of("DynamicQuantizeLinear", rows, outputs=3),
        "Softmax, by channel": model_of("Softmax", image, axis=1),
        "LayerNormalization": model_of("LayerNormalization", rows, weights(768), weights(768)),
        "InstanceNormalization": model_of("InstanceNormalization", image, channels, channels),
        "BatchNormalization": model_of("BatchNormalization", image, *[channels] * 4),
        "LRN": model_of("LRN", floats(1, 64, 28, 28), size=5),
        "Concat": model_of("Concat", image, image, axis=1),
        "Pad": model_of("Pad", image, ints(0, 0, 1, 1, 0, 0, 1, 1)),
        "Pad, reflecting": model_of("Pad", image, ints(0, 0, 1, 1, 0, 0, 1, 1), mode="reflect"),
        "Slice, strided": model_of(
            "Slice", image, ints(0, 0), ints(112, 112), ints(2, 3), ints(2, 2)
        ),
        "Tile": model_of("Tile", floats(256, 192), ints(4, 4)),
        "DepthToSpace": model_of("DepthToSpace", image, blocksize=2),
        "Trilu": model_of("Trilu", rows),
        "Gather, rows": model_of("Gather", rows, indices(1024, 1024)),
        "Gather, columns": model_of("Gather", rows, indices(768, 768), axis=1),
        "GatherElements": model_of("GatherElements", rows, shuffles, axis=1),
        "ScatterND": model_of("ScatterND", rows, places, floats(256, 768)),
        "ScatterElements": model_of("ScatterElements", rows, shuffles, positive, axis=1),
        "NonZero": model_of("NonZero", Varying(rows.values > 1)),
        "TopK, 10 of 50000": model_of("TopK", floats(4, 50000), ints(10), outputs=2),
        "TopK, all of 768": model_of("TopK", floats(128, 768), ints(768), outputs=2),
        "NonMaxSuppression": model_of(
            "NonMaxSuppression", boxes, fractions(1, 2, 2000), ints(100), np.array(0.5, np.float32)
        ),
        "GridSample": model_of("GridSample", floats(1, 32, 64, 64), fractions(1, 64, 64, 2)),
        "RoiAlign": model_of(
            "RoiAlign",
            image,
            regions,
            np.zeros(64, np.int64),
            output_height=7,
            output_width=7,
            sampling_ratio=2,
        ),
        "MaxPool": model_of("MaxPool", image, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        "AveragePool": model_of("AveragePool", image, kernel_shape=[2, 2], strides=[2, 2]),
        "GlobalAveragePool": model_of("GlobalAveragePool", image),
        "Conv, 1-D": model_of("Conv", floats(1, 128, 2000), weights(128, 128, 5), pads=[2, 2]),
        "Conv, 3x3": model_of("Conv", floats(1, 64, 56, 56), weights(64, 64, 3, 3), pads=[1] * 4),
        "Conv, 3-D": model_of(
            "Conv", floats(1, 16, 16, 32, 32), weights(32, 16, 3, 3, 3), pads=[1] * 6
        ),
        "Conv, depthwise": model_of("Conv", image, weights(64, 1, 3, 3), pads=[1] * 4, group=64),
        "Conv, grouped": model_of(
            "Conv", floats(1, 128, 56, 56), weights(128, 4, 3, 3), pads=[1] * 4, group=32
        ),
        "ConvTranspose": model_of(
            "ConvTranspose",
            floats(1, 64, 56, 56),
            weights(64, 32, 4, 4),
            strides=[2, 2],
            pads=[1] * 4,
        ),
        "MatMul, by weights": model_of("MatMul", floats(256, 768), weights(768, 768)),
        "MatMul, one row": model_of("MatMul", floats(1, 768), floats(768, 768)),
        "MatMul, batched": model_of("MatMul", cube, floats(64, 128, 64)),
        "MatMul, f64": model_of("MatMul", *[Varying(RANDOM.random((256, 256)))] * 2),
    }


def measure(
    binary: Path, model: onnx.ModelProto, inputs: peer.Inputs, threads: int, folder: Path
) -> tuple[float, float]:
    """Milliseconds for hipwright, then for ONNX Runtime."""
    onnx.save(model, folder / "model.onnx")
    run = peer.load_onnxruntime(folder / "model.onnx", threads)
    peer.write_tensors(folder, "input", inputs)
    peer.write_tensors(folder, "output", {str(at): y for at, y in enumerate(run(inputs))})
    times, deadline = peer.run_times(run, inputs, 3), time.perf_counter() + SECONDS
    while time.perf_counter() < deadline:
        times += peer.run_times(run, inputs, 3)
    del run

    common = [folder / "model.onnx", "--cpu", "--threads", threads, "--inputs", folder]
    output_of(binary, "run", *common, "--outputs", folder / "found")
    error = peer.worst_error(list(peer.read_tensors(folder / "found", "output").values()), folder)
    if not error <= ALLOWED_ERROR:
        raise RuntimeError(f"an output is off by {error:.1e} of its magnitude")
    report = output_of(binary, "perf", *common, "-n", min(len(times), 10))
    return float(re.findall(r"Min: (\S+)ms", report)[0]), min(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases that it matches")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"

    rows, failed = [], 0
    for name, (model, inputs) in cases().items():
        if not re.search(args.pattern, name):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            try:
                ours, theirs = measure(args.binary, model, inputs, args.threads, Path(scratch))
                rows.append((theirs / ours, name, ours, theirs))
            except RuntimeError as failure:
                failed += 1
                print(f"{name} FAILED: {failure}", file=sys.stderr)
    print("| Operator | hipwright, ms | ONNX Runtime, ms | Speed-up |\n|---|---|---|---|")
    for ratio, name, ours, theirs in sorted(rows):
        print(f"| {name} | {ours:.3g} | {theirs:.3g} | {ratio:.2f} |")
    return int(failed > 0)


if __name__ == "__main__":
    raise SystemExit(main())

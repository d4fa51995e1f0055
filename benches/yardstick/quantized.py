"""Check and time the quantisation flags beside f16: python quantized.py BINARY [FOLDER]

FOLDER holds a workload from export.py. Without one, this takes a 1x11008x4096 product in 4 bits.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

RUNS = 100
# Below these, a flag's result counts as wrong. Uniform weights in 4 bits keep 0.998.
LEAST_COSINE = {"": 0.9999, "--int8": 0.99, "--fp8": 0.99, "--int4-weights": 0.995}


def write_product(folder: Path, depth: int = 4096, columns: int = 11008) -> None:
    random = np.random.default_rng(0)
    x = random.standard_normal((1, depth)).astype(np.float16)
    w = ((random.random((depth, columns), np.float32) - 0.5) / 32).astype(np.float16)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])],
        "product",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT16, x.shape)],
        [onnx.ValueInfoProto(name="y")],
        [numpy_helper.from_array(w, "w")],
    )
    onnx.save(helper.make_model(graph), folder / "model.onnx")
    data = folder / "test_data_set_0"
    data.mkdir()
    for name, array in ("input", x), ("output", x.astype(np.float32) @ w.astype(np.float32)):
        onnx.save_tensor(numpy_helper.from_array(array), data / f"{name}_0.pb")


def read(folder: Path) -> np.ndarray:
    return numpy_helper.to_array(onnx.load_tensor(folder / "output_0.pb")).astype(float).ravel()


def measure(binary: str, folder: Path, flags: list[str]) -> tuple[float, float]:
    """Microseconds a run, and the cosine similarity of its result with the expected one."""
    data = folder / "test_data_set_0"

    def call(command: str, *more: str) -> str:
        words = [binary, command, str(folder / "model.onnx"), "--gpu", "--inputs", str(data)]
        return subprocess.check_output([*words, *flags, *more], text=True)

    with tempfile.TemporaryDirectory() as scratch:
        call("run", "--outputs", scratch)
        a, b = read(data), read(Path(scratch))
    (ms,) = re.findall(r"Total time: ([\d.e+-]+) ?ms", call("time", "-n", str(RUNS)))
    return float(ms) * 1000, float(a @ b / np.sqrt((a @ a) * (b @ b)))


def report(binary: str, folder: Path, variants: list[list[str]]) -> bool:
    print("| Flags | us | Speed | Cosine |\n|---|---|---|---|")
    times, passed = [], True
    for flags in [], *variants:
        us, cosine = measure(binary, folder, flags)
        times.append(us)
        passed &= cosine >= LEAST_COSINE["".join(flags[:1])]
        label = " ".join(flags[:2])
        print(f"| {label} | {us:.1f} | {times[0] / us:.2f}x | {cosine:.5f} |", flush=True)
    return passed


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("folder", nargs="?", type=Path)
    args = parser.parse_args()
    if args.folder:
        calibration = ["--calibration", str(args.folder / "test_data_set_0")]
        variants = [[flag, *more] for more in (calibration, []) for flag in ("--int8", "--fp8")]
        return report(args.binary, args.folder, variants)
    with tempfile.TemporaryDirectory() as scratch:
        write_product(Path(scratch))
        return report(args.binary, Path(scratch), [["--int4-weights"]])


if __name__ == "__main__":
    raise SystemExit(not main())

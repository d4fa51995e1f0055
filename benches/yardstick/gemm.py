"""Check and time a GEMM beside cuBLAS: python gemm.py BINARY [--dtype f32] [MxNxK...]

Both compute C[m,n] = A[m,k] * B[n,k]^T on the same random data. Neither operand is a constant, so
hipwright packs nothing ahead of time.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper
from peers import capture, replay_ms
from workloads import DTYPES

SHAPES = [
    "8192x8192x8192", "4096x4096x4096", "2048x2048x2048", "1024x1024x1024", "12288x3072x768",
    "12288x768x3072", "128x2304x768", "128x768x3072", "16x4096x4096", "1x11008x4096",
    "512x50257x768", "1000x1001x1003", "64x64x65536",
]  # fmt: skip
REPLAYS, SAMPLES = 2, 7


def cublas(a: torch.Tensor, b: torch.Tensor, calls: int) -> tuple[float, torch.Tensor]:
    """Microseconds a call, and the product."""
    c = a.new_empty(len(a), len(b))
    graph = capture(lambda: [torch.mm(a, b.t(), out=c) for _ in range(calls)])
    return replay_ms(graph, REPLAYS, SAMPLES) * 1000 / calls, c


def ours(binary: str, a: torch.Tensor, b: torch.Tensor, runs: int) -> tuple[float, torch.Tensor]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, inputs, flags = Path(scratch), [], ["--gpu"]
        for name, operand in ("a", a.cpu().numpy()), ("b", b.cpu().numpy()):
            element = helper.np_dtype_to_tensor_dtype(operand.dtype)
            inputs.append(helper.make_tensor_value_info(name, element, operand.shape))
            np.save(folder / name, operand)
            flags += ["--input", f"{name}={folder / name}.npy"]
        node = helper.make_node("Gemm", ["a", "b"], ["c"], transB=1)
        graph = helper.make_graph([node], "gemm", inputs, [onnx.ValueInfoProto(name="c")])
        onnx.save(helper.make_model(graph), folder / "gemm.onnx")

        def call(command: str, *more: str) -> str:
            words = [binary, command, str(folder / "gemm.onnx"), *flags, *more]
            return subprocess.run(words, capture_output=True, text=True, check=True).stdout

        call("run", "--outputs", scratch, "--output-format", "npy")
        (ms,) = re.findall(r"Total time: ([\d.e+-]+) ?ms", call("time", "-n", str(runs)))
        return float(ms) * 1000, torch.from_numpy(np.load(folder / "output_0.npy")).cuda()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    parser.add_argument("--dtype", choices=DTYPES, default="f16")
    args, failed = parser.parse_intermixed_args(), 0
    print("| MxNxK | cuBLAS, us | hipwright, us | Speed | Error |\n|---|---|---|---|---|")
    for shape in args.shapes or SHAPES:
        m, n, k = map(int, shape.split("x"))
        a, b = (torch.randn(rows, k, device="cuda", dtype=DTYPES[args.dtype]) for rows in (m, n))
        calls = 2 if m * n * k > 1e10 else 20
        peer_us, peer = cublas(a, b, calls)
        # Equally long bursts meet the same power limit.
        us, found = ours(args.binary, a, b, calls * REPLAYS * SAMPLES * 2)
        exact = a.double() @ b.double().t()
        error = ((found - exact).norm() / (peer - exact).norm()).item()
        failed += not error <= 3
        print(f"| {shape} | {peer_us:.1f} | {us:.1f} | {peer_us / us:.2f}x | {error:.2f} |")
    return int(failed > 0)


if __name__ == "__main__":
    raise SystemExit(main())

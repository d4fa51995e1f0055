"""Time common ONNX operators alone, beside ONNX Runtime on the CPU or PyTorch on a GPU.

Usage: python benches/operators/compare.py BINARY cpu|gpu [PATTERN] [--threads N]

Every output is checked against the peer's. The table starts with the worst ratio.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import peers
import torch
from case import Case
from cases import Cases, Data, cases

# A large tensor is 3 MB on the CPU, and on a GPU 77 MB, which is more than its cache holds.
SIZES: dict[str, dict[str, tuple]] = {
    "cpu": {"small": (1, 28, 32), "large": (1, 112, 96)},
    "gpu": {"small": (1, 56, 64), "large": (24, 112, 272), "f16": (48, 112, 336, np.float16)},
}
TIMED_IN_F16 = (
    "Gelu|Add|ReduceSum|Softmax|(Layer|Instance|Group)Norm|MaxPool|Transpose|Pad|DepthToSpace"
    "|Resize|Conv|LSTM"
)
# Of an output's largest magnitude, by the bytes of an element. Integers must be equal.
ALLOWED_ERROR = {2: 1e-2, 4: 1e-4, 8: 1e-10}


@dataclass
class Row:
    name: str
    ours: float
    theirs: float
    copy: float | None


def chosen(target: str, pattern: str) -> Cases:
    return {
        f"{name} ({size})": case
        for size, extents in SIZES[target].items()
        for name, case in cases(Data(*extents)).items()
        if re.search(pattern, f"{name} ({size})")
        and (size != "f16" or re.match(TIMED_IN_F16, name))
    }


def write(folder: Path, case: Case, outputs: list[np.ndarray], saved: dict[int, Path]) -> None:
    """Writes a test-data folder. `saved` has the inputs that other cases share, by identity."""
    data = folder / "test_data_set_0"
    data.mkdir(parents=True)
    onnx.save(case.model(), folder / "model.onnx")
    for at, array in enumerate(case.inputs().values()):
        path = data / f"input_{at}.pb"
        if saved.setdefault(id(array), path) == path:
            onnx.save_tensor(onnx.numpy_helper.from_array(array), path)
        else:
            path.hardlink_to(saved[id(array)])
    for at, array in enumerate(outputs):
        onnx.save_tensor(onnx.numpy_helper.from_array(array), data / f"output_{at}.pb")
    floats = [y for y in outputs if y.dtype.kind == "f"]
    allowed = [ALLOWED_ERROR[y.itemsize] * magnitude(y) for y in floats]
    (folder / "data.json").write_text(json.dumps({"rtol": 0, "atol": min(allowed, default=0)}))


def magnitude(array: np.ndarray) -> float:
    return max(abs(float(end)) for end in torch.from_numpy(array).aminmax())


def moved_bytes(case: Case, outputs: list[np.ndarray]) -> int:
    return sum(array.nbytes for array in [*case.inputs().values(), *outputs])


def print_table(rows: list[Row]) -> None:
    print("| Operator | hipwright, us | Peer, us | Speed-up | Of a copy's speed |")
    print("|---|---|---|---|---|")
    for row in sorted(rows, key=lambda row: row.theirs / row.ours):
        share = f"{row.copy / row.ours:.0%}" if row.copy else ""
        times = f"{row.ours * 1e3:.1f} | {row.theirs * 1e3:.1f}"
        print(f"| {row.name} | {times} | {row.theirs / row.ours:.2f} | {share} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("target", choices=SIZES)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases that it matches")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    on_gpu, selection = args.target == "gpu", chosen(args.target, args.pattern)

    with tempfile.TemporaryDirectory() as scratch:
        theirs, copies, saved = {}, {}, dict[int, Path]()
        for name, case in selection.items():
            peer = peers.PyTorch(case) if on_gpu else peers.OnnxRuntime(case, args.threads)
            outputs = peer.outputs()
            write(Path(scratch, name), case, outputs, saved)
            theirs[name] = peer.milliseconds()
            if on_gpu and "small" not in name:
                copies[name] = peers.copy_ms(moved_bytes(case, outputs))
            del peer
        flags = [f"--{args.target}", f"--threads={args.threads}", f"--time={peers.RUNS}"]
        # While a GPU is timed, the host can read and check other cases.
        flags.append(f"--jobs={4 if on_gpu else 1}")
        done = subprocess.run(
            [args.binary.resolve(), "test", ".", *flags],
            cwd=scratch,
            stdout=subprocess.PIPE,
            text=True,
        )

    passed = re.findall(r"^PASS \./(.+): (\S+)ms$", done.stdout, re.MULTILINE)
    print_table([Row(name, float(ms), theirs[name], copies.get(name)) for name, ms in passed])
    print(*re.findall(r"^FAIL .*", done.stdout, re.MULTILINE), sep="\n")
    return done.returncode


if __name__ == "__main__":
    raise SystemExit(main())

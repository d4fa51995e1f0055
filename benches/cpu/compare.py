"""Time hipwright's cpu target beside ONNX Runtime and OpenVINO, with every output checked.

Usage: python benches/cpu/compare.py FOLDER [WORKLOAD...] [--threads N] [--rounds N]

FOLDER holds test-data folders, such as workloads.py writes. The runtimes take turns, each in a new
Python process, and each figure is the best of the rounds. It needs Linux.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import runtime

OURS = "hipwright"

# Of an output's largest magnitude. Dynamic quantisation makes a last-bit difference a whole step.
ALLOWED_ERROR, ALLOWED_ERRORS = 1e-3, {"minilm_int8": 1e-1}


@dataclass
class Figures:
    run_ms: float
    first_ms: float
    peak_mib: float
    error: float


def measure(name: str, folder: Path, threads: int, runs: int) -> Figures:
    command = [sys.executable, runtime.__file__, name, folder, threads, runs]
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if finished.returncode != 0:
        raise RuntimeError(finished.stderr.strip().splitlines()[-1])
    return Figures(**json.loads(finished.stdout))


def compare(folder: Path, args: argparse.Namespace) -> dict[str, Figures]:
    """The best figures of each runtime. A peer that fails or is wrong is left out, with a note."""
    allowed = ALLOWED_ERRORS.get(folder.name, ALLOWED_ERROR)
    estimate_ms = measure("onnxruntime", folder, args.threads, 2).run_ms
    runs = max(3, round(args.seconds * 1e3 / estimate_ms))
    rounds: dict[str, list[Figures]] = {name: [] for name in runtime.LOADERS}
    for name in list(rounds) * args.rounds:
        if name not in rounds:
            continue
        try:
            figures = measure(name, folder, args.threads, runs)
            if not figures.error <= allowed:
                raise RuntimeError(f"an output is off by {figures.error:.1e} of its magnitude")
            rounds[name].append(figures)
        except RuntimeError as failure:
            if name == OURS:
                raise
            print(f"{folder.name}: {name} is left out: {failure}", file=sys.stderr)
            del rounds[name]
    return {
        name: Figures(
            min(figures.run_ms for figures in each),
            min(figures.first_ms for figures in each),
            min(figures.peak_mib for figures in each),
            max(figures.error for figures in each),
        )
        for name, each in rounds.items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("workloads", nargs="*", help="default: all in the folder")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.4, help="the length of one timing")
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"

    print(f"Each cell is {' / '.join(runtime.LOADERS)}; threads: {args.threads}.\n")
    print("| Workload | Run, ms | Speed-up | First result, ms | Peak memory, MiB | Error |")
    print("|---|---|---|---|---|---|")
    speedups, failed = [], 0
    for workload in args.workloads or sorted(path.name for path in args.folder.iterdir()):
        try:
            best = compare(args.folder / workload, args)
        except RuntimeError as failure:
            failed += 1
            print(f"| {workload} | FAILED: {failure} |", flush=True)
            continue
        fastest_peer = min(figures.run_ms for name, figures in best.items() if name != OURS)
        speedups.append(fastest_peer / best[OURS].run_ms)
        run, first, peak = (
            " / ".join(
                format(getattr(best[name], field), form) if name in best else "-"
                for name in runtime.LOADERS
            )
            for field, form in (("run_ms", ".3g"), ("first_ms", ".0f"), ("peak_mib", ".0f"))
        )
        cells = [workload, run, f"{speedups[-1]:.2f}", first, peak, f"{best[OURS].error:.0e}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nGeometric mean over the faster peer: {statistics.geometric_mean(speedups):.2f}")
    return int(failed > 0)


if __name__ == "__main__":
    raise SystemExit(main())

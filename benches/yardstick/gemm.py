"""Check and time GEMMs beside cuBLAS: python gemm.py BINARY [--dtype f32] [--form NT] [MxNxK...]

Both compute the row-major C[m,n] = op(A) * op(B) on normally distributed numbers. A form names the
two operations: NT has A[m,k] and B[n,k]. Neither operand is a constant, so hipwright packs nothing
ahead of time. With --cost-model, hipwright's first choice is timed beside its exhaustive winner.
"""

import argparse
import csv
import os
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from typing import NamedTuple

SHAPES = [
    "8192x8192x8192", "4096x4096x4096", "2048x2048x2048", "1024x1024x1024", "12288x3072x768",
    "12288x768x3072", "128x2304x768", "128x768x3072", "16x4096x4096", "1x11008x4096",
    "512x50257x768", "1000x1001x1003", "64x64x65536",
    "3072x3072x3072", "512x512x512", "2048x11008x4096", "2048x4096x11008", "256x4096x4096",
    "64x14336x4096", "8x6144x4096", "16384x256x1024", "50176x64x576", "4096x4096x128",
    "256x256x16384", "2047x2049x2051", "197x1000x769",
]  # fmt: skip
FORMS = ["NT", "NN", "TN", "TT"]
REPLAYS, WARM_SAMPLES, SAMPLES = 2, 5, 7
LARGE_PRODUCTS = 1e10
CHECKED_ELEMENTS = 2048
# hipwright's error against f64 may be this many times cuBLAS's.
ERROR_LIMIT = 3


class Case(NamedTuple):
    form: str
    m: int
    n: int
    k: int

    @property
    def is_large(self) -> bool:
        return self.m * self.n * self.k > LARGE_PRODUCTS

    @property
    def calls(self) -> int:
        return 2 if self.is_large else 20

    @property
    def is_aligned(self) -> bool:
        """Whether every row of A, B and C starts at a multiple of 8 elements."""
        a, b = self.form[0], self.form[1]
        rows = (self.m if a == "T" else self.k, self.k if b == "T" else self.n, self.n)
        return all(length % 8 == 0 for length in rows)

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} | {self.form}"


class Result(NamedTuple):
    microseconds: float
    error: float
    solution: str = ""


def cublas(case: Case, dtype: str) -> Result:
    import torch
    from peers import capture, replay_ms
    from workloads import DTYPES

    def operand(rows: int, columns: int, operation: str) -> torch.Tensor:
        shape = (columns, rows) if operation == "T" else (rows, columns)
        stored = torch.randn(shape, device="cuda", dtype=DTYPES[dtype])
        return stored.t() if operation == "T" else stored

    a, b = operand(case.m, case.k, case.form[0]), operand(case.k, case.n, case.form[1])
    c = a.new_empty(case.m, case.n)
    graph = capture(lambda: [torch.mm(a, b, out=c) for _ in range(case.calls)])
    microseconds = replay_ms(graph, REPLAYS, SAMPLES) * 1000 / case.calls
    exact = a[:64].double() @ b.double()
    return Result(microseconds, ((c[:64] - exact).norm() / exact.norm()).item())


def ours(
    binary: str, cases: Sequence[Case], dtype: str, tuning: str, *flags: str
) -> Iterator[tuple[Case, Result]]:
    """Runs `hipwright gemm` once for each group of cases that share a form and a count of calls."""
    for form, calls in dict.fromkeys((case.form, case.calls) for case in cases):
        group = [case for case in cases if (case.form, case.calls) == (form, calls)]
        # In column-major terms the operands change places.
        a, b = "lik" if form[1] == "T" else "ilk", "jlk" if form[0] == "T" else "ljk"
        options = {
            "problem-identifier": f"Contraction_l_A{a}_B{b}_Cijk_Dijk",
            "type": dtype,
            "high-precision-accumulate": "true",
            "init-alpha": 1,
            "init-beta": 0,
            "initialization": "Normal",
            "num-elements-to-validate": CHECKED_ELEMENTS,
            "num-warmups": calls * REPLAYS * WARM_SAMPLES,
            "num-enqueues-per-sync": calls * REPLAYS,
            "num-syncs-per-benchmark": SAMPLES,
        }
        words = [binary, "gemm", "--gpu", *flags]
        words += [f"--{name}={value}" for name, value in options.items()]
        words += ["-p", *(f"{case.n},{case.m},1,{case.k}" for case in group)]
        environment = {**os.environ, "HIPWRIGHT_TUNING": tuning}
        done = subprocess.run(words, stdout=subprocess.PIPE, text=True, env=environment, check=True)
        for case, row in zip(group, csv.DictReader(done.stdout.splitlines()), strict=True):
            yield case, Result(float(row["time-us"]), float(row["relative-error"]), row["solution"])


def summarise(title: str, ratios: Sequence[float]) -> None:
    if ratios:
        mean, least, most = statistics.geometric_mean(ratios), min(ratios), max(ratios)
        print(f"{title}, {len(ratios)} cases: {mean:.2f}x, from {least:.2f}x to {most:.2f}x")


def beside_cublas(binary: str, cases: Sequence[Case], dtype: str, tuning: str) -> bool:
    print("| MxNxK | Form | cuBLAS, us | hipwright, us | Speed-up | Error | Solution |")
    print("|---|---|---|---|---|---|---|")
    speeds, is_accurate = {}, True
    for case, own in ours(binary, cases, dtype, tuning):
        peer = cublas(case, dtype)
        speeds[case], error = peer.microseconds / own.microseconds, own.error / peer.error
        is_accurate &= error <= ERROR_LIMIT
        times = f"{peer.microseconds:.1f} | {own.microseconds:.1f} | {speeds[case]:.2f}x"
        print(f"| {case} | {times} | {error:.2f} | {own.solution} |", flush=True)
    summarise("\nAll", list(speeds.values()))
    summarise("Aligned", [speed for case, speed in speeds.items() if case.is_aligned])
    summarise("Misaligned", [speed for case, speed in speeds.items() if not case.is_aligned])
    summarise("Large", [speed for case, speed in speeds.items() if case.is_large])
    return is_accurate


def judge_cost_model(binary: str, cases: Sequence[Case], dtype: str, budget: str) -> None:
    print("| MxNxK | Form | First choice, us | Winner, us | Ratio | First choice | Winner |")
    print("|---|---|---|---|---|---|---|")
    ratios = []
    for case in cases:
        ((_, best),) = ours(binary, [case], dtype, "exhaustive", "--tune-budget", budget)
        ((_, first),) = ours(binary, [case], dtype, "off")
        ratios.append(first.microseconds / best.microseconds)
        times = f"{first.microseconds:.1f} | {best.microseconds:.1f} | {ratios[-1]:.2f}"
        print(f"| {case} | {times} | {first.solution} | {best.solution} |", flush=True)
    summarise("\nThe first choice's time over the winner's", ratios)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    parser.add_argument("--dtype", choices=["f16", "f32"], default="f16")
    parser.add_argument("--form", action="append", choices=FORMS, help="default: all four")
    parser.add_argument("--rotate", action="store_true", help="take one form a shape, in turn")
    parser.add_argument("--tuning", choices=["off", "quick", "exhaustive"], default="quick")
    parser.add_argument("--cost-model", action="store_true")
    parser.add_argument("--budget", default="300", help="seconds for each search of --cost-model")
    args = parser.parse_intermixed_args()
    forms = args.form or FORMS
    cases = [
        Case(form, *map(int, shape.split("x")))
        for number, shape in enumerate(args.shapes or SHAPES)
        for form in ([forms[number % len(forms)]] if args.rotate else forms)
    ]
    if args.cost_model:
        judge_cost_model(args.binary, cases, args.dtype, args.budget)
        return 0
    return int(not beside_cublas(args.binary, cases, args.dtype, args.tuning))


if __name__ == "__main__":
    raise SystemExit(main())

"""Time whole runs of saved programs, with no compiler and no caches.

Usage: python benches/loading.py BINARY PROGRAM...
"""

import os
import statistics
import subprocess
import sys
import time

ROUNDS = 9
BARE = dict.fromkeys(
    ["HIPWRIGHT_NVRTC_LIBRARY", "HIPWRIGHT_HIPRTC_LIBRARY", "HIPWRIGHT_CACHE_DIR"], os.devnull
)


def seconds(binary: str, program: str) -> float:
    began = time.perf_counter()
    command = [binary, "run", "--gpu", program]
    subprocess.run(command, env=os.environ | BARE, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def main(binary: str, *programs: str) -> None:
    # They take turns, as the driver's start-up drifts.
    rounds = [[seconds(binary, program) for program in programs] for _ in range(ROUNDS)]
    for program, times in zip(programs, zip(*rounds, strict=True), strict=True):
        median = statistics.median(times)
        print(f"{program}: {median:.3f} s ({min(times):.3f} to {max(times):.3f})")


if __name__ == "__main__":
    main(*sys.argv[1:])

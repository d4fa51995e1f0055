"""Print the table of docs/performance.md and draw its chart: python report.py RESULTS CHART

RESULTS is what `compare.py --json` wrote.
"""

import json
import math
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

Row = dict[str, Any]


def speed(row: Row) -> float:
    return float(min(row.get(key, math.inf) for key in ("compiled_ms", "eager_ms")) / row["ms"])


def print_table(rows: list[Row]) -> None:
    print(
        "| Group | Workload | hipwright, ms | `torch.compile`, ms | Eager, ms | Speed-up | Error "
        "| Cold start, s | `torch.compile`, s |\n" + "|---" * 9 + "|"
    )
    for row in rows:
        times = [
            f"{row[key]:.3f}" if key in row else "" for key in ("ms", "compiled_ms", "eager_ms")
        ]
        cells = [row["group"], f"`{row['workload']}`", *times, f"{speed(row):.2f}x"]
        cells += [f"{row['error']:.2f}", str(row["cold_s"]), str(row.get("compile_s", ""))]
        print("|", " | ".join(cells), "|")


def draw(rows: list[Row], chart: Path) -> None:
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    for group in dict.fromkeys(row["group"] for row in rows):
        members = [row for row in rows if row["group"] == group]
        names, speeds = [row["workload"] for row in members], [speed(row) for row in members]
        axes.bar_label(axes.barh(names, speeds, label=group), fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("Speed on an H100, where PyTorch at its fastest is 1")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    print_table(results)
    draw(results, Path(sys.argv[2]))

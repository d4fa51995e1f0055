"""Compare hipwright with ONNX Runtime, unoptimised, on seeded random graphs.

Progress and failures are printed as they come. A graph that fails is shrunk and printed.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
from graph import Graph
from graph_steps import random_graph

BATCH = 50


def failures(command: list[str], folder: Path) -> dict[str, str]:
    """What went wrong with each case in a folder, by its name."""
    done = subprocess.run([*command, folder], capture_output=True, text=True, check=False)
    lines = [line for line in done.stdout.splitlines() if line.startswith("FAIL ")]
    if done.returncode and not lines:
        sys.exit(f"{command} ended with status {done.returncode}: {done.stderr}")
    parts = (line.removeprefix("FAIL ").split(": ", 1) for line in lines)
    return {Path(case).name: fault for case, fault in parts}


def shrink(command: list[str], graph: Graph, folder: Path) -> str:
    """Drops each node without which the graph still fails, and describes what is left."""
    nodes = graph.nodes
    for dropped in reversed(graph.nodes):
        if fewer := [node for node in nodes if node is not dropped]:
            graph.write(folder, fewer)
            nodes = fewer if failures(command, folder) else nodes
    graph.write(folder, nodes)
    text = onnx.printer.to_text(onnx.load(folder / "model.onnx"))
    return f"{failures(command, folder).get(folder.name)}\n{text}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hipwright", help="the binary")
    parser.add_argument("--targets", nargs="+", default=["ref"])
    parser.add_argument("--seed", type=int, default=0, help="that of the first graph")
    parser.add_argument("--graphs", type=int, default=1000)
    parser.add_argument("--keep", type=Path, help="a folder for the shrunk graphs")
    args = parser.parse_args()
    end, failed = args.seed + args.graphs, 0
    for first in range(args.seed, end, BATCH):
        graphs = {str(seed): random_graph(seed) for seed in range(first, min(first + BATCH, end))}
        with tempfile.TemporaryDirectory() as scratch:
            cases, shrunk = Path(scratch, "cases"), args.keep or Path(scratch)
            for seed, graph in graphs.items():
                graph.write(cases / seed, graph.nodes)
            for target in args.targets:
                command = [args.hipwright, "test", f"--{target}"]
                for seed in failures(command, cases):
                    failed += 1
                    print(f"seed {seed} on {target}:", shrink(command, graphs[seed], shrunk / seed))
        print(f"seeds {args.seed} to {first + len(graphs) - 1}: {failed} failures", flush=True)
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()

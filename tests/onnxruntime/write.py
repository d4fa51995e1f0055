"""Write test-data folders with the outputs of ONNX Runtime, unoptimised.

Usage: python tests/onnxruntime/write.py FOLDER
"""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import onnx
from case import Case, unoptimised
from contrib import FAMILIES
from contrib_spelled import spelled_out
from control import CASES
from corners import CORNERS
from graph_steps import random_graph
from qdq import QDQ_CASES
from regressions import REGRESSIONS
from sweeps import SWEEPS

sys.path.insert(0, str(Path(__file__).parents[2] / "models"))
from fetch import write_data_sets

RANDOM_GRAPHS = 300


def cases() -> Iterator[tuple[str, Case]]:
    yield from (CASES | QDQ_CASES | REGRESSIONS).items()
    for make, count in SWEEPS.items():
        yield from ((f"{make.__name__}_{number}", make()) for number in range(count))
    for family in (*FAMILIES, spelled_out, *CORNERS):
        for number, case in enumerate(family()):
            yield f"{family.__name__}_{number}_{case.model.graph.name}", case


def main(root: Path) -> None:
    for name, case in cases():
        folder = root / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        onnx.save(case.equivalent or case.model, folder / "model.onnx")
        write_data_sets(folder, case.data_sets, unoptimised())
        onnx.save(case.model, folder / "model.onnx")
    for seed in range(RANDOM_GRAPHS):
        graph = random_graph(seed)
        graph.write(root / f"graph_{seed}", graph.nodes)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

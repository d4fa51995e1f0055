"""Write test-data folders with the outputs of ONNX Runtime, unoptimised.

Usage: python tests/onnxruntime/write.py FOLDER
"""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnxruntime
from case import Case
from contrib import FAMILIES
from control import CASES
from sweeps import SWEEPS

sys.path.insert(0, str(Path(__file__).parents[2] / "models"))
from fetch import write_data_sets


def cases() -> Iterator[tuple[str, Case]]:
    yield from CASES.items()
    for make, count in SWEEPS.items():
        yield from ((f"{make.__name__}_{number}", make()) for number in range(count))
    for family in FAMILIES:
        for number, case in enumerate(family()):
            yield f"{family.__name__}_{number}_{case.model.graph.name}", case


def main(root: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    for name, case in cases():
        folder = root / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        onnx.save(case.model, folder / "model.onnx")
        write_data_sets(folder, case.data_sets, options)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

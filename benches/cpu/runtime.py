"""Time one runtime on one test-data folder, in a process of its own, and print the figures as JSON.

Usage: python benches/cpu/runtime.py hipwright|onnxruntime|openvino FOLDER THREADS RUNS
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx

Inputs = dict[str, np.ndarray]
Run = Callable[[Inputs], list[np.ndarray]]


def load_session(library: ModuleType, model: Path, threads: int) -> Run:
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    session = library.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def load_openvino(openvino: ModuleType, model: Path, threads: int) -> Run:
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda inputs: list(
        request.infer(inputs, share_inputs=True, share_outputs=True).values()
    )


LOADERS = {"hipwright": load_session, "onnxruntime": load_session, "openvino": load_openvino}


def read_tensors(folder: Path, side: str) -> Inputs:
    count = len(list(folder.glob(f"{side}_*.pb")))
    tensors = [onnx.load_tensor(folder / f"{side}_{position}.pb") for position in range(count)]
    return {tensor.name: onnx.numpy_helper.to_array(tensor).copy() for tensor in tensors}


def write_tensors(folder: Path, side: str, tensors: Inputs) -> None:
    for position, (name, array) in enumerate(tensors.items()):
        tensor = onnx.numpy_helper.from_array(array, name)
        onnx.save_tensor(tensor, folder / f"{side}_{position}.pb")


def run_times(run: Run, inputs: Inputs, count: int) -> list[float]:
    """Each run's time, in milliseconds."""
    times = []
    for _ in range(count):
        start = time.perf_counter()
        run(inputs)
        times.append((time.perf_counter() - start) * 1e3)
    return times


def worst_error(found: list[np.ndarray], data: Path) -> float:
    """The largest difference from an expected output, over that output's largest magnitude."""
    pairs = list(zip(found, read_tensors(data, "output").values(), strict=True))
    if any(ours.shape != expected.shape for ours, expected in pairs):
        return float("inf")
    differences = [abs(ours.astype(float) - expected).max() for ours, expected in pairs]
    return float(np.max(np.divide(differences, [abs(expected).max() for _, expected in pairs])))


def resident_mib(field: str) -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


def main() -> None:
    name, folder, threads, runs = sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:])
    data = folder / "test_data_set_0"
    inputs = read_tensors(data, "input")
    # A library counts towards the memory, but importing it does not count towards the time.
    memory_before = resident_mib("VmRSS")
    library = importlib.import_module(name)
    start = time.perf_counter()
    run = LOADERS[name](library, folder / "model.onnx", threads)
    outputs = run(inputs)
    first_ms, peak_mib = (time.perf_counter() - start) * 1e3, resident_mib("VmHWM") - memory_before
    error = worst_error(outputs, data)
    run(inputs)
    run_ms = float(np.mean(run_times(run, inputs, runs)))
    print(
        json.dumps({"run_ms": run_ms, "first_ms": first_ms, "peak_mib": peak_mib, "error": error})
    )


if __name__ == "__main__":
    main()

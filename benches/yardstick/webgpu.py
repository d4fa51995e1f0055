"""Time ONNX Runtime's WebGPU provider: python webgpu.py OUTPUT.json [SPEC...]

It needs the `onnxruntime-webgpu` package in place of `onnxruntime`. Inputs and outputs stay on the
device, as they do for hipwright. `compare.py --target wgpu --peers OUTPUT.json` reads the result.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from compare import tensor
from export import export_missing, folder_of

PROVIDER = "WebGpuExecutionProvider"


def measure(folder: Path, seconds: float) -> tuple[float, float]:
    """Milliseconds a run, and the error as a multiple of PyTorch's."""
    session = ort.InferenceSession(folder / "model.onnx", providers=[PROVIDER])
    if session.get_providers()[0] != PROVIDER:
        raise RuntimeError("ONNX Runtime fell back to its CPU provider")
    data, binding = folder / "test_data_set_0", session.io_binding()
    for number, parameter in enumerate(session.get_inputs()):
        value = onnx.numpy_helper.to_array(onnx.load_tensor(data / f"input_{number}.pb"))
        binding.bind_cpu_input(parameter.name, value)
    binding.bind_output(session.get_outputs()[0].name, "webgpu")

    def run(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            session.run_with_iobinding(binding)
        # Only a copy waits for the device.
        binding.copy_outputs_to_cpu()
        return time.perf_counter() - began

    run(2)
    once = run(1)
    count = max(5, int(seconds / once))
    ms = 1e3 * (run(count + 1) - once) / count
    got, expected = binding.copy_outputs_to_cpu()[0].astype(np.float64), tensor(data)
    error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
    return ms, error / float((folder / "peer_error.txt").read_text())


def main() -> None:
    known = json.loads(Path(__file__).with_name("h100.json").read_text())
    groups = {row["workload"]: row["group"] for row in known}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("specs", nargs="*", default=list(groups))
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each")
    parser.add_argument("--models", type=Path, default=Path(tempfile.gettempdir()) / "yardstick")
    args = parser.parse_intermixed_args()
    export_missing(args.models, args.specs)
    rows = []
    for spec in args.specs:
        ms, error = measure(folder_of(args.models, spec), args.seconds)
        print(f"{spec}: {ms:.3f} ms, error {error:.2f} of PyTorch's", flush=True)
        rows.append({"workload": spec, "eager_ms": round(ms, 3), "group": groups.get(spec, "all")})
        args.output.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()

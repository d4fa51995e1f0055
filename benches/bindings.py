"""Time what the bindings add: a tiny call beside ONNX Runtime's, and the plugin over a direct call.

Usage: python benches/bindings.py cpu|gpu [TEST_DATA_FOLDER...]
"""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

import hipwright

TINY = """<ir_version: 10, opset_import: ["" : 21]>
    g (float[1, 8] x) => (float[1, 8] y) { a = Add(x, x)  y = Relu(a) }"""
# It does little but write a result of 16 times its input's size.
ENLARGING = """<ir_version: 10, opset_import: ["" : 21]>
    g (float[1, 3, {0}, {0}] x) => (float[1, 3, {1}, {1}] y) <float[4] by = {{1, 1, 4, 4}}> {{
        y = Resize(x, "", by)
    }}"""

Feed = dict[str, np.ndarray]


def through_plugin(model: bytes, target: str) -> ort.InferenceSession:
    devices = [it for it in ort.get_ep_devices() if it.ep_metadata.get("target") == target]
    options = ort.SessionOptions()
    options.add_provider_for_devices(devices[:1], {})
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return ort.InferenceSession(model, options)


def compare(name: str, model: bytes, inputs: list[np.ndarray], target: str, peer: bool) -> None:
    provider = "CPUExecutionProvider" if target == "cpu" else "MIGraphXExecutionProvider"
    reference = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    feed = {it.name: value for it, value in zip(reference.get_inputs(), inputs, strict=True)}
    sessions = {
        "direct": hipwright.InferenceSession(model, providers=[provider]),
        "plugin": through_plugin(model, target),
    }
    for session in sessions.values():
        found, expected = session.run(None, feed)[0], reference.run(None, feed)[0]
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
    times = microseconds(sessions | ({"onnxruntime": reference} if peer else {}), feed)
    print(f"{name} on {target}:", ", ".join(f"{key} {us:.1f} us" for key, us in times.items()))


def microseconds(sessions: dict[str, Any], feed: Feed) -> dict[str, float]:
    """The median call of each. They take turns, so that a change in the machine's load hits all."""
    samples: dict[str, list[float]] = {name: [] for name in sessions}
    end = time.perf_counter() + 1.5
    while time.perf_counter() < end:
        for name, session in sessions.items():
            for _ in range(20):
                began = time.perf_counter()
                session.run(None, feed)
                samples[name].append(time.perf_counter() - began)
    return {name: statistics.median(times) * 1e6 for name, times in samples.items()}


def main(target: str, *folders: str) -> None:
    ort.register_execution_provider_library("hipwright", hipwright.ort_plugin_path())
    tiny = onnx.parser.parse_model(TINY).SerializeToString()
    compare("tiny", tiny, [np.linspace(-1, 1, 8, dtype=np.float32)[None]], target, peer=True)
    for side in 32, 128, 320:
        model = onnx.parser.parse_model(ENLARGING.format(side, 4 * side)).SerializeToString()
        image = np.random.default_rng(0).random((1, 3, side, side), np.float32)
        compare(f"a result of {16 * image.nbytes / 1e6:.1f} MB", model, [image], target, peer=False)
    for folder in map(Path, folders):
        files = sorted(folder.glob("test_data_set_0/input_*.pb"))
        inputs = [onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in files]
        model = onnx.load(folder / "model.onnx").SerializeToString()
        compare(folder.name, model, inputs, target, peer=False)


if __name__ == "__main__":
    main(*sys.argv[1:])

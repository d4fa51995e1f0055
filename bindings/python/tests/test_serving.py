"""What a process that runs for weeks relies on."""

import multiprocessing
import os
import threading
import time
from pathlib import Path

import graphs
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import hipwright

CPU = "CPUExecutionProvider"
ENDLESS = {"count": np.array(2**62), "x": np.ones(1, np.float32)}


def test_a_run_ends_at_its_deadline_and_lets_other_threads_work_meanwhile() -> None:
    session = hipwright.InferenceSession(graphs.COUNTING, providers=[(CPU, {"timeout_ms": 20})])
    with pytest.raises(TimeoutError):
        session.run(None, ENDLESS)

    ticks: list[float] = []
    ticker = threading.Timer(0.1, lambda: ticks.append(time.monotonic()))
    began = time.monotonic()
    ticker.start()
    with pytest.raises(TimeoutError):
        session.run(None, ENDLESS, hipwright.RunOptions(timeout=1))
    assert ticks and ticks[0] < began + 1, "the run held the GIL"
    (y,) = session.run(None, {**ENDLESS, "count": np.array(1)}, hipwright.RunOptions(timeout=60))
    assert_allclose(y, np.cos(1), rtol=1e-6)


def test_after_a_warm_up_no_run_compiles() -> None:
    rows = hipwright.shape.dynamic_dimension(1, 8)
    program = hipwright.parse_onnx_buffer(graphs.STEERED, default_dyn_dim_value=rows)
    program.compile(hipwright.get_target("cpu"))
    program.warm_up([{"axes": np.array([1])}])
    x = np.ones((5, 3), np.float32)
    assert program.run({"x": x, "axes": np.array([1])})[0].tolist() == [3] * 5
    with pytest.raises(ValueError, match="need a compile"):
        program.run({"x": x, "axes": np.array([0])})
    program.warm_up([{"axes": np.array([0])}])
    assert program.run({"x": x, "axes": np.array([0])})[0].tolist() == [5] * 3


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_programs_are_run_compiled_and_dropped_after_a_fork(
    example: Path, images: np.ndarray, expected: np.ndarray
) -> None:
    def compiled(target: str) -> hipwright.program:
        program = hipwright.parse_onnx(example)
        program.compile(hipwright.get_target(target))
        program.run({"image": images[:1]})
        return program

    def in_child() -> None:
        programs.append(compiled("cpu"))
        while programs:
            assert_allclose(programs.pop().run({"image": images[:1]})[0], expected[:1], rtol=1e-4)

    programs = [compiled("cpu"), compiled("ref")]
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_a_thousand_cycles_give_back_memory_threads_and_files() -> None:
    def held() -> tuple[int, ...]:
        return tuple(len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd"))

    def cycles(count: int) -> int:
        for _ in range(count):
            hipwright.InferenceSession(graphs.DOUBLE, providers=[CPU]).run(None, {"x": x})
        return resident_bytes()

    x = np.ones(1 << 14, np.float32)
    before, (threads, files) = cycles(100), held()
    assert cycles(1000) - before < 2 << 20
    # The last cycle's compiling thread may still be ending.
    assert held() <= (threads + 1, files) and held()[1] == files


def test_a_large_file_is_kept_open_and_not_in_memory(tmp_path: Path) -> None:
    model = onnx.load_from_string(graphs.LOOKUP)
    table = np.arange(16 << 20, dtype=np.float32)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, path := tmp_path / "large.onnx")
    before = resident_bytes()
    program = hipwright.parse_onnx(path)
    program.compile(hipwright.get_target("cpu"))
    assert resident_bytes() - before < 1.5 * table.nbytes

    path.unlink()
    hipwright.save(program, saved := tmp_path / "large.mxr")
    loaded = hipwright.load(saved)
    assert hipwright.load_buffer(hipwright.save_buffer(loaded)).run({"i": [7]})[0].tolist() == [7]
    saved.write_bytes(b"")
    assert loaded.run({"i": [9]})[0].tolist() == [9]
    with pytest.raises(OSError, match="has changed"):
        hipwright.save_buffer(loaded)

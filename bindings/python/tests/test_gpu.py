"""Device buffers and streams on NVIDIA's driver. `scripts/test` runs these on the emulator.

The emulator runs queued work as late as it may, so a missing wait gives a wrong result.
"""

import ctypes
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import graphs
import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import hipwright as migraphx

pytestmark = pytest.mark.gpu
emulated = pytest.mark.skipif(
    "HIPWRIGHT_EMULATOR_ARCH" not in os.environ, reason="needs the emulator"
)

X = np.arange(64, dtype=np.float32)
ZEROS = np.zeros_like(X)


class Stream:
    """A stream of the caller's, made with the driver itself."""

    def __init__(self) -> None:
        migraphx.gpu_sync()
        self.driver = ctypes.CDLL(os.environ.get("HIPWRIGHT_CUDA_LIBRARY", "libcuda.so.1"))
        handle = ctypes.c_void_p()
        assert self.driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
        self.handle = handle.value or 0

    def call(self, name: str, *arguments: int) -> None:
        assert getattr(self.driver, name)(*map(ctypes.c_uint64, (*arguments, self.handle))) == 0

    def copy(self, to: Any, source: Any) -> None:  # noqa: ANN401
        self.call("cuMemcpyDtoDAsync_v2", to.data_ptr(), source.data_ptr(), X.nbytes)

    def wait(self) -> None:
        self.call("cuStreamSynchronize")


class Foreign:
    """Another library's array, which has nothing but DLPack."""

    def __init__(self, array: migraphx.DeviceArray) -> None:
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture
def stream() -> Stream:
    return Stream()


def on_gpu(model: bytes, **options: Any) -> migraphx.program:  # noqa: ANN401
    program = migraphx.parse_onnx_buffer(model, **options)
    program.compile(migraphx.get_target("gpu"), offload_copy=False)
    return program


def test_migraphx_s_script_for_device_buffers() -> None:
    program = on_gpu(graphs.DOUBLE, default_dim_value=64)
    shapes = program.get_parameter_shapes()
    assert list(shapes) == ["x", "main:#output_0"]
    params = {name: migraphx.to_gpu(migraphx.generate_argument(s)) for name, s in shapes.items()}
    (y,) = program.run(params)
    assert y.data_ptr() == params["main:#output_0"].data_ptr()
    assert_array_equal(migraphx.from_gpu(y), 2 * migraphx.from_gpu(params["x"]))
    with pytest.raises(ValueError, match="`x`.*host buffer"):
        program.run({"x": X})
    with pytest.raises(ValueError, match="output 0 is.*its buffer"):
        program.run({**params, "main:#output_0": migraphx.to_gpu(X[:8])})


def test_a_run_is_a_part_of_the_caller_s_stream(stream: Stream) -> None:
    program, shape = on_gpu(graphs.DOUBLE), migraphx.shape(lens=[64])
    source, x, y, copied = map(migraphx.to_gpu, (X, ZEROS, ZEROS, ZEROS))
    buffers = {"x": x, "main:#output_0": y}
    params = {
        name: migraphx.argument_from_pointer(shape, it.data_ptr()) for name, it in buffers.items()
    }
    stream.copy(x, source)
    program.run_async(params, stream.handle, "ihipStream_t")
    stream.copy(copied, y)
    stream.wait()
    assert_array_equal(migraphx.from_gpu(copied), 2 * X)


def test_streams_share_a_program_and_gpu_sync_reports_a_bad_index(stream: Stream) -> None:
    program, other = on_gpu(graphs.LOOKUP), Stream()
    (first,) = program.run_async({"i": migraphx.to_gpu(np.array([2, 0]))}, stream.handle, "")
    (second,) = program.run_async({"i": migraphx.to_gpu(np.array([1]))}, other.handle, "")
    assert (first.tolist(), second.tolist()) == ([7, 5], [6])
    program.run_async({"i": migraphx.to_gpu(np.array([3]))}, stream.handle, "")
    with pytest.raises(ValueError, match="out of range"):
        migraphx.gpu_sync()


def test_dlpack_goes_both_ways_in_stream_order(stream: Stream) -> None:
    session = migraphx.InferenceSession(graphs.DOUBLE)
    source, x, copied = map(migraphx.DeviceArray, (X, ZEROS, ZEROS))
    x.__dlpack__(stream=stream.handle)
    stream.copy(x, source)
    (y,) = session.run(None, {"x": Foreign(x)})
    assert migraphx.DeviceArray(Foreign(y)).data_ptr() == y.data_ptr()

    # The next run reuses the result's memory, while the consumer's copy is still queued.
    y.__dlpack__(stream=stream.handle)
    stream.copy(copied, y)
    del y
    assert_array_equal(session.run(None, {"x": ZEROS})[0], ZEROS, strict=True)
    stream.wait()
    assert_array_equal(copied, 2 * X)


def test_dlpack_with_and_without_versions() -> None:
    x: Any = migraphx.DeviceArray(X)
    assert '"dltensor"' in repr(x.__dlpack__())
    assert '"dltensor_versioned"' in repr(x.__dlpack__(max_version=(1, 0)))
    old: Any = Foreign(x)
    old.__dlpack__ = lambda stream: x.__dlpack__(stream=stream)
    assert migraphx.DeviceArray(old).data_ptr() == x.data_ptr()
    assert_array_equal(np.from_dlpack(x, device="cpu"), X)
    small = migraphx.DeviceArray(X.astype(ml_dtypes.float8_e5m2))
    assert migraphx.DeviceArray(Foreign(small)).dtype == small.dtype


def test_dlpack_copies_when_asked() -> None:
    original = migraphx.DeviceArray(X)
    copying = Foreign(original)
    copying.__dlpack__ = functools.partial(original.__dlpack__, copy=True)
    copy = migraphx.DeviceArray(copying)
    original.assign(ZEROS)
    assert_array_equal(copy, X)


def test_bound_buffers_may_be_updated_in_place_or_unaligned() -> None:
    session, state = migraphx.InferenceSession(graphs.DOUBLE), migraphx.DeviceArray(X)
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, [63], state.data_ptr() + 4)
    binding.bind_output("y", "cuda", 0, np.float32, [63], state.data_ptr() + 4)
    for _ in range(3):
        session.run_with_iobinding(binding)
    assert_array_equal(state, 8 * X)
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].device_name() == "cuda"
    assert_array_equal(binding.copy_outputs_to_cpu()[0], 2 * X)


def test_cycles_give_back_device_memory_and_a_cap_holds() -> None:
    before = migraphx.device_memory()
    for _ in range(1000):
        migraphx.InferenceSession(graphs.LOOKUP).run(None, {"i": np.array([1])})
    assert migraphx.device_memory() == before

    def capped(limit: int) -> migraphx.InferenceSession:
        providers = [("MIGraphXExecutionProvider", {"migraphx_mem_limit": limit})]
        return migraphx.InferenceSession(graphs.DOUBLE, providers=providers)

    session = capped(before + (1 << 20))
    with pytest.raises(MemoryError, match="pass the cap"):
        session.run(None, {"x": np.zeros(1 << 18, np.float32)})
    assert_array_equal(session.run(None, {"x": X})[0], 2 * X)
    capped(2**62)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_after_a_fork_the_gpu_is_refused_and_the_cpu_works() -> None:
    def in_child() -> None:
        with pytest.raises(migraphx.HipwrightError, match="after a fork"):
            sessions.pop().run(None, {"x": X})
        assert_array_equal(migraphx.InferenceSession(graphs.DOUBLE).run(None, {"x": X})[0], 2 * X)

    sessions = [migraphx.InferenceSession(graphs.DOUBLE)]
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0


@emulated
def test_a_long_wait_sleeps_and_ends_at_the_deadline(monkeypatch: pytest.MonkeyPatch) -> None:
    session = migraphx.InferenceSession(graphs.DOUBLE)
    session.run(None, {"x": X})
    monkeypatch.setenv("HIPWRIGHT_EMULATOR_BUSY_MS", "1000")
    with pytest.raises(TimeoutError):
        session.run(None, {"x": ZEROS}, migraphx.RunOptions(timeout=0.05))
    began, worked = time.monotonic(), time.thread_time()
    assert_array_equal(session.run(None, {"x": X})[0], 2 * X)
    assert time.thread_time() - worked < (time.monotonic() - began) / 10


@emulated
def test_ctrl_c_stops_a_compile(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    # Each length has a kernel of its own, so the compile lasts long past the first.
    lengths = range(1, 2001)
    inputs, outputs = (", ".join(f"float[{n}] {name}{n}" for n in lengths) for name in "xy")
    nodes = "\n".join(f"y{n} = Relu(x{n})" for n in lengths)
    text = f'<ir_version: 8, opset_import: ["": 18]> many ({inputs}) => ({outputs}) {{ {nodes} }}'

    def cached() -> int:
        return len(list(tmp_path.glob("kernels/*/*")))

    def interrupt() -> None:
        while not cached():
            time.sleep(0.01)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setenv("HIPWRIGHT_CACHE_DIR", str(tmp_path))
    program = migraphx.parse_onnx_buffer(onnx.parser.parse_model(text).SerializeToString())
    # A shell's background job starts with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        program.compile(migraphx.get_target("gpu"))
    # This waits until the compile has let go of the model.
    assert program._model.compiled is None
    assert cached() < len(lengths)
    program.compile(migraphx.get_target("cpu"))


def test_a_cache_folder_that_cannot_be_written_is_no_obstacle(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    monkeypatch.delenv("HIPWRIGHT_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", "/proc")
    assert_array_equal(migraphx.InferenceSession(graphs.DOUBLE).run(None, {"x": X})[0], 2 * X)


def test_kernels_compile_in_child_processes(example: Path, tmp_path: Path) -> None:
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("one core has no use for them")
    words = ["compile", str(example), "--gpu", "--log-level", "debug"]
    environment = os.environ | {"HIPWRIGHT_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "hipwright", *words]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "compiling in process" in done.stderr

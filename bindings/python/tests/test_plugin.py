"""The execution provider in stock ONNX Runtime, against ONNX Runtime's own."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import graphs
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hipwright

RELEASE = tuple(map(int, ort.__version__.split(".")[:2]))

# An operator of ONNX Runtime's that we lack, with a path around it.
SPLIT = graphs.model(
    """g (float[n, 2, 2] x) => (float[n, 2, 2] y) <float[2, 2] eye = {4, 0, 0, 4}> {
        a = Add(x, eye)
        b = com.microsoft.Inverse(a)
        c = Relu(a)
        y = MatMul(b, c)
    }""",
    '"" : 21, "com.microsoft" : 1',
)


@pytest.fixture(scope="module", autouse=True)
def plugin() -> Iterator[None]:
    ort.register_execution_provider_library("hipwright", hipwright.ort_plugin_path())
    yield
    ort.unregister_execution_provider_library("hipwright")


def session(
    model: Path | bytes, fallback: bool = False, on: str = "cpu", **options: str
) -> ort.InferenceSession:
    ours = [it for it in ort.get_ep_devices() if it.ep_name == "HipwrightExecutionProvider"]
    settings = ort.SessionOptions()
    settings.add_provider_for_devices(
        [it for it in ours if it.ep_metadata["target"] == on], options
    )
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(not fallback)))
    settings.log_severity_level = 1
    return ort.InferenceSession(model, settings, enable_fallback=False)


def data_sets(folder: Path) -> Iterator[tuple[list[np.ndarray], list[np.ndarray]]]:
    def read(data_set: Path, kind: str) -> list[np.ndarray]:
        paths = (
            data_set / f"{kind}_{at}.pb" for at in range(len(list(data_set.glob(f"{kind}_*"))))
        )
        return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]

    return (
        (read(it, "input"), read(it, "output")) for it in sorted(folder.glob("test_data_set_*"))
    )


def check_folder(folder: Path, **tolerance: Any) -> None:  # noqa: ANN401
    branches = any(it.op_type == "If" for it in onnx.load(folder / "model.onnx").graph.node)
    ours, checked = session(folder / "model.onnx", fallback=branches and RELEASE < (1, 27)), 0
    for inputs, outputs in data_sets(folder):
        feed = {it.name: value for it, value in zip(ours.get_inputs(), inputs, strict=True)}
        for found, expected in zip(ours.run(None, feed), outputs, strict=True):
            assert_allclose(found, expected, **tolerance, strict=True)
            checked += 1
    assert checked


@pytest.mark.parametrize("name", ["minilm", "silero_vad"])
def test_real_models_run_at_changing_sizes_without_fallback(name: str, models: Path) -> None:
    check_folder(models / name, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "nested_if_reads_outer_values",
        "external_data",
        "output_listed_twice",
        "pooling_at_the_edges",
    ],
)
def test_graphs_cross_whole(name: str, pytestconfig: pytest.Config) -> None:
    check_folder(pytestconfig.rootpath / "tests/cases" / name, rtol=1e-3, atol=1e-5)


def test_a_model_is_split_around_an_operator_that_we_lack(capfd: pytest.CaptureFixture) -> None:
    ours = session(SPLIT, fallback=True)
    log = capfd.readouterr().err
    assert 'leaving 1 "Inverse"' in log and "2 nodes run on" in log and "1 nodes run on" in log
    for count in 3, 1, 0, 70:
        x = np.random.default_rng(0).uniform(-1, 1, (count, 2, 2)).astype(np.float32)
        expected = np.linalg.inv(a := x + 4 * np.eye(2)) @ np.maximum(a, 0)
        assert_allclose(ours.run(None, {"x": x})[0], expected, atol=1e-5)
    with pytest.raises(Exception, match="fallback"):
        session(SPLIT)


def test_a_loop_amid_other_nodes() -> None:
    feed = {"count": np.array(3), "x": np.ones(1, np.float32)}
    model = onnx.load_from_string(graphs.COUNTING)
    model.graph.node[0].output[0] = "looped"
    model.graph.node.append(onnx.helper.make_node("Exp", ["looped"], ["y"]))
    (y,) = session(model.SerializeToString(), fallback=RELEASE < (1, 24)).run(None, feed)
    assert_allclose(y, np.exp(np.cos(np.cos(np.cos(1)))), rtol=1e-5)


def test_options_take_effect(example: Path, images: np.ndarray, expected: np.ndarray) -> None:
    narrow = session(example, fp16="1", threads="1", warm_up="batch=1:3")
    (found,) = narrow.run(None, {"image": images})
    assert_allclose(found, expected, rtol=1e-2)
    assert not np.allclose(found, expected, rtol=1e-5)
    with pytest.raises(Exception, match="outside its range"):
        narrow.run(None, {"image": images.repeat(2, 0)})
    for wrong in {"fp15": "1"}, {"fp16": "maybe"}:
        with pytest.raises(Exception, match="fp1"):
            session(example, False, "cpu", **wrong)


def test_a_failed_run_is_an_error_and_the_session_goes_on() -> None:
    if RELEASE >= (1, 24):
        with pytest.raises(Exception, match="deadline"):
            endless = {"count": np.array(2**62), "x": np.ones(1, np.float32)}
            session(graphs.COUNTING, timeout_ms="20").run(None, endless)
    lookup = session(graphs.LOOKUP)
    with pytest.raises(Exception, match="out of range"):
        lookup.run(None, {"i": np.array([3])})
    assert lookup.run(None, {"i": np.array([2])})[0].tolist() == [7]


TARGETS = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("target", TARGETS)
def test_one_buffer_may_be_bound_to_an_input_and_an_output(target: str) -> None:
    graph = """g (float[64, 64] x) => (float[64, 64] turned, float[4096] flat)
        <int64[1] all = {4096}> { turned = Transpose(x)  flat = Reshape(x, all) }"""
    ours = session(graphs.model(graph), on=target)
    before = np.arange(4096, dtype=np.float32).reshape(64, 64)
    x, flat, binding = before.copy(), np.zeros(4096, np.float32), ours.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("turned", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("flat", "cpu", 0, np.float32, flat.shape, flat.ctypes.data)
    ours.run_with_iobinding(binding)
    assert_array_equal(x, before.T)
    assert_array_equal(flat, before.ravel())


@pytest.mark.parametrize("target", TARGETS)
def test_a_result_is_placed_only_once_its_shape_is_known(target: str) -> None:
    ours, x = session(graphs.STEERED, on=target), np.arange(15, dtype=np.float32).reshape(5, 3)
    for axis in 0, 1, 0:
        assert_array_equal(ours.run(None, {"x": x, "axes": np.array([axis])})[0], x.sum(axis))


@pytest.mark.gpu
def test_the_gpu_is_offered_and_takes_a_cache_folder(tmp_path: Path) -> None:
    ours = session(graphs.DOUBLE, on="gpu", tuning="off", cache_dir=str(tmp_path))
    assert_array_equal(ours.run(None, {"x": np.ones(5, np.float32)})[0], [2] * 5)
    assert os.listdir(tmp_path / "kernels")

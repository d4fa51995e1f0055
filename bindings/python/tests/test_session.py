"""ONNX Runtime's interface, against ONNX Runtime."""

import pickle
import re
import subprocess
import sys
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import graphs
import numpy as np
import onnx
import onnx.backend.test
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hipwright
from hipwright.backend import HipwrightBackend, prepare


def test_it_describes_a_model_as_onnx_runtime_does(example: Path) -> None:
    def describe(session: hipwright.InferenceSession) -> object:
        arguments = session.get_inputs() + session.get_outputs()
        return [(a.name, a.type, a.shape) for a in arguments], session.get_modelmeta().graph_name

    ours = hipwright.InferenceSession(example.read_bytes())
    assert describe(ours) == describe(onnxruntime.InferenceSession(example))


def test_any_strides_go_in(example: Path, images: np.ndarray, expected: np.ndarray) -> None:
    session = hipwright.InferenceSession(example)
    backwards = np.asfortranarray(images)[::-1]
    (found,) = session.run(["probabilities"], {"image": backwards})
    assert_allclose(found, expected[::-1], rtol=1e-4)


def test_lists_take_the_model_s_type_and_unnamed_sizes_are_none() -> None:
    model = graphs.model("g (float[?] x) => (float[?] y) { y = Neg(x) }")
    for runtime in hipwright, onnxruntime:
        session = runtime.InferenceSession(model)
        assert session.get_inputs()[0].shape == [None]
        assert session.run(None, {"x": [1, 2.5]})[0].tolist() == [-1, -2.5]


def test_a_session_pickles(example: Path, images: np.ndarray, expected: np.ndarray) -> None:
    session = pickle.loads(pickle.dumps(hipwright.InferenceSession(example)))
    assert_allclose(session.run(None, {"image": images})[0], expected, rtol=1e-4)


def test_threads_share_a_session_and_keep_their_results(
    example: Path, images: np.ndarray, expected: np.ndarray
) -> None:
    session = hipwright.InferenceSession(example, hipwright.SessionOptions(intra_op_num_threads=2))
    rows = [[run % 3] * (1 + run % 2) for run in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda row: session.run(None, {"image": images[row]})[0], rows))
    assert_allclose(np.concatenate(results), expected[np.concatenate(rows)], rtol=1e-4)


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
@pytest.mark.parametrize("name", ["bool", "int8", "uint64", "float16", "bfloat16", "double"])
def test_types_and_shapes_survive(name: str, shape: tuple[int, ...]) -> None:
    ty = f"{name}{list(shape) if shape else ''}"
    text = f'<ir_version: 8, opset_import: ["" : 17]> g ({ty} x) => ({ty} y) {{ y = Identity(x) }}'
    dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(name.upper()))
    x = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    (y,) = prepare(onnx.parser.parse_model(text)).run([x])
    assert_array_equal(y, x, strict=True)
    assert y.flags.writeable


def test_large_results_are_the_caller_s_own_to_keep_and_to_write() -> None:
    text = """g (float[n] x) => (float[n] y, float[n] twin, float[n] same, float[9000] fixed) {
        y = Neg(x)
        twin = Identity(y)
        same = Identity(x)
        length = Constant<value_ints = [9000]>()
        fixed = ConstantOfShape(length)
    }"""
    session, kept = hipwright.InferenceSession(graphs.model(text)), []
    for run, length in enumerate([9000] * 9 + [9001, 9002, 6000, 30000, 9000] * 3):
        x = np.arange(run, run + length, dtype=np.float32)
        results = session.run(None, {"x": x})
        for found, wanted in zip(results, [-x, -x, x, np.zeros(9000, np.float32)], strict=True):
            assert_array_equal(found, wanted, strict=True)
            found[:] = run + 1
        assert x[0] == run
        if run % 3 == 0:
            kept += [(found[5:], run + 1) for found in results]
    del session
    assert all((view == value).all() for view, value in kept)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the making of ONNX's cases
def test_onnx_s_own_runner_drives_the_backend() -> None:
    names = "|".join(
        ["relu", "sequence_insert_at_back", "identity_opt", "reduce_sum_keepdims_random"]
    )
    runner = onnx.backend.test.BackendTest(HipwrightBackend).include(f"^test_({names})_cpu$")
    result = runner.test_suite.run(unittest.TestResult())
    assert result.wasSuccessful(), result.errors + result.failures
    assert result.testsRun - len(result.skipped) == 4


def test_mistakes_are_named(example: Path, images: np.ndarray) -> None:
    session = hipwright.InferenceSession(example)
    for wrong in images[0], images.astype(np.float64), images.astype(">f4"), np.array(["a"]):
        with pytest.raises(ValueError, match="`image`"):
            session.run(None, {"image": wrong})
    with pytest.raises(ValueError, match="image"):
        session.run(None, {})
    with pytest.raises(ValueError, match="no output.*logits"):
        session.run(["logits"], {"image": images})
    with pytest.raises(OSError, match="absent.onnx"):
        hipwright.InferenceSession("absent.onnx")
    with pytest.raises(hipwright.HipwrightError, match="not an ONNX model"):
        hipwright.InferenceSession(b"<html>")


def test_providers_are_tried_in_order(example: Path) -> None:
    providers = ["CoreMLExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"]
    available = [name for name in providers if name in hipwright.get_available_providers()]
    assert hipwright.InferenceSession(example, providers=providers).get_providers() == available[:1]


def test_the_command_line_is_installed(example: Path) -> None:
    command = Path(sys.executable).with_name("hipwright")
    assert b"[2, 10]" in subprocess.check_output([command, "run", example, "--batch", "2"])
    assert subprocess.run([command, "run", "absent.onnx"], capture_output=True).returncode == 1


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/onnxruntime.md", "docs/serving.md"]
)
def test_the_documented_examples_run(page: str, pytestconfig: pytest.Config) -> None:
    root = pytestconfig.rootpath
    examples = re.findall(r"```python\n(.*?)```", (root / page).read_text(), re.DOTALL)
    assert examples
    for code in examples:
        subprocess.run([sys.executable, "-c", code], cwd=root, check=True)


def test_an_initializer_that_is_an_input_is_its_default() -> None:
    model = graphs.model(
        "g (float[n] x, float[1] w) => (float[n] y) <float[1] w = {2}> { y = Mul(x, w) }"
    )
    x, w = np.ones(2, np.float32), np.array([5], np.float32)
    for session in hipwright.InferenceSession(model), onnxruntime.InferenceSession(model):
        (default,) = session.get_overridable_initializers()
        assert (default.name, default.type, default.shape) == ("w", "tensor(float)", [1])
        for feed, y in ({"x": x}, 2), ({"x": x, "w": w}, 5), ({"x": x}, 2):
            assert session.run(None, feed)[0].tolist() == [y, y]


def test_a_newcomer_s_mistakes_are_explained(
    example: Path, images: np.ndarray, caplog: pytest.LogCaptureFixture
) -> None:
    with pytest.raises(TypeError, match="SerializeToString"):
        hipwright.InferenceSession(onnx.load(example))
    session = hipwright.InferenceSession(example, None, [("CPUExecutionProvider", {"fp_16": 1})])
    assert "`fp_16` has no effect" in caplog.text
    with pytest.raises(TypeError, match="dict with the keys .'image'"):
        session.run(None, images)  # type: ignore[arg-type]
    with pytest.raises(ValueError, match="astype"):
        session.run(None, {"image": images.astype(np.float64)})
    with pytest.raises(ValueError, match="batch axis"):
        session.run(None, {"image": images[0]})


def test_no_result_shares_the_memory_of_an_argument() -> None:
    graph = "g (float[n] x) => (float[n] same, float[n] y) { same = Identity(x)  y = Neg(x) }"
    session = hipwright.InferenceSession(graphs.model(graph), providers=["CPUExecutionProvider"])
    for skipped in 0, 1:
        x = np.ones(10_000, np.float32)[skipped:]
        same, y = session.run(None, {"x": x})
        x[:] = 5
        assert (same == 1).all() and (y == -1).all()

"""MIGraphX's interface."""

import pickle
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hipwright as migraphx


def test_the_usual_script_runs(example: Path) -> None:
    model = migraphx.parse_onnx(example, map_input_dims={"image": [2, 3, 64, 64]})
    model.compile(migraphx.get_target("ref"))
    shapes = model.get_parameter_shapes()
    assert str(shapes["image"]) == "float_type, {2, 3, 64, 64}, {12288, 4096, 64, 1}"
    (result,) = model.run({name: migraphx.generate_argument(s) for name, s in shapes.items()})
    assert [result.get_shape()] == model.get_output_shapes() == [migraphx.shape(lens=[2, 10])]
    assert sum(result.tolist()) == pytest.approx(2)


def test_sizes_can_be_fixed_bounded_or_left(example: Path, images: np.ndarray) -> None:
    some = migraphx.shape.dynamic_dimension(1, 8, {4})
    bounded = migraphx.parse_onnx(example, dim_params={"batch": some})
    assert bounded.get_parameter_shapes()["image"].dyn_dims()[0] == some
    assert bounded.get_output_shapes()[0].dynamic()
    fixed = migraphx.parse_onnx_buffer(example.read_bytes(), default_dim_value=5)
    assert fixed.get_output_shapes() == [migraphx.shape(lens=[5, 10])]

    left = migraphx.parse_onnx(example, skip_unknown_operators=True, max_loop_iterations=3)
    assert left.get_output_shapes() == [migraphx.shape(lens=[1, 10])]
    left.compile(migraphx.get_target("cpu"))
    assert left.run({"image": images})[0].shape == (3, 10)


def test_a_buffer_s_external_data_is_found(pytestconfig: pytest.Config) -> None:
    folder = pytestconfig.rootpath / "tests/cases/external_data"
    model = (folder / "model.onnx").read_bytes()
    found = migraphx.parse_onnx_buffer(model, external_data_path=folder)
    assert str(pickle.loads(pickle.dumps(found))) == str(migraphx.parse_onnx(folder / "model.onnx"))


@pytest.mark.parametrize("quantize", [migraphx.quantize_int8, migraphx.quantize_fp8])
def test_a_loaded_program_is_calibrated(
    quantize: Callable[..., None], example: Path, images: np.ndarray, expected: np.ndarray
) -> None:
    def result(calibration: np.ndarray) -> np.ndarray:
        model = migraphx.load_buffer(migraphx.save_buffer(migraphx.parse_onnx(example)))
        quantize(model, cpu := migraphx.get_target("cpu"), [{"image": calibration}])
        model.compile(cpu)
        return pickle.loads(pickle.dumps(model)).run({"image": images})[0]

    assert 1e-6 < abs(result(images) - expected).max() < abs(result(images / 100) - expected).max()


def test_precision_survives_saving_and_pickling(
    example: Path, images: np.ndarray, expected: np.ndarray, tmp_path: Path
) -> None:
    model = migraphx.parse_onnx(example)
    migraphx.quantize_bf16(model)
    assert not pickle.loads(pickle.dumps(model)).is_compiled()
    model.compile(migraphx.get_target("cpu"))
    (narrow,) = model.run({"image": migraphx.argument(images)})
    assert_allclose(narrow, expected, rtol=3e-2)
    assert not np.allclose(narrow, expected, rtol=1e-5)

    migraphx.save(model, tmp_path / "model.mxr")
    loaded = migraphx.load(tmp_path / "model.mxr")
    (tmp_path / "model.mxr").write_bytes(b"")
    for copy in (
        pickle.loads(pickle.dumps(loaded)),
        migraphx.load_buffer(migraphx.save_buffer(model)),
    ):
        assert_array_equal(copy.run({"image": images})[0], narrow)


def test_steps_out_of_order_are_refused(example: Path, images: np.ndarray) -> None:
    model = migraphx.parse_onnx(example)
    with pytest.raises(RuntimeError, match="not compiled"):
        model.run({"image": images})
    model.compile(migraphx.get_target("cpu"))
    with pytest.raises(RuntimeError, match="quantise it first"):
        migraphx.quantize_fp16(model)

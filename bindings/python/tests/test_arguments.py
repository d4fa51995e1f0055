"""MIGraphX's shapes and arguments."""

import pickle
from pathlib import Path

import graphs
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hipwright as migraphx


@pytest.mark.parametrize(
    ("layout", "strides", "size", "qualities"),
    [
        ({}, [3, 1], 24, {"packed", "standard"}),
        ({"permutation": [1, 0]}, [1, 2], 24, {"packed", "transposed"}),
        ({"strides": [0, 1]}, [0, 1], 12, {"broadcasted"}),
        ({"strides": [0, 0]}, [0, 0], 4, {"broadcasted", "scalar"}),
        ({"strides": [8, 2]}, [8, 2], 52, set()),
    ],
)
def test_layouts(layout: dict, strides: list[int], size: int, qualities: set[str]) -> None:
    shape = migraphx.shape(type="float_type", lens=[2, 3], **layout)
    assert (shape.strides(), shape.bytes(), shape.elements()) == (strides, size, 6)
    names = "packed", "standard", "transposed", "broadcasted", "scalar", "dynamic"
    assert {name for name in names if getattr(shape, name)()} == qualities
    assert migraphx.generate_argument(shape).get_shape() == shape


def test_types_have_migraphx_s_numbers_and_names() -> None:
    half = migraphx.shape(type="half")
    assert (half.type(), half.type_string(), half.type_size()) == (1, "half_type", 2)
    assert migraphx.shape(type=migraphx.shape.type_t.int64_type) == migraphx.shape("int64_t")


def test_an_argument_views_its_buffer() -> None:
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    argument = migraphx.argument(array.T)
    assert argument.data_ptr() == array.ctypes.data
    assert argument.tolist() == [0, 3, 1, 4, 2, 5]
    pointer = migraphx.argument_from_pointer(argument.get_shape(), argument.data_ptr())
    array[0, 1] = 9
    assert_array_equal(pointer, array.T)


def test_an_argument_is_saved_and_loaded(tmp_path: Path) -> None:
    argument = migraphx.create_argument(migraphx.shape("bf16", [2, 2]), [1, 2, 3, 4])
    migraphx.argument.save(argument, tmp_path / "argument")
    assert_array_equal(migraphx.argument.load(tmp_path / "argument"), argument, strict=True)


def test_narrow_types_go_in_as_they_are_or_as_f32() -> None:
    graph = "g (float8e4m3fn[2] x) => (float8e5m2[2] y) { y = Cast <to = 19> (x) }"
    model = migraphx.parse_onnx_buffer(graphs.model(graph))
    model.compile(migraphx.get_target("cpu"))
    (y,) = model.run({"x": np.array([1.5, -4], ml_dtypes.float8_e4m3fn)})
    assert (y.get_shape().type_string(), y.tolist()) == ("fp8e5m2_type", [1.5, -4])
    with pytest.raises(ValueError, match="`x`"):
        model.run({"x": np.array([1.5, -4], ml_dtypes.float8_e5m2)})

    migraphx.autocast_fp8(model)
    model = pickle.loads(pickle.dumps(model))
    assert model.get_parameter_shapes()["x"] == migraphx.shape(lens=[2])
    (y,) = model.run({"x": np.array([1.5, -4], np.float32)})
    assert_array_equal(y, np.array([1.5, -4], np.float32), strict=True)

"""Building and walking a program, against NumPy."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hipwright as migraphx
from hipwright import op

X = np.random.default_rng(0).uniform(0.5, 2, (1, 2, 4, 4)).astype(np.float32)


def windows(x: np.ndarray) -> np.ndarray:
    return x.reshape(1, 2, 2, 2, 2, 2)


@pytest.mark.parametrize(
    ("operator", "others", "expected"),
    [
        (op("rsqrt"), [], lambda x: x**-0.5),
        (op("sqdiff"), [X / 2], lambda x: (x / 2) ** 2),
        (op("dot"), [X], lambda x: x @ x),
        (op("transpose", permutation=[0, 2, 3, 1]), [], lambda x: x.transpose(0, 2, 3, 1)),
        (op("reshape", dims=[0, -1]), [], lambda x: x.reshape(1, -1)),
        (op("slice", axes=[2], starts=[1], ends=[3]), [], lambda x: x[:, :, 1:3]),
        (op("reduce_mean", axes=[1, 3]), [], lambda x: x.mean((1, 3), keepdims=True)),
        (op("softmax"), [], lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
        (op("argmax", axis=3), [], lambda x: x.argmax(3, keepdims=True)),
        (op("concat", axis=1), [X], lambda x: np.concatenate([x, x], 1)),
        (op("gather", axis=1), [np.array([1, 1, 0])], lambda x: x[:, [1, 1, 0]]),
        (op("convert", target_type=int(migraphx.shape.type_t.int32_type)), [], np.trunc),
        (op("pad", pads=[0, 0, 0, 1] * 2), [], lambda x: np.pad(x, [(0, 0)] * 3 + [(1, 1)])),
        (op("multibroadcast", out_lens=[3, 2, 4, 4]), [], lambda x: x.repeat(3, 0)),
        (
            op("broadcast", axis=1, out_lens=[2, 1, 2, 4, 4, 3]),
            [],
            lambda x: np.broadcast_to(x[None, ..., None], (2, 1, 2, 4, 4, 3)),
        ),
        (
            op("pooling", mode=op.pooling_mode.max, lengths=[2, 2], stride=[2, 2]),
            [],
            lambda x: windows(x).max((3, 5)),
        ),
        (
            op("convolution", stride=[2, 2]),
            [np.ones((1, 2, 2, 2), np.float32)],
            lambda x: windows(x).sum((1, 3, 5))[None],
        ),
    ],
    ids=lambda value: value.name() if isinstance(value, op) else "",
)
def test_operators(operator: op, others: list[np.ndarray], expected: Callable[..., Any]) -> None:
    program = migraphx.program()
    main = program.get_main_module()
    x = main.add_parameter("x", migraphx.argument(X).get_shape())
    y = main.add_instruction(operator, [x, *map(main.add_literal, others)])
    assert y.shape().lens() == list(expected(X).shape)
    program.compile(migraphx.get_target("cpu"))
    assert_allclose(program.run({"x": X})[0], expected(X), rtol=1e-5)


def test_a_built_program_is_changed_until_it_is_compiled() -> None:
    program = migraphx.program()
    main = program.get_main_module()
    x = main.add_parameter("x", migraphx.shape(dyn_dims=[migraphx.shape.dynamic_dimension(1, 4)]))
    doubled = main.add_instruction(op("add"), [x, x])
    main.add_return([doubled])
    assert len(program.get_output_shapes()) == 1
    main.replace_return([main.add_instruction(op("neg"), [doubled]), x])
    assert [it.name() for it in main] == ["@param", "add", "neg", "@return"]
    assert [it.name() for it in doubled.outputs()] == ["neg"]
    with pytest.raises(NotImplementedError, match="'lrn'.*ONNX"):
        main.add_instruction(op("lrn"), [x])

    program.compile(migraphx.get_target("ref"))
    results = pickle.loads(pickle.dumps(program)).run({"x": np.ones(2, np.float32)})
    assert [result.tolist() for result in results] == [[-2, -2], [1, 1]]
    with pytest.raises(RuntimeError, match="cannot be changed"):
        main.add_instruction(op("neg"), [x])


def test_an_imported_program_can_be_walked(example: Path) -> None:
    main = migraphx.parse_onnx(example).get_main_module()
    first = next(it for it in main if it.name() == "convolution")
    image, weights = first.inputs()
    assert (image.op().values(), image.outputs()) == ({"parameter": "image"}, [first])
    assert weights.get_literal().get_shape() == weights.shape()
    assert list(main)[-1].inputs()[0].shape().lens() == [1, 10]

"""MIGraphX's operators, each written as ONNX nodes."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from ._types import ONNX_TYPES, from_migraphx


class Writer(Protocol):
    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:  # noqa: ANN401
        """Adds a node and names its output. An input is a name, or else a constant."""


class pooling_mode(enum.IntEnum):
    average = 0
    max = 1


class op:
    """One of MIGraphX's operators, with its attributes."""

    pooling_mode = pooling_mode

    def __init__(self, name: str, **attributes: Any) -> None:  # noqa: ANN401
        self._name, self._attributes = name, attributes

    def name(self) -> str:
        return self._name

    def values(self) -> dict[str, Any]:
        return dict(self._attributes)

    def __repr__(self) -> str:
        attributes = ",".join(f"{key}={value}" for key, value in self._attributes.items())
        return f"{self._name}[{attributes}]" if attributes else self._name


def lower(operator: op, write: Writer, inputs: Sequence[str]) -> str:
    """Writes an operator's nodes, and names its result."""
    if (lowering := _LOWERINGS.get(operator.name())) is None:
        raise NotImplementedError(
            f"{operator.name()!r} cannot be added from Python: export the graph to ONNX, "
            f"or use only {', '.join(sorted(_LOWERINGS))}"
        )
    try:
        return lowering(write, *inputs, **operator.values())
    except TypeError as error:
        raise ValueError(f"{operator} does not suit {len(inputs)} inputs: {error}") from None


def _integers(values: Sequence[int]) -> np.ndarray:
    return np.array(values, np.int64)


def _padding(padding: Sequence[int], stride: Sequence[int]) -> list[int]:
    """MIGraphX takes one amount for both ends of an axis, or all starts and then all ends."""
    return list(padding) * (2 if len(padding) == len(stride) else 1)


def _convolution(
    w: Writer,
    x: str,
    weights: str,
    padding: Sequence[int] = (0, 0),
    stride: Sequence[int] = (1, 1),
    dilation: Sequence[int] = (1, 1),
    group: int = 1,
) -> str:
    pads = _padding(padding, stride)
    return w("Conv", x, weights, pads=pads, strides=stride, dilations=dilation, group=group)


def _pooling(
    w: Writer,
    x: str,
    mode: int = pooling_mode.average,
    padding: Sequence[int] = (0, 0),
    stride: Sequence[int] = (1, 1),
    lengths: Sequence[int] = (1, 1),
    ceil_mode: bool = False,
) -> str:
    name = {pooling_mode.average: "AveragePool", pooling_mode.max: "MaxPool"}[pooling_mode(mode)]
    pads = _padding(padding, stride)
    return w(name, x, kernel_shape=lengths, strides=stride, pads=pads, ceil_mode=ceil_mode)


def _broadcast(w: Writer, x: str, out_lens: Sequence[int], axis: int = 0) -> str:
    """The input's axes start at `axis`. With all axes reversed, broadcasting lines them up."""
    reversed_x = (
        w("Unsqueeze", w("Transpose", x), _integers(range(-axis, 0))) if axis else w("Transpose", x)
    )
    return w("Transpose", w("Expand", reversed_x, _integers(out_lens[::-1])))


def _convert(w: Writer, x: str, target_type: int | str) -> str:
    codes = {dtype: code for code, dtype in ONNX_TYPES.items()}
    return w("Cast", x, to=codes.get(from_migraphx(target_type), 0))


def _pad(w: Writer, x: str, pads: Sequence[int], value: float = 0.0) -> str:
    return w("Pad", x, _integers(pads), w("CastLike", np.array(value), x))


def _plain(name: str) -> Callable[..., str]:
    return lambda w, *inputs: w(name, *inputs)


def _along_axis(name: str, default: int) -> Callable[..., str]:
    return lambda w, *inputs, axis=default: w(name, *inputs, axis=axis)


def _along_axes(name: str) -> Callable[..., str]:
    return lambda w, x, axes=(): w(name, x, _integers(axes)) if len(axes) else w(name, x)


_SAME_NAME = (
    *("abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atanh", "ceil", "clip", "cos"),
    *("cosh", "div", "equal", "erf", "exp", "floor", "greater", "identity", "less", "log", "max"),
    *("min", "mul", "neg", "not", "pow", "relu", "sigmoid", "sign", "sin", "sinh", "sqrt", "sub"),
    *("tan", "tanh", "where"),
)
_OTHER_NAME = {
    **{"contiguous": "Identity", "dot": "MatMul", "isinf": "IsInf", "isnan": "IsNaN"},
    **{"logical_and": "And", "logical_or": "Or", "logical_xor": "Xor", "nearbyint": "Round"},
    **{"prelu": "PRelu", "recip": "Reciprocal"},
}
_REDUCTIONS = ("max", "mean", "min", "prod", "sum")

_LOWERINGS: dict[str, Callable[..., str]] = {
    **{name: _plain(name.title()) for name in _SAME_NAME},
    **{name: _plain(onnx) for name, onnx in _OTHER_NAME.items()},
    **{f"reduce_{kind}": _along_axes(f"Reduce{kind.title()}") for kind in _REDUCTIONS},
    "argmax": _along_axis("ArgMax", 0),
    "argmin": _along_axis("ArgMin", 0),
    "broadcast": _broadcast,
    "concat": _along_axis("Concat", 0),
    "convert": _convert,
    "convolution": _convolution,
    "elu": lambda w, x, alpha=1.0: w("Elu", x, alpha=float(alpha)),
    "flatten": _along_axis("Flatten", 1),
    "fmod": lambda w, x, y: w("Mod", x, y, fmod=1),
    "gather": _along_axis("Gather", 0),
    "leaky_relu": lambda w, x, alpha=0.01: w("LeakyRelu", x, alpha=float(alpha)),
    "logsoftmax": _along_axis("LogSoftmax", 1),
    "multibroadcast": lambda w, x, out_lens: w("Expand", x, _integers(out_lens)),
    "pad": _pad,
    "pooling": _pooling,
    "reshape": lambda w, x, dims: w("Reshape", x, _integers(dims)),
    "rsqrt": lambda w, x: w("Reciprocal", w("Sqrt", x)),
    "slice": lambda w, x, axes, starts, ends: w("Slice", x, *map(_integers, (starts, ends, axes))),
    "softmax": _along_axis("Softmax", 1),
    "sqdiff": lambda w, x, y: w("Mul", *[w("Sub", x, y)] * 2),
    "squeeze": _along_axes("Squeeze"),
    "transpose": lambda w, x, permutation: w("Transpose", x, perm=permutation),
    "unsqueeze": _along_axes("Unsqueeze"),
}

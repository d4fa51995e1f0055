"""MIGraphX's `shape` and `argument`. Shapes here are always dense and row-major."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._types import MIGRAPHX_NAMES, from_migraphx


class shape:
    """An element type and lengths. A symbolic length is a name, and counts as 1 in `lens`."""

    @dataclass(frozen=True)
    class dynamic_dimension:
        min: int
        max: int
        optimals: Sequence[int] | set[int] = ()

    def __init__(self, type: str = "float", lens: Sequence[int | str] = (1,)) -> None:
        self.dtype = from_migraphx(type)
        self.dims = list(lens)

    def type_string(self) -> str:
        return f"{MIGRAPHX_NAMES[self.dtype]}_type"

    type = type_string

    def type_size(self) -> int:
        return self.dtype.itemsize

    def lens(self) -> list[int]:
        return [1 if isinstance(dim, str) else dim for dim in self.dims]

    def strides(self) -> list[int]:
        return [math.prod(self.lens()[axis + 1 :]) for axis in range(self.ndim())]

    def ndim(self) -> int:
        return len(self.dims)

    def elements(self) -> int:
        return math.prod(self.lens())

    def bytes(self) -> int:
        return self.elements() * self.type_size()

    def dynamic(self) -> bool:
        return any(isinstance(dim, str) for dim in self.dims)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, shape) and (self.dtype, self.dims) == (other.dtype, other.dims)

    def __repr__(self) -> str:
        dims, strides = (", ".join(map(str, row)) for row in (self.dims, self.strides()))
        return f"{self.type_string()}, {{{dims}}}, {{{strides}}}"


def shape_of(dtype: np.dtype, dims: Sequence[int | str]) -> shape:
    return shape(MIGRAPHX_NAMES[dtype], dims)


class argument(np.ndarray):
    """A view of a buffer. It is a NumPy array, with MIGraphX's methods added."""

    def __new__(cls, buffer: ArrayLike) -> "argument":
        return np.asarray(buffer).view(cls)

    def get_shape(self) -> shape:
        return shape_of(self.dtype, self.shape)

    def tolist(self) -> Any:  # noqa: ANN401
        """The elements in one flat list, as in MIGraphX."""
        return np.asarray(self).ravel().tolist()

    def data_ptr(self) -> int:
        return self.ctypes.data


def generate_argument(s: shape, seed: int = 0) -> argument:
    """Floats from -1 to 1, or zeros and ones, which suit ids and masks alike."""
    random = np.random.default_rng(seed)
    is_float = s.dtype.kind not in "biu"
    values = random.uniform(-1, 1, s.lens()) if is_float else random.integers(2, size=s.lens())
    return argument(values.astype(s.dtype))


def fill_argument(s: shape, value: float) -> argument:
    return argument(np.full(s.lens(), value, s.dtype))


def create_argument(s: shape, values: ArrayLike) -> argument:
    return argument(np.array(values, s.dtype).reshape(s.lens()))

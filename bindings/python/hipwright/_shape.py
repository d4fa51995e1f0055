"""MIGraphX's `shape`."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from . import _types

if TYPE_CHECKING:
    from ._native import _Described


class dynamic_dimension:
    """The lengths that an axis may have."""

    def __init__(self, min: int = 0, max: int = 0, optimals: Iterable[int] = ()) -> None:
        self.min, self.max, self.optimals = min, max, set(optimals)

    def is_fixed(self) -> bool:
        return self.min == self.max

    def __eq__(self, other: object) -> bool:
        return isinstance(other, dynamic_dimension) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"[ {self.min}, {self.max}, {_braced(sorted(self.optimals))} ]"


Range = dynamic_dimension


def _braced(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _strides(lens: Sequence[int], order: Sequence[int]) -> list[int]:
    """Of a packed tensor whose axes lie in memory in this order, the slowest first."""
    if sorted(order) != list(range(len(lens))):
        raise ValueError(f"{list(order)} is no permutation of {len(lens)} axes")
    faster = (order[order.index(axis) + 1 :] for axis in range(len(lens)))
    return [math.prod(lens[axis] for axis in axes) for axes in faster]


class shape:
    """An element type with lengths and strides, or with a range for each axis."""

    type_t = _types.type_t
    dynamic_dimension = Range

    def __init__(
        self,
        type: str | int | np.dtype = "float",
        lens: Sequence[int] = (1,),
        strides: Sequence[int] | None = None,
        permutation: Sequence[int] | None = None,
        dyn_dims: Sequence[Range] = (),
    ) -> None:
        self.dtype = _types.from_migraphx(type)
        self._ranges = list(dyn_dims)
        self._lens = [it.max for it in dyn_dims] if dyn_dims else [int(it) for it in lens]
        order = range(self.ndim()) if permutation is None else permutation
        self._strides = _strides(self._lens, order) if strides is None else list(strides)
        if len(self._strides) != self.ndim() or min(self._lens + self._strides, default=0) < 0:
            raise ValueError(f"no shape has the lengths {self._lens} and strides {self._strides}")

    def type(self) -> _types.type_t:
        return _types.type_t[self.type_string()]

    def type_string(self) -> str:
        return f"{_types.MIGRAPHX_NAMES.get(self.dtype, self.dtype.name)}_type"

    def type_size(self) -> int:
        return self.dtype.itemsize

    def lens(self) -> list[int]:
        """The lengths. Those of a dynamic shape are its greatest."""
        return list(self._lens)

    def strides(self) -> list[int]:
        return list(self._strides)

    def dyn_dims(self) -> list[Range]:
        return list(self._ranges) or [Range(length, length) for length in self._lens]

    def ndim(self) -> int:
        return len(self._lens)

    def elements(self) -> int:
        return math.prod(self._lens)

    def bytes(self) -> int:
        """From the first element to the end of the last."""
        span = 1 + sum((length - 1) * stride for length, stride in self._axes())
        return span * self.type_size() if self.elements() else 0

    def dynamic(self) -> bool:
        return bool(self._ranges)

    def packed(self) -> bool:
        return not self.dynamic() and self.bytes() == self.elements() * self.type_size()

    def transposed(self) -> bool:
        strides = [stride for _, stride in self._axes() if stride]
        return strides != sorted(strides, reverse=True)

    def broadcasted(self) -> bool:
        return 0 in self._strides and self.elements() > 0

    def standard(self) -> bool:
        return self.packed() and not self.transposed()

    def scalar(self) -> bool:
        return not self.dynamic() and not any(self._strides)

    def _axes(self) -> list[tuple[int, int]]:
        """The length and stride of each axis whose stride matters."""
        return [axis for axis in zip(self._lens, self._strides, strict=True) if axis[0] > 1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, shape) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        parts: list[Iterable[object]] = [self._lens, self._strides]
        return ", ".join(
            [self.type_string(), *map(_braced, [self._ranges] if self._ranges else parts)]
        )


def described(ty: "_Described") -> shape:
    """The shape of an input, output or instruction."""
    dtype, _, bounds = ty
    ranges = [Range(*it) for it in bounds]
    if all(it.is_fixed() for it in ranges):
        return shape(dtype, [it.max for it in ranges])
    return shape(dtype, dyn_dims=ranges)

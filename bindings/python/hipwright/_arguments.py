"""MIGraphX's `argument`, in host memory, on the GPU, or at an address that could be either."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _native
from ._native import DeviceArray
from ._shape import shape
from ._types import Path


class argument(np.ndarray):
    """A view of a buffer. It is a NumPy array, with MIGraphX's methods added."""

    def __new__(cls, data: ArrayLike) -> "argument":
        return np.asarray(memoryview(data) if isinstance(data, bytes) else data).view(cls)

    def get_shape(self) -> shape:
        strides = [stride // self.itemsize for stride in self.strides]
        is_dense = self.flags.c_contiguous or min(strides) < 0
        return shape(self.dtype, self.shape, None if is_dense else strides)

    def tolist(self) -> Any:  # noqa: ANN401
        """The elements in one flat list, as in MIGraphX."""
        return np.asarray(self).ravel().tolist()

    def data_ptr(self) -> int:
        return self.ctypes.data

    @staticmethod
    def save(arg: ArrayLike, filename: Path) -> None:
        _native.save_argument(arg, filename)

    @staticmethod
    def load(filename: Path) -> "argument":
        return argument(_native.load_argument(filename))

    def __array_wrap__(self, array: np.ndarray, context: Any = None, scalar: bool = False) -> Any:  # noqa: ANN401
        """What is computed from an argument is a plain array or number."""
        return np.asarray(array)[()] if scalar else np.asarray(array)


@dataclass(frozen=True)
class gpu_argument:
    """An argument in GPU memory. `torch.from_dlpack` shares it."""

    array: DeviceArray

    def get_shape(self) -> shape:
        return shape(self.array.dtype, self.array.shape)

    def tolist(self) -> list[Any]:
        return self.array.numpy().ravel().tolist()

    def data_ptr(self) -> int:
        return self.array.data_ptr()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return self.array.__array__(dtype, copy)

    def __dlpack__(self, **options: Any) -> object:  # noqa: ANN401
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()


@dataclass(frozen=True)
class pointer_argument:
    """The caller's memory: on the GPU for a program without offload copy, else on the host."""

    layout: shape
    address: int

    def get_shape(self) -> shape:
        return self.layout

    def tolist(self) -> list[Any]:
        return np.asarray(self).ravel().tolist()

    def data_ptr(self) -> int:
        return self.address

    def on_gpu(self, device: int) -> DeviceArray:
        if not self.layout.standard():
            raise ValueError(f"a buffer on the GPU must be dense and row-major, not {self.layout}")
        return DeviceArray.from_pointer(self.address, self.layout.lens(), self.layout.dtype, device)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        memory = (ctypes.c_byte * self.layout.bytes()).from_address(self.address)
        return np.array(_view(self.layout, memory), dtype, copy=copy)


def _view(s: shape, memory: Any) -> np.ndarray:  # noqa: ANN401
    return np.ndarray(s.lens(), s.dtype, memory, strides=[it * s.type_size() for it in s.strides()])


def create_argument(shape: shape, values: ArrayLike) -> argument:
    """The values are in row-major order, whatever the strides."""
    array = _view(shape, np.zeros(shape.bytes(), np.uint8))
    array[...] = np.reshape(values, shape.lens())
    return argument(array)


def generate_argument(s: shape, seed: int = 0) -> argument:
    """Floats from -1 to 1, or zeros and ones, which suit ids and masks alike."""
    is_plain = s.dtype.kind in "biu" or s.type_size() > 1
    return create_argument(s, _native.random(s.dtype if is_plain else "float32", s.lens(), seed))


def fill_argument(s: shape, value: float) -> argument:
    return create_argument(s, np.full(s.lens(), value, s.dtype))


def argument_from_pointer(shape: shape, address: int) -> pointer_argument:
    if not address and shape.elements():
        raise ValueError("the address is null")
    return pointer_argument(shape, address)


def allocate_gpu(s: shape, host: bool = False, device: int = 0) -> gpu_argument:
    """Uninitialised device memory, with `host` too: NumPy reads any `gpu_argument` by a copy."""
    return gpu_argument(DeviceArray.empty(s.lens(), s.dtype, device))


def to_gpu(arg: object, host: bool = False, device: int = 0) -> gpu_argument:
    return gpu_argument(DeviceArray(arg.array if isinstance(arg, gpu_argument) else arg, device))


def from_gpu(arg: object, device: int = 0) -> argument:
    if isinstance(arg, pointer_argument):
        return argument(arg.on_gpu(device).numpy())
    return argument(arg if isinstance(arg, np.ndarray) else to_gpu(arg).array.numpy())

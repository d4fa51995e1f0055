"""ONNX Runtime's `OrtValue` and `IOBinding`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ._arguments import argument_from_pointer
from ._native import DeviceArray, synchronize
from ._shape import shape as Shape
from ._types import ONNX_TYPES, onnx_name

Array = np.ndarray | DeviceArray
ElementType = DTypeLike | int

# DLPack's codes for the host's memory, plain and pinned.
_HOST_DEVICES = (1, 3, 11)


def _dtype(element_type: ElementType) -> np.dtype:
    return ONNX_TYPES[element_type] if isinstance(element_type, int) else np.dtype(element_type)


def _is_gpu(device_type: str) -> bool:
    if device_type not in ("cpu", "cuda", "gpu", "hip", "rocm"):
        raise ValueError(f"{device_type!r} is none of cpu, cuda, gpu, hip and rocm")
    return device_type != "cpu"


class OrtValue:
    """A tensor on the host or on a GPU. It shares the memory that it is made from, where it can."""

    def __init__(self, array: Array) -> None:
        self.array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        return cls(DeviceArray(numpy_obj, device_id) if _is_gpu(device_type) else numpy_obj)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: ElementType,
        device_type: str = "cpu",
        device_id: int = 0,
    ) -> "OrtValue":
        if _is_gpu(device_type):
            return cls(DeviceArray.empty(shape, _dtype(element_type), device_id))
        return cls(np.empty(shape, _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any) -> "OrtValue":  # noqa: ANN401
        is_on_host = data.__dlpack_device__()[0] in _HOST_DEVICES
        return cls(np.from_dlpack(data) if is_on_host else DeviceArray(data))

    def numpy(self) -> np.ndarray:
        return np.asarray(self.array)

    def update_inplace(self, np_arr: np.ndarray) -> None:
        _assign(self.array, np_arr)

    def shape(self) -> list[int]:
        return list(self.array.shape)

    def data_type(self) -> str:
        return onnx_name(self.array.dtype)

    def device_name(self) -> str:
        return "cuda" if isinstance(self.array, DeviceArray) else "cpu"

    def data_ptr(self) -> int:
        array = self.array
        return array.data_ptr() if isinstance(array, DeviceArray) else array.ctypes.data

    def is_tensor(self) -> bool:
        return True

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> object:  # noqa: ANN401
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()


def _assign(to: Array, value: np.ndarray) -> None:
    if isinstance(to, DeviceArray):
        to.assign(value)
    elif (to.dtype, to.shape) == (value.dtype, value.shape):
        to[...] = value
    else:
        raise ValueError(
            f"{value.dtype} {value.shape} does not suit a buffer of {to.dtype} {to.shape}"
        )


def _at_address(
    device_type: str, device_id: int, element_type: ElementType, shape: Sequence[int], address: int
) -> Array:
    pointer = argument_from_pointer(Shape(_dtype(element_type), shape), address)
    return pointer.on_gpu(device_id) if _is_gpu(device_type) else np.asarray(pointer)


class IOBinding:
    """Where a session's runs find their inputs and leave their outputs."""

    def __init__(self, session: object = None) -> None:
        self._inputs: dict[str, object] = {}
        # For each output, the caller's buffer, or else its GPU's number, or None for the host.
        self._outputs: dict[str, Array | int | None] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: ArrayLike) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue.array

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._inputs[name] = _at_address(device_type, device_id, element_type, shape, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run gives a new tensor on that device."""
        if buffer_ptr is None:
            self._outputs[name] = device_id if _is_gpu(device_type) else None
        elif element_type is None or shape is None:
            raise ValueError("a buffer needs its element_type and its shape")
        else:
            self._outputs[name] = _at_address(
                device_type, device_id, element_type, shape, buffer_ptr
            )

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue.array

    def get_outputs(self) -> list[OrtValue]:
        """The last run's outputs, in the order in which they were bound."""
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [np.array(value.array) for value in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        for device in {it.device for it in self._inputs.values() if isinstance(it, DeviceArray)}:
            synchronize(device)

    def synchronize_outputs(self) -> None:
        """A run has ended when it returns, so there is nothing to wait for."""

    def _receive(self, results: Sequence[Array]) -> None:
        """Puts each bound output's result where it was asked for, unless the run did."""
        self._results = []
        for place, result in zip(self._outputs.values(), results, strict=True):
            if place is None:
                result = np.asarray(result)
            elif isinstance(place, int):
                result = DeviceArray(result, place)
            else:
                if not (isinstance(place, DeviceArray) and isinstance(result, DeviceArray)):
                    _assign(place, np.asarray(result))
                result = place
            self._results.append(OrtValue(result))

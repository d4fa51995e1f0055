"""MIGraphX's `program` and `target`."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from . import _native
from ._arguments import argument, gpu_argument, pointer_argument
from ._graph import listed, module, refuse_modules
from ._shape import described, shape

# The programs with runs on the callers' streams, which `gpu_sync` waits for.
_QUEUED: "weakref.WeakSet[program]" = weakref.WeakSet()


@dataclass(frozen=True)
class target:
    name: str
    device: int = 0


def get_target(name: str, device: int = 0) -> target:
    """`device` is a GPU's number, as `hipwright devices` gives it."""
    if name not in _native.targets():
        raise ValueError(f"{name!r} is none of the targets {_native.targets()}")
    return target(name, device)


def gpu_sync() -> None:
    """Waits for every `run_async`, and reports an index that was out of range in one."""
    for queued in list(_QUEUED):
        queued._runner().wait()
    _native.synchronize()


def _is_fp8(dtype: np.dtype) -> bool:
    return dtype.name.startswith("float8")


class program:
    """A model that was read, or an empty one to build. Threads may run it at the same time."""

    def __init__(self, model: _native.Model | None = None) -> None:
        self._source = model or module()
        self._compiled = model.compiled if model else None
        # The 8-bit float inputs that take f32 instead, after `autocast_fp8`.
        self._casts: dict[str, np.dtype] | None = None

    @property
    def _model(self) -> _native.Model:
        return self._source._model() if isinstance(self._source, module) else self._source

    def _settled(self) -> _native.Model:
        """The model, for a change that would be lost if its graph were changed later."""
        model = self._model
        if isinstance(self._source, module):
            self._source._is_frozen = True
        return model

    def _runner(self) -> _native.Compiled:
        if self._compiled is None:
            raise _native.HipwrightError("the program is not compiled: call compile() first")
        return self._compiled

    def compile(
        self,
        t: target,
        offload_copy: bool = True,
        fast_math: bool = True,
        exhaustive_tune: bool = False,
    ) -> None:
        """Compiles for a target. There is no fast math, so `fast_math` changes nothing."""
        if isinstance(t, str):
            raise TypeError(f"give a target, such as get_target({t!r})")
        self._settled().compile(t.name, t.device, offload_copy, exhaustive_tune)
        self._compiled = self._model.compiled

    def is_compiled(self) -> bool:
        return self._compiled is not None

    def run(self, params: Mapping[str, Any], timeout: float | None = None) -> list[Any]:
        """The results, on the GPU if any input is. `timeout` is in seconds."""
        return self._run(params, timeout, None)

    def run_async(self, params: Mapping[str, Any], stream: int, name: str = "") -> list[Any]:
        """Runs as a part of the work on the stream at an address. Its type's name is not needed."""
        _QUEUED.add(self)
        return self._run(params, None, stream if self._runner().device is not None else None)

    def warm_up(self, samples: Sequence[Mapping[str, Any]] = ()) -> None:
        """Runs at the ends of the declared ranges. Afterwards no run compiles."""
        self._runner().warm_up([self._arguments(sample) for sample in samples])

    def _run(
        self, params: Mapping[str, Any], timeout: float | None, stream: int | None
    ) -> list[Any]:
        return list(
            map(self._result, self._runner().run(self._arguments(params), timeout, None, stream))
        )

    def _arguments(self, params: Mapping[str, Any]) -> dict[str, Any]:
        arguments = dict(params)
        for name, value in params.items():
            if isinstance(value, gpu_argument):
                arguments[name] = value.array
            elif isinstance(value, pointer_argument) and self._model.takes_device_buffers:
                arguments[name] = value.on_gpu(self._runner().device or 0)
            elif self._casts and name in self._casts:
                arguments[name] = np.asarray(value).astype(self._casts[name])
        return arguments

    def _result(self, value: object) -> object:
        if isinstance(value, np.ndarray):
            is_cast = self._casts is not None and _is_fp8(value.dtype)
            return (value.astype(np.float32) if is_cast else value).view(argument)
        return gpu_argument(value) if isinstance(value, _native.DeviceArray) else value

    def _seen_as(self, actual: shape) -> shape:
        if self._casts is not None and _is_fp8(actual.dtype):
            actual.dtype = np.dtype(np.float32)
        return actual

    def _autocast_fp8(self) -> None:
        inputs = self._settled().parameters
        self._casts = {name: ty[0] for name, ty in inputs if ty and _is_fp8(ty[0])}

    def get_parameter_names(self) -> list[str]:
        return [name for name, _ in self._model.parameters]

    def get_parameter_shapes(self) -> dict[str, shape]:
        return {name: self._seen_as(described(ty)) for name, ty in self._model.parameters if ty}

    def get_output_shapes(self) -> list[shape]:
        return [self._seen_as(described(ty)) for _, ty in self._model.outputs if ty]

    def get_main_module(self) -> module:
        return self._source if isinstance(self._source, module) else listed(self._source.listing())

    def create_module(self, name: str) -> NoReturn:
        refuse_modules()

    def clone(self) -> "program":
        copy = program(self._model.clone())
        copy._casts = self._casts
        return copy

    def sort(self) -> "program":
        """Instructions are always in an order in which they can run."""
        return self

    def to_py(self) -> NoReturn:
        raise NotImplementedError("programs are not printed as Python: use print(), or save()")

    def print(self) -> None:
        print(self)

    def __repr__(self) -> str:
        return str(self._model if self._compiled else self._source)

    def __reduce__(self) -> tuple[Callable[[bytes], "program"], tuple[bytes], dict[str, object]]:
        return restored, (self._model.to_bytes(),), {"_casts": self._casts}


def restored(source: "_native._Source") -> program:
    """A saved program, ready to run if it was compiled."""
    model = _native.Model(source)
    model.restore()
    return program(model)

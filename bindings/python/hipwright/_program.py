"""MIGraphX's `program`, and the functions that make, change and store one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike

from numpy.typing import ArrayLike

from . import _native
from ._arguments import argument, shape, shape_of

Path = str | PathLike[str]
Size = int | shape.dynamic_dimension


@dataclass(frozen=True)
class target:
    name: str


def get_target(name: str) -> target:
    if name not in ("gpu", "cpu", "ref"):
        raise ValueError(f"{name!r} is none of the targets gpu, cpu and ref")
    return target(name)


class program:
    """A model that `parse_onnx` or `load` has read. Threads may run it at the same time."""

    def __init__(self, model: _native.Model) -> None:
        self._model = model
        self._compiled: _native.Compiled | None = None

    def compile(
        self,
        t: target,
        offload_copy: bool = True,
        fast_math: bool = True,
        exhaustive_tune: bool = False,
    ) -> None:
        """Compiles for a target. There is no fast math, so `fast_math` changes nothing."""
        if t.name == "gpu" and not offload_copy:
            raise NotImplementedError("Python passes host arrays only: leave offload_copy on")
        self._compiled = self._model.compile(t.name, exhaustive_tune=exhaustive_tune)

    def is_compiled(self) -> bool:
        return self._compiled is not None

    def run(self, params: Mapping[str, ArrayLike]) -> list[argument]:
        if self._compiled is None:
            raise _native.HipwrightError("the program is not compiled: call compile() first")
        return [argument(result) for result in self._compiled.run(dict(params))]

    def get_parameter_names(self) -> list[str]:
        return list(self.get_parameter_shapes())

    def get_parameter_shapes(self) -> dict[str, shape]:
        return {name: shape_of(*ty) for name, ty in self._model.inputs if ty}

    def get_output_shapes(self) -> list[shape]:
        return [shape_of(*ty) for _, ty in self._model.outputs if ty]

    def print(self) -> None:
        print(self)

    def __str__(self) -> str:
        return str(self._compiled or self._model)

    def __reduce__(self) -> tuple[Callable[[bytes, bool], "program"], tuple[bytes, bool]]:
        return _restore, (self._model.to_bytes(), self.is_compiled())


def _restore(source: Path | bytes, compiled: bool) -> program:
    restored = program(model := _native.Model(source))
    if compiled and model.was_saved:
        restored.compile(target(_native.best_target() if model.target == "gpu" else model.target))
    return restored


def _bounds(size: Size) -> tuple[int, int, list[int]]:
    if isinstance(size, shape.dynamic_dimension):
        return size.min, size.max, sorted(size.optimals)
    return size, size, []


def parse_onnx(
    filename: Path | bytes,
    default_dim_value: int = 0,
    default_dyn_dim_value: shape.dynamic_dimension | None = None,
    dim_params: Mapping[str, Size] | None = None,
    map_input_dims: Mapping[str, Sequence[int]] | None = None,
    map_dyn_input_dims: Mapping[str, Sequence[Size]] | None = None,
) -> program:
    """Reads a model. Sizes that no argument mentions stay symbolic."""
    inputs = {**(map_input_dims or {}), **(map_dyn_input_dims or {})}
    default = default_dim_value or default_dyn_dim_value
    model = _native.Model(
        filename,
        {name: [_bounds(size) for size in sizes] for name, sizes in inputs.items()},
        {name: _bounds(size) for name, size in (dim_params or {}).items()},
        _bounds(default) if default else None,
    )
    return program(model)


parse_onnx_buffer = parse_onnx


def _narrow(prog: program, precision: str) -> None:
    if prog.is_compiled():
        raise _native.HipwrightError("the program is compiled already: quantise it first")
    prog._model.set_precision(precision)


def quantize_fp16(prog: program) -> None:
    _narrow(prog, "fp16")


def quantize_bf16(prog: program) -> None:
    _narrow(prog, "bf16")


def save(p: program, filename: Path, format: str = "msgpack") -> None:
    """Writes a saved program. There is one format, so `format` changes nothing."""
    p._model.save(filename)


def load(filename: Path, format: str = "msgpack") -> program:
    """Reads a saved program, ready to run. One for a GPU runs on the CPU where there is none."""
    return _restore(filename, compiled=True)


def save_buffer(p: program) -> bytes:
    return p._model.to_bytes()


def load_buffer(b: bytes) -> program:
    return _restore(bytes(b), compiled=True)

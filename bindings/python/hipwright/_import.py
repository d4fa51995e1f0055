"""The functions that read and write programs."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

from . import _native
from ._program import program, restored
from ._shape import dynamic_dimension
from ._types import Path

Size = int | dynamic_dimension


def _bounds(size: Size) -> tuple[int, int, list[int]]:
    if isinstance(size, dynamic_dimension):
        return size.min, size.max, sorted(size.optimals)
    return size, size, []


def _parse(
    source: Path | bytes,
    default: Size | None,
    dim_params: Mapping[str, Size] | None,
    inputs: Sequence[Mapping[str, Sequence[Size]] | None],
    data_folder: Path | None = None,
) -> program:
    shapes = {name: sizes for given in inputs for name, sizes in (given or {}).items()}
    model = _native.Model(
        source,
        {name: [_bounds(size) for size in sizes] for name, sizes in shapes.items()},
        {name: _bounds(size) for name, size in (dim_params or {}).items()},
        _bounds(default) if default else None,
        data_folder,
    )
    return program(model)


def parse_onnx(
    filename: Path,
    default_dim_value: int = 0,
    default_dyn_dim_value: dynamic_dimension | None = None,
    dim_params: Mapping[str, Size] | None = None,
    map_input_dims: Mapping[str, Sequence[int]] | None = None,
    map_dyn_input_dims: Mapping[str, Sequence[Size]] | None = None,
    skip_unknown_operators: bool = False,
    print_program_on_error: bool = False,
    max_loop_iterations: int = 10,
    limit_max_iterations: int = 65535,
    use_debug_symbols: bool = False,
) -> program:
    """Reads a model. Sizes that no argument mentions stay symbolic.

    The last five arguments change nothing: an unknown operator is always an error, errors name
    their nodes, and loops run to their end.
    """
    default = default_dim_value or default_dyn_dim_value
    return _parse(filename, default, dim_params, [map_input_dims, map_dyn_input_dims])


def parse_onnx_buffer(
    filename: bytes,
    default_dim_value: int = 0,
    default_dyn_dim_value: dynamic_dimension | None = None,
    map_input_dims: Mapping[str, Sequence[int]] | None = None,
    map_dyn_input_dims: Mapping[str, Sequence[Size]] | None = None,
    skip_unknown_operators: bool = False,
    print_program_on_error: bool = False,
    external_data_path: Path = "",
    use_debug_symbols: bool = False,
) -> program:
    """As `parse_onnx`. `filename` is the model's bytes, under MIGraphX's name for them."""
    default, inputs = (
        default_dim_value or default_dyn_dim_value,
        [map_input_dims, map_dyn_input_dims],
    )
    return _parse(bytes(filename), default, None, inputs, external_data_path or None)


def parse_tf(filename: Path, *arguments: object, **options: object) -> NoReturn:
    raise NotImplementedError("TensorFlow graphs are not imported: convert the graph with tf2onnx")


def save(p: program, filename: Path, format: str = "msgpack") -> None:
    """Writes a saved program. There is one format, so `format` changes nothing."""
    p._model.save(filename)


def load(filename: Path, format: str = "msgpack") -> program:
    """Reads a saved program. One for a GPU runs on the CPU where there is none."""
    return restored(filename)


def save_buffer(p: program) -> bytes:
    return p._model.to_bytes()


def load_buffer(b: bytes) -> program:
    return restored(bytes(b))

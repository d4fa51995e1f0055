"""What ONNX and MIGraphX call NumPy's element types."""

import enum
from os import PathLike

import ml_dtypes
import numpy as np

Path = str | PathLike[str]

_INTEGERS = ("uint8", "int8", "uint16", "int16", "int32", "int64", "uint32", "uint64")

# In the order of MIGraphX's enumeration.
MIGRAPHX_NAMES: dict[np.dtype, str] = {
    np.dtype(bool): "bool",
    np.dtype(np.float16): "half",
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
    **{np.dtype(name): name for name in _INTEGERS},
    np.dtype(ml_dtypes.float8_e4m3fnuz): "fp8e4m3fnuz",
    np.dtype(ml_dtypes.float8_e4m3fn): "fp8e4m3fn",
    np.dtype(ml_dtypes.float8_e5m2): "fp8e5m2",
    np.dtype(ml_dtypes.bfloat16): "bf16",
    np.dtype(ml_dtypes.float8_e5m2fnuz): "fp8e5m2fnuz",
}

# By their codes in ONNX's `TensorProto.DataType`.
ONNX_TYPES: dict[int, np.dtype] = {
    code: np.dtype(name)
    for code, name in {
        **{1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64"},
        **{9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16"},
    }.items()
}


class type_t(enum.IntEnum):
    bool_type = 0
    half_type = 1
    float_type = 2
    double_type = 3
    uint8_type = 4
    int8_type = 5
    uint16_type = 6
    int16_type = 7
    int32_type = 8
    int64_type = 9
    uint32_type = 10
    uint64_type = 11
    fp8e4m3fnuz_type = 12
    fp8e4m3fn_type = 13
    fp8e5m2_type = 14
    bf16_type = 15
    fp8e5m2fnuz_type = 16


def from_migraphx(type: str | int | np.dtype) -> np.dtype:
    """The type with this number or name, which may end in `_type` or `_t`."""
    if isinstance(type, np.dtype):
        return type
    name = type if isinstance(type, str) else type_t(type).name
    for dtype, known in MIGRAPHX_NAMES.items():
        if name in (known, f"{known}_type", f"{known}_t"):
            return dtype
    raise ValueError(f"{name!r} is none of {list(MIGRAPHX_NAMES.values())}")


def onnx_name(dtype: np.dtype) -> str:
    """A tensor's type as ONNX Runtime prints it."""
    name = {"float32": "float", "float64": "double"}.get(dtype.name, dtype.name.replace("_", ""))
    return f"tensor({name})"

"""What ONNX and MIGraphX call NumPy's element types."""

import ml_dtypes
import numpy as np

_BFLOAT16: np.dtype = np.dtype(ml_dtypes.bfloat16)

_SHARED: dict[np.dtype, str] = {
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
    np.dtype(bool): "bool",
}
_SHARED |= {
    np.dtype(f"{u}int{bits}"): f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)
}

ONNX_NAMES = _SHARED | {np.dtype(np.float16): "float16", _BFLOAT16: "bfloat16"}
MIGRAPHX_NAMES = _SHARED | {np.dtype(np.float16): "half", _BFLOAT16: "bf16"}


def from_migraphx(name: str) -> np.dtype:
    """The type that is called `name`, with or without `_type`."""
    for dtype, known in MIGRAPHX_NAMES.items():
        if name.removesuffix("_type") == known:
            return dtype
    raise ValueError(f"{name!r} is none of {list(MIGRAPHX_NAMES.values())}")

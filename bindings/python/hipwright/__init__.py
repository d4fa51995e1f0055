"""Compile and run ONNX models, through MIGraphX's interface or ONNX Runtime's."""

from ._arguments import argument, create_argument, fill_argument, generate_argument, shape
from ._native import VERSION, HipwrightError
from ._native import operators as get_onnx_operators
from ._program import (
    get_target,
    load,
    load_buffer,
    parse_onnx,
    parse_onnx_buffer,
    program,
    quantize_bf16,
    quantize_fp16,
    save,
    save_buffer,
    target,
)
from ._session import InferenceSession, SessionOptions, get_available_providers

__version__ = VERSION

__all__ = [
    "HipwrightError",
    "InferenceSession",
    "SessionOptions",
    "argument",
    "create_argument",
    "fill_argument",
    "generate_argument",
    "get_available_providers",
    "get_onnx_operators",
    "get_target",
    "load",
    "load_buffer",
    "parse_onnx",
    "parse_onnx_buffer",
    "program",
    "quantize_bf16",
    "quantize_fp16",
    "save",
    "save_buffer",
    "shape",
    "target",
]

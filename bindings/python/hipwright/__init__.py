"""Compile and run ONNX models, through MIGraphX's interface or ONNX Runtime's."""

from . import _native, _worker
from ._arguments import (
    allocate_gpu,
    argument,
    argument_from_pointer,
    create_argument,
    fill_argument,
    from_gpu,
    generate_argument,
    to_gpu,
)
from ._binding import IOBinding, OrtValue
from ._graph import instruction_ref, module
from ._import import load, load_buffer, parse_onnx, parse_onnx_buffer, parse_tf, save, save_buffer
from ._native import VERSION, DeviceArray, DeviceLostError, HipwrightError, device_memory
from ._native import operators as get_onnx_operators
from ._operators import op
from ._options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
    ort_plugin_path,
    set_default_logger_severity,
)
from ._program import get_target, gpu_sync, program, target
from ._quantize import (
    autocast_fp8,
    quantize_bf16,
    quantize_fp8,
    quantize_fp16,
    quantize_int4_weights,
    quantize_int8,
)
from ._session import InferenceSession, ModelMetadata, NodeArg
from ._shape import shape

__version__ = VERSION

_native.start_workers_with(_worker.command(_native.__file__))

__all__ = [
    "DeviceArray",
    "DeviceLostError",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "HipwrightError",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "allocate_gpu",
    "argument",
    "argument_from_pointer",
    "autocast_fp8",
    "create_argument",
    "device_memory",
    "fill_argument",
    "from_gpu",
    "generate_argument",
    "get_available_providers",
    "get_device",
    "get_onnx_operators",
    "get_target",
    "gpu_sync",
    "instruction_ref",
    "load",
    "load_buffer",
    "module",
    "op",
    "ort_plugin_path",
    "parse_onnx",
    "parse_onnx_buffer",
    "parse_tf",
    "program",
    "quantize_bf16",
    "quantize_fp8",
    "quantize_fp16",
    "quantize_int4_weights",
    "quantize_int8",
    "save",
    "save_buffer",
    "set_default_logger_severity",
    "shape",
    "target",
    "to_gpu",
]

"""ONNX Runtime's options and providers."""

import enum
import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from . import _native

CPU = "CPUExecutionProvider"
GPU = [f"{name}ExecutionProvider" for name in ("MIGraphX", "ROCM", "CUDA", "Tensorrt")]

ProviderOptions = Mapping[str, object]
Providers = Sequence[str | tuple[str, ProviderOptions]]


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """Any of ONNX Runtime's options may be set. The thread count and fixed sizes have an effect."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    log_severity_level: int = -1
    dim_params: dict[str, int] = field(default_factory=dict)
    config_entries: dict[str, str] = field(default_factory=dict)

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        self.dim_params[name] = value

    def add_session_config_entry(self, key: str, value: str) -> None:
        self.config_entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self.config_entries[key]


@dataclass
class RunOptions:
    """`timeout` is in seconds. ONNX Runtime's own options may be set, and have no effect."""

    timeout: float | None = None


def get_available_providers() -> list[str]:
    """Each name for a GPU stands for whichever GPU is present."""
    return [CPU] if _native.best_target() == "cpu" else [*GPU, CPU]


def ort_plugin_path() -> str:
    """The library to give to `onnxruntime.register_execution_provider_library`."""
    return _native.__file__


def set_default_logger_severity(severity: int) -> None:
    """From 0, verbose, to 4, fatal. It sets the level of the `hipwright` logger."""
    logging.getLogger("hipwright").setLevel(logging.DEBUG + 10 * severity)


def get_device() -> str:
    return "CPU" if _native.best_target() == "cpu" else "GPU"


def choose_provider(
    providers: Providers, options: Sequence[ProviderOptions]
) -> tuple[str, ProviderOptions]:
    """The first provider that is available, or else the CPU, as in ONNX Runtime."""
    for position, entry in enumerate(providers):
        given = options[position] if position < len(options) else {}
        name, given = (entry, given) if isinstance(entry, str) else entry
        if name == CPU or (name in GPU and name in get_available_providers()):
            return name, given
    warnings.warn(f"none of {list(providers)} is available: using the CPU", stacklevel=3)
    return CPU, {}

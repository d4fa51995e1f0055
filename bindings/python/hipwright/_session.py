"""ONNX Runtime's `InferenceSession`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import _native
from ._types import ONNX_NAMES

CPU = "CPUExecutionProvider"
GPU = [f"{name}ExecutionProvider" for name in ("MIGraphX", "ROCM", "CUDA", "Tensorrt")]

ProviderOptions = Mapping[str, object]


@dataclass
class SessionOptions:
    """Any of ONNX Runtime's options may be set, but only the thread count has an effect."""

    intra_op_num_threads: int = 0


@dataclass(frozen=True)
class NodeArg:
    """`type` and `shape` are None for a sequence, and where only a run can tell them."""

    name: str
    type: str | None
    shape: list[int | str] | None


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def get_available_providers() -> list[str]:
    """Each name for a GPU stands for whichever GPU is present."""
    return [*GPU, CPU] if _native.best_target() == "gpu" else [CPU]


def _choose(
    providers: Sequence[str | tuple[str, ProviderOptions]], options: Sequence[ProviderOptions]
) -> tuple[str, ProviderOptions]:
    """The first provider that is available, or else the last, whose compile then says why not."""
    given = [
        (entry, options[position] if position < len(options) else {})
        if isinstance(entry, str)
        else entry
        for position, entry in enumerate(providers)
    ]
    known = [entry for entry in given if entry[0] in (*GPU, CPU)]
    if not known:
        raise ValueError(f"none of the providers is one of {[*GPU, CPU]}")
    usable = (entry for entry in known if entry[0] == CPU or entry[0] in get_available_providers())
    return next(usable, known[-1])


def _node_arg(name: str, ty: tuple[np.dtype, list[int | str]] | None) -> NodeArg:
    return NodeArg(name, f"tensor({ONNX_NAMES[ty[0]]})", ty[1]) if ty else NodeArg(name, None, None)


class InferenceSession:
    """A compiled ONNX model or saved program. Threads may run it at the same time."""

    def __init__(
        self,
        path_or_bytes: str | PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, ProviderOptions]] | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
    ) -> None:
        providers = providers or get_available_providers()
        self._provider, options = _choose(providers, provider_options or [])
        model = _native.Model(path_or_bytes)
        self._compiled = model.compile(
            "cpu" if self._provider == CPU else "gpu",
            threads=(sess_options or SessionOptions()).intra_op_num_threads or None,
            device=int(str(options.get("device_id", 0))),
        )
        self._inputs = [_node_arg(*signature) for signature in model.inputs]
        self._outputs = [_node_arg(*signature) for signature in model.outputs]
        self._positions = {output.name: at for at, output in enumerate(self._outputs)}
        self._metadata = ModelMetadata(*model.metadata)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike | None],
        run_options: object = None,
    ) -> list[Any]:
        """The named outputs, or all of them. `run_options` has no effect."""
        if not output_names:
            return self._compiled.run(dict(input_feed))
        if unknown := [name for name in output_names if name not in self._positions]:
            raise ValueError(f"the model has no outputs {unknown}: it has {list(self._positions)}")
        results = self._compiled.run(dict(input_feed))
        return [results[self._positions[name]] for name in output_names]

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_providers(self) -> list[str]:
        return [self._provider]

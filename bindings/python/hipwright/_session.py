"""ONNX Runtime's `InferenceSession`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import _native
from ._binding import IOBinding, OrtValue
from ._options import (
    CPU,
    ProviderOptions,
    Providers,
    SessionOptions,
    choose_provider,
    get_available_providers,
)
from ._types import Path, onnx_name


@dataclass(frozen=True)
class NodeArg:
    """`type` and `shape` are None for a sequence, and where only a run can tell them."""

    name: str
    type: str | None
    shape: list[int | str | None] | None


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def _node_arg(name: str, ty: "_native._Described | None") -> NodeArg:
    if ty is None:
        return NodeArg(name, None, None)
    # The importer makes up a name with a # for a size that the model leaves unnamed.
    return NodeArg(name, onnx_name(ty[0]), [None if "#" in str(it) else it for it in ty[1]])


class InferenceSession:
    """A compiled ONNX model or saved program. Threads may run it at the same time."""

    def __init__(
        self,
        path_or_bytes: Path | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
        **kwargs: object,
    ) -> None:
        """`sess_options` may also be ONNX Runtime's own. `kwargs` have no effect."""
        if hasattr(path_or_bytes, "SerializeToString"):
            raise TypeError("give a path, or the bytes from the model's SerializeToString()")
        self._options = sess_options or SessionOptions()
        self._open(path_or_bytes, providers, provider_options)

    def _open(
        self,
        source: Path | bytes,
        providers: Providers | None,
        provider_options: Sequence[ProviderOptions] | None,
    ) -> None:
        provider, given = choose_provider(
            providers or get_available_providers(), provider_options or []
        )
        options = {key: str(value) for key, value in given.items()}
        self._model, self._compiled = _native.open_session(
            source,
            "cpu" if provider == CPU else _native.best_target(),
            [("threads", str(self._options.intra_op_num_threads)), *options.items()],
            getattr(self._options, "dim_params", {}),
        )
        self._providers = {provider: options}
        self._positions = {name: at for at, (name, _) in enumerate(self._model.outputs)}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """The named outputs, or all of them. They are on the GPU if any input is."""
        feed = input_feed if type(input_feed) is dict else self._as_dict(input_feed)
        timeout = run_options and getattr(run_options, "timeout", None)
        if not output_names:
            return self._compiled.run(feed, timeout)
        positions = self._find(output_names)
        results = self._compiled.run(feed, timeout)
        return [results[position] for position in positions]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: object = None,
    ) -> list[OrtValue]:
        feed = {name: value.array for name, value in input_dict_ort_values.items()}
        return [OrtValue(result) for result in self.run(output_names, feed, run_options)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        positions, places = self._find(list(iobinding._outputs)), iobinding._outputs.values()
        feed = dict(iobinding._inputs)
        on_gpu = self._compiled.device is not None
        on_host = []
        for position, place in zip(positions, places, strict=True):
            if on_gpu and isinstance(place, _native.DeviceArray):
                feed[f"main:#output_{position}"] = place
            elif not isinstance(place, int):
                on_host.append(position)
        stay = on_gpu and len(on_host) < len(positions)
        results = self._compiled.run(
            feed, getattr(run_options, "timeout", None), stay, None, on_host
        )
        iobinding._receive([results[position] for position in positions])

    def warm_up(self, samples: Sequence[Mapping[str, Any]] = ()) -> None:
        """Runs each sample, with the inputs that it lacks generated. Afterwards no run compiles."""
        self._compiled.warm_up([dict(sample) for sample in samples])

    def _as_dict(self, feed: object) -> dict[str, Any]:
        if not isinstance(feed, Mapping):
            names = [it.name for it in self.get_inputs()]
            raise TypeError(f"give the inputs as a dict with the keys {names}")
        return dict(feed)

    def _find(self, names: Sequence[str]) -> list[int]:
        try:
            return [self._positions[name] for name in names]
        except KeyError as name:
            raise ValueError(
                f"the model has no output {name}: it has {list(self._positions)}"
            ) from None

    def get_inputs(self) -> list[NodeArg]:
        return [_node_arg(*signature) for signature in self._model.parameters]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(*signature) for signature in self._model.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """These are constants, so a run that feeds one compiles a variant of the model."""
        return [_node_arg(*signature) for signature in self._model.defaults]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(*self._model.metadata)

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return dict(self._providers)

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
    ) -> None:
        self._open(self._model.to_bytes(), providers, provider_options)

    def disable_fallback(self) -> None:
        """A session never changes its provider by itself."""

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        options = SessionOptions(self._options.intra_op_num_threads)
        return InferenceSession, (self._model.to_bytes(), options, list(self._providers.items()))

"""An `onnx.backend` module, which ONNX's test runner can drive. It needs the `onnx` package."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto
from onnx.backend.base import Backend, BackendRep

from ._options import CPU, GPU, get_available_providers
from ._session import InferenceSession

Inputs = Sequence[ArrayLike] | Mapping[str, ArrayLike] | np.ndarray

_PROVIDERS = {"CPU": CPU, "CUDA": GPU[0], "GPU": GPU[0]}


class Prepared(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Inputs, **kwargs: object) -> tuple[np.ndarray, ...]:
        if not isinstance(inputs, Mapping):
            names = [info.name for info in self.session.get_inputs()]
            values = [inputs] if isinstance(inputs, np.ndarray) else inputs
            inputs = dict(zip(names, values, strict=True))
        return tuple(self.session.run(None, inputs))


class HipwrightBackend(Backend):
    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: object) -> Prepared:
        kind, _, number = device.partition(":")
        provider = _PROVIDERS.get(kind, kind), {"device_id": number or 0}
        return Prepared(InferenceSession(model.SerializeToString(), providers=[provider]))

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _PROVIDERS.get(device.partition(":")[0]) in get_available_providers()


prepare = HipwrightBackend.prepare
run_model = HipwrightBackend.run_model
supports_device = HipwrightBackend.supports_device

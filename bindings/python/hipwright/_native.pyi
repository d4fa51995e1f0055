from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, final

import numpy as np
from numpy.typing import ArrayLike

_Bounds = tuple[int, int, Sequence[int]]
_Signature = tuple[str, tuple[np.dtype, list[int | str]] | None]

VERSION: str

class HipwrightError(RuntimeError): ...

@final
class Compiled:
    def run(self, inputs: dict[str, ArrayLike | None]) -> list[Any]: ...

@final
class Model:
    def __new__(
        cls,
        source: str | PathLike[str] | bytes,
        input_dims: Mapping[str, Sequence[_Bounds]] = ...,
        dim_params: Mapping[str, _Bounds] = ...,
        default_dim: _Bounds | None = None,
    ) -> Model: ...
    @property
    def inputs(self) -> list[_Signature]: ...
    @property
    def outputs(self) -> list[_Signature]: ...
    @property
    def metadata(self) -> tuple[str, str, str, str, int, dict[str, str]]: ...
    @property
    def target(self) -> str: ...
    @property
    def was_saved(self) -> bool: ...
    def set_precision(self, name: str) -> None: ...
    def compile(
        self,
        target: str,
        threads: int | None = None,
        device: int = 0,
        exhaustive_tune: bool = False,
    ) -> Compiled: ...
    def save(self, path: str | PathLike[str]) -> None: ...
    def to_bytes(self) -> bytes: ...

def operators() -> list[str]: ...
def best_target() -> str: ...
def main(arguments: list[str]) -> int: ...

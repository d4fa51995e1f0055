"""The functions that lower a program's precision, before it is compiled."""

import warnings
from collections.abc import Collection, Iterable, Mapping

from numpy.typing import ArrayLike

from ._program import program, target

Calibration = Iterable[Mapping[str, ArrayLike]]

_PRODUCTS = {"dot", "convolution"}


def _is_wanted(ins_names: Collection[str]) -> bool:
    """Only products are ever narrowed, and all of them together."""
    named = _PRODUCTS if "all" in ins_names else _PRODUCTS.intersection(ins_names)
    if len(named) == 1:
        warnings.warn("matrix products and convolutions are narrowed together", stacklevel=3)
    return bool(named)


def quantize_fp16(prog: program, ins_names: Collection[str] = ("all",)) -> None:
    if _is_wanted(ins_names):
        prog._settled().set_precision("fp16")


def quantize_bf16(prog: program, ins_names: Collection[str] = ("all",)) -> None:
    if _is_wanted(ins_names):
        prog._settled().set_precision("bf16")


def quantize_int8(
    prog: program,
    t: target,
    calibration: Calibration = (),
    ins_names: Collection[str] = ("dot", "convolution"),
) -> None:
    """`t` runs the calibration batches. Without any, each run measures its own scales."""
    if others := set(ins_names) - _PRODUCTS:
        raise ValueError(f"only dot and convolution are quantised, not {sorted(others)}")
    if _is_wanted(ins_names):
        prog._settled().quantize("int8", t.name, [dict(batch) for batch in calibration])


def quantize_fp8(prog: program, t: target, calibration: Calibration = ()) -> None:
    prog._settled().quantize("fp8", t.name, [dict(batch) for batch in calibration])


def quantize_int4_weights(prog: program) -> None:
    prog._settled().quantize_int4_weights()


def autocast_fp8(prog: program) -> None:
    """Makes host inputs and outputs that are 8-bit floats f32, converting them in each run."""
    prog._autocast_fp8()

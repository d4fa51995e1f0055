"""Seeded attributes for the operators on which runtimes most often disagree, at several sizes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from case import (
    Case,
    Constant,
    Operand,
    fixed,
    normal,
    numbers,
    pick,
    random,
    single,
    weights,
    whole,
)


def images(channels: int, rank: int, least: int = 7) -> list[np.ndarray]:
    sizes = (numbers(least, least + 6, rank) for _ in range(3))
    return [normal(batch, channels, *size) for batch, size in zip((1, 2, 1), sizes, strict=True)]


def padding(rank: int, below: int, *automatic: str) -> dict[str, Any]:
    if automatic and random.random() < 0.3:
        return {"auto_pad": pick(*automatic)}
    return {"pads": numbers(0, below, 2 * rank)}


def conv() -> Case:
    rank, group = pick(1, 2, 2, 3), pick(1, 1, 2, 4)
    moves = padding(rank, 3, "SAME_UPPER", "SAME_LOWER", "VALID")
    if "pads" in moves:
        moves["dilations"] = numbers(1, 3, rank)
    kernel = weights(8, 4 // group, *numbers(1, 4, rank))
    strides = numbers(1, 4, rank)
    return single(
        "Conv", images(4, rank), kernel, weights(8), group=group, strides=strides, **moves
    )


def conv_transpose() -> Case:
    rank, group = pick(1, 2, 2, 3), pick(1, 1, 2, 4)
    strides, moves = numbers(1, 5, rank), padding(rank, 4, "SAME_UPPER", "SAME_LOWER", "VALID")
    window = numbers(1, 6, rank) if "pads" in moves else [s + pick(0, 1, 2) for s in strides]
    if "pads" in moves:
        moves["output_padding"] = [int(random.integers(stride)) for stride in strides]
        moves["dilations"] = numbers(1, 4, rank)
    operands = images(4, rank), weights(4, 2, *window), weights(2 * group)
    return single("ConvTranspose", *operands, group=group, strides=strides, **moves)


def pool() -> Case:
    rank, kind = pick(1, 2, 2, 3), pick("Max", "Average", "Lp")
    moves = padding(rank, 2, "SAME_UPPER", "SAME_LOWER", "VALID")
    if "pads" in moves:
        moves |= {"ceil_mode": pick(0, 1), "dilations": numbers(1, 3, rank)}
    if kind == "Average":
        moves["count_include_pad"] = pick(0, 1)
    if kind == "Max":
        moves |= {"outputs": pick(1, 2), "storage_order": pick(0, 1)}
    moves |= {"kernel_shape": numbers(3, 5, rank), "strides": numbers(1, 4, rank)}
    return single(f"{kind}Pool", images(2, rank), **moves)


def resize_modes() -> dict[str, Any]:
    transforms = "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"
    return {
        "mode": pick("nearest", "nearest", "linear", "cubic"),
        "coordinate_transformation_mode": pick(*transforms, "half_pixel_symmetric"),
        "nearest_mode": pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
    }


def resize() -> Case:
    modes = resize_modes()
    if random.random() < 0.3:
        sizes = fixed(numbers(1, 20, 2))
        return single("Resize", images(2, 2), None, None, sizes, axes=[2, 3], **modes)
    scales = [1, 1, *(pick(0.5, 0.7, 1.5, 2, 2, 3, 1 / 3) for _ in range(2))]
    return single("Resize", images(2, 2), None, fixed(scales, np.float32), **modes)


def old_resize() -> Case:
    operator, opset, least = pick(("Upsample", 9, 1), ("Resize", 10, 0.6))
    scales = fixed([1, 1, pick(least, 1.5, 2), pick(least, 2.5, 3)], np.float32)
    return single(operator, images(2, 2), scales, version=opset, mode=pick("nearest", "linear"))


def slices() -> Case:
    def bound() -> Constant | list[np.ndarray]:
        if random.random() < 0.3:
            return [whole(np.int64, -9, 9, 2) for _ in range(3)]
        return fixed([pick(*range(-9, 9), -(2**63), 2**40) for _ in range(2)])

    data = [normal(*numbers(0, 8, 2)) for _ in range(3)]
    steps = fixed([pick(1, 1, 2, -1, -3) for _ in range(2)])
    return single("Slice", data, bound(), bound(), fixed([-1, 0]), steps)


def pad() -> Case:
    mode = pick("constant", "edge", "reflect", "wrap")
    amounts = [whole(np.int64, -2 if mode in ("constant", "edge") else 0, 4, 4) for _ in range(3)]
    pads = pick(amounts, Constant(amounts[0]))
    return single("Pad", images(2, 2), pads, normal(), fixed([2, 3]), mode=mode)


def recurrent() -> Case:
    operator, gates = pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction = pick("forward", "reverse", "bidirectional")
    sides, sizes = 1 + (direction == "bidirectional"), [(5, 2), (1, 1), (3, 4)]
    options: dict[str, Any] = {"hidden_size": 3, "direction": direction, "outputs": 2}
    lengths = [whole(np.int32, 1, steps + 1, batch) for steps, batch in sizes]
    operands: list[Operand] = [
        [normal(steps, batch, 2) for steps, batch in sizes],
        weights(sides, 3 * gates, 2),
        weights(sides, 3 * gates, 3),
        pick(None, weights(sides, 6 * gates)),
        pick(None, lengths),
        pick(None, [normal(sides, batch, 3) for _, batch in sizes]),
    ]
    if operator == "GRU":
        options["linear_before_reset"] = pick(0, 1)
    if operator == "LSTM":
        operands += [[normal(sides, batch, 3) for _, batch in sizes], pick(None, weights(sides, 9))]
        options |= {"outputs": 3, "input_forget": pick(0, 0, 1)}
    return single(operator, *operands, **options, **pick({}, {"clip": 0.7}))


def einsum() -> Case:
    equation = pick(
        *("bij,bjk->bik", "bhid,bhjd->bhij", "ij,jk,kl->li", "iij,jk", "...i,...j->...ij"),
        *("ab,cb", "abc,c->b", "a,a->", "i...j,j->...i", "abc,abc->cab", "ab,cd->da"),
    )
    terms = equation.split("->")[0].replace("...", "yz").split(",")
    sizes = [dict(zip("abcdhijklyz", numbers(1, 5, 11), strict=True)) for _ in range(3)]
    operands = ([normal(*(size[axis] for axis in term)) for size in sizes] for term in terms)
    return single("Einsum", *operands, equation=equation)


def conv_integer() -> Case:
    group, dtype = pick(1, 2), pick(np.uint8, np.int8)
    data = [whole(np.uint8, 0, 256, *image.shape) for image in images(4, 2)]
    kernel = Constant(whole(dtype, 0, 256, 6, 4 // group, 3, 2))
    zeros = whole(np.uint8, 0, 256), pick(None, Constant(whole(dtype, 0, 256)))
    return single("ConvInteger", data, kernel, *zeros, group=group, **padding(2, 3))


def transform() -> Case:
    signal = normal(2, pick(6, 15, 1024, 1200, 2058), pick(1, 2))
    # In f32, ONNX Runtime's own error at these lengths is far above the tolerance.
    return single("DFT", signal.astype(np.float64), version=17, inverse=pick(0, 1))


def suppression() -> Case:
    counts = 40, 3, 17
    boxes, scores = [normal(2, n, 4) for n in counts], [normal(2, 3, n) for n in counts]
    limits = fixed([pick(2, 100)]), fixed([pick(0, 0.3)], np.float32), pick(None, normal(1))
    return single("NonMaxSuppression", boxes, scores, *limits)


def regions() -> Case:
    corners = np.sort(random.uniform(0, 9, (5, 2, 2)), 1).reshape(5, 4).astype(np.float32)
    if random.random() < 0.3:
        rois = np.pad(corners, ((0, 0), (1, 0)))
        return single("MaxRoiPool", images(2, 2), rois, pooled_shape=[2, 3], spatial_scale=0.8)
    options = {"output_height": 2, "output_width": 3, "sampling_ratio": pick(0, 2)}
    return single("RoiAlign", images(2, 2), corners, np.zeros(5, np.int64), **options)


def grid_sample() -> Case:
    modes = {
        "mode": pick("nearest", "linear", "cubic"),
        "padding_mode": pick("zeros", "border", "reflection"),
        "align_corners": pick(0, 1),
    }
    return single("GridSample", normal(2, 3, 5, 6), normal(2, 4, 3, 2), **modes)


def unique() -> Case:
    data = [whole(np.int64, 0, 2, rows, 3) for rows in (9, 1, 20)]
    return single("Unique", data, outputs=4, sorted=pick(0, 1), **pick({}, {"axis": 0}))


# Each maker, and how many cases it gives.
SWEEPS: dict[Callable[[], Case], int] = {
    conv: 20,
    conv_transpose: 40,
    pool: 60,
    resize: 60,
    old_resize: 12,
    slices: 60,
    pad: 20,
    recurrent: 40,
    einsum: 30,
    conv_integer: 10,
    transform: 10,
    suppression: 8,
    regions: 10,
    grid_sample: 25,
    unique: 8,
}

"""The steps of a random ONNX graph. Each may be wrong for its operands: ONNX Runtime decides."""

import contextlib
from collections.abc import Callable

import numpy as np
from case import numbers, pick, random
from graph import Graph, Unsuitable, Value
from onnx import TensorProto, numpy_helper
from sweeps import padding, resize_modes


def axis_of(rank: int) -> int:
    return int(random.integers(-rank, rank))


def axes_of(rank: int, least: int = 1) -> list[int]:
    chosen = random.permutation(rank)[: pick(least, 1, 1, 2, 3)]
    return [int(axis) - pick(0, rank) for axis in chosen]


def require(condition: object) -> None:
    if not condition:
        raise Unsuitable


def finite(x: Value) -> Value:
    """For operators that ONNX does not define on NaN, or that sum with weights of zero."""
    require(all(np.isfinite(array).all() for array in x.arrays))
    return x


def filled(x: Value) -> Value:
    """For operators that ONNX does not define on empty tensors."""
    require(all(array.size for array in x.arrays))
    return x


def partner(g: Graph, x: Value, dtype: np.dtype | None = None) -> Value:
    """A value that broadcasts against `x`."""
    kept = [pick(True, True, False) for _ in range(x.rank)] if pick(0, 1) else [True] * x.rank
    start, front = pick(0, 0, 0, 1, x.rank), pick(*[()] * 9, (2,))
    shapes = [
        tuple(size if keeps else 1 for size, keeps in zip(shape, kept, strict=True))
        for shape in g.shapes(x)
    ]
    return g.with_shapes(dtype or x.dtype, [it[start:] if start else front + it for it in shapes])


def fixed_size(x: Value, axis: int) -> int:
    require(len({array.shape[axis] for array in x.arrays}) == 1)
    return x.least(axis)


def unary(g: Graph) -> None:
    operator = pick(
        *("Abs", "Neg", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Log", "Reciprocal", "Erf"),
        *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
        *("Tanh", "Sigmoid", "Not", "BitwiseNot", "IsNaN", "IsInf", "Identity", "Dropout"),
    )
    g.add(operator, g.operand())


def activation(g: Graph) -> None:
    operator, names = pick(
        *((name, "") for name in ("Relu", "Sign", "Softplus", "Softsign", "HardSwish", "Mish")),
        *((name, "alpha") for name in ("LeakyRelu", "Elu", "Celu", "ThresholdedRelu")),
        *(("Selu", "alpha gamma"), ("HardSigmoid", "alpha beta"), ("Shrink", "bias lambd")),
    )
    settings = {name: pick(0.1, 0.5, 2.0) for name in names.split() if pick(0, 1)}
    x = finite(g.operand(kinds="f"))
    if random.random() < 0.15:
        g.add("Gelu", x, approximate=pick("none", "tanh"))
    else:
        g.add(operator, x, **settings)


def binary(g: Graph) -> None:
    x = g.operand()
    operator = pick(
        *("Add", "Add", "Sub", "Sub", "Mul", "Mul", "Equal", "Less", "GreaterOrEqual", "Max"),
        *{"f": ("Pow", "PRelu", "Min"), "b": ("And", "Or", "Xor") * 4}.get(
            x.dtype.kind, ("BitwiseAnd", "BitwiseXor", "Min")
        ),
    )
    g.add(operator, *pick([x, partner(g, x)], [partner(g, x), x]))


def division(g: Graph) -> None:
    x = g.operand(kinds="fiu")
    y = partner(g, x)
    if x.dtype.kind != "f":
        y = g.given([np.where(it == 0, 3, it).astype(x.dtype) for it in y.arrays[: g.data_sets]])
    if pick(0, 1):
        g.add("Div", x, y)
    else:
        g.add("Mod", x, y, fmod=pick(1, int(x.dtype.kind == "f")))


def with_number(g: Graph) -> None:
    x = g.operand(kinds="fi")
    operator = pick("Add", "Sub", "Mul", "Pow" if x.dtype.kind == "f" else "Max")
    number = np.full([1] * pick(0, 0, 1, x.rank + 1), pick(0, 1, 2, 3, 0.5, -1))
    g.add(operator, x, g.constant(number, x.dtype))


def variadic(g: Graph) -> None:
    x = g.operand(kinds="f")
    g.add(pick("Sum", "Mean", "Max", "Min"), x, *(partner(g, x) for _ in range(pick(0, 1, 2, 3))))


def where(g: Graph) -> None:
    x = g.operand()
    g.add("Where", partner(g, x, np.dtype(bool)), *pick([x, partner(g, x)], [partner(g, x), x]))


def clip(g: Graph) -> None:
    x, low, high = finite(g.operand(kinds="fi")), pick(-1.0, 0.0, 2.0), pick(0.5, 1.0, 6.0)
    if g.opset < 11:
        g.add("Clip", x, min=low, max=max(low, high))
    else:
        g.add("Clip", x, *(pick(None, g.constant(bound, x.dtype)) for bound in (low, high)))


def cast(g: Graph) -> None:
    x = g.operand()
    for _ in range(pick(1, 2, 3)):
        to = pick("FLOAT", "FLOAT", "FLOAT16", "DOUBLE", "INT64", "INT32", "INT8", "UINT8", "BOOL")
        if "INT" in to and x.dtype.kind == "f":
            low = 0 if to == "UINT8" else -128
            require(all(((it >= low) & (it < 127)).all() for it in x.arrays))
        x = g.add("Cast", x, to=getattr(TensorProto, to))


def quantize(g: Graph) -> None:
    x = finite(g.operand(1, kinds="f"))
    axis = axis_of(x.rank)
    shape = pick((), (fixed_size(x, axis),))
    scale = g.constant(random.uniform(0.005, 0.1, shape), x.dtype)
    zero = g.constant(random.integers(0, 99, shape), pick(np.uint8, np.int8))
    options = {"axis": axis} if shape else {}
    coded = g.add("QuantizeLinear", x, scale, zero, **options)
    g.add("DequantizeLinear", coded, scale, zero, **options)


def sizes_of(g: Graph, x: Value, axes: list[int]) -> Value:
    return g.add("Gather", g.add("Shape", x), g.constant(axes))


def reshape(g: Graph) -> None:
    x = g.operand()
    wanted = [0] * pick(*range(x.rank + 1)) + pick([-1], [-1, 2], [2, -1], [1, -1, 1], [3, -1, 2])
    if x.rank and pick(0, 1):
        # hipwright takes a computed size of 0 to mean 0, where ONNX copies another size.
        parts = [sizes_of(g, filled(x), axes_of(x.rank)), g.constant([-1])]
        g.add("Reshape", x, g.add("Concat", *parts[:: pick(1, -1)], axis=0))
    else:
        g.add("Reshape", x, g.constant(wanted))


def regroup(g: Graph) -> None:
    x = g.operand(1, 4)
    match pick("Flatten", "Squeeze", "Unsqueeze"):
        case "Flatten":
            g.add("Flatten", x, axis=pick(axis_of(x.rank), x.rank))
        case "Squeeze":
            ones = [axis for axis in range(x.rank) if all(it[axis] == 1 for it in g.shapes(x))]
            require(ones)
            g.add_listing("Squeeze", x, 13, "axes", [pick(*ones) - pick(0, x.rank)])
        case _:
            g.add_listing("Unsqueeze", x, 13, "axes", axes_of(x.rank + 1)[:2])


def transpose(g: Graph) -> None:
    x = g.operand(2)
    g.add("Transpose", x, **pick({}, *[{"perm": random.permutation(x.rank).tolist()}] * 4))


def repeat(g: Graph) -> None:
    x = g.operand(0, 4)
    match pick("Tile", "Expand", "ExpandLike"):
        case "Tile":
            g.add("Tile", x, g.constant([pick(1, 1, 1, 2, 3) for _ in range(x.rank)]))
        case "Expand":
            g.add("Expand", x, g.constant([pick(1, 1, 2, 4) for _ in range(x.rank + pick(0, 1))]))
        case _:
            g.add("Expand", partner(g, x), g.add("Shape", x))


def slices(g: Graph) -> None:
    x = g.operand(1)
    axes = axes_of(x.rank)
    steps = [pick(1, 1, 1, 2, -1, -2) if g.opset > 9 else 1 for _ in axes]
    starts = [pick(0, 1, -2, -99) if step > 0 else pick(-1, -2, 3, 99) for step in steps]
    ends = [pick(-1, 3, 2**62) if step > 0 else pick(0, -4, -(2**62)) for step in steps]
    if g.opset < 10:
        g.add("Slice", x, starts=starts, ends=ends, axes=axes)
        return
    last = g.constant(ends)
    if min(steps) > 0 and random.random() < 0.3:
        last = g.add(pick("Div", "Sub"), sizes_of(g, x, axes), g.constant(2))
    g.add("Slice", x, g.constant(starts), last, g.constant(axes), g.constant(steps))


def split(g: Graph) -> None:
    x = g.operand(1)
    axis, count = axis_of(x.rank), pick(2, 2, 3)
    if pick(0, 1):
        even = {"num_outputs": count} if g.opset >= 18 else {}
        g.add("Split", x, outputs=count, axis=axis, **even)
    else:
        size = fixed_size(x, axis)
        lengths = np.diff([0, *sorted(numbers(0, size + 1, count - 1)), size]).tolist()
        g.add_listing("Split", x, 13, "split", lengths, outputs=count, axis=axis)


def concat(g: Graph) -> None:
    x = g.operand(1)
    parts = [x, *(g.with_shapes(x.dtype, g.shapes(x)) for _ in range(pick(1, 1, 2)))]
    g.add("Concat", *parts[:: pick(1, -1)], axis=axis_of(x.rank))


def pad(g: Graph) -> None:
    x, mode = filled(g.operand(1)), pick("constant", "constant", "edge", "reflect", "wrap")
    amounts = [pick(0, 0, 0, 1, 2, -1 if mode == "constant" else 1) for _ in range(2 * x.rank)]
    require(mode != "wrap" or g.opset >= 19)
    require(all(x.least(at % x.rank) > abs(n) for at, n in enumerate(amounts) if n))
    g.add_listing("Pad", x, 11, "pads", amounts, mode=mode)


def indices(g: Graph, x: Value, axis: int, shapes: list[tuple[int, ...]]) -> Value:
    bound = x.least(axis)
    require(bound)
    low, dtype = -bound if g.opset > 10 else 0, pick(np.int64, np.int32)
    return g.given([np.asarray(random.integers(low, bound, it)).astype(dtype) for it in shapes])


def gather(g: Graph) -> None:
    x = g.operand(1, 4)
    axis, shape = axis_of(x.rank), tuple(numbers(1, 4, pick(0, 1, 2)))
    match pick("Gather", "Gather", "GatherElements", "GatherND"):
        case "Gather":
            g.add("Gather", x, indices(g, x, axis, [shape] * g.data_sets), axis=axis)
        case "GatherElements":
            g.add("GatherElements", x, indices(g, x, axis, g.shapes(x)), axis=axis)
        case _:
            batch = pick(0, min(1, x.rank - 1))
            places = indices(g, x, batch, [(*it[:batch], *shape, 1) for it in g.shapes(x)])
            g.add("GatherND", x, places, **({"batch_dims": 1} if batch else {}))


def scatter(g: Graph) -> None:
    x = finite(g.operand(1, 4, "fi"))
    axis, reduction = axis_of(x.rank), pick("add", "mul", "max", "min")
    if pick(0, 1):
        operands = indices(g, x, axis, g.shapes(x)), finite(g.with_shapes(x.dtype, g.shapes(x)))
        g.add("ScatterElements", x, *operands, axis=axis, reduction=reduction)
    else:
        require(x.least(0) > 1)
        rows = g.with_shapes(x.dtype, [(2, *shape[1:]) for shape in g.shapes(x)])
        g.add("ScatterND", x, g.constant([[-1], [0]]), rows)


def reduce(g: Graph) -> None:
    x = filled(g.operand(1, kinds="fi"))
    kind = pick("Sum", "Sum", "Max", "Min")
    if x.dtype.kind == "f":
        kind = pick(kind, kind, "Mean", "Mean", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
    if kind in ("Max", "Min", "LogSumExp"):
        finite(x)
    since, axes = 13 if kind == "Sum" else 18, axes_of(x.rank, 0)
    g.add_listing(f"Reduce{kind}", x, since, "axes", axes, keepdims=pick(0, 1))


def rank_elements(g: Graph) -> None:
    x = filled(finite(g.operand(1, kinds="fi")))
    axis = axis_of(x.rank)
    match pick("ArgMax", "ArgMin", "TopK", "Hardmax"):
        case "TopK":
            count = g.constant([min(pick(1, 2, 5), x.least(axis))])
            g.add("TopK", x, count, outputs=2, axis=axis, **pick({}, {"largest": 0}))
        case "Hardmax":
            g.add("Hardmax", x, axis=axis)
        case operator:
            last = pick({}, {"select_last_index": 1})
            g.add(operator, x, axis=axis, keepdims=pick(0, 1), **last)


def cumulate(g: Graph) -> None:
    x = g.operand(1, kinds="fi")
    g.add("CumSum", x, g.constant(axis_of(x.rank)), exclusive=pick(0, 1), reverse=pick(0, 1))


def normalize(g: Graph) -> None:
    x = filled(finite(g.operand(2, kinds="f")))
    axis = pick(-1, axis_of(x.rank))
    match pick("Softmax", "Softmax", "LogSoftmax", "Layer", "RMS", "Instance", "Batch", "Lp"):
        case "Layer" | "RMS" as kind:
            shapes = [shape[axis:] for shape in g.shapes(x)]
            count = pick(1, 1 + (kind == "Layer"))
            scales = (finite(g.with_shapes(x.dtype, shapes)) for _ in range(count))
            g.add(f"{kind}Normalization", x, *scales, axis=axis, epsilon=pick(1e-5, 0.1))
        case "Instance" | "Batch" as kind:
            channels = fixed_size(x, 1)
            lists = [g.weights(x.dtype, channels) for _ in range(2 if kind == "Instance" else 3)]
            if kind == "Batch":
                lists.append(g.constant(random.uniform(0.1, 2, channels), x.dtype))
            g.add(f"{kind}Normalization", x, *lists, epsilon=pick(1e-3, 0.1))
        case "Lp":
            g.add("LpNormalization", x, axis=axis, p=pick(1, 2))
        case operator:
            g.add(operator, x, **pick({}, {"axis": axis}, {"axis": axis}))


def product(g: Graph) -> None:
    x, width = g.operand(1, kinds="fi"), pick(1, 3, 8)
    if x.rank == 2 and pick(0, 1):
        flips = pick(0, 1), pick(0, 1)
        shapes = [(shape[1 - flips[0]], width)[:: 1 - 2 * flips[1]] for shape in g.shapes(x)]
        bias = pick(None, g.weights(x.dtype, *pick((), (width,), (1, width), (1, 1))))
        scales = {"alpha": pick(1.0, 0.5), "beta": pick(1.0, -2.0)}
        y = g.with_shapes(x.dtype, shapes)
        g.add("Gemm", filled(x), y, bias, transA=flips[0], transB=flips[1], **scales)
        return
    batch, tail = pick(0, 0, max(x.rank - 2, 0)), pick((width,), (width,), ())
    shapes = [(*shape[: batch * len(tail)], shape[-1], *tail) for shape in g.shapes(x)]
    g.add("MatMul", filled(x), g.with_shapes(x.dtype, shapes))


def convolution(g: Graph) -> None:
    x = filled(finite(g.operand(3, kinds="f")))
    rank, channels = x.rank - 2, fixed_size(x, 1)
    group = pick(1, 1, channels, 1 + (channels % 2 == 0))
    window, width = numbers(1, 4, rank), pick(1, 2, 4)
    moves = padding(rank, 2)
    moves |= {name: numbers(1, 3, rank) for name in ("strides", "dilations")}
    operator, shape = pick(
        *[("Conv", (width * group, channels // group))] * 3, ("ConvTranspose", (channels, width))
    )
    bias = pick(None, g.weights(x.dtype, width * group))
    g.add(operator, x, g.weights(x.dtype, *shape, *window), bias, group=group, **moves)


def pool(g: Graph) -> None:
    x, kind = filled(finite(g.operand(3, kinds="f"))), pick("Max", "Average")
    if random.random() < 0.2:
        g.add(f"Global{kind}Pool", x)
        return
    rank = x.rank - 2
    window = [min(pick(1, 2, 3), x.least(2 + axis)) for axis in range(rank)]
    options = padding(rank, min(window)) | pick({}, {"ceil_mode": 1})
    if kind == "Average":
        options["count_include_pad"] = pick(0, 1)
    g.add(f"{kind}Pool", x, kernel_shape=window, strides=numbers(1, 3, rank), **options)


def resize(g: Graph) -> None:
    x = filled(finite(g.operand(4, 4, "f")))
    scales = g.constant([1, 1, pick(0.5, 1, 1.5, 2), pick(0.75, 1, 2, 3)], np.float32)
    filled(g.add("Resize", x, g.constant([], np.float32), scales, **resize_modes()))


def rearrange(g: Graph) -> None:
    match pick("DepthToSpace", "SpaceToDepth", "Trilu"):
        case "DepthToSpace":
            g.add("DepthToSpace", g.operand(4, 4), blocksize=2, mode=pick("DCR", "CRD"))
        case "SpaceToDepth":
            g.add("SpaceToDepth", g.operand(4, 4), blocksize=2)
        case _:
            g.add("Trilu", g.operand(2), g.constant(pick(-2, 0, 1, 9)), upper=pick(0, 1))


def from_sizes(g: Graph) -> None:
    x = g.operand(1)
    if pick(0, 1):
        fill = numpy_helper.from_array(np.array([pick(0, 1, 2)], x.dtype))
        g.add("ConstantOfShape", g.add("Shape", x), value=fill)
    else:
        length = g.add("Gather", g.add("Shape", x), g.constant(axis_of(x.rank)))
        start, end = pick((g.constant(pick(0, -2, 3)), length), (length, g.constant(0)))
        g.add("Range", start, end, g.constant(pick(1, 2, -1)))


def sized_by_data(g: Graph) -> None:
    x = g.operand(1, 3)
    axis = axis_of(x.rank)
    flags = g.with_shapes(np.dtype(bool), [(shape[axis],) for shape in g.shapes(x)])
    if pick(0, 1):
        g.add("Compress", x, flags, axis=axis)
    else:
        g.add("Gather", x, g.add("NonZero", flags), axis=axis)


# Each step, and how often it is taken.
STEPS: dict[Callable[[Graph], None], int] = {
    **dict.fromkeys([division, variadic, clip, quantize, scatter, cumulate, resize], 1),
    **dict.fromkeys([with_number, where, cast, repeat, split, concat, pad, rank_elements], 2),
    **dict.fromkeys([pool, rearrange, from_sizes, sized_by_data, activation, gather], 2),
    **dict.fromkeys([unary, reshape, regroup, transpose, slices, reduce, normalize], 3),
    **dict.fromkeys([binary, product, convolution], 4),
}


def random_graph(seed: int) -> Graph:
    random.bit_generator.state = np.random.PCG64(seed).state
    g, length = Graph(), random.integers(2, 14)
    steps = [step for step, weight in STEPS.items() for _ in range(weight)]
    while len(g.nodes) < length:
        with contextlib.suppress(Unsuitable), np.errstate(all="ignore"):
            pick(*steps)(g)
    return g

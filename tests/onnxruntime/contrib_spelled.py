"""The com.microsoft operators without a CPU kernel, beside what they stand for in standard ones."""

from collections.abc import Iterator

import numpy as np
import onnx
from case import Case, fixed, normal, weights
from contrib import contrib, tokens
from control import HEADER


def meaning(case: Case, text: str, constants: str = "float unused = {0}") -> Case:
    """`text` computes `out0`, `out1`, .. from `in0`, `in1`, .., in ONNX's syntax."""
    spelled = onnx.parser.parse_model(f"{HEADER} g () => () <{constants}> {{ {text} }}")
    for part in "input", "output", "initializer":
        getattr(spelled.graph, part).extend(getattr(case.model.graph, part))
    return Case(case.model, case.data_sets, spelled)


def pictures(channels: int) -> list[np.ndarray]:
    return [normal(2, 5, 4, channels), normal(1, 3, 6, channels)]


TO_FRONT, TO_BACK = "Transpose <perm = [0, 3, 1, 2]>", "Transpose <perm = [0, 2, 3, 1]>"


def spelled_out() -> Iterator[Case]:
    yield meaning(
        contrib("BiasAdd", tokens(8), weights(8), tokens(8)), "out0 = Sum (in0, in1, in2)"
    )
    yield meaning(
        contrib("BiasSplitGelu", tokens(8), weights(8)),
        """x = Add (in0, in1)  value, gate = Split <axis = -1, num_outputs = 2> (x)
        open = Gelu (gate)  out0 = Mul (value, open)""",
    )
    yield meaning(
        contrib("GemmFastGelu", tokens(8), weights(8, 5), weights(5)),
        'p = MatMul (in0, in1)  x = Add (p, in2)  out0 = Gelu <approximate = "tanh"> (x)',
    )
    yield meaning(
        contrib("SimplifiedLayerNormalization", tokens(8), weights(8)),
        "out0 = SimplifiedLayerNormalization (in0, in1)",
    )
    for axes, is_inner in ("1", 1), ("0", 0):
        shape = (2, 1, 4, 5) if is_inner else (1, 3, 4, 5)
        scores = normal(2, 3, 4, 5), normal(*shape).squeeze(int(axes))
        yield meaning(
            contrib("BiasSoftmax", *scores, axis=2, is_inner_broadcast=is_inner),
            """bias = Unsqueeze (in1, axes)  x = Add (in0, bias)  rows = Flatten <axis = 2> (x)
            y = Softmax (rows)  sizes = Shape (x)  out0 = Reshape (y, sizes)""",
            f"int64[1] axes = {{{axes}}}",
        )
    yield from channels_last()
    yield from relative_positions()


def channels_last() -> Iterator[Case]:
    operands = pictures(4), weights(6, 3, 2, 2), weights(6)
    yield meaning(
        contrib("NhwcConv", *operands, group=2, pads=[1, 0, 1, 1]),
        f"""x = {TO_FRONT} (in0)  w = {TO_FRONT} (in1)
        y = Conv <group = 2, pads = [1, 0, 1, 1]> (x, w, in2)  out0 = {TO_BACK} (y)""",
    )
    yield meaning(
        contrib(
            "NhwcFusedConv",
            pictures(4),
            weights(6, 4, 1, 1),
            weights(6),
            pictures(6),
            activation="Relu",
        ),
        f"""x = {TO_FRONT} (in0)  c = Conv (x, in1, in2)  y = {TO_BACK} (c)
        sum = Add (y, in3)  out0 = Relu (sum)""",
    )
    norm = "GroupNormalization <num_groups = 2>"
    yield meaning(
        contrib(
            "GroupNorm",
            pictures(6),
            weights(6),
            weights(6),
            groups=2,
            activation=0,
            channels_last=1,
        ),
        f"x = {TO_FRONT} (in0)  y = {norm} (x, in1, in2)  out0 = {TO_BACK} (y)",
    )
    yield meaning(
        contrib(
            "GroupNorm",
            normal(2, 6, 3, 4),
            weights(6),
            weights(6),
            groups=2,
            activation=1,
            channels_last=0,
        ),
        f"y = {norm} (in0, in1, in2)  gate = Sigmoid (y)  out0 = Mul (y, gate)",
    )
    for skip, axes in (normal(2, 3, 4, 6), "2, 3, 4, 6"), (normal(2, 6), "2, 1, 1, 6"):
        inputs = normal(2, 3, 4, 6), weights(6), weights(6), skip, weights(6)
        yield meaning(
            contrib("SkipGroupNorm", *inputs, groups=2, activation=0, outputs=2),
            f"""skip = Reshape (in3, sizes)  out1 = Sum (in0, skip, in4)  x = {TO_FRONT} (out1)
            y = {norm} (x, in1, in2)  out0 = {TO_BACK} (y)""",
            f"int64[4] sizes = {{{axes}}}",
        )


def relative_positions() -> Iterator[Case]:
    """T5's buckets: exact up to a distance, and then logarithmic."""
    length, heads, count, farthest = 40, 3, 16, 30
    ahead = np.arange(length) - np.arange(length)[:, None]
    for both_ways in 0, 1:
        own = count // (1 + both_ways)
        distance, exact = abs(ahead) if both_ways else np.maximum(-ahead, 0), own // 2
        steps = np.log(np.maximum(distance, 1) / exact) / np.log(farthest / exact) * (own - exact)
        bucket = np.where(
            distance < exact, distance, np.minimum(exact + steps.astype(int), own - 1)
        )
        bucket += (ahead > 0) * both_ways * own
        sizes = fixed(length), fixed(length)
        options = {"max_distance": farthest, "is_bidirectional": both_ways}
        yield meaning(
            contrib("RelativePositionBias", normal(count, heads), *sizes, **options),
            "table = Reshape (in0, sizes)  out0 = Gather <axis = 2> (table, bucket)",
            f"""int64[3] sizes = {{1, {heads}, {count}}},
            int64[{length}, {length}] bucket = {{{", ".join(map(str, bucket.ravel()))}}}""",
        )

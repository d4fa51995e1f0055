"""Single operators at the edges of their definitions, which ONNX's own cases leave out."""

from collections.abc import Iterator

import numpy as np
from case import Case, Operand, fixed, normal, single, weights, whole
from contrib import contrib


def dropped_operators() -> Iterator[Case]:
    image = [normal(1, 2, 5, 6), normal(2, 2, 7, 5)]
    for operator in "Affine", "ScaledTanh", "ParametricSoftplus":
        yield single(operator, image, version=7, alpha=2.0, beta=0.5)
    yield single("Scale", image, version=7, scale=2.0)
    yield single("Crop", image, version=7, border=[1, 0, 2, 3])
    yield single("Crop", image, version=7, border=[1, 2, 0, 0], scale=[2, 3])
    yield single("DynamicSlice", image, fixed([1]), fixed([-1]), fixed([2]), version=7)


def edges() -> Iterator[Case]:
    yield single("Acosh", -np.geomspace(1, 1e9, 200, dtype=np.float32))
    # The span of each range overflows its type.
    for dtype, limit in (np.int16, 30_000), (np.int32, 2_000_000_000):
        bounds = [np.array(bound, dtype) for bound in (-limit, limit, limit // 2)]
        yield single("Range", *bounds)
        yield single("Range", *(fixed(bound, dtype) for bound in bounds))
    yield single("Compress", normal(2, 3), np.array([False, True, True, True, True]), axis=1)
    flags, places, updates = normal(4, 6) > 0, whole(np.int64, 0, 4, 5, 1), normal(5, 6) > 0
    for reduction in "add", "mul":
        yield single("ScatterND", flags, places, updates, reduction=reduction)


def windows_larger_than_the_image() -> Iterator[Case]:
    images = [normal(1, 2, 9, 8), normal(1, 2, 2, 7), normal(1, 2, 1, 2)]
    for operator in "MaxPool", "AveragePool", "LpPool":
        yield single(operator, images, kernel_shape=[3, 3], strides=[3, 2])
    yield single("AveragePool", images[1], kernel_shape=[3, 2], strides=[3, 2], count_include_pad=1)


def sequences_of_no_steps() -> Iterator[Case]:
    for operator, gates, outputs in ("RNN", 1, 2), ("GRU", 3, 2), ("LSTM", 4, 3):
        layer = normal(3, 2, 2), weights(2, 3 * gates, 2), weights(2, 3 * gates, 3), None
        states = [normal(2, 2, 3) for _ in range(outputs - 1)]
        operands = *layer, np.array([0, 2], np.int32), *states
        yield single(operator, *operands, hidden_size=3, direction="bidirectional", outputs=outputs)


def optimised_forms() -> Iterator[Case]:
    parameters = {"activation_alpha": 0.3, "activation_beta": 0.6, "activation_gamma": 1.2}
    for name in "Selu", "ParametricSoftplus":
        yield contrib("FusedGemm", normal(3, 4), weights(4, 5), activation=name, **parameters)

    def attend(new: int, old: int, lengths: list[int], *rest: Operand, rotary: int = 0) -> Case:
        q, k, v = (normal(2, new, width) for width in (64, 32, 32))
        caches = normal(2, 2, old, 16), normal(2, 2, old, 16)
        counts = np.array(lengths, np.int32) - 1, np.array(new + old, np.int32)
        options = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, "do_rotary": rotary}
        return contrib("GroupQueryAttention", q, k, v, *caches, *counts, *rest, **options)

    yield attend(4, 0, [4, 2])
    tables = weights(9, 8), weights(9, 8)
    yield attend(3, 0, [3, 3], *tables, np.array([[2, 0, 7], [5, 5, 1]]), rotary=1)
    yield attend(1, 5, [6, 6], *tables, np.array([[2], [7]]), rotary=1)


CORNERS = (
    dropped_operators,
    edges,
    windows_larger_than_the_image,
    sequences_of_no_steps,
    optimised_forms,
)

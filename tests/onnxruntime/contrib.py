"""The com.microsoft operators that ONNX Runtime can run on a CPU."""

from collections.abc import Iterator

import numpy as np
from case import Attribute, Case, Constant, Operand, fixed, normal, single, weights, whole


def contrib(operator: str, *operands: Operand, **attributes: Attribute) -> Case:
    return single(f"com.microsoft.{operator}", *operands, **attributes)


def tokens(width: int) -> list[np.ndarray]:
    return [normal(2, 5, width), normal(1, 3, width)]


def fused() -> Iterator[Case]:
    for operator in "BiasGelu", "FastGelu":
        yield contrib(operator, tokens(8), weights(8))
    for operator in "Gelu", "QuickGelu":
        yield contrib(operator, tokens(8))
    yield contrib("SkipLayerNormalization", tokens(8), tokens(8), *(weights(8) for _ in range(3)))
    yield contrib("SkipSimplifiedLayerNormalization", tokens(8), tokens(8), weights(8), weights(8))
    yield single("SimplifiedLayerNormalization", tokens(8), weights(8))
    ids, tables = whole(np.int32, 0, 9, 2, 4), (weights(9, 8), weights(6, 8), weights(2, 8))
    mask = np.array([[1, 1, 1, 0], [1, 1, 0, 0]], np.int32)
    yield contrib(
        "EmbedLayerNormalization", ids, ids % 2, *tables, weights(8), weights(8), mask, outputs=2
    )
    yield contrib("FusedMatMul", normal(2, 4, 3), normal(2, 5, 4), transA=1, transB=1, alpha=0.5)
    yield contrib("FusedMatMul", normal(3, 2, 4), normal(2, 4, 5), transBatchA=1)
    operands = normal(1, 2, 5, 5), weights(3, 2, 3, 3), weights(3), normal(1, 3, 3, 3)
    yield contrib("FusedConv", *operands, activation="Clip", activation_params=[-1.0, 0.5])
    product = normal(3, 4), weights(4, 5), weights(5)
    yield contrib("FusedGemm", *product, activation="LeakyRelu", activation_alpha=0.3)


def attention() -> Iterator[Case]:
    projection = normal(2, 4, 8), weights(8, 24), weights(24)
    lengths, mask = np.array([4, 2], np.int32), np.array([[1, 1, 1, 0], [1, 0, 1, 1]], np.int32)
    for given in None, lengths, mask, np.array([4, 3, 1, 0], np.int32):
        yield contrib("Attention", *projection, given, None, normal(2, 2, 4, 4), num_heads=2)
    past = normal(2, 2, 2, 3, 4)
    yield contrib("Attention", *projection, None, past, num_heads=2, unidirectional=1, outputs=2)
    parts = normal(2, 3, 8), normal(2, 4, 8), normal(2, 4, 12)
    yield contrib("MultiHeadAttention", *parts, weights(28), mask, num_heads=2, scale=0.3)
    step = (*(normal(2, 2, 8) for _ in range(3)), None, None, normal(1, 2, 2, 5), past[0], past[1])
    yield contrib("MultiHeadAttention", *step, num_heads=2, unidirectional=1, outputs=3)

    angles = normal(16, 8)
    tables = Constant(np.cos(angles)), Constant(np.sin(angles))
    for positions in np.array([3]), whole(np.int64, 0, 16, 2, 5):
        yield contrib("RotaryEmbedding", normal(2, 5, 32), positions, *tables, interleaved=1)
    steps = (5, 0), (1, 5), (3, 6)
    q, k, v = ([normal(1, new, width) for new, _ in steps] for width in (64, 32, 32))
    packed = [np.concatenate(parts, 2) for parts in zip(q, k, v, strict=True)]
    caches = [[normal(1, 2, old, 16) for _, old in steps] for _ in range(2)]
    totals = [np.array(new + old, np.int32) for new, old in steps]
    rest = *caches, [(total - 1).reshape(1) for total in totals], totals
    heads = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    yield contrib("GroupQueryAttention", q, k, v, *rest, **heads, local_window_size=3)
    yield contrib("GroupQueryAttention", packed, None, None, *rest, *tables, **heads, do_rotary=1)
    sinks = None, None, None, None, weights(4)
    yield contrib("GroupQueryAttention", q, k, v, *rest, *sinks, **heads, softcap=2.0)


def coded(*shape: int) -> tuple[Operand, Operand, Operand]:
    return whole(np.uint8, 0, 256, *shape), *parameters(0.0173)


def parameters(scale: float) -> tuple[Operand, Operand]:
    return fixed(scale, np.float32), Constant(whole(np.uint8, 100, 150))


def quantized() -> Iterator[Case]:
    for operator in "QLinearAdd", "QLinearMul":
        yield contrib(operator, *coded(3, 4), *coded(4), *parameters(0.031))
    yield contrib("QLinearSigmoid", *coded(3, 4), *parameters(0.009))
    yield contrib("QLinearLeakyRelu", *coded(3, 4), *parameters(0.02), alpha=0.2)
    yield contrib("QLinearSoftmax", *coded(3, 4), *parameters(1 / 256), opset=13, axis=1)
    yield contrib("QLinearConcat", *parameters(0.02), *coded(3, 4), *coded(2, 4), axis=0)
    yield contrib("QLinearWhere", normal(4) > 0, *coded(4), *coded(4), *parameters(0.02))
    yield contrib(
        "QLinearGlobalAveragePool", *coded(1, 3, 4, 5), *parameters(0.01), channels_last=1
    )
    yield contrib("QLinearAveragePool", *coded(1, 2, 5, 5), *parameters(0.01), kernel_shape=[3, 3])

    # Seven bits, since x86 without VNNI saturates sums of pairs of larger products.
    matrix, scales = Constant(whole(np.int8, -64, 64, 8, 6)), Constant(abs(normal(6)) / 50)
    zeros = Constant(whole(np.int8, -9, 9, 6))
    yield contrib("DynamicQuantizeMatMul", tokens(8), matrix, scales, zeros, weights(6))
    x, scale, zero = coded(2, 3, 8)
    yield contrib("MatMulIntegerToFloat", x, matrix, scale, scales, zero, zeros, weights(6))
    yield contrib(
        "QAttention", x, matrix, weights(6), scale, scales, None, zero, zeros, num_heads=2
    )
    product = *coded(3, 8), matrix, scales, zeros, Constant(whole(np.int32, -999, 999, 6))
    yield contrib("QGemm", *product, alpha=0.5)
    yield contrib("QGemm", *product, *parameters(0.1))


def packed() -> Iterator[Case]:
    def octets(*shape: int) -> Constant:
        return Constant(whole(np.uint8, 0, 256, *shape))

    scales = Constant(normal(15) / 99)
    for bits, zeros in (4, None), (4, octets(5, 2)), (8, octets(5, 3)):
        sizes = {"K": 40, "N": 5, "bits": bits, "block_size": 16}
        yield contrib("MatMulNBits", tokens(40), octets(5, 3, 2 * bits), scales, zeros, **sizes)
    for kind in 0, 1:
        sizes = {"K": 16, "N": 4, "block_size": 32, "quant_type": kind}
        yield contrib("MatMulBnb4", tokens(16), octets(32), weights(2), **sizes)
    for zeros in None, octets(6, 1):
        table = octets(6, 16), whole(np.int64, -6, 6, 2, 3), weights(6, 2), zeros
        yield contrib("GatherBlockQuantized", *table, block_size=16)
    for zeros in None, octets(5, 2):
        sizes = {"K": 96, "N": 5, "bits": 4, "block_size": 32}
        yield contrib("MatMulNBits", tokens(96), octets(5, 3, 16), scales, zeros, **sizes)


def quantized_layers() -> Iterator[Case]:
    picture = coded(2, 6, 5, 4)
    yield contrib("NhwcMaxPool", picture[0], kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1)
    yield contrib("NhwcMaxPool", whole(np.int8, -99, 0, 1, 7, 3), kernel_shape=[3], pads=[1, 1])
    kernel = (
        Constant(whole(np.int8, -64, 64, 6, 2, 3, 3)),
        fixed(0.003, np.float32),
        fixed(0, np.int8),
    )
    bias = Constant(whole(np.int32, -999, 999, 6))
    options: dict[str, Attribute] = {"channels_last": 1, "group": 2, "pads": [1, 1, 1, 1]}
    yield contrib("QLinearConv", *picture, *kernel, *parameters(0.0171), bias, **options)
    for dtype in np.uint8, np.int16:
        scales, zeros = Constant(abs(normal(8)) / 50), Constant(whole(dtype, 0, 99, 8))
        yield contrib("QuantizeLinear", tokens(8), scales, zeros, axis=2)
        yield contrib("DequantizeLinear", whole(dtype, 0, 256, 3, 8), scales, zeros, axis=1)

    ids, mask = whole(np.int32, 0, 9, 2, 4), np.array([[1, 1, 1, 0], [1, 1, 0, 0]], np.int32)
    shapes = (9, 8), (6, 8), (2, 8), (8,), (8,)
    tables = (Constant(whole(np.uint8, 0, 256, *shape)) for shape in shapes)
    steps, offsets = zip(*(parameters(0.01 + at / 500) for at in range(5)), strict=True)
    yield contrib(
        "QEmbedLayerNormalization", ids, ids % 2, *tables, mask, *steps, *offsets, outputs=2
    )

    for sides, per_gate in (1, ()), (2, ()), (1, (12,)), (2, (12,)):
        w, r = (Constant(whole(np.int8, -64, 64, sides, rows, 12)) for rows in (5, 3))
        scale, zero = (
            Constant(abs(normal(sides, *per_gate)) / 50),
            fixed(np.zeros((sides, *per_gate)), np.int8),
        )
        x = [normal(4, 2, 5), normal(2, 1, 5)]
        operands = x, w, r, weights(sides, 24), None, None, None, None, scale, zero, scale, zero
        direction = "bidirectional" if sides == 2 else "forward"
        yield contrib(
            "DynamicQuantizeLSTM", *operands, hidden_size=3, direction=direction, outputs=3
        )


def early_forms() -> Iterator[Case]:
    """Operators that were here before the standard had them."""
    yield contrib("TransposeMatMul", normal(4, 3), normal(4, 5), transA=1, alpha=2.0)
    yield contrib("GatherND", tokens(8), fixed([[0, 2], [0, 1]], np.int32))
    yield contrib("GridSample", normal(1, 2, 4, 5), normal(1, 3, 3, 2), mode="bilinear")
    yield contrib("Range", np.array(2, np.float32), fixed(5, np.float32), fixed(0.5, np.float32))
    yield contrib("Range", np.array(2), fixed(6))
    yield contrib("Trilu", tokens(8), fixed(1), upper=0)


FAMILIES = fused, attention, quantized, packed, quantized_layers, early_forms

"""The operators that compare.py times, at any size and in f32 or f16."""

from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import onnx
import torch
import torch.nn.functional as F
import torchvision
from case import Case, Varying, described
from onnx import helper, numpy_helper
from torch import Tensor

Cases = dict[str, Case]
POOL = 1_000_003


@dataclass
class Data:
    """Seeded operands, of which many cases share the large ones."""

    batch: int
    side: int
    edge: int
    dtype: type = np.float32

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(0)
        # Drawing every element afresh would take longer than all the timing.
        self.normal: np.ndarray = self.random.standard_normal(POOL, np.float32).astype(self.dtype)
        self.uniform: np.ndarray = (self.random.random(POOL, np.float32) + 1e-3).astype(self.dtype)
        self.image = self.floats(self.batch, 64, self.side, self.side)
        self.quarter = self.floats(self.batch, 64, self.side // 2, self.side // 2)
        self.height = self.batch * self.side**2 // 12
        self.rows = self.floats(self.height, 768)
        self.positive = self.fractions(self.height, 768)
        self.cube = self.floats(self.edge, self.edge, self.edge)

    def drawn(self, pool: np.ndarray, shape: tuple[int, ...]) -> Varying:
        return Varying(np.resize(np.roll(pool, self.random.integers(POOL)), shape))

    def floats(self, *shape: int) -> Varying:
        return self.drawn(self.normal, shape)

    def fractions(self, *shape: int) -> Varying:
        return self.drawn(self.uniform, shape)

    def weights(self, *shape: int) -> np.ndarray:
        return (self.floats(*shape).values / np.prod(shape[1:]) ** 0.5).astype(self.dtype)

    def indices(self, bound: int, *shape: int) -> Varying:
        return Varying(self.random.integers(0, bound, shape))

    def shuffles(self, rows: int, length: int) -> np.ndarray:
        few = np.tile(np.arange(length), (min(rows, 101), 1))
        return np.resize(self.random.permuted(few, axis=1), (rows, length))

    def distinct(self, rows: int, length: int) -> Varying:
        """PyTorch breaks ties in no fixed order."""
        return Varying((self.shuffles(rows, length) / length).astype(self.dtype))


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def pointwise(d: Data) -> Cases:
    unary = {
        "Relu": F.relu,
        "Sigmoid": torch.sigmoid,
        "Tanh": torch.tanh,
        "Erf": torch.erf,
        "Exp": torch.exp,
        "Gelu": F.gelu,
        "Softplus": F.softplus,
        "Elu": F.elu,
        "HardSwish": F.hardswish,
        "Mish": F.mish,
        "Sin": torch.sin,
        "Atan": torch.atan,
    }
    channels = np.ones_like(d.weights(64))
    return {
        **{name: Case(name, function, d.rows) for name, function in unary.items()},
        "Log": Case("Log", torch.log, d.positive),
        "Pow": Case("Pow", lambda x, _: x**1.75, d.positive, np.array(1.75, d.dtype)),
        "Add, by channel": Case("Add", torch.add, d.image, d.weights(64, 1, 1)),
        "Where": Case("Where", torch.where, Varying(d.rows.values > 0), d.rows, d.positive),
        "Cast to f16": Case("Cast", Tensor.half, d.rows, to=onnx.TensorProto.FLOAT16),
        "QuantizeLinear": Case(
            "QuantizeLinear",
            lambda x, scale: (x / scale).round_().clamp_(0, 255).byte(),
            d.rows,
            np.array(1 / 16, d.dtype),
        ),
        "BatchNormalization": Case("BatchNormalization", F.batch_norm, d.image, *[channels] * 4),
    }


def dynamic_quantize(x: Tensor) -> tuple[Tensor, ...]:
    low, high = x.aminmax()
    scale = ((high - low).double() / 255).float()
    zero = (-low / scale).round()
    return (x / scale).round_().add_(zero).clamp_(0, 255).byte(), scale, zero.byte()


def reductions(d: Data) -> Cases:
    kinds = {"ReduceSum": torch.sum, "ReduceMax": torch.amax, "ReduceL2": torch.norm}
    scale, shift, line = d.weights(64), d.weights(64), d.weights(768)
    return {
        **{
            f"{name}, axis {at}": Case(
                name, lambda x, _, f=function, at=at: f(x, dim=at, keepdim=True), d.cube, ints(at)
            )
            for name, function in kinds.items()
            for at in range(3)
        },
        **{
            f"ArgMax, axis {at}": Case(
                "ArgMax", partial(torch.argmax, dim=at, keepdim=True), d.cube, axis=at
            )
            for at in (0, 2)
        },
        "ReduceMean, all axes": Case("ReduceMean", torch.mean, d.positive, keepdims=0),
        "DynamicQuantizeLinear": Case("DynamicQuantizeLinear", dynamic_quantize, d.rows, outputs=3),
        "Softmax": Case("Softmax", lambda x: x.softmax(-1), d.rows),
        "LogSoftmax": Case("LogSoftmax", lambda x: x.log_softmax(-1), d.rows),
        "Softmax, by channel": Case("Softmax", lambda x: x.softmax(1), d.image, axis=1),
        "Softmax, of 50257": Case("Softmax", lambda x: x.softmax(-1), d.floats(d.edge, 50257)),
        "LayerNormalization": Case(
            "LayerNormalization", lambda x, *by: F.layer_norm(x, [768], *by), d.rows, line, line
        ),
        "InstanceNormalization": Case(
            "InstanceNormalization",
            lambda x, *by: F.instance_norm(x, None, None, *by),
            *(d.image, scale, shift),
        ),
        "GroupNormalization": Case(
            "GroupNormalization",
            lambda x, *by: F.group_norm(x, 8, *by),
            *(d.image, scale, shift),
            num_groups=8,
        ),
        "LRN": Case("LRN", lambda x: F.local_response_norm(x, 5), d.quarter, size=5),
        "MaxPool": Case(
            "MaxPool",
            lambda x: F.max_pool2d(x, 3, 2, 1),
            d.image,
            kernel_shape=[3, 3],
            strides=[2, 2],
            pads=[1] * 4,
        ),
        "AveragePool": Case(
            "AveragePool",
            lambda x: F.avg_pool2d(x, 2),
            d.image,
            kernel_shape=[2, 2],
            strides=[2, 2],
        ),
        "GlobalAveragePool": Case("GlobalAveragePool", lambda x: x.mean((2, 3), True), d.image),
    }


def movement(d: Data) -> Cases:
    border, ends = ints(0, 0, 1, 1, 0, 0, 1, 1), ints(d.side, d.side)
    pixels = Varying(d.image.values.reshape(d.batch, d.side, d.side, 64))
    transposes = [(d.cube, "021"), (d.cube, "102"), (d.cube, "210")]
    return {
        **{
            f"Transpose {order}": Case(
                "Transpose",
                lambda x, order=order: x.permute(*map(int, order)).contiguous(),
                x,
                perm=list(map(int, order)),
            )
            for x, order in [*transposes, (d.image, "0231"), (pixels, "0312")]
        },
        "Concat": Case("Concat", lambda *xs: torch.cat(xs, 1), d.image, d.image, axis=1),
        "Pad": Case("Pad", lambda x, _: F.pad(x, [1] * 4), d.image, border),
        "Pad, reflecting": Case(
            "Pad", lambda x, _: F.pad(x, [1] * 4, "reflect"), d.image, border, mode="reflect"
        ),
        "Slice, strided": Case(
            "Slice",
            lambda x, *_: x[..., ::2, ::2].contiguous(),
            *(d.image, ints(0, 0), ends, ints(2, 3), ints(2, 2)),
        ),
        "Tile": Case("Tile", lambda x, _: x.repeat(4, 4), d.floats(d.height // 4, 192), ints(4, 4)),
        "DepthToSpace": Case(
            "DepthToSpace", lambda x: F.pixel_shuffle(x, 2), d.image, blocksize=2, mode="CRD"
        ),
        "Trilu": Case("Trilu", torch.triu, d.cube),
    }


def indexing(d: Data) -> Cases:
    shuffles, count = Varying(d.shuffles(d.height, 768)), d.height // 4
    places, updates = Varying(d.shuffles(1, d.height).T[:count]), d.floats(count, 768)
    return {
        "Gather, rows": Case(
            "Gather", lambda x, at: x.index_select(0, at), d.rows, d.indices(d.height, d.height)
        ),
        "Gather, columns": Case(
            "Gather", lambda x, at: x.index_select(1, at), d.rows, d.indices(768, 768), axis=1
        ),
        "GatherElements": Case(
            "GatherElements", lambda x, at: x.gather(1, at), d.rows, shuffles, axis=1
        ),
        "ScatterND": Case(
            "ScatterND", lambda x, at, new: x.index_copy(0, at[:, 0], new), d.rows, places, updates
        ),
        "ScatterND, adding": Case(
            "ScatterND",
            lambda x, at, new: x.index_add(0, at[:, 0], new),
            *(d.rows, d.indices(count, count, 1), updates),
            reduction="add",
        ),
        **{
            f"ScatterElements{suffix}": Case(
                "ScatterElements",
                lambda x, at, new, f=function: f(x, 1, at, new),
                *(d.rows, at, d.positive),
                axis=1,
                reduction=reduction,
            )
            for suffix, reduction, function, at in [
                ("", "none", torch.scatter, shuffles),
                (", adding", "add", torch.scatter_add, d.indices(768, d.height, 768)),
            ]
        },
        "NonZero": Case("NonZero", lambda x: x.nonzero().T, Varying(d.rows.values > 1)),
    }


def ordering(d: Data) -> Cases:
    def top(k: int, x: Varying) -> Case:
        return Case("TopK", lambda x, _: x.topk(k), x, ints(k), outputs=2)

    def running_sum(axis: int, x: Varying) -> Case:
        return Case("CumSum", lambda x, _: x.cumsum(axis), x, np.array(axis))

    long = d.height * 48
    return {
        "CumSum, axis 0": running_sum(0, d.rows),
        "CumSum, axis 1": running_sum(1, d.rows),
        "CumSum, one line": running_sum(0, Varying(d.rows.values.reshape(-1))),
        "TopK, 2 of 64": top(2, d.distinct(d.height, 64)),
        "TopK, 50 of 50257": top(50, d.distinct(d.batch, 50257)),
        "TopK, 300 of one line": top(300, d.distinct(1, long)),
        "TopK, all of 768": top(768, d.distinct(d.height // 8, 768)),
        "TopK, all of one line": top(long, d.distinct(1, long)),
    }


def suppress(boxes: Tensor, scores: Tensor, *_: Tensor) -> Tensor:
    """The first 200 boxes of each class that overlap no better one by more than half."""
    kept = [torchvision.ops.nms(boxes[0], each, 0.5)[:200] for each in scores[0]]
    return torch.cat([torch.stack([at * 0, at * 0 + kind, at], 1) for kind, at in enumerate(kept)])


def sampling(d: Data) -> Cases:
    count, half = d.side * 20, d.side // 2
    corners = d.fractions(1, count, 2).values
    boxes = Varying(np.concatenate([corners, corners + d.dtype(0.1)], axis=2))
    regions = Varying(boxes.values[0, : 32 * d.batch] * d.dtype(d.side * 0.9))
    grid = Varying(d.fractions(d.batch, half, half, 2).values * 2 - 1)
    modes = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}
    return {
        **{
            f"Resize, {mode}": Case(
                "Resize",
                lambda x, _, mode=theirs: F.interpolate(x, scale_factor=2, mode=mode),
                *(d.quarter, None, np.array([1, 1, 2, 2], np.float32)),
                mode=mode,
            )
            for mode, theirs in modes.items()
        },
        "Resize, linear to 0.7": Case(
            "Resize",
            lambda x, _: F.interpolate(x, d.side * 7 // 10, mode="bilinear"),
            *(d.image, None, None, ints(d.batch, 64, *[d.side * 7 // 10] * 2)),
            mode="linear",
        ),
        "GridSample": Case(
            "GridSample", partial(F.grid_sample, align_corners=False), d.quarter, grid
        ),
        "RoiAlign": Case(
            "RoiAlign",
            lambda x, boxes, at: torchvision.ops.roi_align(
                x, torch.cat([at[:, None].to(x), boxes], 1), 7, 1, 2, True
            ),
            *(d.image, regions, d.indices(d.batch, len(regions.values))),
            output_height=7,
            output_width=7,
            sampling_ratio=2,
        ),
        "NonMaxSuppression": Case(
            "NonMaxSuppression",
            suppress,
            boxes,
            Varying(d.distinct(d.batch, count).values[None]),
            *(ints(200), np.array(0.5, np.float32)),
        ),
    }


@cache
def recurrent_layer(kind: str, order: str, w: Tensor, r: Tensor) -> torch.nn.Module:
    """`order` lists ONNX's gates as PyTorch keeps them."""
    layer = getattr(torch.nn, kind)(256, 256, bias=False).to(w)
    for ours, theirs in ((w, layer.weight_ih_l0), (r, layer.weight_hh_l0)):
        theirs.copy_(ours.view(len(order), 256, 256)[list(map(int, order))].flatten(0, 1))
    return layer


def loops(d: Data) -> Cases:
    def layer(kind: str, order: str, **attributes: int) -> Case:
        def in_torch(x: Tensor, w: Tensor, r: Tensor) -> Tensor:
            return recurrent_layer(kind, order, w, r)(x)[0][:, None]

        w, r = (d.weights(len(order) * 256, 256)[None] for _ in "WR")
        x = d.floats(d.side, d.batch, 256)
        return Case(kind, in_torch, x, w, r, outputs=1, hidden_size=256, **attributes)

    def iterate(_limit: Tensor, _condition: Tensor, x: Tensor) -> Tensor:
        for _ in range(d.side):
            x = torch.sigmoid(x @ placed(x.device))
        return x

    state, matrix = d.floats(d.batch, 256), d.weights(256, 256)
    body = helper.make_graph(
        [
            helper.make_node("MatMul", ["x", "w"], ["product"]),
            helper.make_node("Sigmoid", ["product"], ["next"]),
            helper.make_node("Identity", ["going"], ["still"]),
        ],
        "body",
        [
            described("i", np.int64, ()),
            described("going", bool, ()),
            described("x", d.dtype, state.values.shape),
        ],
        [described("still", bool, ()), described("next", d.dtype, state.values.shape)],
        [numpy_helper.from_array(matrix, "w")],
    )
    placed = cache(lambda device: torch.from_numpy(matrix).to(device))
    return {
        "RNN": layer("RNN", "0"),
        "GRU": layer("GRU", "102", linear_before_reset=1),
        "LSTM": layer("LSTM", "0231"),
        "Loop": Case(
            "Loop",
            iterate,
            *(np.array(d.side), np.array(True), state),
            body=body,
        ),
    }


def products(d: Data) -> Cases:
    def convolution(x: Varying, *shape: int, group: int = 1) -> Case:
        rank, reach = len(shape) - 2, shape[2] // 2
        in_torch = partial(getattr(F, f"conv{rank}d"), padding=reach, groups=group)
        return Case("Conv", in_torch, x, d.weights(*shape), pads=[reach] * 2 * rank, group=group)

    def transposed(x: Varying, *shape: int, stride: int) -> Case:
        rank, crop = len(shape) - 2, (shape[2] - stride) // 2
        in_torch = partial(getattr(F, f"conv_transpose{rank}d"), stride=stride, padding=crop)
        sliding = {"strides": [stride] * rank, "pads": [crop] * 2 * rank}
        return Case("ConvTranspose", in_torch, x, d.weights(*shape), outputs=1, **sliding)

    sound = d.floats(d.batch, 128, d.side * 16)
    volume = d.floats(d.batch, 16, 16, d.side // 4, d.side // 4)
    doubles = Varying(d.random.random((2 * d.edge, 2 * d.edge)))
    return {
        "Conv, 1-D": convolution(sound, 128, 128, 5),
        "Conv, 3x3": convolution(d.quarter, 64, 64, 3, 3),
        "Conv, 3-D": convolution(volume, 32, 16, 3, 3, 3),
        "Conv, depthwise 3x3": convolution(d.image, 64, 1, 3, 3, group=64),
        "Conv, depthwise 7x7": convolution(d.quarter, 64, 1, 7, 7, group=64),
        "Conv, depthwise 31": convolution(sound, 128, 1, 31, group=128),
        "Conv, grouped": convolution(d.quarter, 64, 4, 3, 3, group=16),
        "ConvTranspose": transposed(d.quarter, 64, 32, 4, 4, stride=2),
        "ConvTranspose, 1-D": transposed(sound, 128, 64, 16, stride=8),
        "MatMul, by weights": Case("MatMul", torch.matmul, d.rows, d.weights(768, 768)),
        "MatMul, one row": Case("MatMul", torch.matmul, d.floats(1, d.height), d.rows),
        "MatMul, batched": Case("MatMul", torch.matmul, d.cube, d.cube),
        "MatMul, f64": Case("MatMul", torch.matmul, doubles, doubles),
    }


def cases(data: Data) -> Cases:
    groups = [loops, sampling, movement, reductions, products, pointwise]
    if data.dtype == np.float32:
        groups += [ordering, indexing]
    return {name: case for group in groups for name, case in group(data).items()}

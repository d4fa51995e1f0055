"""A test case whose outputs ONNX Runtime computes, and the pieces to build one from."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

Inputs = dict[str, np.ndarray]
# An attribute may be a number, a text or a list.
Attribute: TypeAlias = Any
random = np.random.default_rng(0)


@dataclass
class Case:
    model: onnx.ModelProto
    data_sets: list[Inputs]
    # What ONNX Runtime runs in place of a model for which it has no CPU kernel.
    equivalent: onnx.ModelProto | None = None


@dataclass
class Constant:
    """An operand that goes into the model as an initializer."""

    value: np.ndarray


# A list has one value for each data set. The axes on which they differ become symbolic.
Operand = np.ndarray | list[np.ndarray] | Constant | None


def normal(*shape: int) -> np.ndarray:
    return random.standard_normal(shape, np.float32)


def whole(dtype: type, low: int, high: int, *shape: int) -> np.ndarray:
    return np.asarray(random.integers(low, high, shape)).astype(dtype)


def weights(*shape: int) -> Constant:
    return Constant(normal(*shape) / 2)


def fixed(value: object, dtype: type = np.int64) -> Constant:
    return Constant(np.array(value, dtype))


def pick(*choices: object) -> Attribute:
    return choices[random.integers(len(choices))]


def numbers(low: int, high: int, count: int) -> list[int]:
    return [int(number) for number in random.integers(low, high, count)]


def declare(name: str, values: list[np.ndarray]) -> onnx.ValueInfoProto:
    axes = zip(*(value.shape for value in values), strict=True)
    shape = [sizes[0] if len(set(sizes)) == 1 else f"n{sizes}" for sizes in axes]
    dtype = helper.np_dtype_to_tensor_dtype(values[0].dtype)
    return helper.make_tensor_value_info(name, dtype, shape)


def unoptimised() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return options


def single(
    operator: str, *operands: Operand, version: int = 21, outputs: int = 1, **attributes: Attribute
) -> Case:
    """A model of one node. An operator outside the standard has its domain in front."""
    domain, _, op_type = operator.rpartition(".")
    names = ["" if operand is None else f"in{at}" for at, operand in enumerate(operands)]
    count = max((len(operand) for operand in operands if isinstance(operand, list)), default=1)
    data_sets: list[Inputs] = [{} for _ in range(count)]
    inputs, initializers = [], []
    for name, operand in zip(names, operands, strict=True):
        if isinstance(operand, Constant):
            initializers.append(numpy_helper.from_array(operand.value, name))
        elif operand is not None:
            values = operand if isinstance(operand, list) else [operand] * count
            inputs.append(declare(name, values))
            for data_set, value in zip(data_sets, values, strict=True):
                data_set[name] = value
    results = [f"out{at}" for at in range(outputs)]
    node = helper.make_node(op_type, names, results, domain=domain, **attributes)
    declared = [helper.make_empty_tensor_value_info(name) for name in results]
    graph = helper.make_graph([node], op_type, inputs, declared, initializers)
    opsets = [helper.make_opsetid("", version), helper.make_opsetid("com.microsoft", 1)]
    return Case(helper.make_model(graph, opset_imports=opsets, ir_version=10), data_sets)

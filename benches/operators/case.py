"""One ONNX node with its operands, and the same work in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


@dataclass(eq=False)
class Varying:
    """An input that arrives at run time. Plain arrays are constants."""

    values: np.ndarray


Operand = Varying | np.ndarray | None


class Case:
    """`in_torch` takes the operands that are present, as tensors."""

    def __init__(
        self,
        operator: str,
        in_torch: Callable[..., Any],
        *operands: Operand,
        outputs: int = 1,
        **attributes: object,
    ) -> None:
        self.in_torch = in_torch
        self.operands = {f"x{at}": each for at, each in enumerate(operands) if each is not None}
        names = ["" if each is None else f"x{at}" for at, each in enumerate(operands)]
        results = [f"y{at}" for at in range(outputs)]
        self.node = helper.make_node(operator, names, results, **attributes)  # type: ignore[arg-type]

    def arrays(self) -> list[np.ndarray]:
        return [x.values if isinstance(x, Varying) else x for x in self.operands.values()]

    def inputs(self) -> dict[str, np.ndarray]:
        return {name: x.values for name, x in self.operands.items() if isinstance(x, Varying)}

    def model(self) -> onnx.ModelProto:
        graph = helper.make_graph(
            [self.node],
            self.node.op_type,
            [described(name, x.dtype, x.shape) for name, x in self.inputs().items()],
            [helper.make_empty_tensor_value_info(name) for name in self.node.output],
            [
                numpy_helper.from_array(x, name)
                for name, x in self.operands.items()
                if isinstance(x, np.ndarray)
            ],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def described(name: str, dtype: Any, shape: tuple[int, ...]) -> onnx.ValueInfoProto:  # noqa: ANN401
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, shape)

"""A random ONNX graph in the making, whose every node ONNX Runtime runs as it is added.

A graph may amplify rounding without bound, so each value also has twins, which were computed with
noise of the size of a rounding. A node is kept only if its twins stay well within the tolerance.
"""

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from case import Attribute, Constant, Operand, declare, pick, random, single, unoptimised
from onnx import helper, numpy_helper

TWINS = 5
MOST_ELEMENTS = 5000
# These give the same bits everywhere.
EXACT = {"Abs", "Cast", "Ceil", "Floor", "Neg", "Round", "Sign"}
NAMES = "v{}", "v{}", "/layer.{}/out:0", "{} */ \\ \"'", "größe{}", "{}"

Shape = tuple[int, ...]


class Unsuitable(Exception):
    """A step does not suit the values that it drew."""


@dataclass(eq=False)
class Value:
    name: str
    # One array for each data set, then again for each twin.
    arrays: list[np.ndarray]
    is_constant: bool = False

    @property
    def dtype(self) -> np.dtype:
        return self.arrays[0].dtype

    @property
    def rank(self) -> int:
        return self.arrays[0].ndim

    def operand(self) -> Operand:
        return Constant(self.arrays[0]) if self.is_constant else self.arrays

    def least(self, axis: int) -> int:
        return min(array.shape[axis] for array in self.arrays)


@dataclass(eq=False)
class Node:
    proto: onnx.NodeProto
    operands: list[Value]
    results: list[Value]
    # Whether its results are outputs even if something reads them.
    is_exported: bool


class Graph:
    def __init__(self) -> None:
        self.opset: int = pick(9, 10, 11, 12, 13, 13, 15, 17, 18, 19, 20, 21, 22, 23)
        self.float_type = np.dtype(pick(*[np.float32] * 6, np.float16, np.float64))
        self.rtol, self.atol = (3e-2, 3e-2) if self.float_type == np.float16 else (1e-3, 1e-4)
        self.data_sets: int = pick(1, 3)
        self.has_specials: bool = random.random() < 0.1
        self.symbols = [[pick(0, 1, *range(1, 10)) for _ in range(self.data_sets)] for _ in "ab"]
        self.nodes: list[Node] = []
        self.name_count = 0

    def name(self) -> str:
        self.name_count += 1
        return str(pick(*NAMES)).format(self.name_count)

    def given(self, arrays: list[np.ndarray]) -> Value:
        """An input or, now and then, an initializer."""
        if len({array.shape for array in arrays}) == 1 and random.random() < 0.3:
            return self.constant(arrays[0], arrays[0].dtype)
        return Value(self.name(), arrays * (1 + TWINS))

    def constant(self, value: object, dtype: np.dtype | type = np.int64) -> Value:
        arrays = [np.array(value).astype(dtype)] * self.data_sets * (1 + TWINS)
        return Value(self.name(), arrays, is_constant=True)

    def numbers(self, dtype: np.dtype, shape: Shape) -> np.ndarray:
        if dtype.kind != "f":
            low, high = {"b": (0, 2), "u": (0, 10), "i": (-9, 10)}[dtype.kind]
            return np.asarray(random.integers(low, high, shape)).astype(dtype)
        values = random.uniform(-1.5, 1.5, shape)
        special = random.choice([np.nan, np.inf, -np.inf, 0], shape)
        return np.where(random.random(shape) < self.has_specials / 40, special, values).astype(
            dtype
        )

    def weights(self, dtype: np.dtype, *shape: int) -> Value:
        return self.constant(random.uniform(-1, 1, shape) * (1 if dtype.kind == "f" else 9), dtype)

    def shapes(self, x: Value) -> list[Shape]:
        return [array.shape for array in x.arrays[: self.data_sets]]

    def with_shapes(self, dtype: np.dtype, shapes: list[Shape]) -> Value:
        """An earlier result of this type, or a new input."""
        same = self.earlier(lambda it: it.dtype == dtype and self.shapes(it) == shapes)
        if same and random.random() < 0.6:
            return same
        return self.given([self.numbers(dtype, shape) for shape in shapes])

    def earlier(self, suits: Callable[[Value], bool]) -> Value | None:
        """Most likely a recent one."""
        suitable = [result for node in self.nodes for result in node.results if suits(result)]
        return suitable[-min(len(suitable), int(random.geometric(0.6)))] if suitable else None

    def operand(self, least: int = 0, most: int = 5, kinds: str = "fiub") -> Value:
        """An earlier result or a new input, of one of these ranks and NumPy kinds."""
        found = self.earlier(lambda it: least <= it.rank <= most and it.dtype.kind in kinds)
        if found:
            return found
        types = [self.float_type] * 9 + list(map(np.dtype, ["i8", "i8", "i4", "i1", "u1", "?"]))
        dtype = pick(*(dtype for dtype in types if dtype.kind in kinds))
        axes = [
            pick(*self.symbols, *([size] * self.data_sets for size in (1, 2, 3, 4, 4, 6, 8)))
            for _ in range(random.integers(least, min(most, 4) + 1))
        ]
        shapes = [tuple(axis[at] for axis in axes) for at in range(self.data_sets)]
        return self.with_shapes(dtype, shapes)

    def add(
        self, operator: str, *operands: Value | None, outputs: int = 1, **rest: Attribute
    ) -> Value:
        """Adds a node, and gives its first result."""
        rows = self.run(operator, operands, outputs, rest)
        results = [Value(self.name(), list(arrays)) for arrays in zip(*rows, strict=True)]
        for result in results:
            self.require_steady(result)
        names = [operand.name if operand else "" for operand in operands]
        proto = helper.make_node(operator, names, [result.name for result in results], **rest)
        self.nodes.append(
            Node(proto, list(filter(None, operands)), results, random.random() < 0.15)
        )
        return results[0]

    def add_listing(
        self, operator: str, x: Value, since: int, name: str, values: list[int], **rest: Attribute
    ) -> Value:
        """The same, with a list that is an attribute before opset `since` and then an input."""
        if self.opset >= since:
            return self.add(operator, x, self.constant(values), **rest)
        return self.add(operator, x, **(rest | {name: values} if values else rest))

    def run(
        self,
        operator: str,
        operands: Sequence[Value | None],
        outputs: int,
        rest: dict[str, Attribute],
    ) -> list[list[np.ndarray]]:
        lists = (it.operand() if it else None for it in operands)
        case = single(operator, *lists, version=self.opset, outputs=outputs, **rest)
        count = self.data_sets * (1 + TWINS)
        rows = []
        try:
            session = onnxruntime.InferenceSession(case.model.SerializeToString(), unoptimised())
            for at in range(count):
                rows.append(session.run(None, case.data_sets[at % len(case.data_sets)]))
        except Exception as refusal:
            raise Unsuitable from refusal
        for at in range(self.data_sets, count if operator not in EXACT else 0):
            sources = [it.arrays[at].ravel() for it in operands if it and it.dtype.kind == "f"]
            rows[at] = [shaken(array, np.concatenate([[], *sources])) for array in rows[at]]
        return rows

    def require_steady(self, value: Value) -> None:
        for at, twin in enumerate(value.arrays):
            exact = value.arrays[at % self.data_sets]
            if twin.shape != exact.shape or twin.ndim != value.rank or twin.size > MOST_ELEMENTS:
                raise Unsuitable
            rtol, atol = (self.rtol / 3, self.atol / 3) if twin.dtype.kind == "f" else (0, 0)
            if at >= self.data_sets and not np.allclose(twin, exact, rtol, atol, equal_nan=True):
                raise Unsuitable

    def write(self, folder: Path, nodes: list[Node]) -> None:
        """Writes some of the nodes as a test-data folder. What the others gave becomes inputs."""
        read = dict.fromkeys(operand for node in nodes for operand in node.operands)
        made = [(node, result) for node in nodes for result in node.results]
        outputs = [result for node, result in made if node.is_exported or result not in read]
        given = [value for value in read if all(value is not result for _, result in made)]
        inputs = [value for value in given if not value.is_constant]
        graph = helper.make_graph(
            [node.proto for node in (nodes if self.name_count % 4 else reversed(nodes))],
            "random",
            [declare(value.name, value.arrays[: self.data_sets]) for value in inputs],
            [helper.make_empty_tensor_value_info(value.name) for value in outputs],
            [numpy_helper.from_array(it.arrays[0], it.name) for it in given if it.is_constant],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        onnx.save(helper.make_model(graph, opset_imports=opsets), folder / "model.onnx")
        (folder / "data.json").write_text(json.dumps({"rtol": self.rtol, "atol": self.atol}))
        for number in range(self.data_sets):
            data = folder / f"test_data_set_{number}"
            data.mkdir()
            for side, values in ("input", inputs), ("output", outputs):
                for position, value in enumerate(values):
                    tensor = numpy_helper.from_array(value.arrays[number])
                    onnx.save_tensor(tensor, data / f"{side}_{position}.pb")


def shaken(result: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Adds noise to the floats that were computed, and leaves those that were only moved."""
    if result.dtype.kind != "f":
        return result
    size = np.abs(np.nan_to_num(result.astype(np.float64), posinf=0, neginf=0))
    rounding = 1e-3 if result.dtype == np.float16 else 5e-7
    noise = random.uniform(-rounding, rounding, result.shape)
    noise *= size + size.sum() / max(size.size, 1) + 0.2
    return np.where(np.isin(result, sources), result, result + noise).astype(result.dtype)

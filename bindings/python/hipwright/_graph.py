"""MIGraphX's `module`: a graph that Python builds, or a view of one that was imported."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from . import _native
from ._arguments import argument
from ._operators import lower, op
from ._shape import described, shape

Operator = op
Shape = shape


class instruction_ref:
    def __init__(
        self,
        label: str,
        operator: Operator,
        inputs: Sequence["instruction_ref"],
        result: Shape,
        literal: Callable[[], np.ndarray | None] = lambda: None,
    ) -> None:
        self._label, self._op, self._inputs, self._shape = label, operator, list(inputs), result
        self._literal = literal
        self._outputs: list[instruction_ref] = []
        for source in dict.fromkeys(inputs):
            source._outputs.append(self)

    def name(self) -> str:
        return self._op.name()

    def op(self) -> Operator:
        return self._op

    def shape(self) -> Shape:
        return self._shape

    def inputs(self) -> list["instruction_ref"]:
        return list(self._inputs)

    def outputs(self) -> list["instruction_ref"]:
        return list(self._outputs)

    def get_literal(self) -> argument:
        if (value := self._literal()) is None:
            raise ValueError(f"{self._label} is {self.name()}, not a literal")
        return argument(value)

    def __repr__(self) -> str:
        inputs = f"({','.join(it._label for it in self._inputs)})" if self._inputs else ""
        return f"{self._label} = {self._op}{inputs} -> {self._shape}"


class _Nodes:
    """The ONNX nodes and constants of one instruction."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[tuple[str, list[str], str, dict[str, Any]]] = []
        self.literals: list[tuple[str, np.ndarray]] = []

    def constant(self, value: np.ndarray) -> str:
        self.literals.append((f"{self.prefix}:constant{len(self.literals)}", value))
        return self.literals[-1][0]

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:  # noqa: ANN401
        names = [it if isinstance(it, str) else self.constant(it) for it in inputs]
        self.nodes.append((operator, names, f"{self.prefix}:{len(self.nodes)}", attributes))
        return self.nodes[-1][2]


def _import(
    parameters: Iterable[instruction_ref], parts: Sequence[_Nodes], outputs: Sequence[str]
) -> _native.Model:
    ranges = {it._label: it.shape().dyn_dims() for it in parameters}
    types = {it._label: it.shape().dtype for it in parameters}
    inputs = [(name, types[name], [None] * len(dims)) for name, dims in ranges.items()]
    literals = [literal for part in parts for literal in part.literals]
    nodes = [node for part in parts for node in part.nodes]
    bounds = {
        name: [(it.min, it.max, sorted(it.optimals)) for it in dims]
        for name, dims in ranges.items()
    }
    return _native.Model(_native.encode_graph(inputs, literals, nodes, outputs), bounds)


class module:
    """A list of instructions. Only that of a `program()` which is not compiled can be changed."""

    def __init__(self) -> None:
        self._instructions: list[instruction_ref] = []
        self._parts: list[_Nodes] = []
        self._is_frozen = False
        # The import of the instructions as they are now, once someone has needed it.
        self._imported: _native.Model | None = None

    def add_parameter(self, name: str, shape: Shape) -> instruction_ref:
        return self._append(instruction_ref(name, op("@param", parameter=name), [], shape))

    def add_literal(self, data: ArrayLike) -> instruction_ref:
        value, part = np.array(data), _Nodes(self._next_label())
        part.literals.append((part.prefix, value))
        result = shape(value.dtype, value.shape)
        return self._append(
            instruction_ref(part.prefix, op("@literal"), [], result, value.copy), part
        )

    def add_instruction(
        self, op: Operator, args: Sequence[instruction_ref], mod_args: Sequence["module"] = ()
    ) -> instruction_ref:
        if mod_args:
            refuse_modules()
        part = _Nodes(self._next_label())
        result = lower(op, part, [it._label for it in args])
        part.nodes.append(("Identity", [result], part.prefix, {}))
        # Importing the instruction alone checks it, and gives its shape.
        ((_, ty),) = _import(list(dict.fromkeys(args)), [part], [part.prefix]).outputs
        if ty is None:
            raise ValueError(f"the rank of {op} depends on the data")
        return self._append(instruction_ref(part.prefix, op, args, described(ty)), part)

    def add_return(self, args: Sequence[instruction_ref]) -> instruction_ref:
        """Names the results. Without a return, the last instruction is the one result."""
        self._require_open()
        if self._instructions and self._instructions[-1].name() == "@return":
            earlier = self._instructions.pop()
            for source in dict.fromkeys(earlier._inputs):
                source._outputs.remove(earlier)
        return self._append(instruction_ref("@return", op("@return"), args, shape(lens=[])))

    replace_return = add_return

    def add_macro(self, *arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError("there are no macros: add_instruction broadcasts by itself")

    insert_macro = add_macro

    def print(self) -> None:
        print(self)

    def __iter__(self) -> Iterator[instruction_ref]:
        return iter(list(self._instructions))

    def __len__(self) -> int:
        return len(self._instructions)

    def __repr__(self) -> str:
        return "\n".join(map(repr, self._instructions))

    def _next_label(self) -> str:
        return f"@{len(self._parts)}"

    def _require_open(self) -> None:
        if self._is_frozen:
            raise _native.HipwrightError(
                "a module that was imported, quantised or compiled cannot be changed: "
                "edit the ONNX file, or build a new program()"
            )

    def _append(self, new: instruction_ref, part: _Nodes | None = None) -> instruction_ref:
        self._require_open()
        has_return = bool(self._instructions) and self._instructions[-1].name() == "@return"
        self._instructions.insert(len(self._instructions) - has_return, new)
        self._parts += [part] if part else []
        self._imported = None
        return new

    def _model(self) -> _native.Model:
        if self._imported is None:
            last = self._instructions[-1:]
            results = last[0].inputs() if last and last[0].name() == "@return" else last
            parameters = [it for it in self._instructions if it.name() == "@param"]
            self._imported = _import(parameters, self._parts, [it._label for it in results])
        return self._imported


def refuse_modules() -> NoReturn:
    raise NotImplementedError("branches and loops cannot be built here: export the graph to ONNX")


def listed(listing: _native.Listing) -> module:
    """An imported program's primitives."""
    view = module()
    known = view._instructions
    for position, (name, text, inputs, ty) in enumerate(listing.instructions()):
        result = described(ty) if ty else shape(lens=[])
        attributes = {"parameter": text.partition(":")[2]} if name == "@param" else {}
        label, literal = (
            attributes.get("parameter", f"@{position}"),
            partial(listing.literal, position),
        )
        sources = [known[at] for at in inputs]
        known.append(instruction_ref(label, op(name, **attributes), sources, result, literal))
    view.add_return([known[at] for at in listing.outputs()])
    view._is_frozen = True
    return view

"""The nodes that tracing a rule gives, and the flat graphs that back ends run."""

from __future__ import annotations

import enum
import functools
import hashlib
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

CONDITIONS = {"lt", "le", "eq", "ne", "and", "or", "not"}
REDUCTIONS = {"sum", "sum_squares", "max"}

OPERATORS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "lt", "le", "eq", "ne")},
    **{"div": operator.truediv, "div_positive": operator.truediv},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert},
}
"""The operations that Python has an operator for. Each back end adds the others."""


class Extent(enum.IntFlag):
    """What there is one value for. Arithmetic on two values gives the union of their extents."""

    OPTIMIZER = 0
    TENSOR = 1
    MATRIX = TENSOR | 2
    ROW = MATRIX | 4
    COLUMN = MATRIX | 8
    ELEMENT = ROW | COLUMN

    @functools.cache
    def axes(self, dims: int, flattens: bool) -> tuple[int, ...]:
        """The axes along which such a value varies, in a tensor with so many."""
        row_axis = 0 if flattens and dims > 1 else dims - 2
        roles = [Extent.MATRIX] * row_axis + [Extent.ROW] * (dims > 1) + [Extent.COLUMN] * dims
        return tuple(axis for axis in range(dims) if roles[axis] in self)

    @functools.cache
    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of such a value, for a tensor of so many matrices, rows and columns."""
        varies = (role in self for role in (Extent.MATRIX, Extent.ROW, Extent.COLUMN))
        return (
            tuple(n if x else 1 for n, x in zip(whole, varies, strict=True)) if self > Extent.TENSOR else ()
        )


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. `node` makes each only once, so equal expressions are the same object."""

    op: str
    args: tuple[Node, ...]
    extent: Extent
    detail: Any
    """A constant's text, a state's name, or what else tells operations with the same arguments apart."""
    non_negative: bool


@functools.cache
def node(op: str, args: tuple[Node, ...], extent: Extent, detail: Any, non_negative: bool, /) -> Node:
    return Node(op, args, extent, detail, non_negative)


def leaf(op: str, extent: Extent, detail: Any = None, non_negative: bool = False) -> Node:
    return node(op, (), extent, detail, non_negative)


def constant(number: float) -> Node:
    return leaf("constant", Extent.OPTIMIZER, repr(float(number)), bool(number >= 0))


PARAM = leaf("param", Extent.ELEMENT)
GRAD = leaf("grad", Extent.ELEMENT)
STEP = leaf("step", Extent.TENSOR, non_negative=True)


def _is_non_negative(op: str, args: Sequence[Node]) -> bool:
    if op in ("sqrt", "exact_sqrt", "exp", "abs") or (op == "mul" and args[0] is args[1]):
        return True
    if op in ("add", "mul", "div", "div_positive", "minimum", "where"):
        return all(arg.non_negative for arg in args[-2:])
    return op == "maximum" and any(arg.non_negative for arg in args)


def _factors(value: Node) -> list[Node]:
    return [x for arg in value.args for x in _factors(arg)] if value.op == "mul" else [value]


def carries_sign(value: Node) -> bool:
    """Whether it follows the sign of a weight, a gradient or a momentum. Other values may be negative too."""
    if value.non_negative or value.extent != Extent.ELEMENT:
        return False
    if value.op == "mul":
        factors = _factors(value)
        return any(factors.count(x) % 2 and carries_sign(x) for x in factors)
    if value.op in ("add", "sub", "neg", "div", "div_positive", "sign", "minimum", "where"):
        return any(map(carries_sign, value.args[-2:]))
    if value.op == "clamp_size":
        return carries_sign(value.args[0])
    return value.op in ("param", "grad", "state")


def apply(op: str, *args: Node) -> Node:
    """Arithmetic on each element, row or whatever the arguments have one value for."""
    extent = functools.reduce(Extent.__or__, (arg.extent for arg in args))
    if extent == Extent.ELEMENT:  # kernels get their other inputs as floats
        args = tuple(as_condition(for_each_element(x)) if x.op in CONDITIONS else x for x in args)
    return node(op, args, extent, None, _is_non_negative(op, args))


def as_number(value: Node) -> Node:
    return apply("where", value, constant(1), constant(0)) if value.op in CONDITIONS else value


def as_condition(value: Node) -> Node:
    return value if value.op in CONDITIONS else apply("ne", value, constant(0))


def for_each_element(value: Node) -> Node:
    if value.extent == Extent.ELEMENT:
        return value
    return node("broadcast", (as_number(value),), Extent.ELEMENT, None, value.non_negative)


def may_be(value: Node, other: Node) -> bool:
    """Whether `value` is `other`, or a choice that may fall on it."""
    return value is other or (value.op == "where" and any(may_be(x, other) for x in value.args[1:]))


def walk(roots: Iterable[Node], is_leaf: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """All that `roots` are computed from, up to the leaves. A node comes after its arguments."""
    order: dict[Node, None] = {}

    def visit(value: Node) -> None:
        if value not in order:
            for arg in () if is_leaf(value) else value.args:
                visit(arg)
            order[value] = None

    for root in roots:
        visit(root)
    return list(order)


class Instruction(NamedTuple):
    op: str
    args: tuple[int, ...]
    """Places among the graph's values: its inputs, and then the result of each instruction."""
    constant: str | None


class Graph:
    """Straight-line code from `inputs` to `outputs`. `digest` is all that a kernel cache needs to know."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.input_nodes = inputs
        self.output_nodes = outputs
        places = {value: place for place, value in enumerate(inputs)}
        self.instructions: list[Instruction] = []
        for value in walk(outputs, set(inputs).__contains__):
            if value not in places:
                args = tuple(places[arg] for arg in value.args)
                self.instructions.append(Instruction(value.op, args, value.detail))
                places[value] = len(places)
        self.outputs = [places[value] for value in outputs]
        text = repr((len(inputs), self.instructions, self.outputs))
        self.digest = hashlib.sha256(text.encode()).hexdigest()
        self._last_uses = {arg: k for k, (_, args, _) in enumerate(self.instructions) for arg in args}

    def evaluate(self, inputs: Sequence[Any], operations: Mapping[str, Callable[..., Any]]) -> list[Any]:
        """Run it with a back end's own values and operations. A value is dropped after its last use."""
        values = list(inputs)
        for k, (op, args, text) in enumerate(self.instructions):
            operands = [float(text)] if text else [values[arg] for arg in args]
            values.append(operations[op](*operands))
            for arg in args:
                if self._last_uses[arg] == k and arg not in self.outputs:
                    values[arg] = None
        return [values[place] for place in self.outputs]

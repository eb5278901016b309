"""What a rule computes with: traced values, their operators, and these functions."""

from __future__ import annotations

import builtins
import numbers
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from leanstep.rule.graph import Extent, Node, apply, as_condition, as_number, constant, leaf, node

__all__ = [
    *("clamp_size", "ema", "exp", "log", "maximum", "minimum", "sign", "sqrt", "where"),
    *("max", "mean", "norm", "rms", "sum"),
    *("matrix_shape", "on_matrix", "on_tensors"),
]

Per = Literal["row", "column", "matrix", "tensor", "optimizer"]

totals: ContextVar[list[Node]] = ContextVar("totals")
"""The reductions over the whole optimizer in the rule that is being traced, in the order of its calls."""

_USE_OPS = "A rule is traced, so its values are no tensors or numbers. Use operators and leanstep.rule.ops"


def to_node(value: Operand) -> Node:
    if isinstance(value, Value):
        return value.node
    if not isinstance(value, numbers.Real):
        raise TypeError(
            f"A rule computes with traced values and Python numbers, not with {value!r:.60}. Keep a "
            "tensor in the state, and return the new weights."
        )
    return constant(float(value))


def _number(value: Operand) -> Node:
    return as_number(to_node(value))


def _operation(op: str, reflected: bool = False, convert: Callable[[Node], Node] = as_number) -> Any:
    def operation(*operands: Operand) -> Value:
        args = [convert(to_node(operand)) for operand in operands]
        return Value(apply(op, *(args[::-1] if reflected else args)))

    return operation


def _divide(numerator: Operand, denominator: Operand) -> Value:
    top = _number(numerator)
    bottom = _number(denominator)
    if top.extent == Extent.ELEMENT and bottom.extent <= Extent.TENSOR:
        return Value(apply("mul", top, apply("div", constant(1), bottom)))
    # Triton divides by a number that is not negative in three instructions, and by any other in nine.
    is_quick = bottom.extent == Extent.ELEMENT and bottom.non_negative
    return Value(apply("div_positive" if is_quick else "div", top, bottom))


def _power(base: Value, exponent: Operand) -> Value:
    if isinstance(exponent, Value) or abs(exponent) not in (0.5, 1, 2, 3, 4):
        return _operation("pow")(base, exponent)
    if exponent < 0:
        return 1 / base**-exponent
    if exponent <= 1:
        return sqrt(base) if exponent == 0.5 else base
    return base ** (exponent // 2) * base ** (exponent - exponent // 2)


class Value:
    """Stands for numbers that are known only during a step. Conditions count as 0 and 1 in arithmetic."""

    __array_ufunc__ = None  # so that a NumPy scalar leaves the arithmetic to us

    def __init__(self, value: Node) -> None:
        self.node = value

    __add__ = _operation("add")
    __radd__ = _operation("add", reflected=True)
    __sub__ = _operation("sub")
    __rsub__ = _operation("sub", reflected=True)
    __mul__ = _operation("mul")
    __rmul__ = _operation("mul", reflected=True)
    __truediv__ = _divide
    __pow__ = _power
    __rpow__ = _operation("pow", reflected=True)
    __neg__ = _operation("neg")
    __abs__ = _operation("abs")
    __lt__ = _operation("lt")
    __le__ = _operation("le")
    __gt__ = _operation("lt", reflected=True)
    __ge__ = _operation("le", reflected=True)
    __eq__ = _operation("eq")
    __ne__ = _operation("ne")
    __and__ = __rand__ = _operation("and", convert=as_condition)
    __or__ = __ror__ = _operation("or", convert=as_condition)
    __invert__ = _operation("not", convert=as_condition)

    def __rtruediv__(self, numerator: Operand) -> Value:
        return _divide(numerator, self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "`if`, `and`, `or`, min() and max() need a value that is known only during a step. Use "
            "ops.where(condition, a, b), & and |, or ops.minimum and ops.maximum. To choose by a "
            "hyperparameter, make it a Flag, or derive a flag from it with rule(flags=...)."
        )

    def __float__(self) -> NoReturn:
        raise TypeError(f"{_USE_OPS}, as in ops.sqrt(x), in place of math.")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_USE_OPS}, as in ops.sqrt(x), in place of x.{name}.")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"{_USE_OPS}, as in ops.sqrt(x), in place of torch's {function.__name__}.")


Operand = Value | float

sqrt: Callable[[Operand], Value] = _operation("sqrt")
exp: Callable[[Operand], Value] = _operation("exp")
log: Callable[[Operand], Value] = _operation("log")
sign: Callable[[Operand], Value] = _operation("sign")
minimum: Callable[[Operand, Operand], Value] = _operation("minimum")
maximum: Callable[[Operand, Operand], Value] = _operation("maximum")


def clamp_size(x: Operand, limit: Operand) -> Value:
    """`x`, clamped to ±|limit|, often in one instruction. Where either is NaN, the result is undefined."""
    value = _number(x)
    size = _number(limit)
    size = size if size.non_negative else apply("abs", size)
    if value.extent != Extent.ELEMENT:
        return maximum(minimum(x, Value(size)), -Value(size))
    return Value(apply("clamp_size", value, size))


def where(condition: Operand, yes: Operand, no: Operand) -> Value:
    return Value(apply("where", as_condition(to_node(condition)), _number(yes), _number(no)))


def ema(average: Value, value: Operand, beta: Operand) -> Value:
    """β·average + (1 − β)·value, in a form that is exact at β = 0, and unbiased in float32 near β = 1."""
    return average - (1 - beta) * average + (1 - beta) * value


def extent_of(per: str) -> Extent:
    if not isinstance(per, str):
        raise TypeError("A reduction takes one value. For the larger of two, use ops.maximum(a, b).")
    if per not in ("row", "column", "matrix", "tensor", "optimizer"):
        raise ValueError(f'per must be "row", "column", "matrix", "tensor" or "optimizer", not {per!r}.')
    return Extent[per.upper()]


def _reduce(op: str, terms: Node, per: Per) -> Value:
    extent = extent_of(per)
    if extent not in terms.extent or extent == terms.extent:
        raise ValueError(f"This value does not vary within a {per}. Remove the reduction, or change `per`.")
    if per == "optimizer":
        by_tensor = terms if terms.extent == Extent.TENSOR else _reduce(op, terms, "tensor").node
        totals.get().append(node("total", (by_tensor,), extent, (op, len(totals.get())), terms.non_negative))
        return Value(totals.get()[-1])
    is_square = terms.op == "mul" and terms.args[0] is terms.args[1]
    if op == "sum" and is_square and terms.extent == Extent.ELEMENT:
        return _sum_squares(terms.args[0], extent)
    return Value(node(op, (terms,), extent, None, terms.non_negative))


def _sum_squares(base: Node, extent: Extent) -> Value:
    """A factor of a whole tensor moves out of the sum, so that a clipped gradient needs no further pass."""
    if base.op == "neg":
        return _sum_squares(base.args[0], extent)
    if base.op == "mul" and base.args[1].extent <= Extent.TENSOR:
        return _sum_squares(base.args[0], extent) * Value(base.args[1]) ** 2
    if extent != Extent.TENSOR:  # lines are short, so their kernels square in float32
        return Value(node("sum", (apply("mul", base, base),), extent, None, True))
    return Value(node("sum_squares", (base,), extent, None, True))


def sum(value: Value, per: Per = "tensor") -> Value:
    """The sum over all shards. An element whose term or gradient is not finite is left out."""
    return _reduce("sum", _number(value), per)


def max(value: Value, per: Per = "tensor") -> Value:
    """The largest of the terms that `sum` would add."""
    return _reduce("max", _number(value), per)


def mean(value: Value, per: Per = "tensor") -> Value:
    """`sum` over the number of terms, including those left out."""
    source = value.node.extent
    count = Value(leaf("count", Extent.TENSOR, (source, extent_of(per)), non_negative=True))
    return sum(value, per) / (sum(count, per) if per == "optimizer" else count)


def matrix_shape() -> tuple[Value, Value]:
    """The rows and the columns of each matrix, over all shards."""
    rows, columns = (
        leaf("count", Extent.TENSOR, (x, Extent.MATRIX), True) for x in (Extent.ROW, Extent.COLUMN)
    )
    return Value(rows), Value(columns)


def norm(value: Value, per: Per = "tensor") -> Value:
    return sqrt(sum(value * value, per))


def rms(value: Value, per: Per = "tensor") -> Value:
    return sqrt(mean(value * value, per))


def on_matrix(
    function: Callable[[Tensor], Tensor], value: Value, dtype: torch.dtype = torch.float32
) -> Value:
    """Call torch code on a copy of `value`, of the shape (matrices, rows, columns), and take its result.

    The terms that `sum` would leave out are zero. It is the one operation that makes a full-size temporary,
    for a bounded stack of tensors at a time. Sharded matrices are gathered. The result is in `dtype` too.
    """
    return Value(node("matrix", (_number(value),), Extent.ELEMENT, (function, dtype), False))


def on_tensors(function: Callable[..., tuple[Tensor, ...]], results: int, *values: Operand) -> list[Value]:
    """Call torch code on values or `Array`s of which each tensor has one, stacked along a first axis."""
    args = tuple(map(_number, values))
    if builtins.max(arg.extent for arg in args) > Extent.TENSOR:
        raise ValueError("on_tensors takes one value for each tensor. Reduce the others, or use on_matrix.")
    call = node("call", args, Extent.TENSOR, function, False)
    return [Value(node("item", (call,), Extent.TENSOR, k, False)) for k in range(results)]

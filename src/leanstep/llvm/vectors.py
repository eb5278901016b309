"""Python operators that emit LLVM instructions on scalars and vectors.

A kernel is a Python function over `Value`s, run once while Numba compiles. Numba's own type inference would
widen int32 to int64 and float32 to float64, and leave it to chance whether a loop is vectorized.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from llvmlite import ir
from numba.core import cgutils

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
BYTES = {I8: 1, I16: 2, I32: 4, I64: 8, F16: 2, F32: 4, F64: 8}

builder: ContextVar[ir.IRBuilder] = ContextVar("builder")
"""Receives the instructions of the kernel that is being compiled."""


def _shaped(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def constant(number: float, element: ir.Type) -> Value:
    """A scalar. Integers wrap around, so unsigned patterns can be written as they are."""
    if isinstance(element, ir.IntType):
        half = 1 << (element.width - 1)
        return Value(element((int(number) + half) % (2 * half) - half))
    return Value(element(float(number)))


def vector(numbers: list[int], element: ir.Type) -> Value:
    """A constant with one lane for each number."""
    return Value(ir.VectorType(element, len(numbers))([constant(n, element).raw for n in numbers]))


def _align(*operands: Value | float) -> list[ir.Value]:
    """Give Python numbers the type of the other operands, and spread scalars over their lanes."""
    widest = max((x for x in operands if isinstance(x, Value)), key=lambda x: x.lanes)
    values = [x if isinstance(x, Value) else constant(x, widest.element) for x in operands]
    return [value.spread(widest.lanes).raw for value in values]


def _arithmetic(integer: str, real: str = "", reflected: bool = False) -> Callable[..., Value]:
    def emit(self: Value, other: Value | float) -> Value:
        operands = _align(other, self) if reflected else _align(self, other)
        if self.is_integer:
            return Value(getattr(builder.get(), integer)(*operands))
        # Fused multiply-add is the only liberty: other fast-math flags could delete the test for NaN.
        return Value(getattr(builder.get(), real)(*operands, flags=("contract",)))

    return emit


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit(self: Value, other: Value | float) -> Value:
        b = builder.get()
        real = b.fcmp_unordered if symbol == "!=" else b.fcmp_ordered
        return Value((b.icmp_signed if self.is_integer else real)(symbol, *_align(self, other)))

    return emit


class Value:
    """A scalar or vector in a kernel. Integers are signed and wrap around."""

    def __init__(self, raw: ir.Value) -> None:
        self.raw = raw
        self.lanes = getattr(raw.type, "count", 1)
        self.element = getattr(raw.type, "element", raw.type)
        self.is_integer = isinstance(self.element, ir.IntType)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("sdiv", "fdiv"), _arithmetic("sdiv", "fdiv", reflected=True)
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__, unsigned_shift = _arithmetic("shl"), _arithmetic("ashr"), _arithmetic("lshr")
    __rlshift__ = _arithmetic("shl", reflected=True)
    __rrshift__ = _arithmetic("ashr", reflected=True)
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("A kernel value is not known while compiling. Use where() in place of `if`.")

    def __neg__(self) -> Value:
        return 0 - self if self.is_integer else Value(builder.get().fneg(self.raw))

    def __abs__(self) -> Value:
        return call("fabs", self)

    def view(self, element: ir.Type) -> Value:
        """The same bits as another type, in as many lanes as they fill."""
        lanes = self.lanes * BYTES[self.element] // BYTES[element]
        return Value(builder.get().bitcast(self.raw, _shaped(element, lanes)))

    def convert(self, instruction: str, element: ir.Type) -> Value:
        """Apply an LLVM cast, such as zext, trunc or sitofp."""
        return Value(getattr(builder.get(), instruction)(self.raw, _shaped(element, self.lanes)))

    def spread(self, lanes: int) -> Value:
        """A scalar, or a shorter vector, repeated to fill so many lanes."""
        if self.lanes == lanes:
            return self
        if self.lanes > 1:
            return self.pick(lane % self.lanes for lane in range(lanes))
        b, empty = builder.get(), ir.VectorType(self.element, lanes)(ir.Undefined)
        first = b.insert_element(empty, self.raw, I32(0))
        return Value(b.shuffle_vector(first, empty, ir.VectorType(I32, lanes)(None)))

    def any(self) -> Value:
        """Whether a condition holds in some lane."""
        return Value(builder.get().bitcast(self.raw, ir.IntType(self.lanes))) != 0

    def __invert__(self) -> Value:
        return Value(builder.get().not_(self.raw))

    def pick(self, lanes: Iterable[int], more: Value | None = None) -> Value:
        """A vector of these lanes. Those of `more` are numbered after ours."""
        other = self if more is None else more
        return Value(builder.get().shuffle_vector(self.raw, other.raw, vector(list(lanes), I32).raw))

    def split(self, lanes: int) -> list[Value]:
        return [self.pick(range(first, first + lanes)) for first in range(0, self.lanes, lanes)]

    def fold(self, combine: Callable[[Value, Value], Value], lanes: int) -> Value:
        """Combine the halves, in a fixed order, until so many lanes are left."""
        value = self
        while value.lanes > lanes:
            half = value.lanes // 2
            value = combine(value.pick(range(half)), value.pick(range(half, 2 * half)))
        return value

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Fold the lanes into a scalar."""
        pair = self.fold(combine, 2)
        return combine(pair.lane(0), pair.lane(1))

    def all_reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """As `reduce`, with the result in every lane. That saves moving it to a scalar register and back."""
        value = self
        for bit in range(self.lanes.bit_length() - 1):
            value = combine(value, value.pick(lane ^ (1 << bit) for lane in range(self.lanes)))
        return value

    def lane(self, number: int) -> Value:
        return Value(builder.get().extract_element(self.raw, I32(number)))


def concatenate(parts: list[Value]) -> Value:
    """Of a power of two of like vectors."""
    while len(parts) > 1:
        parts = [a.pick(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def call(intrinsic: str, *operands: Value | float) -> Value:
    """An LLVM intrinsic whose operands and result all have one type."""
    b, raws = builder.get(), _align(*operands)
    kind = raws[0].type
    suffix = f"v{kind.count}{kind.element.intrinsic_name}" if hasattr(kind, "count") else kind.intrinsic_name
    signature = ir.FunctionType(kind, [kind] * len(raws))
    return Value(
        b.call(cgutils.get_or_insert_function(b.module, signature, f"llvm.{intrinsic}.{suffix}"), raws)
    )


def call_address(address: Value, result: ir.Type, *arguments: Value) -> Value:
    """Call the C function at `address`."""
    b, signature = builder.get(), ir.FunctionType(result, [argument.raw.type for argument in arguments])
    return Value(b.call(b.inttoptr(address.raw, signature.as_pointer()), [x.raw for x in arguments]))


def where(condition: Value, yes: Value | float, no: Value | float) -> Value:
    """`yes` in the lanes where `condition` holds, else `no`. Two Python numbers give float32."""
    if not isinstance(yes, Value):
        yes = constant(yes, no.element if isinstance(no, Value) else F32)
    raws = _align(yes.spread(max(yes.lanes, condition.lanes)), no)
    return Value(builder.get().select(condition.raw, *raws))


def maximum(a: Value, b: Value | float) -> Value:
    return call("smax", a, b) if a.is_integer else where(a > b, a, b)


def minimum(a: Value, b: Value | float) -> Value:
    return call("smin", a, b) if a.is_integer else where(a < b, a, b)


class Pointer:
    """Elements of one type at an integer address, which need not be aligned."""

    def __init__(self, address: Value, element: ir.Type) -> None:
        self.address, self.element = address, element

    @classmethod
    def on_stack(cls, element: ir.Type, length: int) -> Pointer:
        memory = cgutils.alloca_once(builder.get(), ir.ArrayType(element, length))
        memory.align = 64
        with builder.get().goto_entry_block():  # so that every branch may use it
            return cls(Value(builder.get().ptrtoint(memory, I64)), element)

    @classmethod
    def of(cls, numbers: list[int], element: ir.Type) -> Pointer:
        """A table of constants."""
        b, kind = builder.get(), ir.ArrayType(element, len(numbers))
        table = cgutils.global_constant(b, "table", kind([constant(n, element).raw for n in numbers]))
        table.align = 64
        return cls(Value(b.ptrtoint(table, I64)), element)

    def __add__(self, offset: Value | int) -> Pointer:
        return Pointer(self.address + offset * BYTES[self.element], self.element)

    def _pointer(self, kind: ir.Type, index: Value | int = 0) -> ir.Value:
        b = builder.get()
        start = b.inttoptr(self.address.raw, self.element.as_pointer())
        offset = index.raw if isinstance(index, Value) else I64(index)
        return b.bitcast(b.gep(start, [offset]), kind.as_pointer())

    def load(self, index: Value | int, lanes: int = 1) -> Value:
        return Value(builder.get().load(self._pointer(_shaped(self.element, lanes), index), align=1))

    def store(self, index: Value | int, value: Value) -> None:
        builder.get().store(value.raw, self._pointer(value.raw.type, index), align=1)

    def prefetch(self, index: Value, length: int, to_write: bool = False) -> None:
        """Start to fetch the cache lines of so many elements. They need not exist.

        A line that is fetched `to_write` is taken from the other cores, so that no store must wait for that.
        Where memory is the limit, as with 32-bit state, that is slower than fetching it to read.
        """
        for offset in range(0, length, 64 // BYTES[self.element]):
            b, pointer = builder.get(), self._pointer(I8, index + offset)
            signature = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
            prefetch = b.module.declare_intrinsic("llvm.prefetch", [pointer.type], signature)
            b.call(prefetch, [pointer, I32(int(to_write)), I32(3), I32(1)])  # into every cache, as data

    def atomic(self, operation: str, index: int, value: Value, ordering: str = "monotonic") -> Value:
        """Apply add, max or xchg to an element, and return what was there before."""
        return Value(
            builder.get().atomic_rmw(operation, self._pointer(self.element, index), value.raw, ordering)
        )

    def fill(self, byte: int, length: Value | int) -> None:
        size = length * BYTES[self.element]
        cgutils.memset(
            builder.get(), self._pointer(I8), size.raw if isinstance(size, Value) else I64(size), byte
        )

    def copy_from(self, source: Pointer, length: Value) -> None:
        cgutils.raw_memcpy(
            builder.get(), self._pointer(I8), source._pointer(I8), length.raw, BYTES[self.element]
        )


class Variable:
    """A value that changes from one turn of a loop to the next."""

    def __init__(self, initial: Value) -> None:
        self._memory = cgutils.alloca_once(builder.get(), initial.raw.type)
        self.value = initial

    @classmethod
    def lasting(cls, initial: float, element: ir.Type, lanes: int) -> Variable:
        """A variable that is set when the kernel starts, and not each time that it gets here."""
        with builder.get().goto_entry_block():
            return cls(constant(initial, element).spread(lanes))

    @property
    def value(self) -> Value:
        return Value(builder.get().load(self._memory))

    @value.setter
    def value(self, value: Value) -> None:
        builder.get().store(value.raw, self._memory)


@contextmanager
def when(condition: Value, likely: bool = False) -> Iterator[None]:
    """Emit an `if`, laid out for being rarely taken unless it is `likely`."""
    with builder.get().if_then(condition.raw, likely=likely):
        yield


@contextmanager
def either(condition: Value) -> Iterator[tuple[Any, Any]]:
    """Emit an `if` that is usually taken, and its `else`. It gives a context for each."""
    with builder.get().if_else(condition.raw, likely=True) as branches:
        yield branches


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    """Emit a `while` loop."""
    b = builder.get()
    test, body, end = (b.append_basic_block(name) for name in ("test", "body", "end"))
    b.branch(test)
    b.position_at_end(test)
    b.cbranch(condition().raw, body, end)
    b.position_at_end(body)
    yield
    # The loops are already as wide as they should be; unrolling them only lengthens compilation.
    no_unroll = b.module.add_metadata(["llvm.loop.unroll.disable"])
    hints = ir.MDValue(b.module, [no_unroll], name=str(len(b.module.metadata)))
    hints.operands = (hints, no_unroll)
    b.branch(test).set_metadata("llvm.loop", hints)
    b.position_at_end(end)


@contextmanager
def loop(start: Value | int, stop: Value | int, stride: Value | int = 1) -> Iterator[Value]:
    """Emit a `for` loop over a range of int64."""
    index = Variable(start if isinstance(start, Value) else constant(start, I64))
    with repeat_while(lambda: index.value < stop):
        yield index.value
        index.value += stride

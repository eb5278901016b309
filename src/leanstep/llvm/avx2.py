"""Instructions of AVX2 that LLVM does not pick by itself, or only with slow shuffles around them."""

from llvmlite import ir
from numba.core import cgutils

from leanstep.llvm.vectors import BYTES, Value, builder, concatenate


def _registers(values: Value) -> list[Value]:
    return values.split(32 // BYTES[values.element])


def _call(name: str, element: ir.Type, first: Value, second: Value) -> Value:
    b = builder.get()
    signature = ir.FunctionType(ir.VectorType(element, 32 // BYTES[element]), [first.raw.type] * 2)
    function = cgutils.get_or_insert_function(b.module, signature, f"llvm.x86.avx2.{name}")
    return Value(b.call(function, [first.raw, second.raw]))


def pairwise(name: str, element: ir.Type, first: Value, second: Value) -> Value:
    """An instruction on the registers of two like vectors, with a result of `element`."""
    pairs = zip(_registers(first), _registers(second), strict=True)
    return concatenate([_call(name, element, x, y) for x, y in pairs])


def pack(name: str, element: ir.Type, values: Value) -> Value:
    """Narrow with saturation. Of each two registers, the lower halves come first, and then the upper ones."""
    parts = _registers(values)
    return concatenate([_call(name, element, x, y) for x, y in zip(parts[::2], parts[1::2], strict=True)])

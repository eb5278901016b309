"""Instructions of AVX2 and AVX-512 that LLVM does not pick by itself, or only with slow shuffles around them.

A *section* is 16 bytes of a register. Most instructions move no value out of its section.
"""

from llvmlite import ir
from numba.core import cgutils

from leanstep.llvm.jit import HAS_AVX512, LANES
from leanstep.llvm.vectors import BYTES, I8, I16, Value, builder, concatenate, vector

_SECTIONS = LANES // 8

_WIDEST = 64 if HAS_AVX512 else 32
"""The bytes of an instruction's operand."""

_NAMES_IN_AVX512 = {"pmadd.wd": "pmaddw.d", "pmadd.ub.sw": "pmaddubs.w"}


def _call(name: str, element: ir.Type, first: Value, second: Value) -> Value:
    b = builder.get()
    signature = ir.FunctionType(ir.VectorType(element, _WIDEST // BYTES[element]), [first.raw.type] * 2)
    name = f"avx512.{_NAMES_IN_AVX512.get(name, name)}.512" if _WIDEST == 64 else f"avx2.{name}"
    function = cgutils.get_or_insert_function(b.module, signature, f"llvm.x86.{name}")
    return Value(b.call(function, [first.raw, second.raw]))


def pairwise(name: str, element: ir.Type, first: Value, second: Value) -> Value:
    """An instruction, by its name in AVX2, on two like vectors. The result is of `element`."""
    lanes = _WIDEST // BYTES[first.element]
    pairs = zip(first.split(lanes), second.split(lanes), strict=True)
    return concatenate([_call(name, element, x, y) for x, y in pairs])


def _pack(name: str, element: ir.Type, values: Value) -> Value:
    parts = values.split(16 * _SECTIONS // BYTES[values.element])
    return concatenate([pairwise(name, element, x, y) for x, y in zip(parts[::2], parts[1::2], strict=True)])


def pack_words(numbers: Value) -> Value:
    """Narrow 32 bits with saturation. Each section of a result is from two registers in turn."""
    return _pack("packssdw", I16, numbers)


def pack_bytes(words: Value, signed: bool = False) -> Value:
    """As `pack_words`, from 16 bits."""
    return _pack("packsswb" if signed else "packuswb", I8, words)


def look_up(table: list[int], indices: Value) -> Value:
    """Each byte's entry in a table of 16."""
    return pairwise("pshuf.b", I8, vector(table, I8).spread(indices.lanes), indices)


def interleave_sections(register: Value) -> Value:
    """The first lane of every section, then the second of every section, and so on. That orders a pack."""
    each = register.lanes // _SECTIONS
    return register.pick(lane // _SECTIONS + lane % _SECTIONS * each for lane in range(register.lanes))

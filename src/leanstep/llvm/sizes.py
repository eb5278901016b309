"""Operations on the sizes and signs of floats. x86 has instructions for them that LLVM never picks."""

from llvmlite import ir
from numba.core import cgutils

from leanstep.llvm import x86
from leanstep.llvm.jit import HAS_AVX2, HAS_AVX512
from leanstep.llvm.vectors import (
    F32,
    I16,
    I32,
    Value,
    builder,
    concatenate,
    constant,
    maximum,
    minimum,
    where,
)

_SMALLER_WITH_FIRST_SIGN = 0b0010
_LARGER_WITH_FIRST_SIGN = 0b0011
_LARGER_WITHOUT_SIGN = 0b1011
_USUAL_ROUNDING = 4


def _has_instruction(values: Value) -> bool:
    return HAS_AVX512 and values.element == F32 and values.lanes % 16 == 0


def _vrangeps(first: Value, second: Value, choice: int) -> Value:
    b = builder.get()
    kind = ir.VectorType(F32, 16)
    signature = ir.FunctionType(kind, [kind, kind, I32, kind, I16, I32])
    function = cgutils.get_or_insert_function(b.module, signature, "llvm.x86.avx512.mask.range.ps.512")
    unmasked = I32(choice), kind(None), I16(-1), I32(_USUAL_ROUNDING)
    pairs = zip(first.split(16), second.spread(first.lanes).split(16), strict=True)
    return concatenate([Value(b.call(function, [x.raw, y.raw, *unmasked])) for x, y in pairs])


def clamp_size(values: Value, limit: Value) -> Value:
    """Clamp to ±limit."""
    if _has_instruction(values):
        return _vrangeps(values, limit, _SMALLER_WITH_FIRST_SIGN)
    return minimum(limit, maximum(-limit, values))


def lift_size(values: Value, least: Value) -> Value:
    """|values| + max(|values|, least), with either sign. Below `least`, its bits are linear in the size."""
    if _has_instruction(values):
        return values + _vrangeps(values, least, _LARGER_WITH_FIRST_SIGN)
    return abs(values) + maximum(abs(values).view(I32), least.view(I32)).view(F32)


def with_sign(numbers: Value, floats: Value) -> Value:
    """Integers, negated where `floats` are negative. Where those are zero, the result may be zero."""
    if HAS_AVX2 and not HAS_AVX512:
        return x86.pairwise("psign.d", I32, numbers, floats.view(I32))
    return where(floats < 0, -numbers, numbers)


def mean(first: Value, second: Value | int) -> Value:
    """Of unsigned 32-bit integers, but on x86 of each half on its own, rounded up."""
    second = (second if isinstance(second, Value) else constant(second, I32)).spread(first.lanes)
    if HAS_AVX2:
        return x86.pairwise("pavg.w", I16, first.view(I16), second.view(I16)).view(I32)
    return first.unsigned_shift(1) + second.unsigned_shift(1)


def larger_size(first: Value, second: Value) -> Value:
    """max(|first|, |second|) of float32 that is not NaN. Arguments and result are its bits."""
    if _has_instruction(first.view(F32)):
        return _vrangeps(first.view(F32), second.view(F32), _LARGER_WITHOUT_SIGN).view(I32)
    return maximum(first & 0x7FFFFFFF, second & 0x7FFFFFFF)

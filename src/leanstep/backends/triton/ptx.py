"""Operations for which the compiler takes two instructions where one will do. NVIDIA GPUs get them in PTX."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq, is_cuda

IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def upper_words(words: tl.tensor) -> tl.tensor:
    """int16 as the upper halves of int32."""
    if IS_COMPILED and is_cuda() and words.numel > 1:
        code: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, -65536;"
        wide = tl.inline_asm_elementwise(code, "=&r,=&r,r", [words], tl.int32, is_pure=True, pack=2)
    else:
        wide = words.to(tl.int32) << 16
    return wide


@triton.jit
def clamp_size(values: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Clamp float32 to ±limit. A limit with a minus sign also negates them."""
    limit = tl.cast(limit, tl.float32)
    if IS_COMPILED and cuda_capability_geq(8, 6):
        code: tl.constexpr = "min.xorsign.abs.f32 $0, $1, $2;"
        held = tl.inline_asm_elementwise(code, "=f,f,f", [values, limit], tl.float32, is_pure=True, pack=1)
    else:
        signs = (values.to(tl.int32, bitcast=True) ^ limit.to(tl.int32, bitcast=True)) >> 31 << 31
        sizes = tl.minimum(tl.abs(values), tl.abs(limit))
        held = (sizes.to(tl.int32, bitcast=True) | signs).to(tl.float32, bitcast=True)
    return held


@triton.jit
def reciprocal(values: tl.tensor) -> tl.tensor:
    """Of float32 that is not negative. It may be zero past 2¹²⁶, which a square root stays far below."""
    if IS_COMPILED and is_cuda():
        code: tl.constexpr = "rcp.approx.ftz.f32 $0, $1;"
        inverse = tl.inline_asm_elementwise(code, "=f,f", [values], tl.float32, is_pure=True, pack=1)
    else:
        inverse = tl.rsqrt(values) * tl.rsqrt(values)
    return inverse


@triton.jit
def multiply_add_unless_zero(values: tl.tensor, factor: tl.tensor, term: tl.tensor) -> tl.tensor:
    """Of int32. A zero stays zero."""
    if IS_COMPILED and is_cuda():
        code: tl.constexpr = "{ .reg .pred p; setp.ne.s32 p, $1, 0; @p mad.lo.s32 $0, $1, $2, $3; }"
        result = tl.inline_asm_elementwise(code, "=r,0,r,r", [values, factor, term], tl.int32, True, pack=1)
    else:
        result = tl.where(values == 0, 0, values * factor + term)
    return result


@triton.jit
def add_unless_zero(values: tl.tensor, term: tl.tensor) -> tl.tensor:
    """Of int32. A zero stays zero."""
    if IS_COMPILED and is_cuda():
        code: tl.constexpr = "{ .reg .pred p; setp.ne.s32 p, $1, 0; @p add.s32 $0, $1, $2; }"
        result = tl.inline_asm_elementwise(code, "=r,0,r", [values, term], tl.int32, True, pack=1)
    else:
        result = tl.where(values == 0, 0, values + term)
    return result


@triton.jit
def clamp_sum(values: tl.tensor, term: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """The sum of int32, clamped from zero to `limit`."""
    if IS_COMPILED and is_cuda():
        code: tl.constexpr = "{ .reg .s32 t; add.s32 t, $1, $2; min.s32 t, t, $3; max.s32 $0, t, 0; }"
        held = tl.inline_asm_elementwise(code, "=r,r,r,r", [values, term, limit], tl.int32, True, pack=1)
    else:
        held = tl.maximum(tl.minimum(values + term, limit), 0)
    return held


@triton.jit
def bytes_as_floats(codes: tl.tensor) -> tl.tensor:
    """int8 as float32."""
    if IS_COMPILED and is_cuda():
        code: tl.constexpr = """{
            .reg .s8 a, b, c, d; mov.b32 {a, b, c, d}, $4;
            cvt.rn.f32.s8 $0, a; cvt.rn.f32.s8 $1, b; cvt.rn.f32.s8 $2, c; cvt.rn.f32.s8 $3, d;
        }"""
        wide = tl.inline_asm_elementwise(code, "=f,=f,=f,=f,r", [codes], tl.float32, is_pure=True, pack=4)
    else:
        wide = codes.to(tl.float32)
    return wide


@triton.constexpr_function
def _gather(place: int) -> str:
    selector = 0x40 + 0x11 * place
    pairs = f"prmt.b32 low, $1, $2, {selector}; prmt.b32 high, $3, $4, {selector};"
    return "{ .reg .b32 low, high; " + pairs + " prmt.b32 $0, low, high, 0x5410; }"


@triton.jit
def byte_at(bits: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    """One byte of each int32, as int8. Place 0 is the lowest."""
    if IS_COMPILED and is_cuda():
        codes = tl.inline_asm_elementwise(_gather(PLACE), "=r,r,r,r,r", [bits], tl.int8, is_pure=True, pack=4)
    else:
        codes = (bits >> 8 * PLACE).to(tl.int8)
    return codes


@triton.jit
def floor_as_byte(values: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    """The floor of small, positive float32, plus OFFSET, as int8. A conversion would be slower."""
    if IS_COMPILED and is_cuda():
        code: tl.constexpr = "fma.rm.f32 $0, $1, 0f3F800000, $2;"
        whole = tl.cast(1.5 * 2**23 + OFFSET, tl.float32)  # its last place is 1
        total = tl.inline_asm_elementwise(code, "=f,f,f", [values, whole], tl.float32, is_pure=True, pack=1)
        numbers = total.to(tl.int32, bitcast=True)
    else:
        numbers = values.to(tl.int32) + OFFSET
    return byte_at(numbers, 0)


@triton.jit
def store_from_each_thread(pointers: tl.tensor, values: tl.tensor) -> None:
    """Of int32 that many threads hold alike. Triton would first gather them, and work them out again."""
    if IS_COMPILED and is_cuda():
        code: tl.constexpr = "st.global.b32 [$1], $2;"
        tl.inline_asm_elementwise(code, "=r,l,r", [pointers, values], tl.int32, is_pure=False, pack=1)
    else:
        tl.store(pointers, values)

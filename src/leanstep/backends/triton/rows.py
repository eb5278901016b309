"""Reduce the rows of a tile of 32-bit numbers, read as unsigned.

LLVM would arrange a thread's part as a tree of pairs. A chain that it cannot see through takes a third fewer
instructions on NVIDIA GPUs, which combine three numbers at once.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from leanstep.backends.triton.ptx import IS_COMPILED


@triton.jit
def _smaller(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("min.u32 $0, $1, $2;", "=r,r,r", [a, b], tl.uint32, True, pack=1)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("max.u32 $0, $1, $2;", "=r,r,r", [a, b], tl.uint32, True, pack=1)


@triton.jit
def _add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("add.u32 $0, $1, $2;", "=r,r,r", [a, b], tl.uint32, True, pack=1)


@triton.jit
def minimum(values: tl.tensor) -> tl.tensor:
    bits = values.to(tl.uint32, bitcast=True)
    if IS_COMPILED and is_cuda():
        result = tl.reduce(bits, 1, _smaller, keep_dims=True)
    else:
        result = tl.min(bits, 1, keep_dims=True)
    return result


@triton.jit
def maximum(values: tl.tensor) -> tl.tensor:
    bits = values.to(tl.uint32, bitcast=True)
    if IS_COMPILED and is_cuda():
        result = tl.reduce(bits, 1, _larger, keep_dims=True)
    else:
        result = tl.max(bits, 1, keep_dims=True)
    return result


@triton.jit
def total(values: tl.tensor) -> tl.tensor:
    bits = values.to(tl.uint32, bitcast=True)
    if IS_COMPILED and is_cuda():
        result = tl.reduce(bits, 1, _add, keep_dims=True)
    else:
        result = tl.sum(bits, 1, keep_dims=True)
    return result

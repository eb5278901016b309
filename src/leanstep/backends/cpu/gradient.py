"""`leanstep.codecs.gradient` as vector code, and the kernel that adds to such a gradient."""

import math

import torch

from leanstep.backends.base import KernelSpec
from leanstep.backends.cpu.codecs.base import Fold
from leanstep.backends.cpu.order import PLAIN, Order
from leanstep.backends.cpu.weights import ELEMENTS, Noise, whole_block, widen
from leanstep.codecs import dither
from leanstep.codecs.base import BLOCK, TINY
from leanstep.codecs.gradient import COUNT_PER_WRITE, CUBE, LARGEST, NAN_CODE
from leanstep.llvm import claims
from leanstep.llvm.jit import LANES
from leanstep.llvm.vectors import (
    F32,
    I8,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    call,
    constant,
    either,
    loop,
    maximum,
    minimum,
    where,
)

# The fields of the job. CLAIMED counts the pieces that the threads have taken, and TEAM the threads.
CODES, GRAD, STEP, SIZE, WRITES, CLAIMED, TEAM = range(7)

PIECE = 128 * BLOCK

_INVERSE_ROOT = 0x54A21D2A
"""This, less a third of a float's bits, is within 3.5% of its inverse cube root."""


def header(codes: Value, block: Value) -> Pointer:
    return Pointer(codes, F32) + (-1 - block) * 2


def _fractions(codes: Value) -> Value:
    special = codes * (codes - NAN_CODE) * math.inf
    return where(abs(codes) > LARGEST, special, codes * codes * codes * (1 / CUBE))


def decode(codes: Value, peak: Value, order: Order) -> Value:
    return _fractions(order.extend(codes, "sext").convert("sitofp", F32)) * peak


def _cube_root(x: Value) -> Value:
    """Two Newton steps for the inverse root, which need no division, leave an error of 2·10⁻⁵."""
    third = (x.view(I32).convert("sitofp", F32) * (1 / 3)).convert("fptosi", I32)
    inverse = (_INVERSE_ROOT - third).view(F32)
    for _ in range(2):
        inverse *= 4 / 3 - x * (1 / 3) * inverse * (inverse * inverse)
    return x * (inverse * inverse)


def _encode(values: Pointer, peak: Value, noise: Noise, codes: Pointer, header: Pointer) -> None:
    squares = Variable(constant(0, F32).spread(LANES))
    inverse = 1 / peak
    with loop(0, BLOCK, LANES) as i:
        x = values.load(i, LANES)
        cubes = abs(x) * inverse * CUBE
        root = minimum(_cube_root(cubes), LARGEST - 1)
        below = root.convert("fptosi", I32).convert("sitofp", F32)
        gaps = 3 * below * (below + 1) + 1
        uniform = noise.at(i, LANES).unsigned_shift(8).convert("sitofp", F32) * 2.0**-24
        rounded = where(uniform * gaps < cubes - below * below * below, below + 1, below)
        signed = call("copysign", where(abs(x) < math.inf, rounded, LARGEST + 1), x)
        signed = where(x != x, NAN_CODE, signed)
        codes.store(i, signed.convert("fptosi", I32).convert("trunc", I8))
        squares.value += _fractions(signed) * _fractions(signed)
    header.store(0, peak)
    header.store(1, call("sqrt", squares.value.reduce(Value.__add__)) * peak)


def _add_block(spec: KernelSpec, job: Pointer, first: Value, noise: Noise) -> None:
    own = header(job.load(CODES), first / BLOCK)
    arrays = [Pointer(job.load(GRAD), ELEMENTS[spec.grads]), Pointer(job.load(CODES), ELEMENTS[torch.int8])]
    with whole_block([(x + first, BLOCK) for x in arrays], job.load(SIZE) - first, True, 0) as (grads, codes):
        values = Pointer.on_stack(F32, BLOCK)
        peak = Fold(maximum)
        with either(job.load(WRITES) > 0) as branches:
            for branch, adds in zip(branches, (True, False), strict=True):
                with branch, loop(0, BLOCK, LANES) as i:
                    grads.prefetch(i + 2 * BLOCK, LANES)
                    x = widen(grads.load(i, LANES), PLAIN)
                    x = x + decode(codes.load(i, LANES), own.load(0), PLAIN) if adds else x
                    values.store(i, x)
                    peak.add(where(abs(x) < math.inf, abs(x), 0.0).view(I32))
        largest = peak.result().view(F32)
        _encode(values, where(largest < TINY, 1.0, largest), noise.of_block(first / BLOCK), codes, own)


def accumulate(spec: KernelSpec, job: Pointer) -> None:
    count = Pointer(job.load(STEP), I64).load(0) + job.load(WRITES) * COUNT_PER_WRITE
    noise = Noise.at_step(count, dither.GRADIENTS, PLAIN)
    pieces = (job.load(SIZE) + (PIECE - 1)) / PIECE
    with (
        claims.loop_over(job + CLAIMED, pieces, job.load(TEAM)) as number,
        loop(number * PIECE, minimum((number + 1) * PIECE, job.load(SIZE)), BLOCK) as first,
    ):
        _add_block(spec, job, first, noise)

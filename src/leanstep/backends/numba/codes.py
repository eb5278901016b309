"""The state codes and the rounding of weights as vector code. `leanstep.codes` defines the arithmetic."""

from __future__ import annotations

from collections.abc import Callable

import torch

from leanstep.backends.numba.jit import LANES
from leanstep.backends.numba.vectors import (
    F16,
    F32,
    I8,
    I16,
    I32,
    Array,
    Value,
    Variable,
    call,
    constant,
    loop,
    maximum,
    minimum,
    vector,
    where,
)
from leanstep.codes import minifloat
from leanstep.codes.base import BLOCK, TINY
from leanstep.codes.dither import HALF_TINY, STRIDE
from leanstep.codes.relative import MIN_EXPONENT
from leanstep.codes.window import COARSEST, FINEST

ELEMENTS = {torch.float32: F32, torch.bfloat16: I16, torch.float16: F16, torch.int8: I8, torch.uint8: I8}
"""How each dtype lies in memory."""

_TINY_BITS = 1 << 23


def widen(stored: Value) -> Value:
    """Floats as they lie in memory, as float32."""
    if stored.element == I16:
        return (stored.convert("zext", I32) << 16).view(F32)
    return stored.convert("fpext", F32)


def narrow(values: Value, dtype: torch.dtype, noise: Value | None) -> Value:
    """float32 as it lies in memory in `dtype`: dithered by `noise`, or rounded to nearest without it."""
    bits = values.view(I32)
    if dtype == torch.bfloat16:
        nudge = ((bits >> 16) & 1) + 0x7FFF if noise is None else noise.unsigned_shift(16)
        return (bits + nudge).unsigned_shift(16).convert("trunc", I16)
    if dtype == torch.float16 and noise is not None:
        lift = where(abs(values) < HALF_TINY, HALF_TINY, 0.0)
        size = (((abs(values) + lift).view(I32) + noise.unsigned_shift(19)) & -(1 << 13)).view(F32) - lift
        values = call("copysign", size, values)
    return values.convert("fptrunc", ELEMENTS[dtype])


def _flush(values: Value) -> Value:
    return where(abs(values) < TINY, 0.0, values)


class Noise:
    """The dither of one block, for one pass over it."""

    def __init__(self, first: Value, step: Value, walk: int) -> None:
        start = (first * STRIDE + step * walk).convert("trunc", I32)
        self._next = Variable(start + vector([lane * STRIDE for lane in range(LANES)], I32))

    def draw(self) -> Value:
        """The noise of the next LANES elements."""
        noise = self._next.value
        self._next.value = noise + LANES * STRIDE
        return noise


class Coder:
    """Emits the decoding and encoding of one slot in one block.

    A first pass calls `unpack` for each vector, and a second `get` and `put`. A code with a scale can
    encode only once it has seen the whole block, so it stashes values and makes a last pass in `finish`.
    """

    def __init__(self, codes: Array, scale: Array, noise: Noise) -> None:
        self.codes, self.scale, self.noise = codes, scale, noise
        self.on_stored: Callable[[Value, Value], None] = lambda i, stored: None
        self.begin()

    def begin(self) -> None:
        """Read the scale, and reset the block's statistics."""

    def unpack(self, i: Value, anchor: Value) -> Value:
        """Decode ahead of `get`, and return the anchor for the slot before."""
        return self.get(i)

    def get(self, i: Value) -> Value:
        return widen(self.codes.load(i, LANES))

    def put(self, i: Value, values: Value) -> None:
        """Take new values. Once they are rounded, report them to `on_stored`."""
        raise NotImplementedError

    def anchor(self, i: Value, stored: Value) -> None:
        """Take the next slot's rounded values. Only their exponents are sure to be as stored."""

    def finish(self) -> None:
        """Encode what `put` stashed."""


class Float32(Coder):
    def put(self, i: Value, values: Value) -> None:
        self.codes.store(i, _flush(values))


class BFloat16(Coder):
    def put(self, i: Value, values: Value) -> None:
        stored = narrow(_flush(values), torch.bfloat16, self.noise.draw())
        self.codes.store(i, stored)
        self.on_stored(i, widen(stored))


def _unsigned_minimum(a: Value, b: Value) -> Value:
    return call("umin", a, b)


class Window(Coder):
    def begin(self) -> None:
        scale = self.scale.load(0)
        self.shift, self.base = scale & 31, scale & ~31
        self.stash = Array.on_stack(I32, BLOCK)
        self.top = Variable(constant(0, I32).spread(LANES))
        self.low = Variable(constant(-1, I32).spread(LANES))

    def unpack(self, i: Value, anchor: Value) -> Value:
        codes = self.codes.load(i, LANES).convert("zext", I32)
        self.stash.store(i, where(codes == 0, 0, (codes << self.shift) + self.base))
        return self.get(i)

    def get(self, i: Value) -> Value:
        return self.stash.load(i, LANES).view(F32)

    def put(self, i: Value, values: Value) -> None:
        bits = values.view(I32)
        self.stash.store(i, bits)
        self.top.value = maximum(self.top.value, bits)
        # Zero and denormals wrap around, out of the way.
        self.low.value = _unsigned_minimum(self.low.value, bits - _TINY_BITS)

    def finish(self) -> None:
        top = self.top.value.reduce(maximum)
        low = self.low.value.reduce(_unsigned_minimum) + _TINY_BITS
        top, low = (where(top < _TINY_BITS, 0, extreme) for extreme in (top, low))
        # The span's exponent gives the right shift, or one too fine.
        guess = ((top - low).convert("sitofp", F32).view(I32) >> 23) - 134
        shift = minimum(maximum(guess, FINEST), COARSEST)
        too_fine = -(-top >> shift) - (low >> shift) > 254
        shift = minimum(shift + too_fine.convert("zext", I32), COARSEST)
        base = maximum(-(-top >> shift) - 255, 0) << shift
        self.scale.store(0, base | shift)
        with loop(0, BLOCK, LANES) as i:
            bits = self.stash.load(i, LANES)
            rounded = maximum(bits + self.noise.draw().unsigned_shift(32 - shift), base + (1 << shift))
            rounded &= (bits >= _TINY_BITS).convert("sext", I32)
            self.codes.store(i, _to_bytes((rounded - base) >> shift, 0, 255))
            self.on_stored(i, rounded.view(F32))


def _to_bytes(codes: Value, low: int, high: int) -> Value:
    """A clamp and a truncation, which together are the saturating pack instructions."""
    return maximum(minimum(codes, high), low).convert("trunc", I8)


def _half_exponent(square: Value) -> Value:
    """The bits of `root(square)`, less those of 2⁻⁶³."""
    return square.view(I32).unsigned_shift(24) << 23


class Relative(Coder):
    def begin(self) -> None:
        # Fresh state has the scale zero, whose exponent would wrap around.
        self.unit = maximum(self.scale.load(0), MIN_EXPONENT << 23) - (63 << 23)
        self.stash = Array.on_stack(F32, BLOCK)
        self.peak = Variable(constant(0, I32).spread(LANES))

    def unpack(self, i: Value, anchor: Value) -> Value:
        codes = self.codes.load(i, LANES).convert("sext", I32).convert("sitofp", F32)
        self.stash.store(i, codes * (_half_exponent(anchor) + self.unit).view(F32))
        return self.get(i)

    def get(self, i: Value) -> Value:
        return self.stash.load(i, LANES)

    def put(self, i: Value, values: Value) -> None:
        self.stash.store(i, values)

    def anchor(self, i: Value, stored: Value) -> None:
        ratio = self.stash.load(i, LANES) * ((190 << 23) - _half_exponent(stored)).view(F32)
        self.stash.store(i, ratio)
        self.peak.value = maximum(self.peak.value, abs(ratio).view(I32))

    def finish(self) -> None:
        exponent = maximum(((self.peak.value.reduce(maximum) + 0x1FFFF) >> 23) - 6, MIN_EXPONENT)
        self.scale.store(0, exponent << 23)
        to_fixed_point = ((270 - exponent) << 23).view(F32)  # 65536 / scale
        with loop(0, BLOCK, LANES) as i:
            fixed_point = (self.stash.load(i, LANES) * to_fixed_point).convert("fptosi", I32)
            codes = (fixed_point + self.noise.draw().unsigned_shift(16)) >> 16
            self.codes.store(i, _to_bytes(codes, -128, 127))


class Minifloat(Coder):
    def begin(self) -> None:
        self.unit = self.scale.load(0).view(F32)
        self.stash = Array.on_stack(F32, BLOCK)
        self.peak = Variable(constant(0, I32).spread(LANES))

    def unpack(self, i: Value, anchor: Value) -> Value:
        codes = self.codes.load(i, LANES).convert("sext", I32)
        lifted = ((maximum(codes, -codes) << 19) + minifloat.ONE).view(F32)
        self.stash.store(i, call("copysign", minimum(lifted - 1, lifted * 0.5) * self.unit, codes.view(F32)))
        return self.get(i)

    def get(self, i: Value) -> Value:
        return self.stash.load(i, LANES)

    def put(self, i: Value, values: Value) -> None:
        self.stash.store(i, values)
        self.peak.value = maximum(self.peak.value, abs(values).view(I32))

    def finish(self) -> None:
        scale = maximum(((self.peak.value.reduce(maximum) + 0x7FFFF) >> 23) - 6, minifloat.MIN_EXPONENT) << 23
        self.scale.store(0, scale)
        with loop(0, BLOCK, LANES) as i:
            values = self.stash.load(i, LANES)
            size = abs(values) * (2 * minifloat.ONE - scale).view(F32)
            lifted = maximum(size + 1, size + size).view(I32)
            codes = (lifted - minifloat.ONE + self.noise.draw().unsigned_shift(13)) >> 19
            self.codes.store(i, _to_bytes(where(values < 0, -codes, codes), -128, 127))


CODERS: dict[str, type[Coder]] = {
    "float32": Float32,
    "bfloat16": BFloat16,
    "window8": Window,
    "relative8": Relative,
    "minifloat8": Minifloat,
}

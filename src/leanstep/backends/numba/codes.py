"""The state codes as vector code. `leanstep.codes` defines the arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from leanstep.backends.numba.jit import LANES
from leanstep.backends.numba.vectors import (
    F32,
    I8,
    I32,
    Array,
    Value,
    Variable,
    call,
    constant,
    loop,
    maximum,
    minimum,
    when,
    where,
)
from leanstep.backends.numba.weights import Noise, narrow, widen
from leanstep.codes import minifloat
from leanstep.codes.base import BLOCK, TINY
from leanstep.codes.quad import QUADS
from leanstep.codes.relative import MIN_EXPONENT
from leanstep.codes.window import COARSEST, FINEST

_TINY_BITS = 1 << 23


def _flush(values: Value) -> Value:
    return where(abs(values) < TINY, 0.0, values)


def _running(start: int) -> Variable:
    """A statistic of a block, in each lane."""
    return Variable(constant(start, I32).spread(LANES))


class Coder:
    """Emits the decoding and encoding of one slot in one block.

    A first pass calls `unpack` for each vector, and a second `get` and `put`. A code with a scale can
    encode only once it has seen the whole block, so it stashes values and makes a last pass in `finish`.
    Only the first `length` elements are not padding.
    """

    def __init__(self, codes: Array, scale: Array, dither: Callable[..., Noise], length: Value) -> None:
        self.codes, self.scale, self.dither, self.length = codes, scale, dither, length
        self.noise = dither()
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


class Stashing(Coder):
    """A code with a scale."""

    def begin(self) -> None:
        self.stash = Array.on_stack(F32, BLOCK)

    def decode(self, i: Value, anchor: Value) -> Value:
        raise NotImplementedError

    def unpack(self, i: Value, anchor: Value) -> Value:
        self.stash.store(i, values := self.decode(i, anchor))
        return values

    def get(self, i: Value) -> Value:
        return self.stash.load(i, LANES)

    def put(self, i: Value, values: Value) -> None:
        self.stash.store(i, values)


class Window(Stashing):
    size = BLOCK

    def begin(self) -> None:
        super().begin()
        scale = self.scale.load(0)
        self.shift, self.base = scale & 31, scale & ~31
        self.top, self.low = _running(0), _running(-1)

    def decode(self, i: Value, anchor: Value) -> Value:
        codes = self.codes.load(i, LANES).convert("zext", I32)
        return where(codes == 0, 0, (codes << self.shift) + self.base).view(F32)

    def put(self, i: Value, values: Value) -> None:
        super().put(i, values)
        bits = values.view(I32)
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
        with loop(0, self.size, LANES) as i:
            bits = self.get(i).view(I32)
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


class Relative(Stashing):
    spare = 0

    def begin(self) -> None:
        super().begin()
        # Fresh state has the scale zero, whose exponent would wrap around.
        self.unit = maximum(self.scale.load(0), MIN_EXPONENT << 23) - (63 << 23)
        self.peak = _running(0)

    def decode(self, i: Value, anchor: Value) -> Value:
        codes = self.codes.load(i, LANES).convert("sext", I32).convert("sitofp", F32)
        return codes * (_half_exponent(anchor) + self.unit).view(F32)

    def anchor(self, i: Value, stored: Value) -> None:
        ratio = self.get(i) * ((190 << 23) - _half_exponent(stored)).view(F32)
        self.put(i, ratio)
        self.peak.value = maximum(self.peak.value, abs(ratio).view(I32))

    def finish(self) -> None:
        peak = self.peak.value.reduce(maximum)
        exponent = maximum(((peak + ((0x20000 << self.spare) - 1)) >> 23) - 6, MIN_EXPONENT)
        self.scale.store(0, exponent << 23)
        to_fixed_point = ((270 - exponent) << 23).view(F32)  # 65536 / scale
        with loop(0, BLOCK, LANES) as i:
            fixed_point = (self.get(i) * to_fixed_point).convert("fptosi", I32)
            codes = (fixed_point + self.noise.draw().unsigned_shift(16 - self.spare)) >> 16
            self.codes.store(i, _to_bytes(codes, -128, 127))


class Minifloat(Stashing):
    def begin(self) -> None:
        super().begin()
        scale = self.scale.load(0)
        self.unit, self.shift = (scale & ~3).view(F32), 21 - ((scale + 2) & 3)
        self.peak, self.total = _running(0), _running(0)

    def decode(self, i: Value, anchor: Value) -> Value:
        codes = self.codes.load(i, LANES).convert("sext", I32)
        lifted = ((maximum(codes, -codes) << self.shift) + minifloat.ONE).view(F32)
        return call("copysign", minimum(lifted - 1, lifted * 0.5) * self.unit, codes.view(F32))

    def put(self, i: Value, values: Value) -> None:
        super().put(i, values)
        bits = abs(values).view(I32)
        self.peak.value = maximum(self.peak.value, bits)
        # One sum has the count of values that are not zero, above the sum of their logarithms.
        self.total.value += where(bits > 0, (bits >> 20) + (1 << 20), 0)

    def finish(self) -> None:
        peak, total = self.peak.value.reduce(maximum), self.total.value.reduce(Value.__add__)
        count = total >> 20
        depth = count * (peak >> 20) - (total & 0xFFFFF)
        width = minifloat.WIDEST - sum((depth > k * count).convert("zext", I32) for k in minifloat.DEPTHS)
        shift = 23 - width
        scale = maximum(((peak + (1 << shift) - 1) >> 23) - (1 << (7 - width)) + 2, width + 1) << 23
        self.scale.store(0, scale | (width & 3))
        with loop(0, BLOCK, LANES) as i:
            size = abs(values := self.get(i)) * (2 * minifloat.ONE - scale).view(F32)
            lifted = maximum(size + 1, size + size).view(I32)
            codes = (lifted - minifloat.ONE + self.noise.draw().unsigned_shift(32 - shift)) >> shift
            self.codes.store(i, _to_bytes(where(values < 0, -codes, codes), -128, 127))


def _merge(values: Value) -> Value:
    a, b = (values.pick(range(first, values.lanes, 2)) for first in (0, 1))
    return (a + b) * where(minimum(a, b) < TINY, 1.0, 0.5)


class QuadWindow(Stashing):
    def begin(self) -> None:
        super().begin()
        self.shared = Window(self.codes, self.scale, partial(self.dither, 4), self.length)
        self.shared.size, self.shared.on_stored = QUADS, lambda i, x: self._spread(i, x, self.on_stored)
        with loop(0, QUADS, LANES) as i:
            self._spread(i, self.shared.decode(i, i), self.put)
        with when(self.length < BLOCK), loop(self.length, BLOCK) as i:
            self.stash.store(i, constant(0, F32))

    @staticmethod
    def _spread(i: Value, shared: Value, take: Callable[[Value, Value], None]) -> None:
        for first in range(0, 4 * LANES, LANES):
            take(4 * i + first, shared.pick((first + lane) // 4 for lane in range(LANES)))

    def unpack(self, i: Value, anchor: Value) -> Value:
        return self.get(i)

    def finish(self) -> None:
        with loop(0, QUADS, LANES) as i:
            self.shared.put(i, _merge(_merge(self.stash.load(4 * i, 4 * LANES))))
        self.shared.finish()


class QuadRelative(Relative):
    """Unpacks its planes to whole bytes, with a word for each quad, and packs them again."""

    spare = 2

    def begin(self) -> None:
        super().begin()
        self.planes, self.words = self.codes, Array.on_stack(I32, QUADS)
        self.codes = Array(self.words.address, I8)
        with loop(0, QUADS, LANES) as i:
            a, b, c = (self.planes.load(i + k * QUADS, LANES).convert("zext", I32) for k in range(3))
            last = (a << 30) | ((b & 3) << 28) | ((c & 3) << 26)
            self.words.store(i, ((a | (b << 8) | (c << 16)) & 0xFCFCFC) | last)

    def finish(self) -> None:
        super().finish()
        with loop(0, QUADS, LANES) as i:
            words = self.words.load(i, LANES)
            for k in range(3):
                plane = ((words >> 8 * k) & 0xFC) | ((words >> (30 - 2 * k)) & 3)
                self.planes.store(i + k * QUADS, plane.convert("trunc", I8))


CODERS: dict[str, type[Coder]] = {
    "float32": Float32,
    "bfloat16": BFloat16,
    "window8": Window,
    "relative8": Relative,
    "minifloat8": Minifloat,
    "window8-quad": QuadWindow,
    "relative6": QuadRelative,
}

"""The state codes as vector code. `leanstep.codecs` defines the arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch

from leanstep.backends.cpu.order import Order
from leanstep.backends.cpu.weights import Noise, narrow, widen
from leanstep.codecs import minifloat, window
from leanstep.codecs.base import BLOCK, LIMIT, TINY
from leanstep.codecs.relative import MIN_EXPONENT
from leanstep.codecs.window import WINDOW
from leanstep.llvm.jit import LANES, WIDE
from leanstep.llvm.vectors import (
    F32,
    I8,
    I16,
    I32,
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

TINY_BITS = 1 << 23
_LIMIT_BITS = (127 + int(math.log2(LIMIT))) << 23


def _flush(values: Value) -> Value:
    return where(abs(values) < TINY, 0.0, values)


class _Statistic:
    """Folds a block's vectors into one register, and at last into a number."""

    def __init__(self, combine: Callable[[Value, Value], Value], start: int = 0) -> None:
        self._combine, self._start = combine, constant(start, I32).spread(LANES // 2)
        self._lanes = Variable(self._start)

    def reset(self) -> None:
        self._lanes.value = self._start

    def add(self, values: Value) -> None:
        self._lanes.value = self._combine(self._lanes.value, values.fold(self._combine, LANES // 2))

    def result(self) -> Value:
        return self._lanes.value.reduce(self._combine)


class CodecEmitter:
    """Emits the decoding and encoding of one slot in one block.

    A first pass calls `unpack` for each WIDE vector. A second calls `get`, and leaves the new values in
    `new_values`. `scan_range` looks them over, and `finish` stores them.
    """

    scans_range = False

    def __init__(
        self, codes: Pointer, scale: Pointer, dither: Callable[..., Noise], length: Value, order: Order
    ) -> None:
        self.codes, self.scale, self.dither, self.length, self.order = codes, scale, dither, length, order
        self.new_values = Pointer.on_stack(F32, BLOCK)
        self.on_stored: Callable[[Value, Value], None] = lambda i, stored: None
        self.begin()

    def begin(self) -> None:
        """Read the scale."""

    def unpack(self, i: Value, reference: Value) -> Value:
        """Decode ahead of `get`, and return the reference for the slot before."""
        return self.get(i, WIDE)

    def get(self, i: Value, lanes: int = LANES) -> Value:
        return widen(self.codes.load(i, lanes), self.order)

    def variants(self) -> Iterator[None]:
        """Yield once in each branch, if some blocks are quicker to unpack than others."""
        yield

    def scan_range(self) -> Value:
        """With `scans_range`, gather what `finish` needs, and say if a value may be past the limit."""
        raise NotImplementedError

    def reference(self, i: Value, stored: Value) -> None:
        """Take the next slot's rounded values. Only their exponents are sure to be as stored."""

    def finish(self) -> None:
        """Encode `new_values`, and report the rounded values to `on_stored`."""
        raise NotImplementedError


class Float32(CodecEmitter):
    def finish(self) -> None:
        with loop(0, BLOCK, WIDE) as i:
            self.codes.store(i, self.order.restore(_flush(self.new_values.load(i, WIDE))))


class BFloat16(CodecEmitter):
    def finish(self) -> None:
        noise = self.dither(self.order)
        with loop(0, BLOCK, WIDE) as i:
            stored = narrow(
                _flush(self.new_values.load(i, WIDE)), torch.bfloat16, noise.at(i, WIDE), self.order
            )
            self.codes.store(i, stored)
            self.on_stored(i, widen(stored, self.order))


class BufferedEmitter(CodecEmitter):
    """A code that takes long enough to decode for that to have a pass of its own."""

    def begin(self) -> None:
        self.decoded = Pointer.on_stack(F32, BLOCK)

    def decode(self, i: Value, reference: Value) -> Value:
        raise NotImplementedError

    def unpack(self, i: Value, reference: Value) -> Value:
        self.decoded.store(i, values := self.decode(i, reference))
        return values

    def get(self, i: Value, lanes: int = LANES) -> Value:
        return self.decoded.load(i, lanes)


def _to_bytes(codes: Value, low: int, high: int) -> Value:
    """A clamp and a truncation, which together are the saturating pack instructions."""
    return maximum(minimum(codes, high), low).convert("trunc", I8)


def word(number: Value) -> Value:
    return number.convert("trunc", I16)


def fit_window(code: window.Window, top: Value, low: Value) -> tuple[Value, Value]:
    """The base and the shift for values whose bits lie from `low` to `top`."""
    # The span's exponent gives the right shift, or one too fine.
    guess = ((top - low).convert("sitofp", F32).view(I32) >> 23) - (126 + code.bits)
    shift, points = minimum(maximum(guess, code.finest), code.coarsest), (1 << code.bits) - 1
    too_fine = -(-top >> shift) - (low >> shift) >= points
    shift = minimum(shift + too_fine.convert("zext", I32), code.coarsest)
    return maximum(-(-top >> shift) - points, 0) << shift, shift


class Window(BufferedEmitter):
    size, scans_range, has_zeros = BLOCK, True, True

    def begin(self) -> None:
        super().begin()
        scale = self.scale.load(0)
        self.shift, self.base = scale & 31, scale & ~31
        self.highest, self.lowest = _Statistic(maximum), _Statistic(minimum, 0x7FFFFFFF)

    def variants(self) -> Iterator[None]:
        least = self.codes.load(0, BLOCK).fold(partial(call, "umin"), WIDE)
        with either(~(least == 0).any()) as branches:
            for branch, has_zeros in zip(branches, (False, True), strict=True):
                with branch:
                    self.has_zeros = has_zeros
                    yield

    def decode(self, i: Value, reference: Value) -> Value:
        above = self.order.extend(self.codes.load(i, WIDE), "zext") << self.shift
        return (where(above == 0, 0, above + self.base) if self.has_zeros else above + self.base).view(F32)

    def scan_range(self) -> Value:
        self.highest.reset()
        self.lowest.reset()
        with loop(0, self.size, WIDE) as i:
            self.highest.add(bits := self.new_values.load(i, WIDE).view(I32))
            self.lowest.add(bits)
        return (self.highest.result() > _LIMIT_BITS) | (self.lowest.result() < 0)  # NaN has either sign

    def finish(self) -> None:
        top, low = self.highest.result(), self.lowest.result()
        with either((low >= TINY_BITS) & (top - low < 250 << WINDOW.coarsest)) as (usually, otherwise):
            with usually:
                self._encode(top, low, True)
            with otherwise:
                lowest = _Statistic(partial(call, "umin"), -1)
                with loop(0, self.size, WIDE) as i:  # zero and denormals wrap around, out of the way
                    lowest.add(self.new_values.load(i, WIDE).view(I32) - TINY_BITS)
                extremes = top, lowest.result() + TINY_BITS
                top, low = (where(top < TINY_BITS, 0, extreme) for extreme in extremes)
                self._encode(top, low, False)

    def _encode(self, top: Value, low: Value, inside: bool) -> None:
        """`inside` says that every value lies within the window."""
        (base, shift), noise = fit_window(WINDOW, top, low), self.dither(self.order)
        self.scale.store(0, base | shift)
        with loop(0, self.size, WIDE) as i:
            bits = self.new_values.load(i, WIDE).view(I32)
            rounded = bits + noise.at(i, WIDE).unsigned_shift(32 - shift)
            if not inside:
                rounded = maximum(rounded, base + (1 << shift)) & (bits >= TINY_BITS).convert("sext", I32)
            words = self.order.upper(rounded)
            self.codes.store(i, _to_bytes((words - word(base >> 16)) >> word(shift - 16), 0, 255))
            self.on_stored(i, rounded.view(F32))


def _half_exponent(square: Value) -> Value:
    """The bits of `root(square)`, less those of 2⁻⁶³."""
    return square.view(I32).unsigned_shift(24) << 23


def scaled_root(square: Value, scale: Value) -> Value:
    """`root(square)` times a scale from 2⁻⁶³ up, which is given as its bits."""
    return (_half_exponent(square) + (scale - (63 << 23))).view(F32)


def inverse_root(square: Value) -> Value:
    return ((190 << 23) - _half_exponent(square)).view(F32)


class Relative(BufferedEmitter):
    spare = 0

    def begin(self) -> None:
        super().begin()
        # Fresh state has the scale zero, whose exponent would wrap around.
        self.unit = maximum(self.scale.load(0), MIN_EXPONENT << 23)
        self.peak = _Statistic(maximum)

    def decode(self, i: Value, reference: Value) -> Value:
        codes = self.order.extend(self.codes.load(i, WIDE), "sext").convert("sitofp", F32)
        return codes * scaled_root(reference, self.unit)

    def reference(self, i: Value, stored: Value) -> None:
        ratio = self.new_values.load(i, stored.lanes) * inverse_root(stored)
        self.new_values.store(i, ratio)
        self.peak.add(abs(ratio).view(I32))

    def finish(self) -> None:
        exponent = maximum(((self.peak.result() + ((0x20000 << self.spare) - 1)) >> 23) - 6, MIN_EXPONENT)
        self.scale.store(0, exponent << 23)
        to_fixed_point, noise = ((270 - exponent) << 23).view(F32), self.dither(self.order)  # 65536 / scale
        with loop(0, BLOCK, WIDE) as i:
            fixed_point = (self.new_values.load(i, WIDE) * to_fixed_point).convert("fptosi", I32)
            codes = self.order.upper(fixed_point + noise.at(i, WIDE).unsigned_shift(16 - self.spare))
            self.codes.store(i, _to_bytes(codes, -128, 127))


class Minifloat(BufferedEmitter):
    scans_range = True

    def begin(self) -> None:
        super().begin()
        scale = self.scale.load(0)
        self.unit, self.shift = (scale & ~3).view(F32), 21 - ((scale + 2) & 3)
        self.peak, self.total = _Statistic(maximum), _Statistic(Value.__add__)

    def decode(self, i: Value, reference: Value) -> Value:
        codes = self.order.extend(self.codes.load(i, WIDE), "sext")
        lifted = ((maximum(codes, -codes) << self.shift) + minifloat.ONE).view(F32)
        return call("copysign", minimum(lifted - 1, lifted * 0.5) * self.unit, codes.view(F32))

    def scan_range(self) -> Value:
        self.peak.reset()
        self.total.reset()
        with loop(0, BLOCK, WIDE) as i:
            self.peak.add(bits := abs(self.new_values.load(i, WIDE)).view(I32))
            # One sum has the count of values that are not zero, above the sum of their logarithms.
            self.total.add((bits >> 20) + (minimum(bits, 1) << 20))
        return self.peak.result() > _LIMIT_BITS

    def finish(self) -> None:
        peak, total, noise = self.peak.result(), self.total.result(), self.dither(self.order)
        count = total >> 20
        depth = count * (peak >> 20) - (total & 0xFFFFF)
        width = minifloat.WIDEST - sum((depth > k * count).convert("zext", I32) for k in minifloat.DEPTHS)
        shift = constant(23, I32) - width
        scale = maximum(((peak + (1 << shift) - 1) >> 23) - (1 << (7 - width)) + 2, width + 1) << 23
        self.scale.store(0, scale | (width & 3))
        with loop(0, BLOCK, WIDE) as i:
            size = abs(values := self.new_values.load(i, WIDE)) * (2 * minifloat.ONE - scale).view(F32)
            lifted = maximum((size + 1).view(I32), (size + size).view(I32))
            rounded = self.order.upper(lifted + noise.at(i, WIDE).unsigned_shift(32 - shift))
            codes = (rounded - (minifloat.ONE >> 16)) >> word(shift - 16)
            sign = self.order.upper(values.view(I32)) >> 15
            self.codes.store(i, _to_bytes((codes ^ sign) - sign, -128, 127))

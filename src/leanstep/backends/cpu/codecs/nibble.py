"""`leanstep.codecs.nibble` as vector code."""

import math
from collections.abc import Callable
from functools import partial

from leanstep.backends.cpu.codecs.base import CodecEmitter
from leanstep.backends.cpu.codecs.relative import inverse_root, scaled_root
from leanstep.backends.cpu.codecs.window import fit_window, has_no_zero, least_offset
from leanstep.backends.cpu.order import word
from leanstep.codecs import nibble
from leanstep.codecs.base import BLOCK, LIMIT_BITS, TINY_BITS
from leanstep.codecs.nibble import QUARTER
from leanstep.llvm.jit import LANES, WIDE
from leanstep.llvm.sizes import larger_size, with_sign
from leanstep.llvm.vectors import (
    F32,
    I8,
    I16,
    I32,
    Pointer,
    Value,
    Variable,
    call,
    concatenate,
    constant,
    either,
    maximum,
    minimum,
    when,
    where,
)

_HIGHEST_BITS = (127 + int(math.log2(nibble.HIGHEST))) << 23

_HALVES = [0, 1, 2, 3, 4, 6, 8, 12, -16, -12, -8, -6, -4, -3, -2, -1]
"""Twice the level of each relative code."""


class ByQuarter:
    """A 32-bit number for each quarter of a block. It lies in memory, from where spreading it is free."""

    def __init__(self, numbers: Value) -> None:
        self._table = Pointer.on_stack(numbers.element, 4)
        self._table.store(0, numbers)

    def at(self, i: Value) -> Value:
        return self._table.load(i >> (QUARTER.bit_length() - 1))


def _reduce(block: Pointer, combine: Callable[[Value, Value], Value], offset: int = 0) -> Value:
    """Reduce the bits of each quarter of a block of floats, less `offset`."""
    quarters = (block.load(i, QUARTER).view(I32) - offset for i in range(0, BLOCK, QUARTER))
    values = concatenate([quarter.fold(combine, LANES // 2) for quarter in quarters])
    while values.lanes > 4:
        half = values.lanes // 8
        lower = [k for k in range(values.lanes) if k // half % 2 == 0]
        values = combine(values.pick(lower), values.pick(k + half for k in lower))
    return values


class Nibbles(CodecEmitter):
    """The work on the scales is done for the four quarters at once, in four lanes."""

    prefetches = True

    def _load_scales(self) -> Value:
        return Pointer(self.scale.address, I16).load(0, 4).convert("zext", I32)

    def _store_scales(self, scales: Value) -> None:
        Pointer(self.scale.address, I16).store(0, word(scales))

    def _unpack(self, translate: Callable[[Value], Value] = lambda codes: codes) -> Pointer:
        """The block's codes, each in a byte."""
        unpacked = Pointer.on_stack(I8, BLOCK)
        for i in range(0, BLOCK, WIDE):
            pairs = self.codes.load(i // 2, WIDE // 2).convert("zext", I16)
            unpacked.store(i, translate(((pairs | (pairs << 4)) & 0x0F0F).view(I8)))
        return unpacked

    def _pack(self, unpacked: Pointer) -> None:
        """Store the block's codes, from a byte for each."""
        for i in range(0, BLOCK, 2 * WIDE):
            pairs = unpacked.load(i, 2 * WIDE).view(I16)
            self.codes.store(i // 2, (pairs | (pairs >> 4)).convert("trunc", I8))


class NibbleWindow(Nibbles):
    """Blocks whose values all lie in their windows, which most do, have shorter code of their own."""

    scans_range = True

    def begin(self) -> None:
        scales = self._load_scales()
        self.old_codes = self._unpack()
        self.old_shifts = ByQuarter((scales & 7) + (nibble.WINDOW.finest - 16))
        self.old_bases = ByQuarter(scales & ~7)
        self.tops = Variable(constant(0, I32).spread(4))
        self.lows = Variable(constant(0, I32).spread(4))

    def is_plain(self) -> Value:
        return has_no_zero(self.old_codes)

    def decode_plain(self, i: Value, reference: Value) -> Value:
        codes = self.old_codes.load(i, LANES)
        return self.order.on_grid(codes, self.old_shifts.at(i), self.old_bases.at(i)).view(F32)

    def decode(self, i: Value, reference: Value) -> Value:
        is_zero = self.order.extend(self.old_codes.load(i, LANES), "zext") == 0
        return where(is_zero, 0.0, self.decode_plain(i, reference))

    def finish_scan(self) -> Value:
        self.tops.value = _reduce(self.new_values, maximum)
        self.lows.value = _reduce(self.new_values, minimum)
        return ((self.tops.value > LIMIT_BITS) | (self.lows.value < 0)).any()  # NaN has either sign

    def plan(self) -> None:
        top = minimum(self.tops.value, _HIGHEST_BITS)
        is_usual = ~((self.lows.value < TINY_BITS) | (self.tops.value > _HIGHEST_BITS)).any()
        base, shift = map(Variable, fit_window(nibble.WINDOW, top, self.lows.value))
        with when(~is_usual):
            # Zero and denormals wrap around, out of the way.
            low = _reduce(self.new_values, partial(call, "umin"), TINY_BITS) + TINY_BITS
            extremes = (where(top < TINY_BITS, 0, extreme) for extreme in (top, minimum(low, top)))
            base.value, shift.value = fit_window(nibble.WINDOW, *extremes)
        self._store_scales((base.value >> 16) + shift.value - nibble.WINDOW.finest)
        self.fits = is_usual & ~(self.lows.value < base.value + (1 << shift.value)).any()
        self.bases = ByQuarter(base.value >> shift.value)
        self.shifts = ByQuarter(shift.value)
        self.noise_shifts = ByQuarter(32 - shift.value)
        self.least = ByQuarter(least_offset(self.noise.at(0, 1), shift.value))

    def _offsets(self, i: Value) -> Value:
        return maximum(self.noise.at(i, WIDE).unsigned_shift(self.noise_shifts.at(i)), self.least.at(i))

    def finish(self) -> None:
        codes = Pointer.on_stack(I8, BLOCK)
        with either(self.fits) as (usually, otherwise):
            with usually, self.vectors() as i:
                rounded = self.new_values.load(i, WIDE).view(I32) + self._offsets(i)
                packed = self.order.pack_shifted(rounded, self.shifts.at(i)) - word(self.bases.at(i))
                codes.store(i, self.order.to_bytes(packed))
                self.on_stored(i, rounded.view(F32))
            with otherwise, self.vectors() as i:
                base = self.bases.at(i)
                shift = self.shifts.at(i)
                bits = minimum(self.new_values.load(i, WIDE).view(I32), _HIGHEST_BITS)
                points = maximum((bits + self._offsets(i)) >> shift, base + 1)
                is_positive = bits >= TINY_BITS
                codes.store(i, self.order.to_bytes(self.order.pack(where(is_positive, points - base, 0))))
                self.on_stored(i, where(is_positive, points << shift, 0).view(F32))
        self._pack(codes)


class NibbleRelative(Nibbles):
    def begin(self) -> None:
        self.halves = self._unpack(lambda codes: codes.look_up(_HALVES))
        self.half_units = ByQuarter((maximum(self._load_scales(), nibble.LEAST_SCALE) - (1 << 7)) << 16)
        self.ratios = Pointer.on_stack(F32, BLOCK)

    def decode(self, i: Value, reference: Value) -> Value:
        halves = self.order.extend(self.halves.load(i, LANES), "sext")
        return halves.convert("sitofp", F32) * scaled_root(reference, self.half_units.at(i))

    def reference(self, i: Value, stored: Value) -> None:
        self.ratios.store(i, self.new_values.load(i, stored.lanes) * inverse_root(stored))

    def plan(self) -> None:
        peak = _reduce(self.ratios, larger_size).view(F32)
        scales = maximum((((peak * (1 / 6)).view(I32) + ((1 << 18) - 1)) >> 18) << 2, nibble.LEAST_SCALE)
        self._store_scales(scales)
        self.units = ByQuarter(scales << 16)
        self.factors = ByQuarter(2 / (scales << 16).view(F32))

    def finish(self) -> None:
        codes = Pointer.on_stack(I8, BLOCK)
        with self.vectors() as i:
            ratio = self.ratios.load(i, WIDE)
            raised = maximum(abs(ratio).view(I32), self.units.at(i)).view(F32)
            lifted = (abs(ratio) + raised) * self.factors.at(i)
            rounded = with_sign(lifted.view(I32), ratio) + self.noise.centered(i, WIDE).unsigned_shift(10)
            codes.store(i, self.order.to_bytes(self.order.pack_shifted(rounded, 22) & 15))
        self._pack(codes)

"""`leanstep.codecs.nibble` as vector code."""

import math
from collections.abc import Callable
from functools import partial

from leanstep.backends.cpu.codecs.base import CodecEmitter
from leanstep.backends.cpu.codecs.window import fit_window, has_no_zero, least_offset
from leanstep.backends.cpu.order import lift_pairs, word
from leanstep.codecs import nibble
from leanstep.codecs.base import BLOCK, LIMIT_BITS, TINY_BITS
from leanstep.codecs.nibble import QUARTER
from leanstep.codecs.ratios import INVERSE_ROOT
from leanstep.llvm import x86
from leanstep.llvm.jit import HAS_AVX2, LANES, WIDE
from leanstep.llvm.sizes import larger_size, lift_size, mean, with_sign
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
    loop,
    maximum,
    minimum,
    when,
    where,
)

_HIGHEST_BITS = (127 + int(math.log2(nibble.HIGHEST))) << 23

_HALVES = [0, 1, 2, 3, 4, 6, 8, 12, -16, -12, -8, -6, -4, -3, -2, -1]
"""Twice the level of each relative code."""

_BOTH_WORDS = 0x10001
"""Repeats a word in 32 bits, which a CPU spreads more quickly."""

Combine = Callable[[Value, Value], Value]


def _halves_of(codes: Value) -> Value:
    """The entries of `_HALVES`. Their gaps double beyond ±4, and again beyond ±6."""
    if HAS_AVX2:
        return x86.look_up(_HALVES, codes)
    signed = (codes ^ 8) - 8
    within_4, within_6 = (maximum(minimum(signed, limit), -limit) for limit in (4, 6))
    return 4 * signed - within_4 - 2 * within_6


def root_offset(scale: Value) -> Value:
    """Of a scale from 2⁻⁶⁴ up, which is given as its bits."""
    return (scale - (63 << 23)) << 1


def scaled_root(square: Value, offset: Value) -> Value:
    """`root(square)` times the scale that has this `root_offset`."""
    return mean(square.view(I32) & 0x7F000000, offset).view(F32)


def inverse_root(square: Value) -> Value:
    return mean(~square.view(I32) & 0x7F000000, (INVERSE_ROOT - 127) << 24).view(F32)


class ByQuarter:
    """A 32-bit number for each quarter of a block. It lies in memory, from where spreading it is free."""

    def __init__(self, numbers: Value) -> None:
        self._table = Pointer.on_stack(numbers.element, 4)
        self._table.store(0, numbers)

    def at(self, i: Value) -> Value:
        return self._table.load(i >> (QUARTER.bit_length() - 1))


def _reduce(block: Pointer, *combines: Combine, offset: int = 0) -> list[Value]:
    """Reduce the bits of each quarter of a block of floats, less `offset`, in each of these ways."""
    folds = [Pointer.on_stack(I32, 2 * LANES) for _ in combines]
    with loop(0, 4) as quarter:  # unrolled, it would not fit the registers
        bits = block.load(quarter * QUARTER, QUARTER).view(I32) - offset
        for fold, combine in zip(folds, combines, strict=True):
            fold.store(quarter * (LANES // 2), bits.fold(combine, LANES // 2))
    return [_to_four_lanes(x.load(0, 2 * LANES), combine) for x, combine in zip(folds, combines, strict=True)]


def _merge(first: Value, second: Value, combine: Combine, run: int) -> Value:
    """Halve each four lanes of two vectors, and interleave the results in runs of 1 or 2."""
    other = first.lanes
    lower = (0, other, 1, other + 1) if run == 1 else (0, 1, other, other + 1)
    lanes = [start + lane for start in range(0, first.lanes, 4) for lane in lower]
    return combine(first.pick(lanes, second), first.pick((lane + 2 for lane in lanes), second))


def _to_four_lanes(values: Value, combine: Combine) -> Value:
    """Reduce each quarter of the lanes. Only the last shuffles leave their 16 bytes, which is slow."""
    a, b, c, d = (quarter.fold(combine, LANES // 2) for quarter in values.split(values.lanes // 4))
    return _merge(_merge(a, b, combine, 1), _merge(c, d, combine, 1), combine, 2).fold(combine, 4)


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

    def _store(self, encode: Callable[[Value], Value]) -> None:
        """Store the block's codes. `encode` gives the packed words of the WIDE elements from an index."""
        with self.vectors(QUARTER) as i:
            packed = concatenate([encode(i | first) for first in range(0, QUARTER, WIDE)])
            self.codes.store(i >> 1, self.order.to_nibbles(packed))


class NibbleWindow(Nibbles):
    """Blocks whose values all lie in their windows, which most do, have shorter code of their own."""

    scans_range = True

    def begin(self) -> None:
        scales = self._load_scales()
        self.old_codes = self._unpack()
        self.old_gaps = ByQuarter(_BOTH_WORDS << ((scales & 7) + (nibble.WINDOW.finest - 16)))
        self.old_bases = ByQuarter(_BOTH_WORDS * (scales & ~7))
        self.tops = Variable(constant(0, I32).spread(4))
        self.lows = Variable(constant(0, I32).spread(4))

    def is_usual(self) -> Value:
        return has_no_zero(self.old_codes)

    def decode_usual(self, i: Value, reference: Value) -> Value:
        codes = self.order.pair_up(self.old_codes.load(i, LANES))
        gap, base = (x.at(i).spread(LANES // 2).view(I16) for x in (self.old_gaps, self.old_bases))
        return lift_pairs(codes * gap + base).view(F32)

    def decode(self, i: Value, reference: Value) -> Value:
        is_zero = self.order.extend(self.old_codes.load(i, LANES), "zext") == 0
        return where(is_zero, 0.0, self.decode_usual(i, reference))

    def finish_scan(self) -> Value:
        self.tops.value, self.lows.value = _reduce(self.new_values, maximum, minimum)
        return ((self.tops.value > LIMIT_BITS) | (self.lows.value < 0)).any()  # NaN has either sign

    def plan(self) -> None:
        top = minimum(self.tops.value, _HIGHEST_BITS)
        is_usual = ~((self.lows.value < TINY_BITS) | (self.tops.value > _HIGHEST_BITS)).any()
        base, shift = map(Variable, fit_window(nibble.WINDOW, top, self.lows.value))
        with when(~is_usual):
            # Zero and denormals wrap around, out of the way.
            low = _reduce(self.new_values, partial(call, "umin"), offset=TINY_BITS)[0] + TINY_BITS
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

    def _encode_fitting(self, i: Value) -> Value:
        rounded = self.new_values.load(i, WIDE).view(I32) + self._offsets(i)
        # With the highest byte plain to see, the mask costs nothing where only the exponent is used.
        self.on_stored(i, (rounded & ((-1 << self.shifts.at(i)) | 0xFF000000)).view(F32))
        return self.order.pack_shifted(rounded, self.shifts.at(i)) - word(self.bases.at(i))

    def _encode(self, i: Value) -> Value:
        base = self.bases.at(i)
        shift = self.shifts.at(i)
        bits = minimum(self.new_values.load(i, WIDE).view(I32), _HIGHEST_BITS)
        points = maximum((bits + self._offsets(i)) >> shift, base + 1)
        is_positive = bits >= TINY_BITS
        self.on_stored(i, where(is_positive, points << shift, 0).view(F32))
        return self.order.pack(where(is_positive, points - base, 0))

    def finish(self) -> None:
        with either(self.fits) as (usually, otherwise):
            with usually:
                self._store(self._encode_fitting)
            with otherwise:
                self._store(self._encode)


class NibbleRelative(Nibbles):
    def begin(self) -> None:
        self.halves = self._unpack(_halves_of)
        half_units = (maximum(self._load_scales(), nibble.LEAST_SCALE) - (1 << 7)) << 16
        self.offsets = ByQuarter(root_offset(half_units))
        self.ratios = Pointer.on_stack(F32, BLOCK)
        self.peaks = Pointer.on_stack(I32, BLOCK // 4)
        """The largest sizes in each four registers of `ratios`."""

    def decode(self, i: Value, reference: Value) -> Value:
        halves = self.order.extend(self.halves.load(i, LANES), "sext")
        return halves.convert("sitofp", F32) * scaled_root(reference, self.offsets.at(i))

    def reference(self, i: Value, stored: Value) -> None:
        ratio = self.new_values.load(i, WIDE) * inverse_root(stored)
        self.ratios.store(i, ratio)
        self.peaks.store(i >> 2, ratio.view(I32).fold(larger_size, WIDE // 4))

    def plan(self) -> None:
        peak = _to_four_lanes(self.peaks.load(0, BLOCK // 4), maximum).view(F32)
        scales = maximum((((peak * (1 / 6)).view(I32) + ((1 << 18) - 1)) >> 18) << 2, nibble.LEAST_SCALE)
        self._store_scales(scales)
        units = (scales << 16).view(F32)
        self.units = ByQuarter(units)
        self.factors = ByQuarter(2 / units)

    def _encode(self, i: Value) -> Value:
        ratio = self.ratios.load(i, WIDE)
        lifted = lift_size(ratio, self.units.at(i)) * self.factors.at(i)
        rounded = with_sign(lifted.view(I32), ratio) + self.noise.centered(i, WIDE).unsigned_shift(10)
        return self.order.pack_shifted(rounded, 22) & 15

    def finish(self) -> None:
        self._store(self._encode)

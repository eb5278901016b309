"""`leanstep.codecs.nibble` as vector code."""

import math
from collections.abc import Callable
from functools import partial

from leanstep.backends.cpu.codecs.base import CodecEmitter, word
from leanstep.backends.cpu.codecs.relative import inverse_root, scaled_root
from leanstep.backends.cpu.codecs.window import fit_window, least_offset
from leanstep.backends.cpu.weights import widen
from leanstep.codecs import nibble
from leanstep.codecs.base import BLOCK, TINY_BITS
from leanstep.codecs.nibble import QUARTER
from leanstep.llvm.jit import LANES, WIDE
from leanstep.llvm.vectors import F32, I8, I16, I32, Pointer, Value, call, loop, maximum, minimum, where

_HIGHEST_BITS = (127 + int(math.log2(nibble.HIGHEST))) << 23


class Nibbles(CodecEmitter):
    """The work on the scales is done for the four quarters at once, in four lanes."""

    prefetches = True

    def begin(self) -> None:
        self.scales = Pointer(self.scale.address, I16)

    def _load(self, i: Value) -> tuple[Value, Value]:
        """A vector's codes, each in a byte, and their scale."""
        pairs = self.codes.load(i >> 1, LANES // 2).convert("zext", I16)
        return ((pairs | (pairs << 4)) & 0x0F0F).view(I8), self.scales.load(_quarter(i)).convert("zext", I32)

    def _store(self, i: Value, words: Value) -> None:
        """Store codes that are given in 16 bits."""
        pairs = words.convert("trunc", I8).view(I16)
        self.codes.store(i >> 1, ((pairs & 15) | ((pairs >> 4) & 0xF0)).convert("trunc", I8))

    def _by_quarter(self, measure: Callable[[Value], Value]) -> Value:
        """A number from each quarter of `new_values`."""
        numbers = Pointer.on_stack(I32, 4)
        with loop(0, BLOCK, QUARTER) as i:
            numbers.store(_quarter(i), measure(self.new_values.load(i, QUARTER)))
        return numbers.load(0, 4)


def _quarter(i: Value) -> Value:
    return i >> (QUARTER.bit_length() - 1)


def _table(values: Value) -> Pointer:
    (table := Pointer.on_stack(values.element, values.lanes)).store(0, values)
    return table


class NibbleWindow(Nibbles):
    def decode(self, i: Value, reference: Value) -> Value:
        codes, scale = self._load(i)
        shift, base = (scale & 7) + (nibble.WINDOW.finest - 16), scale & ~7
        above = codes.convert("zext", I16) << word(shift)
        return widen(where(above == 0, 0, above + word(base)), self.order)

    def plan(self) -> None:
        top = minimum(self._by_quarter(lambda x: x.view(I32).reduce(maximum)), _HIGHEST_BITS)
        # Zero and denormals wrap around, out of the way.
        low = self._by_quarter(lambda x: (x.view(I32) - TINY_BITS).reduce(partial(call, "umin"))) + TINY_BITS
        top, low = (where(top < TINY_BITS, 0, extreme) for extreme in (top, minimum(low, top)))
        base, shift = fit_window(nibble.WINDOW, top, low)
        self.scales.store(0, word((base >> 16) + shift - nibble.WINDOW.finest))
        self.tables = list(map(_table, (word(base >> 16), shift, least_offset(self.noise.at(0, 1), shift))))

    def finish(self) -> None:
        with self.vectors() as i:
            base, shift, least = (table.load(_quarter(i)) for table in self.tables)
            bits = minimum(self.new_values.load(i, WIDE).view(I32), _HIGHEST_BITS)
            offsets = maximum(self.noise.at(i, WIDE).unsigned_shift(32 - shift), least)
            rounded = self.order.upper(bits + offsets)
            positive = (self.order.upper(bits) >= TINY_BITS >> 16).convert("sext", I16)
            above = maximum(rounded - base, 1 << word(shift - 16))
            self._store(i, (above & positive) >> word(shift - 16))
            self.on_stored(i, widen((above + base) & positive, self.order))


class NibbleRelative(Nibbles):
    def decode(self, i: Value, reference: Value) -> Value:
        codes, scale = self._load(i)
        signed = (codes ^ 8) - 8
        size = maximum(signed, -signed)
        halves = maximum(maximum(size, 2 * size - 4), 4 * size - 16)
        levels = self.order.extend(where(signed < 0, -halves, halves), "sext").convert("sitofp", F32)
        return levels * scaled_root(reference, (maximum(scale, nibble.LEAST_SCALE) - (1 << 7)) << 16)

    def reference(self, i: Value, stored: Value) -> None:
        self.new_values.store(i, self.new_values.load(i, stored.lanes) * inverse_root(stored))

    def finish(self) -> None:
        peak = self._by_quarter(lambda x: abs(x).view(I32).reduce(maximum)).view(F32)
        scale = maximum((((peak * (1 / 6)).view(I32) + ((1 << 18) - 1)) >> 18) << 2, nibble.LEAST_SCALE)
        self.scales.store(0, word(scale))
        factors = _table(2.0**18 / (scale << 16).view(F32))
        with self.vectors() as i:
            ratio = self.new_values.load(i, WIDE)
            size = ((abs(ratio) * factors.load(_quarter(i))).convert("fptosi", I32) + 1) >> 1
            place = minimum(minimum(size, (size >> 1) + (2 << 16)), (size >> 2) + (4 << 16))
            codes = self.order.upper(place + self.noise.upper(i, WIDE))
            sign = self.order.upper(ratio.view(I32)) >> 15
            self._store(i, (codes ^ sign) - sign)

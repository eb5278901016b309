"""The 4-bit codes as vector code. `leanstep.codes` defines the arithmetic."""

from collections.abc import Callable
from functools import partial

from leanstep.backends.numba.codes import (
    TINY_BITS,
    Relative,
    Stashing,
    Window,
    fit_window,
    inverse_root,
    scaled_root,
)
from leanstep.backends.numba.jit import LANES, WIDE
from leanstep.backends.numba.order import PLAIN
from leanstep.backends.numba.vectors import (
    F32,
    I8,
    I16,
    I32,
    Array,
    Value,
    call,
    loop,
    maximum,
    minimum,
    vector,
    when,
    where,
)
from leanstep.codes import nibble
from leanstep.codes.base import BLOCK, TINY
from leanstep.codes.minifloat import ONE
from leanstep.codes.nibble import QUARTER
from leanstep.codes.quad import QUADS


class Nibbles(Stashing):
    def begin(self) -> None:
        super().begin()
        self.scales = Array(self.scale.address, I16)

    def _load(self, i: Value) -> tuple[Value, Value]:
        """A WIDE vector's codes, each in a byte, and their scale."""
        pairs = self.codes.load(i >> 1, WIDE // 2).convert("zext", I16)
        return ((pairs | (pairs << 4)) & 0x0F0F).view(I8), self.scales.load(i / QUARTER).convert("zext", I32)

    def _store(self, i: Value, codes: Value, scale: Value) -> None:
        """Store a quarter."""
        elements = self.order.elements(QUARTER)
        even, odd = (codes.pick(map(elements.index, range(first, QUARTER, 2))) for first in (0, 1))
        self.codes.store(i >> 1, ((even & 15) | (odd << 4)).convert("trunc", I8))
        self.scales.store(i / QUARTER, scale.convert("trunc", I16))


class NibbleWindow(Nibbles):
    def decode(self, i: Value, anchor: Value) -> Value:
        codes, scale = self._load(i)
        above = self.order.extend(codes, "zext") << ((scale & 7) + nibble.WINDOW.finest)
        return where(above == 0, 0, above + ((scale & ~7) << 16)).view(F32)

    def finish(self) -> None:
        noise = self.dither(self.order)
        with loop(0, BLOCK, QUARTER) as i:
            bits = minimum(self.fresh.load(i, QUARTER), nibble.HIGHEST).view(I32)
            # Zero and denormals wrap around, out of the way.
            extremes = bits.reduce(maximum), (bits - TINY_BITS).reduce(partial(call, "umin")) + TINY_BITS
            top, low = (where(extremes[0] < TINY_BITS, 0, extreme) for extreme in extremes)
            base, shift = fit_window(nibble.WINDOW, top, low)
            above = maximum(bits - base + noise.at(i, QUARTER).unsigned_shift(32 - shift), 1 << shift)
            positive = (bits >= TINY_BITS).convert("sext", I32)
            self._store(i, (above & positive) >> shift, (base >> 16) + shift - nibble.WINDOW.finest)
            self.on_stored(i, ((above + base) & positive).view(F32))


class NibbleRelative(Nibbles):
    def decode(self, i: Value, anchor: Value) -> Value:
        codes, scale = self._load(i)
        codes = self.order.extend((codes ^ 8) - 8, "sext")
        lifted = ((maximum(codes, -codes) << 22) + ONE).view(F32)
        size = minimum(lifted - 1, lifted * 0.5) * scaled_root(
            anchor, maximum(scale, nibble.LEAST_SCALE) << 16
        )
        return call("copysign", size, codes.view(F32))

    def anchor(self, i: Value, stored: Value) -> None:
        self.fresh.store(i, self.fresh.load(i, stored.lanes) * inverse_root(stored))

    def finish(self) -> None:
        noise, factors = self.dither(self.order), Array.on_stack(I32, 4)
        with loop(0, BLOCK, QUARTER) as i:
            peak = abs(self.fresh.load(i, QUARTER)).view(I32).reduce(maximum).view(F32)
            scale = (((peak * (1 / 6)).view(I32) + ((1 << 18) - 1)) >> 18) << 2
            factors.store(i / QUARTER, maximum(scale, nibble.LEAST_SCALE))
        with loop(0, BLOCK, QUARTER) as i:
            ratio, scale = self.fresh.load(i, QUARTER), factors.load(i / QUARTER)
            size = ((abs(ratio) * (2.0**18 / (scale << 16).view(F32))).convert("fptosi", I32) + 1) >> 1
            place = minimum(minimum(size, (size >> 1) + (2 << 16)), (size >> 2) + (4 << 16))
            codes, sign = (place + noise.at(i, QUARTER).unsigned_shift(16)) >> 16, ratio.view(I32) >> 31
            self._store(i, (codes ^ sign) - sign, scale)


def _merge(values: Value) -> Value:
    a, b = (values.pick(range(first, values.lanes, 2)) for first in (0, 1))
    return (a + b) * where(minimum(a, b) < TINY, 1.0, 0.5)


class QuadWindow(Stashing):
    def begin(self) -> None:
        super().begin()
        self.shared = Window(self.codes, self.scale, partial(self.dither, every=4), self.length, PLAIN)
        self.shared.size, self.shared.on_stored = QUADS, lambda i, x: self._spread(i, x, self.on_stored)
        with loop(0, QUADS, WIDE) as i:
            self._spread(i, self.shared.decode(i, i), self.stash.store)
        with when(self.length < BLOCK), loop(0, BLOCK, WIDE) as i:
            live = vector(self.order.elements(WIDE), I32) < (self.length - i).convert("trunc", I32)
            self.stash.store(i, where(live, self.stash.load(i, WIDE), 0.0))

    def _spread(self, i: Value, shared: Value, take: Callable[[Value, Value], None]) -> None:
        for first in range(0, 4 * WIDE, WIDE):
            take(4 * i + first, shared.pick((first + k) // 4 for k in self.order.elements(WIDE)))

    def unpack(self, i: Value, anchor: Value) -> Value:
        return self.get(i, WIDE)

    def finish(self) -> None:
        with loop(0, QUADS, LANES) as i:
            self.shared.fresh.store(i, _merge(_merge(self.order.restore(self.fresh.load(4 * i, 4 * LANES)))))
        self.shared.survey()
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

"""`leanstep.codecs.window` as vector code."""

from collections.abc import Iterator
from functools import partial

from leanstep.backends.cpu.codecs.base import BufferedEmitter, Fold, to_bytes, word
from leanstep.codecs import window
from leanstep.codecs.base import BLOCK, LIMIT_BITS, TINY_BITS
from leanstep.codecs.window import WINDOW
from leanstep.llvm.jit import WIDE
from leanstep.llvm.vectors import F32, I32, Value, call, either, loop, maximum, minimum, where


def fit_window(code: window.Window, top: Value, low: Value) -> tuple[Value, Value]:
    """The base and the shift for values whose bits lie from `low` to `top`."""
    # The span's exponent gives the right shift, or one too fine.
    guess = ((top - low).convert("sitofp", F32).view(I32) >> 23) - code.span_bias
    shift, points = minimum(maximum(guess, code.finest), code.coarsest), (1 << code.bits) - 1
    too_fine = -(-top >> shift) - (low >> shift) >= points
    shift = minimum(shift + too_fine.convert("zext", I32), code.coarsest)
    return maximum(-(-top >> shift) - points, 0) << shift, shift


class Window(BufferedEmitter):
    scans_range = True
    has_zeros = True

    def begin(self) -> None:
        super().begin()
        scale = self.scale.load(0)
        self.shift, self.base = scale & 31, scale & ~31
        self.highest, self.lowest = Fold(maximum), Fold(minimum, 0x7FFFFFFF)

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
        with loop(0, BLOCK, WIDE) as i:
            self.highest.add(bits := self.new_values.load(i, WIDE).view(I32))
            self.lowest.add(bits)
        return (self.highest.result() > LIMIT_BITS) | (self.lowest.result() < 0)  # NaN has either sign

    def finish(self) -> None:
        top, low = self.highest.result(), self.lowest.result()
        with either((low >= TINY_BITS) & (top - low < 250 << WINDOW.coarsest)) as (usually, otherwise):
            with usually:
                self._encode(top, low, True)
            with otherwise:
                lowest = Fold(partial(call, "umin"), -1)
                with loop(0, BLOCK, WIDE) as i:  # zero and denormals wrap around, out of the way
                    lowest.add(self.new_values.load(i, WIDE).view(I32) - TINY_BITS)
                extremes = top, lowest.result() + TINY_BITS
                top, low = (where(top < TINY_BITS, 0, extreme) for extreme in extremes)
                self._encode(top, low, False)

    def _encode(self, top: Value, low: Value, inside: bool) -> None:
        """`inside` says that every value lies within the window."""
        base, shift = fit_window(WINDOW, top, low)
        self.scale.store(0, base | shift)
        with loop(0, BLOCK, WIDE) as i:
            bits = self.new_values.load(i, WIDE).view(I32)
            rounded = bits + self.noise.at(i, WIDE).unsigned_shift(32 - shift)
            if not inside:
                rounded = maximum(rounded, base + (1 << shift)) & (bits >= TINY_BITS).convert("sext", I32)
            words = self.order.upper(rounded)
            self.codes.store(i, to_bytes((words - word(base >> 16)) >> word(shift - 16), 0, 255))
            self.on_stored(i, rounded.view(F32))

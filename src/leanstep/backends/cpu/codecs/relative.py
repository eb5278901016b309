"""`leanstep.codecs.relative` as vector code."""

from leanstep.backends.cpu.codecs.base import CodecEmitter, Fold
from leanstep.backends.cpu.codecs.window import Window
from leanstep.backends.cpu.order import word
from leanstep.codecs.base import BLOCK
from leanstep.codecs.relative import (
    BELOW_MIDDLE,
    BIAS,
    FRACTION,
    INVERSE,
    LEAST_UNIT,
    LIFT,
    MAX_SPAN,
    MIDDLE,
    MIDDLE_BITS,
    PEAK_BITS,
    SMOOTH,
    SMOOTH_MASK,
    STEPPED_MASK,
    Rounding,
)
from leanstep.llvm.jit import LANES, WIDE
from leanstep.llvm.vectors import (
    F32,
    I16,
    I32,
    Pointer,
    Value,
    Variable,
    call,
    concatenate,
    constant,
    maximum,
    minimum,
    where,
)

_SIZE = 0x7FFFFFFF


def _round_by_value(exact: Value, shifts: Value, noise: Value) -> Value:
    """The codes, plus MIDDLE."""
    below = call("floor", exact)
    low, wanted, high = ((x.view(I32) + shifts).view(F32) for x in (below, exact, below + 1))
    is_up = high - wanted <= (noise - BELOW_MIDDLE) * (high - low)
    return below.convert("fptosi", I32) + is_up.convert("zext", I32) + MIDDLE


class Relative(CodecEmitter):
    """Against a reference as it is stored."""

    prefetches = True

    def begin(self) -> None:
        scale = self.scale.load(0)
        self.is_smooth = scale & SMOOTH != 0
        self.excess = BIAS - (scale & -65536)
        """What a value's pattern is less than the sum of its code's and half its square's."""
        self.peak = Fold(maximum, -LIFT, lasting=not self.scans_range)
        self.differences = Pointer.on_stack(I32, BLOCK)
        """The pattern of each value, with its sign, less half that of its square."""
        self.halves = Pointer.on_stack(I32, BLOCK)
        """Half the pattern of each square, for rounding by value."""

    def follow(self, reference: CodecEmitter, rounding: Rounding) -> None:
        super().follow(reference, rounding)
        self.rounding = rounding

    def _code_bits(self, i: Value) -> Value:
        return self.order.extend(self.codes.load(i, LANES), "sext").convert("sitofp", F32).view(I32)

    def decode(self, i: Value, reference: Value) -> Value:
        mask = where(self.is_smooth, constant(SMOOTH_MASK, I32), STEPPED_MASK)
        bits = self._code_bits(i)
        return where(bits == 0, 0, bits + ((reference.view(I32) & mask) >> 1) - self.excess).view(F32)

    def _measure(self, i: Value, values: Value, square_bits: Value) -> None:
        spans = minimum((values.view(I32) & _SIZE) - (square_bits >> 1), MAX_SPAN)
        self.differences.store(i, spans + (values.view(I32) & ~_SIZE))
        self.peak.add(spans)
        self._keep_half(i, square_bits >> 1)

    def _keep_half(self, i: Value, half: Value) -> None:
        if self.rounding.by_value:
            self.halves.store(i, half)

    def reference(self, i: Value, stored: Value) -> None:
        self._measure(i, self.new_values.load(i, stored.lanes), stored.view(I32) & SMOOTH_MASK)

    def plan(self) -> None:
        peak = self.peak.result_in_every_lane()
        self.peak.reset()
        grain = self.rounding.grain
        self.unit = Variable(maximum((peak + (BIAS - PEAK_BITS + grain - 1)) & -grain, LEAST_UNIT))
        self.scale.store(0, self.unit.value.lane(0) + SMOOTH)

    def finish(self) -> None:
        lift = LIFT - (self.unit.value.lane(0) & FRACTION)  # as a scalar, LLVM does not move it into the loop
        inverse = (INVERSE - (self.unit.value & ~FRACTION)).view(F32)
        with self.vectors() as i:
            exact = (self.differences.load(i, WIDE) + lift).view(F32) * inverse
            noise = self.noise.upper(i, WIDE, MIDDLE_BITS).view(F32)
            if self.rounding.by_value:
                rounded = _round_by_value(exact, (self.halves.load(i, WIDE) - lift) & FRACTION, noise)
            else:
                rounded = (exact + noise).convert("fptosi", I32)
            codes = self.order.to_bytes(self.order.pack(rounded))
            self.codes.store(i, codes ^ MIDDLE)


class Ratio(Relative):
    """Against the unrounded values of a window. Its peak also shows a value that is past the limit."""

    scans_range = True

    def follow(self, reference: CodecEmitter, rounding: Rounding) -> None:
        assert isinstance(reference, Window)
        self.rounding = rounding
        self.window = reference

    def is_usual(self) -> Value:
        """A code of 1 must stand for at most 1. Then the difference of a code of 0 saturates at zero."""
        return self.is_smooth & (self.window.usual_top() << 15 <= self.excess)

    def decode_usual(self, i: Value, reference: Value) -> Value:
        codes = self.order.extend_anywhere(self.codes.load(i, LANES)).convert("sitofp", F32)
        excess = word((self.excess >> 16) + (self.order.byte_place << 7))
        pairs = (excess - self.window.usual_words(i).unsigned_shift(1)).view(I32)
        # The codes' lower words are zero, and stay so whatever is subtracted from them.
        return call("usub.sat", codes.view(I16), concatenate([pairs << 16, pairs]).view(I16)).view(F32)

    def scan(self, i: Value, values: Value, reference: Value) -> None:
        half = reference.view(I32) >> 1
        self.differences.store(i, values.view(I32) - half)
        self.peak.add((values.view(I32) & _SIZE) - half)
        self._keep_half(i, half)

    def finish_scan(self) -> Value:
        return self.peak.exceeds(MAX_SPAN)

    def restart_scan(self) -> None:
        self.peak.reset()

    def rescan(self, i: Value, values: Value, reference: Value) -> None:
        self._measure(i, values, maximum(reference.view(I32), 0))

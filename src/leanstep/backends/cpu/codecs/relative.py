"""`leanstep.codecs.relative` as vector code."""

from leanstep.backends.cpu.codecs.base import CodecEmitter, Fold
from leanstep.backends.cpu.codecs.window import Window
from leanstep.codecs.base import BLOCK
from leanstep.codecs.relative import (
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
    constant,
    maximum,
    minimum,
    where,
)

_SIZE = 0x7FFFFFFF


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

    def follow(self, reference: CodecEmitter, grain: int) -> None:
        super().follow(reference, grain)
        self.grain = grain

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

    def reference(self, i: Value, stored: Value) -> None:
        self._measure(i, self.new_values.load(i, stored.lanes), stored.view(I32) & SMOOTH_MASK)

    def plan(self) -> None:
        peak = self.peak.result_in_every_lane()
        self.peak.reset()
        self.unit = Variable(maximum((peak + (BIAS - PEAK_BITS + self.grain - 1)) & -self.grain, LEAST_UNIT))
        self.scale.store(0, self.unit.value.lane(0) + SMOOTH)

    def finish(self) -> None:
        lift = LIFT - (self.unit.value.lane(0) & FRACTION)  # as a scalar, LLVM does not move it into the loop
        inverse = (INVERSE - (self.unit.value & ~FRACTION)).view(F32)
        with self.vectors() as i:
            lifted = (self.differences.load(i, WIDE) + lift).view(F32)
            rounded = lifted * inverse + self.noise.upper(i, WIDE, MIDDLE_BITS).view(F32)
            codes = self.order.to_bytes(self.order.pack(rounded.convert("fptosi", I32)))
            self.codes.store(i, codes ^ MIDDLE)


class Ratio(Relative):
    """Against the unrounded values of a window. Its peak also shows a value that is past the limit."""

    scans_range = True

    def follow(self, reference: CodecEmitter, grain: int) -> None:
        assert isinstance(reference, Window)
        self.grain = grain
        self.window = reference

    def is_usual(self) -> Value:
        """A code of 1 must stand for at most 1. Then the difference of a code of 0 saturates at zero."""
        return self.is_smooth & (self.window.usual_top() << 15 <= self.excess)

    def decode_usual(self, i: Value, reference: Value) -> Value:
        words = self._code_bits(i).view(I16) + reference.view(I16).unsigned_shift(1)
        return call("usub.sat", words, self.excess.spread(LANES).view(I16)).view(F32)

    def scan(self, i: Value, values: Value, reference: Value) -> None:
        half = reference.view(I32) >> 1
        self.differences.store(i, values.view(I32) - half)
        self.peak.add((values.view(I32) & _SIZE) - half)

    def finish_scan(self) -> Value:
        return self.peak.exceeds(MAX_SPAN)

    def restart_scan(self) -> None:
        self.peak.reset()

    def rescan(self, i: Value, values: Value, reference: Value) -> None:
        self._measure(i, values, maximum(reference.view(I32), 0))

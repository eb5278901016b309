"""`leanstep.codecs.relative` as vector code."""

from leanstep.backends.cpu.codecs.base import CodecEmitter, Fold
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
from leanstep.llvm.sizes import mean, unless_zero
from leanstep.llvm.vectors import F32, I32, Pointer, Value, Variable, constant, maximum, minimum, where

_SIZE = 0x7FFFFFFF


class Relative(CodecEmitter):
    """Against a reference as it is stored."""

    prefetches = True

    def begin(self) -> None:
        self.old_scale = self.scale.load(0)
        self.peak = Fold(maximum, -LIFT, lasting=not self.scans_range)
        self.differences = Pointer.on_stack(I32, BLOCK)
        """The pattern of each value, with its sign, less half that of its square."""

    def _decode(self, i: Value, square_bits: Value) -> Value:
        codes = self.order.extend(self.codes.load(i, LANES), "sext")
        # A unit is below BIAS, so twice their difference wraps around, and the mean has the sign flipped.
        negated = mean(square_bits, ((self.old_scale & -65536) - BIAS) << 1)
        return -(codes.convert("sitofp", F32).view(I32) + unless_zero(negated, codes)).view(F32)

    def decode(self, i: Value, reference: Value) -> Value:
        mask = where(self.old_scale & SMOOTH != 0, constant(SMOOTH_MASK, I32), STEPPED_MASK)
        return self._decode(i, reference.view(I32) & mask)

    def _measure(self, i: Value, values: Value, square_bits: Value) -> None:
        spans = minimum((values.view(I32) & _SIZE) - (square_bits >> 1), MAX_SPAN)
        self.differences.store(i, spans + (values.view(I32) & ~_SIZE))
        self.peak.add(spans)

    def reference(self, i: Value, stored: Value) -> None:
        self._measure(i, self.new_values.load(i, stored.lanes), stored.view(I32) & SMOOTH_MASK)

    def plan(self) -> None:
        peak = self.peak.result_in_every_lane()
        self.peak.reset()
        self.unit = Variable(maximum((peak + (BIAS - PEAK_BITS + 0xFFFF)) & -65536, LEAST_UNIT))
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

    def is_usual(self) -> Value:
        return self.old_scale & SMOOTH != 0

    def decode_usual(self, i: Value, reference: Value) -> Value:
        return self._decode(i, reference.view(I32))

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

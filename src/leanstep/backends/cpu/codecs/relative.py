"""`leanstep.codecs.relative` as vector code."""

from leanstep.backends.cpu.codecs.base import BufferedEmitter, Fold, to_bytes
from leanstep.codecs.base import BLOCK
from leanstep.codecs.relative import FIXED_POINT, INVERSE_ROOT, MIN_EXPONENT, PEAK_CARRY
from leanstep.llvm.jit import WIDE
from leanstep.llvm.vectors import F32, I32, Value, loop, maximum


def _half_exponent(square: Value) -> Value:
    """The bits of `root(square)`, less those of 2⁻⁶³."""
    return square.view(I32).unsigned_shift(24) << 23


def scaled_root(square: Value, scale: Value) -> Value:
    """`root(square)` times a scale from 2⁻⁶³ up, which is given as its bits."""
    return (_half_exponent(square) + (scale - (63 << 23))).view(F32)


def inverse_root(square: Value) -> Value:
    return ((INVERSE_ROOT << 23) - _half_exponent(square)).view(F32)


class Relative(BufferedEmitter):
    def begin(self) -> None:
        super().begin()
        # Fresh state has the scale zero, whose exponent would wrap around.
        self.unit = maximum(self.scale.load(0), MIN_EXPONENT << 23)
        self.peak = Fold(maximum)

    def decode(self, i: Value, reference: Value) -> Value:
        codes = self.order.extend(self.codes.load(i, WIDE), "sext").convert("sitofp", F32)
        return codes * scaled_root(reference, self.unit)

    def reference(self, i: Value, stored: Value) -> None:
        ratio = self.new_values.load(i, stored.lanes) * inverse_root(stored)
        self.new_values.store(i, ratio)
        self.peak.add(abs(ratio).view(I32))

    def finish(self) -> None:
        exponent = maximum(((self.peak.result() + (PEAK_CARRY - 1)) >> 23) - 6, MIN_EXPONENT)
        self.scale.store(0, exponent << 23)
        to_fixed_point = ((FIXED_POINT - exponent) << 23).view(F32)
        with loop(0, BLOCK, WIDE) as i:
            fixed_point = (self.new_values.load(i, WIDE) * to_fixed_point).convert("fptosi", I32)
            codes = self.order.upper(fixed_point + self.noise.at(i, WIDE).unsigned_shift(16))
            self.codes.store(i, to_bytes(codes, -128, 127))

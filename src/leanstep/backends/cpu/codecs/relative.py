"""`leanstep.codecs.relative` as vector code."""

from leanstep.backends.cpu.codecs.base import CodecEmitter, Fold, to_bytes
from leanstep.codecs.base import BLOCK
from leanstep.codecs.relative import FIXED_POINT, INVERSE_ROOT, MIN_EXPONENT, PEAK_CARRY
from leanstep.llvm.jit import LANES, WIDE
from leanstep.llvm.sizes import clamp_size, larger_size
from leanstep.llvm.vectors import F32, I8, I16, I32, Pointer, Value, call, maximum, minimum


def _half_exponent(square: Value) -> Value:
    """The bits of `root(square)`, less those of 2⁻⁶³."""
    return square.view(I32).unsigned_shift(24) << 23


def scaled_root(square: Value, scale: Value) -> Value:
    """`root(square)` times a scale from 2⁻⁶⁴ up, which is given as its bits."""
    return (_half_exponent(square) + (scale - (63 << 23))).view(F32)


def inverse_root(square: Value) -> Value:
    return ((INVERSE_ROOT << 23) - _half_exponent(square)).view(F32)


class Relative(CodecEmitter):
    prefetches = True

    def begin(self) -> None:
        scale = self.scale.load(0)
        self.core = (scale & 127).convert("trunc", I8)
        # Fresh state has the scale zero, whose exponent would wrap around.
        self.half_unit = maximum(scale & ~127, MIN_EXPONENT << 23) - (1 << 23)
        self.peak = Fold(larger_size)
        self.ratios = Pointer.on_stack(F32, BLOCK)

    def decode(self, i: Value, reference: Value) -> Value:
        codes = self.codes.load(i, LANES)
        inside = minimum(maximum(codes, -self.core), self.core)
        halves = self.order.extend((codes.convert("sext", I16) << 1) - inside.convert("sext", I16), "sext")
        return halves.convert("sitofp", F32) * scaled_root(reference, self.half_unit)

    def reference(self, i: Value, stored: Value) -> None:
        ratio = self.new_values.load(i, stored.lanes) * inverse_root(stored)
        self.ratios.store(i, ratio)
        self.peak.add(ratio.view(I32))

    def forget_reference(self) -> None:
        self.peak.reset()

    def finish(self) -> None:
        peak = self.peak.result()
        exponent = maximum(((peak + (PEAK_CARRY - 1)) >> 23) - 6, MIN_EXPONENT + 1)
        to_fixed_point = ((FIXED_POINT - exponent) << 23).view(F32)
        halves = call("ceil", peak.view(F32) * (to_fixed_point * 2.0**-15)).convert("fptosi", I32)
        core = minimum(254 - halves, 127)
        self.scale.store(0, (exponent << 23) + core)
        reach = core.convert("sitofp", F32) * ((exponent - 1) << 23).view(F32)
        with self.vectors() as i:
            ratio = self.ratios.load(i, WIDE)
            stretched = ratio + clamp_size(ratio, reach)
            fixed_point = (stretched * to_fixed_point).convert("fptosi", I32)
            codes = self.order.upper(fixed_point + self.noise.upper(i, WIDE))
            self.codes.store(i, to_bytes(codes, -128, 127))

"""`leanstep.codecs.relative` as vector code."""

from leanstep.backends.cpu.codecs.base import CodecEmitter, Fold
from leanstep.codecs.base import BLOCK
from leanstep.codecs.relative import INVERSE, INVERSE_ROOT, MIDDLE, MIDDLE_BITS, MIN_EXPONENT, PEAK_CARRY
from leanstep.llvm import avx2
from leanstep.llvm.jit import LANES, USES_AVX2, WIDE
from leanstep.llvm.sizes import clamp_size, larger_size
from leanstep.llvm.vectors import F32, I16, I32, Pointer, Value, Variable, call, constant, maximum, minimum


def _mean(first: Value, second: Value | int) -> Value:
    """Of two numbers whose lowest 24 bits are zero."""
    second = (second if isinstance(second, Value) else constant(second, I32)).spread(first.lanes)
    if USES_AVX2:
        return avx2.pairwise("pavg.w", I16, first.view(I16), second.view(I16)).view(I32)
    return first.unsigned_shift(1) + second.unsigned_shift(1)


def scaled_root(square: Value, scale: Value) -> Value:
    """`root(square)` times a scale from 2⁻⁶⁴ up, which is given as its bits."""
    return _mean(square.view(I32) & 0x7F000000, (scale - (63 << 23)) << 1).view(F32)


def inverse_root(square: Value) -> Value:
    return _mean(~square.view(I32) & 0x7F000000, (INVERSE_ROOT - 127) << 24).view(F32)


class Relative(CodecEmitter):
    prefetches = True

    def begin(self) -> None:
        scale = self.scale.load(0)
        self.core = (scale & 127).convert("trunc", self.order.integer)
        # Fresh state has the scale zero, whose exponent would wrap around.
        self.half_unit = maximum(scale & ~127, MIN_EXPONENT << 23) - (1 << 23)
        self.peak = Fold(larger_size, lasting=True)
        self.ratios = Pointer.on_stack(F32, BLOCK)

    def decode(self, i: Value, reference: Value) -> Value:
        codes = self.codes.load(i, LANES).convert("sext", self.order.integer)
        inside = minimum(maximum(codes, -self.core), self.core)
        halves = self.order.extend((codes << 1) - inside, "sext")
        return halves.convert("sitofp", F32) * scaled_root(reference, self.half_unit)

    def reference(self, i: Value, stored: Value) -> None:
        ratio = self.new_values.load(i, stored.lanes) * inverse_root(stored)
        self.ratios.store(i, ratio)
        self.peak.add(ratio.view(I32))

    def forget_reference(self) -> None:
        self.peak.reset()

    def plan(self) -> None:
        peak = self.peak.result_in_every_lane()
        self.peak.reset()
        exponent = maximum(((peak + (PEAK_CARRY - 1)) >> 23) - 6, MIN_EXPONENT + 1)
        self.inverse_unit = Variable(((INVERSE - exponent) << 23).view(F32))
        halves = peak.view(F32) * ((INVERSE + 1 - exponent) << 23).view(F32)
        core = minimum(254 - call("ceil", halves), 127)
        self.scale.store(0, ((exponent << 23) + core.convert("fptosi", I32)).lane(0))
        self.reach = Variable(core * ((exponent - 1) << 23).view(F32))

    def finish(self) -> None:
        with self.vectors() as i:
            ratio = self.ratios.load(i, WIDE)
            stretched = ratio + clamp_size(ratio, self.reach.value)
            lifted = stretched * self.inverse_unit.value + self.noise.upper(i, WIDE, MIDDLE_BITS).view(F32)
            codes = self.order.to_bytes(self.order.pack(lifted.convert("fptosi", I32)))
            self.codes.store(i, codes ^ MIDDLE)

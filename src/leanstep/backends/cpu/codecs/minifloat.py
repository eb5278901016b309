"""`leanstep.codecs.minifloat` as vector code."""

from leanstep.backends.cpu.codecs.base import CodecEmitter, Fold, count_true
from leanstep.codecs import minifloat
from leanstep.codecs.base import LIMIT_BITS
from leanstep.llvm.jit import LANES, WIDE
from leanstep.llvm.sizes import with_sign
from leanstep.llvm.vectors import F32, I32, Value, call, constant, maximum, minimum


class Minifloat(CodecEmitter):
    scans_range = True
    prefetches = True

    def begin(self) -> None:
        scale = self.scale.load(0)
        self.unit, self.shift = (scale & ~3).view(F32), 21 - ((scale + 2) & 3)
        self.peak, self.total = Fold(maximum), Fold(Value.__add__)

    def decode(self, i: Value, reference: Value) -> Value:
        codes = self.order.extend(self.codes.load(i, LANES), "sext")
        lifted = ((maximum(codes, -codes) << self.shift) + minifloat.ONE).view(F32)
        return call("copysign", minimum(lifted - 1, lifted * 0.5) * self.unit, codes.view(F32))

    def scan(self, i: Value, values: Value, reference: Value) -> None:
        bits = abs(values).view(I32)
        self.peak.add(bits)
        # One sum has the count of values that are not zero, above the sum of their logarithms.
        self.total.add((bits >> 20) + (minimum(bits, 1) << 20))

    def restart_scan(self) -> None:
        self.peak.reset()
        self.total.reset()

    def finish_scan(self) -> Value:
        return self.peak.result() > LIMIT_BITS

    def plan(self) -> None:
        peak = self.peak.result()
        total = self.total.result()
        count = total >> 20
        depth = count * (peak >> 20) - (total & 0xFFFFF)
        width = minifloat.WIDEST - count_true(depth > k * count for k in minifloat.DEPTHS)
        shift = constant(23, I32) - width
        scale = maximum(((peak + (1 << shift) - 1) >> 23) - (1 << (7 - width)) + 2, width + 1) << 23
        self.scale.store(0, scale | (width & 3))
        self.new_shift = shift
        self.inverse_unit = (2 * minifloat.ONE - scale).view(F32)

    def finish(self) -> None:
        with self.vectors() as i:
            values = self.new_values.load(i, WIDE)
            size = abs(values) * self.inverse_unit
            lifted = maximum((size + 1).view(I32), (size + size).view(I32))
            offsets = self.noise.at(i, WIDE).unsigned_shift(32 - self.new_shift)
            rounded = with_sign(lifted - minifloat.ONE, values) + offsets
            codes = self.order.pack_shifted(rounded, self.new_shift)
            self.codes.store(i, self.order.to_bytes(codes, signed=True))

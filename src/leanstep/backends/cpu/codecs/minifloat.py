"""`leanstep.codecs.minifloat` as vector code."""

from leanstep.backends.cpu.codecs.base import CodecEmitter, Fold, count_true, to_bytes, word
from leanstep.codecs import minifloat
from leanstep.codecs.base import BLOCK, LIMIT_BITS
from leanstep.llvm.jit import LANES, WIDE
from leanstep.llvm.vectors import F32, I32, Value, call, constant, loop, maximum, minimum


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

    def scan_range(self) -> Value:
        self.peak.reset()
        self.total.reset()
        with loop(0, BLOCK, WIDE) as i:
            self.peak.add(bits := abs(self.new_values.load(i, WIDE)).view(I32))
            # One sum has the count of values that are not zero, above the sum of their logarithms.
            self.total.add((bits >> 20) + (minimum(bits, 1) << 20))
        return self.peak.result() > LIMIT_BITS

    def finish(self) -> None:
        peak = self.peak.result()
        total = self.total.result()
        count = total >> 20
        depth = count * (peak >> 20) - (total & 0xFFFFF)
        width = minifloat.WIDEST - count_true(depth > k * count for k in minifloat.DEPTHS)
        shift = constant(23, I32) - width
        scale = maximum(((peak + (1 << shift) - 1) >> 23) - (1 << (7 - width)) + 2, width + 1) << 23
        self.scale.store(0, scale | (width & 3))
        with self.vectors() as i:
            size = abs(values := self.new_values.load(i, WIDE)) * (2 * minifloat.ONE - scale).view(F32)
            lifted = maximum((size + 1).view(I32), (size + size).view(I32))
            rounded = self.order.upper(lifted + self.noise.at(i, WIDE).unsigned_shift(32 - shift))
            codes = (rounded - (minifloat.ONE >> 16)) >> word(shift - 16)
            sign = self.order.upper(values.view(I32)) >> 15
            self.codes.store(i, to_bytes((codes ^ sign) - sign, -128, 127))

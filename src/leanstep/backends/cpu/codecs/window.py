"""`leanstep.codecs.window` and `core_window` as vector code."""

from functools import partial

from leanstep.backends.cpu.codecs.base import CodecEmitter, Fold, count_true
from leanstep.backends.cpu.order import word
from leanstep.codecs import window
from leanstep.codecs.base import BLOCK, LIMIT_BITS, TINY_BITS
from leanstep.codecs.core_window import CORE, CORE_WINDOW, DEEPEST, FEWEST_CELLS, HIGHEST_BITS, TAILS, Grid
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
    either,
    loop,
    maximum,
    minimum,
    when,
    where,
)


def fit_window(code: window.Window, top: Value, low: Value) -> tuple[Value, Value]:
    """The base and the shift for values whose bits lie from `low` to `top`."""
    # The span's exponent gives the right shift, or one too fine.
    guess = ((top - low).convert("sitofp", F32).view(I32) >> 23) - code.span_bias
    shift = minimum(maximum(guess, code.finest), code.coarsest)
    points = (1 << code.bits) - 1
    too_fine = -(-top >> shift) - (low >> shift) >= points
    shift = minimum(shift + too_fine.convert("zext", I32), code.coarsest)
    return maximum(-(-top >> shift) - points, 0) << shift, shift


def least_offset(noise: Value, shift: Value) -> Value:
    """From the noise of any element in the block."""
    return window.stalls(noise, shift).convert("zext", I32) << (shift - 1)


def has_no_zero(codes: Pointer) -> Value:
    least = codes.load(0, BLOCK).fold(partial(call, "umin"), WIDE)
    return ~(least == 0).any()


def _fit_grid(top: Value, low: Value, mean: Value) -> Grid:
    plain = fit_window(CORE_WINDOW, top, low)[1] - 16
    nearer = minimum(-(-top >> 16) - mean, mean - (low >> 16))
    fine = count_true(nearer > CORE // 2 << k for k in range(6))
    has_core = fine + 2 <= plain
    cells = (-(-top >> (plain + k)) - (low >> (plain + k)) for k in (16, 17))
    coarse = where(has_core, plain + count_true(count > FEWEST_CELLS for count in cells), plain)
    fine = where(has_core, maximum(fine, coarse - DEEPEST), plain)
    base = maximum(-(-top >> (coarse + 16)) - ((CORE << fine) >> coarse) - TAILS, 0)
    start = ((mean - (CORE // 2 << fine) + (1 << coarse >> 1)) >> coarse) - base
    return Grid(fine, coarse, where(has_core, minimum(maximum(start, 1), TAILS), 0), base << coarse)


class Window(CodecEmitter):
    """Plain blocks without zeros, which most are, have shorter code of their own."""

    scans_range = True
    prefetches = True

    def begin(self) -> None:
        self.grid = Grid.of(self.scale.load(0))
        self.highest = Fold(maximum)
        self.lowest = Fold(minimum, 0x7FFFFFFF)

    def is_plain(self) -> Value:
        return has_no_zero(self.codes) & (self.grid.start == 0)

    def decode_plain(self, i: Value, reference: Value) -> Value:
        return self.order.on_grid(self.codes.load(i, LANES), self.grid.fine, self.grid.base).view(F32)

    def decode(self, i: Value, reference: Value) -> Value:
        fine, coarse, start, base = (x.convert("trunc", self.order.integer) for x in self.grid)
        codes = self.codes.load(i, LANES).convert("zext", self.order.integer)
        inside = minimum(maximum(codes - start, 0), CORE)
        words = ((codes - inside) << coarse) + (inside << fine) + base
        return self.order.lift(where(codes == 0, 0, words)).view(F32)

    def scan(self, values: Value) -> None:
        self.highest.add(values.view(I32))
        self.lowest.add(values.view(I32))

    def restart_scan(self) -> None:
        self.highest.reset()
        self.lowest.reset()

    def finish_scan(self) -> Value:
        return (self.highest.result() > LIMIT_BITS) | (self.lowest.result() < 0)  # NaN has either sign

    def plan(self) -> None:
        self.top = self.highest.result()
        self.low = self.lowest.result()
        self.base, self.shift = fit_window(CORE_WINDOW, self.top, self.low)

    def finish(self) -> None:
        is_done = Variable(self.low >= TINY_BITS)
        with when(is_done.value, likely=True):
            # A sum of codes is quicker than one of values, and gives their mean to within a code.
            mean = self._encode_plain()
            highest, lowest = ((x - self.base) >> self.shift for x in (self.top, self.low))
            nearer = minimum(highest - mean, mean - lowest)
            is_done.value = (self.shift < 18) | (nearer > CORE // 8 + 3)
        with when(~is_done.value):
            for dependent in self.dependents:
                dependent.forget_reference()
            self._encode(self._fit(where(self.top < TINY_BITS, 0, self.top)))

    def _encode_plain(self) -> Value:
        """Return the mean code."""
        self.scale.store(0, self.base | self.shift)
        total = Variable(constant(0, I16).spread(LANES))
        with either(~window.stalls(self.noise.at(0, 1), self.shift)) as branches:
            for branch, stalls in zip(branches, (False, True), strict=True):
                with branch, self.vectors() as i:
                    offsets = self.noise.at(i, WIDE).unsigned_shift(32 - self.shift)
                    if stalls:
                        offsets = maximum(offsets, 1 << (self.shift - 1))
                    rounded = self.new_values.load(i, WIDE).view(I32) + offsets
                    codes = self.order.pack_shifted(rounded, self.shift) - word(self.base >> self.shift)
                    total.value += codes.fold(Value.__add__, LANES)
                    self.codes.store(i, self.order.to_bytes(codes))
                    self.on_stored(i, rounded.view(F32))
        return total.value.reduce(Value.__add__).convert("zext", I32) >> 8

    def _fit(self, top: Value) -> Grid:
        """The grid for the values that are neither zero nor denormal."""
        lowest = Fold(minimum, 0x7FFFFFFF)
        total = Fold(Value.__add__)
        count = Fold(Value.__add__)
        with loop(0, BLOCK, WIDE) as i:
            bits = self.new_values.load(i, WIDE).view(I32)
            lowest.add(where(bits >= TINY_BITS, bits, top))
            total.add(where(bits >= TINY_BITS, bits >> 16, 0))
            count.add((bits >= TINY_BITS).convert("zext", I32))
        return _fit_grid(top, lowest.result(), total.result() / maximum(count.result(), 1))

    def _encode(self, grid: Grid) -> None:
        self.scale.store(0, grid.scale)
        fine, coarse, start, base = grid
        first = base + (start << coarse)
        highest = where(coarse > 7, constant(HIGHEST_BITS, I32), LIMIT_BITS)
        least = [least_offset(self.noise.at(0, 1), shift + 16) for shift in (fine, coarse)]
        with self.vectors() as i:
            bits = minimum(self.new_values.load(i, WIDE).view(I32), highest)
            is_inside = ((bits >> 16) >= first) & ((bits >> 16) < first + (CORE << fine))
            shift = where(is_inside, fine, coarse) + 16
            offsets = maximum(self.noise.at(i, WIDE).unsigned_shift(32 - shift), where(is_inside, *least))
            is_positive = bits >= TINY_BITS
            rounded = where(is_positive, (bits + offsets) >> shift << shift, 0)
            inside = minimum(maximum((rounded >> 16) - first, 0), CORE << fine)
            codes = (((rounded >> 16) - inside - base) >> coarse) + (inside >> fine)
            self.codes.store(i, self.order.to_bytes(self.order.pack(where(is_positive, codes, 0))))
            self.on_stored(i, rounded.view(F32))

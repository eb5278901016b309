"""`leanstep.codecs.window` and `core_window` as vector code."""

from functools import partial

from leanstep.backends.cpu.codecs.base import CodecEmitter, Fold, count_true
from leanstep.backends.cpu.order import lift_pairs, word
from leanstep.codecs import window
from leanstep.codecs.base import BLOCK, LIMIT_BITS, TINY_BITS
from leanstep.codecs.core_window import (
    CORE,
    CORE_WINDOW,
    DEEPEST,
    FEWEST_CELLS,
    FINEST,
    HALF,
    HIGHEST_BITS,
    TAILS,
    Grid,
)
from leanstep.llvm import sizes
from leanstep.llvm.jit import LANES, WIDE
from leanstep.llvm.vectors import (
    F32,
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


def _fit_usual(top: Value, low: Value) -> Grid:
    coarse = maximum(fit_window(CORE_WINDOW, top, low)[1], FINEST + 16)
    highest = -(-top >> coarse)
    start = where(coarse > FINEST + 16, highest - (low >> coarse) - (HALF - 1), HALF + 1)
    return Grid(coarse - 17, coarse - 16, start, maximum(highest - HALF - start, 0) << (coarse - 16))


def _nearer(top: Value, low: Value, mean: Value) -> Value:
    return minimum(-(-top >> 16) - mean, mean - (low >> 16))


def _fit_grid(top: Value, low: Value, mean: Value) -> Grid:
    usual = _fit_usual(top, low)
    plain = usual.coarse
    fine = FINEST + count_true(_nearer(top, low, mean) > CORE // 2 << k for k in range(FINEST, 6))
    is_deep = fine + 2 <= plain
    cells = (-(-top >> (plain + k)) - (low >> (plain + k)) for k in (16, 17))
    coarse = plain + count_true(count > FEWEST_CELLS for count in cells)
    fine = maximum(fine, coarse - DEEPEST)
    base = maximum(-(-top >> (coarse + 16)) - ((CORE << fine) >> coarse) - TAILS, 0)
    start = ((mean - (CORE // 2 << fine) + (1 << coarse >> 1)) >> coarse) - base
    deep = Grid(fine, coarse, minimum(maximum(start, 1), TAILS), base << coarse)
    return Grid(*(where(is_deep, a, b) for a, b in zip(deep, usual, strict=True)))


def _core_length(grid: Grid) -> Value:
    return where(grid.coarse - grid.fine == 1, 256 - 2 * grid.start, CORE)


class Window(CodecEmitter):
    """Usual blocks without zeros, which most are, have shorter code of their own."""

    scans_range = True
    prefetches = True

    def begin(self) -> None:
        self.grid = Grid.of(self.scale.load(0))
        self.highest = Fold(maximum)
        self.lowest = Fold(minimum, 0x7FFFFFFF)

    def is_usual(self) -> Value:
        return has_no_zero(self.codes) & (self.grid.coarse - self.grid.fine == 1)

    def usual_top(self) -> Value:
        """The word of the highest code, if the block is usual."""
        return self.grid.base + (HALF + self.grid.start << self.grid.coarse)

    def usual_words(self, i: Value) -> Value:
        """In pairs. They rise by one fine gap with each code, and outside the core by another."""
        fine, _, start, base = self.grid
        shift, first, length, origin = map(word, (fine, start << fine, 256 - 2 * start << fine, base))
        line = self.order.pair_up(self.codes.load(i, LANES)) << shift
        return line + origin + maximum(minimum(line, first), line - length)

    def decode_usual(self, i: Value, reference: Value) -> Value:
        return lift_pairs(self.usual_words(i)).view(F32)

    def decode(self, i: Value, reference: Value) -> Value:
        fine, coarse, start, base = map(word, self.grid)
        codes = self.order.pair_up(self.codes.load(i, LANES))
        inside = minimum(maximum(codes - start, 0), word(_core_length(self.grid)))
        words = ((codes - inside) << coarse) + (inside << fine) + base
        return lift_pairs(where(codes == 0, 0, words)).view(F32)

    def scan(self, i: Value, values: Value, reference: Value) -> None:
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
        self.usual = _fit_usual(self.top, self.low)

    def finish(self) -> None:
        """Only the longer code works out the rounded values, which dependents need."""
        is_done = Variable((self.low >= TINY_BITS) & (not self.dependents))
        with when(is_done.value, likely=True):
            nearer = _nearer(self.top, self.low, self._encode_usual())
            is_done.value = (self.usual.coarse < FINEST + 2) | (nearer - 2 > CORE // 8 << self.usual.coarse)
        with when(~is_done.value):
            self._encode(self._fit(where(self.top < TINY_BITS, 0, self.top)))

    def _encode_usual(self) -> Value:
        """The core counts twice, which halves its gaps. Return the mean word, to within 2."""
        self.scale.store(0, self.usual.scale)
        _, coarse, start, base = self.usual
        shift = coarse + 16
        cell = base >> coarse
        first = (cell + start) << shift
        last = (cell + HALF + 1) << shift
        total = Fold(Value.__add__)
        least_inside = least_offset(self.noise.at(0, 1), shift - 1) << 1
        with either(~window.stalls(self.noise.at(0, 1), shift)) as branches:
            for branch, stalls in zip(branches, (False, True), strict=True):
                with branch, self.vectors() as i:
                    bits = self.new_values.load(i, WIDE).view(I32)
                    held = minimum(maximum(bits, first), last)
                    offsets = self.noise.at(i, WIDE).unsigned_shift(32 - shift)
                    if stalls:
                        offsets = maximum(offsets, where(held == bits, least_inside, 1 << (shift - 1)))
                    codes = self.order.pack_unsigned(bits + held + offsets, shift) - word(2 * cell + start)
                    self.codes.store(i, self.order.to_bytes(codes))
                    total.add(bits.fold(sizes.mean, WIDE // 4) >> 16)
        return total.result() >> 6  # of 64 terms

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
        length = _core_length(grid) << fine
        highest = where(coarse > 7, constant(HIGHEST_BITS, I32), LIMIT_BITS)
        least = [least_offset(self.noise.at(0, 1), shift + 16) for shift in (fine, coarse)]
        with self.vectors() as i:
            bits = minimum(self.new_values.load(i, WIDE).view(I32), highest)
            is_inside = ((bits >> 16) >= first) & ((bits >> 16) < first + length)
            shift = where(is_inside, fine, coarse) + 16
            offsets = maximum(self.noise.at(i, WIDE).unsigned_shift(32 - shift), where(is_inside, *least))
            is_positive = bits >= TINY_BITS
            rounded = where(is_positive, (bits + offsets) >> shift << shift, 0)
            inside = minimum(maximum((rounded >> 16) - first, 0), length)
            codes = (((rounded >> 16) - inside - base) >> coarse) + (inside >> fine)
            self.codes.store(i, self.order.to_bytes(self.order.pack(where(is_positive, codes, 0))))
            self.on_stored(i, rounded.view(F32))

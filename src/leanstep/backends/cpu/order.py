"""Which lane of a 32-bit vector holds which element. Narrower vectors lie as they do in memory."""

import torch

from leanstep.backends.base import KernelSpec
from leanstep.codecs.floats import FLOAT32
from leanstep.llvm import avx2
from leanstep.llvm.jit import HAS_AVX512, LANES, USES_AVX2
from leanstep.llvm.vectors import I8, I16, I32, Value, concatenate, constant, maximum, minimum


def word(number: Value | int) -> Value:
    return number.convert("trunc", I16) if isinstance(number, Value) else constant(number, I16)


def _interleave_halves(values: Value) -> Value:
    return values.pick(lane // 2 + lane % 2 * (values.lanes // 2) for lane in range(values.lanes))


def _nibbles_by_halves(packed: Value) -> Value:
    """With AVX2, from four registers of words to one. No value leaves its half of a register."""
    codes = avx2.pack("packuswb", I8, packed)
    weights = constant(0x1001, I16).spread(codes.lanes // 2).view(I8)
    return avx2.pack("packuswb", I8, avx2.pairwise("pmadd.ub.sw", I16, codes, weights))


class Order:
    """The order of memory.

    The `pack` methods give words in whichever order is quickest. The `to_` methods undo that.
    """

    integer = I32
    """The type for arithmetic on codes. Widening is quickest as a part of the load."""

    def elements(self, lanes: int) -> list[int]:
        """The element in each lane."""
        return list(range(lanes))

    def arrange(self, values: Value) -> Value:
        """From the order of memory into this one."""
        return values.pick(self.elements(values.lanes))

    def restore(self, values: Value) -> Value:
        """From this order into that of memory."""
        return values.pick(map(self.elements(values.lanes).index, range(values.lanes)))

    def extend(self, codes: Value, instruction: str) -> Value:
        """Bytes or words as 32-bit integers, by zext or sext."""
        return codes.convert(instruction, I32)

    def lift(self, words: Value) -> Value:
        """16-bit words as the upper halves of 32 bits."""
        return words.convert("zext", I32) << 16

    def on_grid(self, codes: Value, shift: Value, base: Value) -> Value:
        """`lift` of `(codes << shift) + base`, from unsigned bytes."""
        return (codes.convert("zext", I32) << (shift + 16)) + (base << 16)

    def upper(self, bits: Value) -> Value:
        """The upper halves of 32 bits, as 16-bit words."""
        if HAS_AVX512:
            return bits.view(I16).pick(range(1, 2 * bits.lanes, 2))
        return bits.unsigned_shift(16).convert("trunc", I16)

    def pack(self, numbers: Value) -> Value:
        """Numbers from 0 to 255."""
        if HAS_AVX512:
            return numbers.view(I16).pick(range(0, 2 * numbers.lanes, 2))
        return word(numbers)

    def pack_shifted(self, bits: Value, shift: Value | int) -> Value:
        """`bits >> shift`, for a shift of 16 or more."""
        return self.upper(bits) >> word(shift - 16)

    def pack_unsigned(self, bits: Value, shift: Value) -> Value:
        """As `pack_shifted`, for bits without a sign and a shift of 17 or more."""
        return self.upper(bits).unsigned_shift(word(shift - 16))

    def pack_signs(self, bits: Value) -> Value:
        """Words with the same highest bit."""
        return self.upper(bits)

    def to_words(self, packed: Value) -> Value:
        return packed

    def to_bytes(self, packed: Value, signed: bool = False) -> Value:
        """Of words that fit a byte. With the clamp, it is a saturating pack instruction."""
        low = -128 if signed else 0
        return maximum(minimum(packed, low + 255), low).convert("trunc", I8)

    def to_nibbles(self, packed: Value) -> Value:
        """Of 64 words below 16. A byte holds two neighbours, the first in its lower half."""
        if USES_AVX2:
            return _interleave_halves(_nibbles_by_halves(packed).view(I32)).view(I8)
        pairs = self.to_bytes(packed).view(I16)
        return (pairs | (pairs >> 4)).convert("trunc", I8)


class ByHalves(Order):
    """The order of memory, for AVX2, which packs each half of a register on its own.

    Moving values between the halves is slow, so it is done only once, at the end.
    """

    def pack(self, numbers: Value) -> Value:
        return avx2.pack("packssdw", I16, numbers)

    def pack_shifted(self, bits: Value, shift: Value | int) -> Value:
        return self.pack(bits >> shift)

    def pack_unsigned(self, bits: Value, shift: Value) -> Value:
        return self.pack(bits.unsigned_shift(shift))

    def pack_signs(self, bits: Value) -> Value:
        return self.pack(bits)

    def to_words(self, packed: Value) -> Value:
        return packed.pick(sorted(range(packed.lanes), key=lambda lane: (lane // 16, lane // 4 % 2)))

    def to_bytes(self, packed: Value, signed: bool = False) -> Value:
        fours = avx2.pack("packsswb" if signed else "packuswb", I8, packed).view(I32)
        return _interleave_halves(fours).view(I8)

    def to_nibbles(self, packed: Value) -> Value:
        return _interleave_halves(_nibbles_by_halves(packed).view(I16)).view(I8)


class Paired(Order):
    """A register of even elements, and then one of their odd neighbours.

    Two neighbouring words are the halves of one 32-bit lane. So between 16 and 32 bits nothing has to change
    its lane, which is what a CPU is slowest at.
    """

    integer = I16

    def elements(self, lanes: int) -> list[int]:
        return sorted(range(lanes), key=lambda element: (element // LANES, element % 2))

    def _even_and_odd(self, values: Value) -> list[Value]:
        elements = self.elements(values.lanes)
        return [values.pick(map(elements.index, range(first, values.lanes, 2))) for first in (0, 1)]

    def extend(self, codes: Value, instruction: str) -> Value:
        words = codes.convert(instruction, I16)
        if USES_AVX2 and instruction == "sext" and words.lanes == LANES:  # one product in place of two shifts
            even = avx2.pairwise("pmadd.wd", I32, words, constant(1, I32).spread(LANES // 2).view(I16))
            return concatenate([even, words.view(I32) >> 16])
        lifted = self.lift(words)
        return lifted >> 16 if instruction == "sext" else lifted.unsigned_shift(16)

    def lift(self, words: Value) -> Value:
        pairs = words.view(I32)
        lanes = (k // 2 + k % 2 * pairs.lanes for k in self.elements(words.lanes))
        return (pairs << 16).pick(lanes, pairs & 0xFFFF0000)

    def on_grid(self, codes: Value, shift: Value, base: Value) -> Value:
        return self.lift((codes.convert("zext", I16) << word(shift)) + word(base))

    def upper(self, bits: Value) -> Value:
        even, odd = self._even_and_odd(bits)
        return (even.unsigned_shift(16) | (odd & 0xFFFF0000)).view(I16)

    def pack(self, numbers: Value) -> Value:
        even, odd = self._even_and_odd(numbers)
        return (even | (odd << 16)).view(I16)


PLAIN = ByHalves() if USES_AVX2 else Order()
PAIRED = Paired()


def order_for(spec: KernelSpec) -> Order:
    """Pairs cost more than they save if any array is of other floats than bfloat16."""
    floats = {spec.weights} if spec.packed else {spec.weights, spec.grads}
    narrow = floats == {torch.bfloat16} and FLOAT32 not in spec.layout.codecs.values()
    return (
        PAIRED
        if narrow and not (spec.pass_.accumulator or spec.pass_.uses_shape or spec.is_sampled)
        else PLAIN
    )

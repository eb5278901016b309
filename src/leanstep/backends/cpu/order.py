"""Which lane of a 32-bit vector holds which element. Narrower vectors lie as they do in memory."""

from typing import Any

import torch

from leanstep.backends.base import KernelSpec
from leanstep.codecs.floats import FLOAT32
from leanstep.llvm import x86
from leanstep.llvm.jit import HAS_AVX2, HAS_AVX512, LANES
from leanstep.llvm.vectors import BYTES, I8, I16, I32, I64, Value, concatenate, constant, maximum, minimum


def word(number: Value | int) -> Value:
    return number.convert("trunc", I16) if isinstance(number, Value) else constant(number, I16)


def lift_pairs(words: Value) -> Value:
    """The first word of each pair, and then the second, as the upper halves of 32 bits."""
    return concatenate([words.view(I32) << 16, words.view(I32) & 0xFFFF0000])


def _with_zeros(codes: Value, lanes: list[int], element: Any, place: int) -> Value:
    """Bytes from these lanes, each at this bit of a wider integer. Written so, it is one shuffle."""
    chosen = (lane if 8 * k == place else codes.lanes for lane in lanes for k in range(BYTES[element]))
    return codes.pick(chosen, constant(0, I8).spread(codes.lanes)).view(element)


def _join_nibbles(codes: Value) -> Value:
    """On x86, each two bytes as the two lowest nibbles of a word."""
    weights = constant(0x1001, I16).spread(codes.lanes // 2).view(I8)
    return x86.pairwise("pmadd.ub.sw", I16, codes, weights)


def _nibbles_by_sections(packed: Value) -> Value:
    """With AVX2, from four registers of words to one. No value leaves its section."""
    return x86.pack_bytes(_join_nibbles(x86.pack_bytes(packed)))


class Order:
    """The order of memory.

    The `pack` methods give words in whichever order is quickest. The `to_` methods undo that.
    """

    byte_place = 0
    """The bit at which `extend_anywhere` leaves a byte."""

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

    def extend_anywhere(self, codes: Value) -> Value:
        """Signed bytes as 32-bit integers, shifted up if that is quicker."""
        return self.extend(codes, "sext")

    def pair_up(self, codes: Value) -> Value:
        """LANES bytes as words, in which one register does the work of two. See `lift_pairs`."""
        elements = self.elements(LANES)
        return _with_zeros(codes, [elements[k // 2 + k % 2 * LANES // 2] for k in range(LANES)], I16, 0)

    def upper(self, bits: Value) -> Value:
        """The upper halves of 32 bits, as 16-bit words."""
        if HAS_AVX512:
            return bits.view(I16).pick(range(1, 2 * bits.lanes, 2))
        return bits.unsigned_shift(16).convert("trunc", I16)

    def upper_with_signs(self, sizes: Value, signs: Value) -> Value:
        """`upper` of positive integers, under the highest bits of `signs`."""
        return self.upper(sizes | (signs & 0x80000000))

    def pack(self, numbers: Value) -> Value:
        """Numbers from 0 to 255."""
        return word(numbers)

    def pack_shifted(self, bits: Value, shift: Value | int) -> Value:
        """`bits >> shift`, for a shift of 16 or more."""
        return self.upper(bits) >> word(shift - 16)

    def pack_unsigned(self, bits: Value, shift: Value) -> Value:
        """As `pack_shifted`, for bits without a sign and a shift of 17 or more."""
        return self.upper(bits).unsigned_shift(word(shift - 16))

    def to_bytes(self, packed: Value, signed: bool = False) -> Value:
        """Of words that fit a byte. With the clamp, it is a saturating pack instruction."""
        if HAS_AVX512:
            return x86.interleave_sections(x86.pack_bytes(packed, signed).view(I64)).view(I8)
        low = -128 if signed else 0
        return maximum(minimum(packed, low + 255), low).convert("trunc", I8)

    def to_nibbles(self, packed: Value) -> Value:
        """Of 64 words below 16. A byte holds two neighbours, the first in its lower half."""
        if HAS_AVX512:
            return _join_nibbles(self.to_bytes(packed)).convert("trunc", I8)
        if HAS_AVX2:
            return x86.interleave_sections(_nibbles_by_sections(packed).view(I32)).view(I8)
        pairs = self.to_bytes(packed).view(I16)
        return (pairs | (pairs >> 4)).convert("trunc", I8)


class BySections(Order):
    """The order of memory, for x86, which packs each section of a register on its own.

    Moving values between the sections is slow, so it is done only once, at the end.
    """

    def upper_with_signs(self, sizes: Value, signs: Value) -> Value:
        if HAS_AVX512:
            return super().upper_with_signs(sizes, signs)
        packed = self.pack_shifted(sizes, 16) | (self.pack(signs) & 0x8000)
        return concatenate([x86.interleave_sections(x.view(I64)) for x in packed.split(LANES)]).view(I16)

    def pack(self, numbers: Value) -> Value:
        return x86.pack_words(numbers)

    def pack_shifted(self, bits: Value, shift: Value | int) -> Value:
        return self.pack(bits >> shift)

    def pack_unsigned(self, bits: Value, shift: Value) -> Value:
        return self.pack(bits.unsigned_shift(shift))

    def to_bytes(self, packed: Value, signed: bool = False) -> Value:
        return x86.interleave_sections(x86.pack_bytes(packed, signed).view(I32)).view(I8)

    def to_nibbles(self, packed: Value) -> Value:
        if HAS_AVX512:
            return super().to_nibbles(packed)
        return x86.interleave_sections(_nibbles_by_sections(packed).view(I16)).view(I8)


class Paired(Order):
    """A register of even elements, and then one of their odd neighbours.

    Two neighbouring words are the halves of one 32-bit lane. So between 16 and 32 bits nothing has to change
    its lane, which is what a CPU is slowest at.
    """

    byte_place = 0 if HAS_AVX512 else 24

    def elements(self, lanes: int) -> list[int]:
        return sorted(range(lanes), key=lambda element: (element // LANES, element % 2))

    def _even_and_odd(self, values: Value) -> list[Value]:
        elements = self.elements(values.lanes)
        return [values.pick(map(elements.index, range(first, values.lanes, 2))) for first in (0, 1)]

    def extend(self, codes: Value, instruction: str) -> Value:
        words = codes.convert(instruction, I16)
        if HAS_AVX2 and instruction == "sext" and words.lanes == LANES:  # one product in place of two shifts
            even = x86.pairwise("pmadd.wd", I32, words, constant(1, I32).spread(LANES // 2).view(I16))
            return concatenate([even, words.view(I32) >> 16])
        lifted = self.lift(words)
        return lifted >> 16 if instruction == "sext" else lifted.unsigned_shift(16)

    def lift(self, words: Value) -> Value:
        pairs = words.lanes // 2
        return lift_pairs(words).pick(k // 2 + k % 2 * pairs for k in self.elements(words.lanes))

    def extend_anywhere(self, codes: Value) -> Value:
        if not self.byte_place:
            return self.extend(codes, "sext")
        return _with_zeros(codes, self.elements(codes.lanes), I32, self.byte_place)

    def upper(self, bits: Value) -> Value:
        even, odd = self._even_and_odd(bits)
        return (even.unsigned_shift(16) | (odd & 0xFFFF0000)).view(I16)

    def pack(self, numbers: Value) -> Value:
        even, odd = self._even_and_odd(numbers)
        return (even | (odd << 16)).view(I16)


PLAIN = BySections() if HAS_AVX2 else Order()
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

"""Which lane of a 32-bit vector holds which element. Narrower vectors always lie as they do in memory."""

import torch

from leanstep.backends.base import KernelSpec
from leanstep.codecs.floats import FLOAT32
from leanstep.llvm.jit import HAS_AVX512, LANES
from leanstep.llvm.vectors import I16, I32, Value


class Order:
    """The order of memory."""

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

    def upper(self, bits: Value) -> Value:
        """The upper halves of 32 bits, as 16-bit words."""
        if HAS_AVX512:
            return bits.view(I16).pick(range(1, 2 * bits.lanes, 2))
        return bits.unsigned_shift(16).convert("trunc", I16)


class Paired(Order):
    """A register of even elements, and then one of their odd neighbours.

    Two neighbouring words are the halves of one 32-bit lane. So between 16 and 32 bits nothing has to change
    its lane, which is what a CPU is slowest at.
    """

    def elements(self, lanes: int) -> list[int]:
        return sorted(range(lanes), key=lambda element: (element // LANES, element % 2))

    def extend(self, codes: Value, instruction: str) -> Value:
        lifted = self.lift(codes.convert(instruction, I16))
        return lifted >> 16 if instruction == "sext" else lifted.unsigned_shift(16)

    def lift(self, words: Value) -> Value:
        pairs = words.view(I32)
        lanes = (k // 2 + k % 2 * pairs.lanes for k in self.elements(words.lanes))
        return (pairs << 16).pick(lanes, pairs & 0xFFFF0000)

    def upper(self, bits: Value) -> Value:
        elements = self.elements(bits.lanes)
        even, odd = (bits.pick(map(elements.index, range(first, bits.lanes, 2))) for first in (0, 1))
        return (even.unsigned_shift(16) | (odd & 0xFFFF0000)).view(I16)


PLAIN, PAIRED = Order(), Paired()


def order_for(spec: KernelSpec) -> Order:
    """Pairs cost more than they save if any array is of other floats than bfloat16."""
    floats = {spec.weights} if spec.packed else {spec.weights, spec.grads}
    narrow = floats == {torch.bfloat16} and FLOAT32 not in spec.layout.codecs.values()
    return (
        PAIRED
        if narrow and not (spec.pass_.accumulator or spec.pass_.uses_shape or spec.is_sampled)
        else PLAIN
    )

"""A slot of plain floats that holds only one element in so many. The others read as NaN."""

from collections.abc import Iterator
from contextlib import contextmanager

from leanstep.backends.cpu.codecs.base import CodecEmitter, flush
from leanstep.backends.cpu.order import PLAIN
from leanstep.backends.cpu.weights import Noise
from leanstep.codecs.base import BLOCK
from leanstep.llvm.jit import LANES
from leanstep.llvm.vectors import F32, I16, I32, Pointer, Value, loop, minimum


class Sampled(CodecEmitter):
    """`stored` is the whole slot. The block starts at the element `first`, and the tensor ends by `stop`."""

    def __init__(self, stored: Pointer, every: int, first: Value, stop: Value, noise: Noise) -> None:
        self._stored = stored
        self._every = every
        self._first = first
        self._stop = minimum(stop, first + BLOCK)
        self._decoded = Pointer.on_stack(F32, BLOCK)
        super().__init__(self._decoded, stored, noise, PLAIN)

    @contextmanager
    def _samples(self) -> Iterator[tuple[Value, Value]]:
        """Loop over each one's place in the slot, and in the block."""
        start, stop = ((x + (self._every - 1)) / self._every for x in (self._first, self._stop))
        with loop(start, stop) as k:
            yield k, k * self._every - self._first

    def begin(self) -> None:
        self._decoded.fill(0xFF, BLOCK)
        with self._samples() as (k, i):
            value = self._stored.load(k)
            self._decoded.store(i, PLAIN.lift(value).view(F32) if value.element == I16 else value)

    def decode(self, i: Value, reference: Value) -> Value:
        return self._decoded.load(i, LANES)

    def finish(self) -> None:
        with self._samples() as (k, i):
            value = flush(self.new_values.load(i))
            if self._stored.element == I16:
                value = PLAIN.upper(value.view(I32) + self.noise.at(i, 1).unsigned_shift(16))
            self._stored.store(k, value)

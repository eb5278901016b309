"""How a codec emits vector code, and the two codecs that are plain floats."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from leanstep.backends.cpu.order import Order
from leanstep.backends.cpu.weights import Noise, narrow_dithered, widen
from leanstep.codecs.base import BLOCK, TINY
from leanstep.codecs.dither import PER_BLOCK
from leanstep.codecs.relative import Rounding
from leanstep.llvm.jit import LANES, WIDE
from leanstep.llvm.vectors import (
    F32,
    I32,
    Pointer,
    Value,
    Variable,
    constant,
    loop,
    where,
)

AHEAD = LANES // 8 * BLOCK
"""How many elements ahead a quantized step prefetches. It takes as long for them with any registers."""


def flush(values: Value) -> Value:
    return where(abs(values) < TINY, 0.0, values)


class Fold:
    """Folds a block's vectors into one register, and at last into a number."""

    def __init__(
        self, combine: Callable[[Value, Value], Value], start: int = 0, lasting: bool = False
    ) -> None:
        """A `lasting` one is carried from block to block, until it is reset."""
        self._combine = combine
        self._start = constant(start, I32).spread(LANES // 2)
        self._lanes = Variable.lasting(start, I32, LANES // 2) if lasting else Variable(self._start)

    def reset(self) -> None:
        self._lanes.value = self._start

    def add(self, values: Value) -> None:
        self._lanes.value = self._combine(self._lanes.value, values.fold(self._combine, LANES // 2))

    def result(self) -> Value:
        return self._lanes.value.reduce(self._combine)

    def exceeds(self, limit: int) -> Value:
        """Whether a running maximum does."""
        return (self._lanes.value > limit).any()

    def result_in_every_lane(self) -> Value:
        return self._lanes.value.all_reduce(self._combine)


class CodecEmitter:
    """Emits the decoding and encoding of one slot in one block.

    The rule's loop calls `decode`, and leaves the new values in `new_values`.
    `scan` looks them over, and `plan` and `finish` store them. A slot in `dependents` may be stored as late
    as the next block's `reference`, so those two must use nothing that `begin` or `decode` writes.
    """

    scans_range = False
    prefetches = False
    """Whether `finish` loops by `vectors`."""

    def __init__(self, codes: Pointer, scale: Pointer, noise: Noise, order: Order) -> None:
        self.codes = codes
        self.scale = scale
        self.noise = noise
        self.order = order
        self.new_values = Pointer.on_stack(F32, BLOCK)
        self.dependents: list[CodecEmitter] = []
        """The slots that are relative to this one's rounded values."""
        self.upcoming = [codes]
        """The arrays that `vectors` prefetches."""
        self.begin()

    def for_previous_block(self, codes: Pointer) -> "CodecEmitter":
        """An emitter with the same buffers, whose `plan` and `finish` store them in the block before.

        Our own codes may be a padded copy, so they do not say where that block's are.
        """
        other = copy.copy(self)
        other.codes = codes
        other.scale = self.scale + -1
        other.noise = self.noise._replace(start=self.noise.start - PER_BLOCK)
        other.upcoming = [codes]
        return other

    def follow(self, reference: "CodecEmitter", rounding: Rounding) -> None:
        """Make this slot relative to another. `rounding` is for the relative codec of 8 bits."""
        reference.dependents.append(self)

    def begin(self) -> None:
        """Read the scale."""

    def decode(self, i: Value, reference: Value) -> Value:
        """The old values of LANES elements."""
        return widen(self.codes.load(i, LANES), self.order)

    def is_usual(self) -> Value | None:
        """Whether `decode_usual` serves this block, if that is quicker."""
        return None

    def decode_usual(self, i: Value, reference: Value) -> Value:
        return self.decode(i, reference)

    def scan(self, i: Value, values: Value, reference: Value) -> None:
        """Take a vector of new values, and the reference's. They need not be finite."""

    def restart_scan(self) -> None:
        """Some new values are about to be replaced, and all will be scanned again."""

    def rescan(self, i: Value, values: Value, reference: Value) -> None:
        """As `scan`, after `restart_scan`. The values are within the limit."""
        self.scan(i, values, reference)

    def finish_scan(self) -> Value:
        """With `scans_range`, gather what `plan` needs, and say if a value may be past the limit."""
        raise NotImplementedError

    def reference(self, i: Value, stored: Value) -> None:
        """Take the rounded values of the reference."""

    def on_stored(self, i: Value, stored: Value) -> None:
        for dependent in self.dependents:
            dependent.reference(i, stored)

    def plan(self) -> None:
        """Find the scale. That is a long chain of single instructions, so other work should follow it."""

    @contextmanager
    def vectors(self, lanes: int = WIDE) -> Iterator[Value]:
        """Loop over the block's vectors. Memory would idle if only the rule's loop asked for it."""
        with loop(0, BLOCK, lanes) as i:
            for array in self.upcoming:
                array.prefetch(i + AHEAD, lanes, to_write=True)
            yield i

    def finish(self) -> None:
        """Encode `new_values`, and report the rounded values to `on_stored`."""
        raise NotImplementedError


class Float32(CodecEmitter):
    def finish(self) -> None:
        with loop(0, BLOCK, WIDE) as i:
            stored = flush(self.new_values.load(i, WIDE))
            self.codes.store(i, self.order.restore(stored))
            self.on_stored(i, stored)


class BFloat16(CodecEmitter):
    def finish(self) -> None:
        with loop(0, BLOCK, WIDE) as i:
            values = flush(self.new_values.load(i, WIDE))
            stored = narrow_dithered(values, torch.bfloat16, self.noise, i, self.order)
            self.codes.store(i, stored)
            self.on_stored(i, widen(stored, self.order))


def count_true(conditions: Iterable[Value]) -> Value:
    return sum((x.convert("zext", I32) for x in conditions), constant(0, I32))

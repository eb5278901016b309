"""One block of weights and state on the CPU: decode it, apply the rule, and encode it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from leanstep.backends import tiny
from leanstep.backends.base import RESIDUAL, KernelSpec
from leanstep.backends.cpu.codes import CodecEmitter
from leanstep.backends.cpu.order import Order
from leanstep.backends.cpu.weights import Noise, join, narrow, split, widen
from leanstep.codecs import BLOCK, LIMIT
from leanstep.llvm.jit import LANES, WIDE
from leanstep.llvm.vectors import (
    F32,
    F64,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    call,
    constant,
    either,
    loop,
    maximum,
    minimum,
    where,
)
from leanstep.rules.vocabulary import rebind

VOCABULARY = {
    **{name: partial(call, name) for name in ("sqrt", "exp", "log")},
    "power": partial(call, "pow"),
    "minimum": minimum,
    "maximum": maximum,
    "sign": lambda x: where(x > 0, 1.0, where(x < 0, -1.0, 0.0)),
    "where": where,
    "divide": Value.__truediv__,
}


def finite_squares(values: Value) -> Value:
    """In float64, which cannot overflow but is half as wide."""
    finite = where(abs(values) < math.inf, values, 0.0).convert("fpext", F64)
    return finite * finite


class Block(NamedTuple):
    """Several short loops over it beat one long one, whose chain of instructions would stall the core."""

    spec: KernelSpec
    order: Order
    grads: Pointer
    weights: list[Pointer]
    """The weights, and their residuals if they are compensated."""
    coders: dict[int, CodecEmitter]
    coefficients: list[Value]

    def _read(self, i: Value) -> tuple[list[Value], list[Value]]:
        """A vector's weights as stored, and the rule's arguments."""
        spec, clip, zero = self.spec, self.coefficients[0], constant(0, F32).spread(LANES)
        stored = [array.load(i, LANES) for array in self.weights]
        p = join(stored[0], stored[1], self.order) if spec.compensated else widen(stored[0], self.order)
        g = widen(self.grads.load(i, LANES), self.order)
        g = g * clip if spec.clipped else g
        g = -g if spec.maximize else g
        return stored, [p, g, *(self.coders[k].get(i) if k in self.coders else zero for k in range(RESIDUAL))]

    def _unpack(self, undecided: list[CodecEmitter]) -> None:
        """Emit the first pass, once for each combination of the coders' variants."""
        if undecided:
            for _ in undecided[0].variants():
                self._unpack(undecided[1:])
            return
        with loop(0, BLOCK, WIDE) as i:
            reference = constant(0, F32).spread(WIDE)
            for emitter in reversed(self.coders.values()):
                reference = emitter.unpack(i, reference)

    @contextmanager
    def _vectors(self) -> Iterator[tuple[Value, list[Value], Sequence[Value]]]:
        """Loop over each vector's offset, the rule's arguments, and its results."""
        self._unpack(list(self.coders.values()))
        with loop(0, BLOCK, LANES) as i:
            # Memory is read in bursts, between which the CPU's own prefetching would rest.
            for array in (self.grads, *self.weights, *(emitter.codes for emitter in self.coders.values())):
                array.prefetch(i + 2 * BLOCK, LANES)
            update, (_, old) = rebind(self.spec.rule.update, VOCABULARY), self._read(i)
            yield i, old, tiny.evaluate(update, where, self.spec, old, self.coefficients[1:])

    def measure(self, weights: Variable, direction: Variable) -> None:
        """Add the finite squares of the weights and of the direction to these sums."""
        with self._vectors() as (_, (p, g, *_), new):
            weights.value += finite_squares(p)
            direction.value += finite_squares(where(abs(g) < math.inf, new[-1], 0.0))

    def step(self, noise: Noise, skipped: Variable) -> None:
        spec, coders, moved = self.spec, self.coders, Pointer.on_stack(F32, BLOCK)
        for emitter, following in itertools.pairwise(coders.values()):
            following.on_stored = emitter.reference

        # A square overflows well before its value passes a limit, so one cheap test clears most blocks.
        squares = Variable(constant(0, F32).spread(LANES))
        with self._vectors() as (i, (_, g, *_), (p, *new)):
            moved.store(i, p)
            for k, emitter in coders.items():
                emitter.new_values.store(i, new[k])
            slots = (new[k] for k, emitter in coders.items() if not emitter.scans_range)
            for watched in (g, *slots, p * 2.0**49 if spec.weights == torch.float16 else p):
                squares.value += watched * watched

        def rounded(i: Value, lanes: int) -> list[Value]:
            p, dither = moved.load(i, lanes), noise.at(i, lanes)
            if spec.compensated:
                return [*split(p, spec.weights, dither, self.order)]
            return [narrow(p, spec.weights, dither if spec.dithered else None, self.order)]

        limit = 0 if spec.skip_zeros else math.inf  # skip_zeros always takes the careful way
        alarm = (~(squares.value < limit)).any()
        surveyors = [emitter for emitter in coders.values() if emitter.scans_range]
        for emitter in surveyors:
            alarm |= emitter.scan_range()
        with either(~alarm) as (usually, otherwise):
            with usually, loop(0, BLOCK, WIDE) as i:
                for array, values in zip(self.weights, rounded(i, WIDE), strict=True):
                    array.store(i, values)
            with otherwise:
                with loop(0, BLOCK, LANES) as i:
                    self._store_sound(i, moved.load(i, LANES), rounded(i, LANES), skipped)
                for emitter in surveyors:
                    emitter.scan_range()
        for emitter in reversed(coders.values()):
            emitter.finish()

    def _store_sound(self, i: Value, p: Value, rounded: list[Value], skipped: Variable) -> None:
        """Store a vector of weights, but put back the weight and state of each element that must not move."""
        stored, (_, g, *old) = self._read(i)
        new_values = {k: emitter.new_values.load(i, LANES) for k, emitter in self.coders.items()}
        sound = (abs(g) < math.inf) & (abs(p) <= torch.finfo(self.spec.weights).max)
        for slot in new_values.values():
            sound &= abs(slot) <= LIMIT
        moves, missed = (sound & (g != 0), ~sound & (g != 0)) if self.spec.skip_zeros else (sound, ~sound)
        skipped.value += missed.convert("zext", I32).reduce(Value.__add__).convert("zext", I64)
        for array, after, before in zip(self.weights, rounded, stored, strict=True):
            array.store(i, where(self.order.restore(moves), after, before))
        for k, emitter in self.coders.items():
            emitter.new_values.store(i, where(moves, new_values[k], old[k]))

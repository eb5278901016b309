"""One block of weights and state on the CPU: decode it, apply the rule, and encode it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from leanstep.backends.base import KernelSpec
from leanstep.backends.cpu import gradient
from leanstep.backends.cpu.codecs.base import CodecEmitter
from leanstep.backends.cpu.order import Order
from leanstep.backends.cpu.weights import Noise, join, narrow, split, widen
from leanstep.codecs.base import BLOCK, FLOAT16_PROBE_SCALE, LIMIT, SMALL_SUM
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
    where,
)
from leanstep.rule.graph import OPERATORS

_OPERATIONS: dict[str, Callable[..., Value]] = {
    **OPERATORS,
    **{name: partial(call, name) for name in ("sqrt", "exp", "log", "pow")},
    "exact_sqrt": partial(call, "sqrt"),
    "minimum": partial(call, "minnum"),
    "maximum": partial(call, "maxnum"),
    "sign": lambda x: where(x > 0, constant(1, x.element), where(x < 0, constant(-1, x.element), 0.0)),
    "where": where,
    "broadcast": lambda x: x,
}


def operations(element: Any, lanes: int) -> dict[str, Callable[..., Value]]:
    """A graph's operations in LLVM."""
    return {**_OPERATIONS, "constant": lambda x: constant(x, element).spread(lanes)}


class Block(NamedTuple):
    """Several short loops over it beat one long one, whose chain of instructions would stall the core."""

    spec: KernelSpec
    order: Order
    grads: Pointer
    peak: Value | None
    """Of the gradients, if they are 8-bit codes."""
    weights: list[Pointer]
    """The weights if the pass reads them, and their residuals if they are compensated."""
    emitters: dict[str, CodecEmitter]
    """Of the slots, and then of the accumulators."""
    coefficients: list[Value]
    arrays: list[Pointer]
    """The values of the vectors and matrices, for each element."""

    def _read(self, i: Value) -> tuple[list[Value], list[Value]]:
        """A vector's weights as stored, and its weights, gradients and state as float32."""
        stored = [array.load(i, LANES) for array in self.weights]
        g = self.grads.load(i, LANES)
        g = widen(g, self.order) if self.peak is None else gradient.decode(g, self.peak, self.order)
        p = widen(stored[0], self.order) if stored else g
        if self.spec.compensated:
            p = join(stored[0], stored[1], self.order)
        return stored, [p, g, *(emitter.get(i) for emitter in self.emitters.values())]

    def _unpack(self, undecided: list[CodecEmitter]) -> None:
        """Emit the first loop, once for each combination of the emitters' variants."""
        if undecided:
            for _ in undecided[0].variants():
                self._unpack(undecided[1:])
            return
        with loop(0, BLOCK, WIDE) as i:
            decoded: dict[str | None, Value] = {None: constant(0, F32).spread(WIDE)}
            for slot in self.spec.slots.references_first():
                decoded[slot.name] = self.emitters[slot.name].unpack(i, decoded[slot.reference])

    @contextmanager
    def _vectors(self) -> Iterator[tuple[Value, Value, list[Value]]]:
        """Loop over each vector's offset, its gradients, and the results of the pass."""
        self._unpack(list(self.emitters.values()))
        with loop(0, BLOCK, LANES) as i:
            # All but plain sums read memory in bursts, between which the CPU's own prefetching would rest.
            arrays = self.grads, *self.weights, *(emitter.codes for emitter in self.emitters.values())
            for array in arrays if self.spec.pass_.writes or self.spec.pass_.uses_shape else ():
                array.prefetch(i + 2 * BLOCK, LANES)
            _, old = self._read(i)
            given = [*old, *self.coefficients, *(widen(x.load(i, LANES), self.order) for x in self.arrays)]
            results = self.spec.pass_.elements.evaluate(given, operations(F32, LANES))
            yield i, old[1], results

    def terms(self) -> list[Pointer]:
        """The results of the pass, with zero for those that are not finite."""
        buffers = [Pointer.on_stack(F32, BLOCK) for _ in self.spec.pass_.reductions]
        with self._vectors() as (i, _, terms):
            for buffer, term in zip(buffers, terms, strict=True):
                buffer.store(i, where(abs(term) <= torch.finfo(torch.bfloat16).max, term, 0.0))
        return buffers

    def add_to(self, totals: Sequence[Variable], length: Value) -> None:
        """Add the first `length` terms of each sum: in float32 where that loses nothing, else float64."""
        squared = [reduction.op == "sum_squares" for reduction in self.spec.pass_.reductions]
        sums = [Variable(constant(0, F32).spread(LANES)) for _ in totals]
        bits = [Variable(constant(0, I32).spread(LANES)) for _ in totals]
        with self._vectors() as (_, _, terms):
            for k, term in enumerate(terms):
                bits[k].value |= term.view(I32)
                sums[k].value += term * term if squared[k] else term
        is_quick = length >= BLOCK
        for total, ored in zip(sums, bits, strict=True):
            is_zero = ~(ored.value << 1 != 0).any()
            is_quick &= ~(~(abs(total.value) < math.inf)).any()
            is_quick &= (abs(total.value) > SMALL_SUM).any() | is_zero
        with either(is_quick) as (usually, otherwise):
            with usually:
                for total, quick in zip(totals, sums, strict=True):
                    total.value += quick.value.convert("fpext", F64)
            with otherwise, self._vectors() as (i, _, terms):
                index = Pointer.of(self.order.elements(BLOCK), I32).load(i, LANES).convert("zext", I64)
                for k, term in enumerate(terms):
                    wide = where((index < length) & (abs(term) < math.inf), term, 0.0).convert("fpext", F64)
                    totals[k].value += wide * wide if squared[k] else wide

    def step(self, noise: Noise, skipped: Variable) -> None:
        spec = self.spec
        moved = Pointer.on_stack(F32, BLOCK)

        # A square overflows well before its value passes a limit, so one cheap test clears most blocks.
        squares = Variable(constant(0, F32).spread(LANES))
        with self._vectors() as (i, g, (p, *new)):
            moved.store(i, p)
            probes = [g, p * FLOAT16_PROBE_SCALE if spec.weights == torch.float16 else p]
            for emitter, values in zip(self.emitters.values(), new, strict=True):
                emitter.new_values.store(i, values)
                probes += [] if emitter.scans_range else [values]
            for probe in probes:
                squares.value += probe * probe

        def rounded(i: Value, lanes: int) -> list[Value]:
            p = moved.load(i, lanes)
            if spec.compensated:
                return [*split(p, spec.weights, noise.at(i, lanes), self.order)]
            return [narrow(p, spec.weights, noise.at(i, lanes) if spec.dithered else None, self.order)]

        alarm = (~(squares.value < math.inf)).any()
        scanning = [emitter for emitter in self.emitters.values() if emitter.scans_range]
        for emitter in scanning:
            alarm |= emitter.scan_range()
        with either(~alarm) as (usually, otherwise):
            with usually, loop(0, BLOCK, WIDE) as i:
                for array, values in zip(self.weights, rounded(i, WIDE), strict=True):
                    array.store(i, values)
            with otherwise:
                with loop(0, BLOCK, LANES) as i:
                    self._store_valid(i, moved.load(i, LANES), rounded(i, LANES), skipped)
                for emitter in scanning:
                    emitter.scan_range()
        for emitter in sorted(self.emitters.values(), key=lambda emitter: not emitter.dependents):
            emitter.finish()

    def _store_valid(self, i: Value, p: Value, rounded: list[Value], skipped: Variable) -> None:
        """Store a vector of weights, but put back the weight and state of each element that must not move."""
        stored, (_, g, *old) = self._read(i)
        new = [emitter.new_values.load(i, LANES) for emitter in self.emitters.values()]
        is_valid = (abs(g) < math.inf) & (abs(p) <= torch.finfo(self.spec.weights).max)
        for values in new:
            is_valid &= abs(values) <= LIMIT
        skipped.value += (~is_valid).convert("zext", I32).reduce(Value.__add__).convert("zext", I64)
        for array, after, before in zip(self.weights, rounded, stored, strict=True):
            array.store(i, where(self.order.restore(is_valid), after, before))
        for emitter, after, before in zip(self.emitters.values(), new, old, strict=True):
            emitter.new_values.store(i, where(is_valid, after, before))

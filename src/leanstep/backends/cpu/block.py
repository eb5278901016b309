"""One block of weights and state on the CPU: decode it, apply the rule, and encode it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from leanstep.backends.base import KernelSpec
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
    when,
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
    weights: list[Pointer]
    """The weights if the pass reads them, and their residuals if they are compensated."""
    emitters: dict[str, CodecEmitter]
    """Of the slots, and then of the accumulators."""
    coefficients: list[Value]

    def _read(self, i: Value) -> tuple[list[Value], list[Value]]:
        """A vector's weights as stored, and its weights, gradients and state as float32."""
        stored = [array.load(i, LANES) for array in self.weights]
        g = widen(self.grads.load(i, LANES), self.order)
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
            # Memory is read in bursts, between which the CPU's own prefetching would rest.
            for array in (self.grads, *self.weights, *(emitter.codes for emitter in self.emitters.values())):
                array.prefetch(i + 2 * BLOCK, LANES)
            _, old = self._read(i)
            results = self.spec.pass_.elements.evaluate([*old, *self.coefficients], operations(F32, LANES))
            yield i, old[1], results

    def add_to(self, totals: Sequence[Variable], length: Value) -> None:
        """Add the first `length` terms of each sum: in float32 where that loses nothing, else float64."""
        squared = [reduction.op == "sum_squares" for reduction in self.spec.pass_.reductions]
        kept = [Pointer.on_stack(F32, BLOCK) for _ in totals]
        sums = [Variable(constant(0, F32).spread(LANES)) for _ in totals]
        with self._vectors() as (i, _, terms):
            for k, term in enumerate(terms):
                kept[k].store(i, term)
                sums[k].value += term * term if squared[k] else term
        for k, total in enumerate(totals):
            size = abs(sums[k].value)
            is_quick = Variable((length >= BLOCK) & ~(~(size < math.inf)).any())
            with when(~(size > SMALL_SUM).any()):
                bits = kept[k].load(0, BLOCK).view(I32).fold(lambda a, b: a | b, LANES)
                is_quick.value &= ~(bits << 1 != 0).any()
            with either(is_quick.value) as (usually, otherwise):
                with usually:
                    total.value += sums[k].value.convert("fpext", F64)
                with otherwise, loop(0, BLOCK, LANES) as i:
                    index = Pointer.of(self.order.elements(BLOCK), I32).load(i, LANES)
                    is_live = index.convert("zext", I64) < length
                    term = kept[k].load(i, LANES)
                    wide = where(is_live & (abs(term) < math.inf), term, 0.0).convert("fpext", F64)
                    total.value += wide * wide if squared[k] else wide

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

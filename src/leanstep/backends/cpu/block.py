"""One block of weights and state on the CPU: decode it, apply the rule, and encode it."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from leanstep.backends.base import KernelSpec
from leanstep.backends.cpu import gradient, stages
from leanstep.backends.cpu.codecs.base import AHEAD, CodecEmitter
from leanstep.backends.cpu.order import Order
from leanstep.backends.cpu.weights import Noise, join, narrow, split, widen
from leanstep.codecs.base import BLOCK, FLOAT16_PROBE_SCALE, LIMIT, SMALL_SUM
from leanstep.llvm.jit import LANES, WIDE
from leanstep.llvm.sizes import clamp_size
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
from leanstep.rule.graph import OPERATORS, Graph

_OPERATIONS: dict[str, Callable[..., Value]] = {
    **OPERATORS,
    **{name: partial(call, name) for name in ("sqrt", "exp", "log", "pow")},
    "exact_sqrt": partial(call, "sqrt"),
    "minimum": partial(call, "minnum"),
    "maximum": partial(call, "maxnum"),
    "clamp_size": clamp_size,
    "sign": lambda x: where(x > 0, constant(1, x.element), where(x < 0, constant(-1, x.element), 0.0)),
    "where": where,
    "broadcast": lambda x: x,
}


def operations(element: Any, lanes: int) -> dict[str, Callable[..., Value]]:
    """A graph's operations in LLVM."""
    return {**_OPERATIONS, "constant": lambda x: constant(x, element).spread(lanes)}


class Block(NamedTuple):
    """One loop over it applies the rule, and others find the scales and encode."""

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
    later: list[Pointer]
    """Further blocks to prefetch."""

    def _read_floats(self, i: Value) -> tuple[list[Value], Value, Value]:
        """A vector's weights as stored, and its weights and gradients as float32."""
        stored = [array.load(i, LANES) for array in self.weights]
        g = self.grads.load(i, LANES)
        g = widen(g, self.order) if self.peak is None else gradient.decode(g, self.peak, self.order)
        if self.spec.compensated:
            return stored, join(stored[0], stored[1], self.order), g
        return stored, widen(stored[0], self.order) if stored else g, g

    def _operands(self, i: Value) -> list[Value]:
        return [*self.coefficients, *(widen(x.load(i, LANES), self.order) for x in self.arrays)]

    def _read(self, i: Value, is_plain: bool = False) -> tuple[list[Value], list[Value]]:
        """A vector's weights as stored, and its weights, gradients and state as float32."""
        stored, p, g = self._read_floats(i)
        state: dict[str | None, Value] = {None: g}
        for name, reference in self._references():
            emitter = self.emitters[name]
            state[name] = (emitter.decode_plain if is_plain else emitter.decode)(i, state[reference])
        return stored, [p, g, *map(state.__getitem__, self.emitters)]

    def _references(self) -> Iterable[tuple[str, str | None]]:
        """Each emitter's name, after that of its reference."""
        slots = {slot.name: slot.reference for slot in self.spec.slots.references_first()}
        return (slots | {name: None for name in self.emitters if name not in slots}).items()

    def _vectors(self, graph: Graph) -> Iterator[tuple[Value, Value, list[Value]]]:
        """Emit a loop over each vector's offset, its gradients, and the results of the pass.

        It yields twice if blocks of plain state have shorter code of their own.
        """
        tests = [test for emitter in self.emitters.values() if (test := emitter.is_plain()) is not None]
        if not tests:
            yield from self._loop(graph, False)
            return
        with either(reduce(Value.__and__, tests)) as branches:
            for branch, is_plain in zip(branches, (True, False), strict=True):
                with branch:
                    yield from self._loop(graph, is_plain)

    def _prefetching(self) -> list[CodecEmitter]:
        return [x for x in self.emitters.values() if x.prefetches and self.spec.pass_.writes]

    def _upcoming(self) -> list[Pointer]:
        """What the rule's loop prefetches. Only plain sums read so steadily that the CPU does that itself."""
        if not (self.spec.pass_.writes or self.spec.pass_.uses_shape):
            return []
        codes = [emitter.codes for emitter in self.emitters.values() if emitter not in self._prefetching()]
        return [self.grads, *codes, *([] if self._prefetching() else self.weights)]

    def _loop(self, graph: Graph, is_plain: bool) -> Iterator[tuple[Value, Value, list[Value]]]:
        with loop(0, BLOCK, LANES) as i:
            for array in self._upcoming():
                array.prefetch(i + AHEAD, LANES)
            for array in self.later:
                array.prefetch(i, LANES)
            _, old = self._read(i, is_plain)
            results = graph.evaluate([*old, *self._operands(i)], operations(F32, LANES))
            yield i, old[1], results

    def terms(self) -> list[Pointer]:
        """The results of the pass, with zero for those that are not finite."""
        buffers = [Pointer.on_stack(F32, BLOCK) for _ in self.spec.pass_.reductions]
        for i, _, terms in self._vectors(self.spec.pass_.elements):
            for buffer, term in zip(buffers, terms, strict=True):
                buffer.store(i, where(abs(term) <= torch.finfo(torch.bfloat16).max, term, 0.0))
        return buffers

    def add_to(self, totals: Sequence[Variable], length: Value) -> None:
        """Add the first `length` terms of each sum: in float32 where that loses nothing, else float64."""
        squared = [reduction.op == "sum_squares" for reduction in self.spec.pass_.reductions]
        sums = [Variable(constant(0, F32).spread(LANES)) for _ in totals]
        bits = [Variable(constant(0, I32).spread(LANES)) for _ in totals]
        for _, _, terms in self._vectors(self.spec.pass_.elements):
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
            with otherwise:
                for i, _, terms in self._loop(self.spec.pass_.elements, False):
                    index = Pointer.of(self.order.elements(BLOCK), I32).load(i, LANES).convert("zext", I64)
                    for k, term in enumerate(terms):
                        is_counted = (index < length) & (abs(term) < math.inf)
                        wide = where(is_counted, term, 0.0).convert("fpext", F64)
                        totals[k].value += wide * wide if squared[k] else wide

    def _updates(self) -> Iterator[tuple[Value, Value, list[Value]]]:
        """As `_vectors` for the last pass, whose new state it also leaves in the emitters."""
        buffers = [emitter.new_values for emitter in self.emitters.values()]
        cut = stages.cut(self.spec.pass_.elements) if self._prefetching() else None
        if not cut:
            for i, g, (p, *new) in self._vectors(self.spec.pass_.elements):
                for buffer, values in zip(buffers, new, strict=True):
                    buffer.store(i, values)
                yield i, g, [p, *new]
            return
        state = cut.second.output_nodes[1:]
        homes = dict(zip(state, buffers, strict=True))
        carried = [homes.get(x) or Pointer.on_stack(F32, BLOCK) for x in cut.first.output_nodes]
        for i, _, results in self._vectors(cut.first):
            for buffer, values in zip(carried, results, strict=True):
                buffer.store(i, values)
        with loop(0, BLOCK, LANES) as i:
            _, p, g = self._read_floats(i)
            given = [p, g, *self._operands(i), *(buffer.load(i, LANES) for buffer in carried)]
            p, *new = cut.second.evaluate(given, operations(F32, LANES))
            for buffer, values in zip(buffers, new, strict=True):
                if buffer not in carried:
                    buffer.store(i, values)
            yield i, g, [p, *new]

    def _apply_rule(self, moved: Pointer) -> Value:
        """Store the new weights in `moved`. Return whether some element may have to be skipped."""
        # A square overflows well before its value passes a limit, so one cheap test clears most blocks.
        squares = [Variable(constant(0, F32).spread(LANES)) for _ in range(2)]
        for i, g, (p, *new) in self._updates():
            moved.store(i, p)
            probes = [p * FLOAT16_PROBE_SCALE if self.spec.weights == torch.float16 else p]
            probes += [] if self.spec.pass_.spreads_nan else [g]
            for emitter, values in zip(self.emitters.values(), new, strict=True):
                emitter.scan(values)
                probes += [] if emitter.scans_range else [values]
            for total, probe in zip(itertools.cycle(squares), probes):
                total.value += probe * probe
        alarm = (~(squares[0].value + squares[1].value < math.inf)).any()
        for emitter in self._scanning():
            alarm |= emitter.finish_scan()
        return alarm

    def _scanning(self) -> list[CodecEmitter]:
        return [emitter for emitter in self.emitters.values() if emitter.scans_range]

    def step(self, noise: Noise, skipped: Variable) -> None:
        spec = self.spec
        moved = Pointer.on_stack(F32, BLOCK)

        def rounded(i: Value, lanes: int) -> list[Value]:
            p = moved.load(i, lanes)
            if spec.compensated:
                return [*split(p, spec.weights, noise.at(i, lanes), self.order)]
            return [narrow(p, spec.weights, noise.upper(i, lanes) if spec.dithered else None, self.order)]

        alarm = self._apply_rule(moved)
        with when(alarm):
            for emitter in self._scanning():
                emitter.restart_scan()
            with loop(0, BLOCK, LANES) as i:
                self._store_valid(i, moved.load(i, LANES), rounded(i, LANES), skipped)
            for emitter in self._scanning():
                emitter.finish_scan()
        emitters = sorted(self.emitters.values(), key=lambda emitter: not emitter.dependents)
        for emitter in self._prefetching()[-1:]:
            emitter.upcoming += self.weights
        for emitter in emitters[:-1]:
            emitter.plan()
            emitter.finish()
        for emitter in emitters[-1:]:
            emitter.plan()
        with when(~alarm, likely=True):
            for first in range(0, BLOCK, WIDE):  # as a loop, a plain copy would become a call of memcpy
                for array, values in zip(self.weights, rounded(constant(first, I64), WIDE), strict=True):
                    array.store(first, values)
        for emitter in emitters[-1:]:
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
            kept = where(is_valid, after, before)
            emitter.new_values.store(i, kept)
            emitter.scan(kept)

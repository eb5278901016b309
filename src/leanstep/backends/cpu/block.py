"""One block of weights and state on the CPU: decode it, evaluate a pass, and add up the results."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from leanstep.backends.base import KernelSpec
from leanstep.backends.cpu import gradient, stages
from leanstep.backends.cpu.codecs.base import AHEAD, CodecEmitter
from leanstep.backends.cpu.late import LateSlots
from leanstep.backends.cpu.order import Order
from leanstep.backends.cpu.weights import join, widen
from leanstep.codecs.base import BLOCK, SMALL_SUM
from leanstep.llvm.jit import HAS_AVX512, LANES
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
    where,
)
from leanstep.rule.graph import OPERATORS, Graph

Loop = Iterator[tuple[Value, Value, list[Value]]]
"""It emits a loop over a block, and yields in its body: a vector's offset, its gradients, and the results."""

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
    spec: KernelSpec
    order: Order
    grads: Pointer
    peak: Value | None
    """Of the gradients, if they are 8-bit codes."""
    weights: list[Pointer]
    """The weights if the pass reads them, and their residuals if they are compensated."""
    emitters: dict[str, CodecEmitter]
    """Of the slots, and then of the accumulators."""
    late: LateSlots
    coefficients: list[Value]
    arrays: list[Pointer]
    """The values of the vectors and matrices, for each element."""
    upcoming: list[Pointer]
    """From where to prefetch the gradients, and then `weights`."""

    def read_floats(self, i: Value) -> tuple[list[Value], Value, Value]:
        """A vector's weights as stored, and its weights and gradients as float32."""
        stored = [array.load(i, LANES) for array in self.weights]
        g = self.grads.load(i, LANES)
        g = widen(g, self.order) if self.peak is None else gradient.decode(g, self.peak, self.order)
        if self.spec.compensated:
            return stored, join(stored[0], stored[1], self.order), g
        return stored, widen(stored[0], self.order) if stored else g, g

    def operands(self, i: Value) -> list[Value]:
        """The inputs of the pass that follow the state."""
        return [*self.coefficients, *(widen(x.load(i, LANES), self.order) for x in self.arrays)]

    def read(self, i: Value, is_usual: bool = False) -> tuple[list[Value], list[Value]]:
        """A vector's weights as stored, and its weights, gradients and state as float32."""
        stored, p, g = self.read_floats(i)
        state: dict[str | None, Value] = {None: g}
        for name, reference in self._references():
            emitter = self.emitters[name]
            state[name] = (emitter.decode_usual if is_usual else emitter.decode)(i, state[reference])
        return stored, [p, g, *map(state.__getitem__, self.emitters)]

    def _references(self) -> Iterable[tuple[str, str | None]]:
        """Each emitter's name, after that of its reference."""
        slots = {slot.name: slot.reference for slot in self.spec.slots.references_first()}
        return (slots | {name: None for name in self.emitters if name not in slots}).items()

    def with_references(self, state: Sequence[Value]) -> Iterator[tuple[CodecEmitter, Value, Value]]:
        """Each emitter, with its vector in `state`, and that of its reference or else its own again."""
        named = dict(zip(self.emitters, state, strict=True))
        references = dict(self._references())
        return ((x, named[name], named[references[name] or name]) for name, x in self.emitters.items())

    def results(self, buffers: Sequence[Pointer] = (), meanwhile: Callable[[], None] = lambda: None) -> Loop:
        """Evaluate the pass.

        The results after the first are also left in `buffers`. `meanwhile` is emitted before the last loop.
        """
        graph = self.spec.pass_.elements
        # With plain floats memory is the limit, and it would idle during a second loop.
        is_quantized = any(emitter.prefetches for emitter in self.emitters.values())
        carried: list[Pointer] = []
        if is_quantized and (cut := stages.cut(graph, len(self.emitters))):
            by_node = dict(zip(graph.output_nodes[1:], buffers, strict=False))
            carried = [by_node.get(node) or Pointer.on_stack(F32, BLOCK) for node in cut.first.output_nodes]
            for i, _, results in self._from_state(cut.first):
                for buffer, values in zip(carried, results, strict=True):
                    buffer.store(i, values)
            last_loop = self._from_carried(cut.second, carried)
        else:
            last_loop = self._from_state(graph)
        meanwhile()
        for i, g, results in last_loop:
            for buffer, values in zip(buffers, results[1:], strict=False):
                if buffer not in carried:
                    buffer.store(i, values)
            yield i, g, results

    def _from_carried(self, graph: Graph, carried: list[Pointer]) -> Loop:
        with loop(0, BLOCK, LANES) as i:
            _, p, g = self.read_floats(i)
            given = [p, g, *self.operands(i), *(buffer.load(i, LANES) for buffer in carried)]
            yield i, g, graph.evaluate(given, operations(F32, LANES))

    def _from_state(self, graph: Graph) -> Loop:
        """It yields twice if usual blocks have shorter code of their own."""
        tests = [test for emitter in self.emitters.values() if (test := emitter.is_usual()) is not None]
        if not tests:
            yield from self._loop(graph, False)
            return
        with either(reduce(Value.__and__, tests)) as branches:
            for branch, is_usual in zip(branches, (True, False), strict=True):
                with branch:
                    yield from self._loop(graph, is_usual)

    def prefetching(self) -> list[CodecEmitter]:
        return [x for x in self.emitters.values() if x.prefetches and self.spec.pass_.writes]

    def _prefetched_by_rule(self) -> list[Pointer]:
        """With AVX-512, plain sums leave prefetching to the CPU."""
        is_plain_sum = not (self.spec.pass_.writes or self.spec.pass_.uses_shape or self.spec.channels_last)
        if HAS_AVX512 and is_plain_sum:
            return []
        grads, *weights = self.upcoming
        codes = [emitter.codes for emitter in self.emitters.values() if emitter not in self.prefetching()]
        return [grads, *codes, *([] if self.prefetching() else weights)]

    def _loop(self, graph: Graph, is_usual: bool) -> Loop:
        ahead = AHEAD if self.prefetching() else 2 * BLOCK  # where memory is the limit, further is slower
        with loop(0, BLOCK, LANES) as i:
            for array in self._prefetched_by_rule():
                array.prefetch(i + ahead, LANES)
            _, old = self.read(i, is_usual)
            results = graph.evaluate([*old, *self.operands(i)], operations(F32, LANES))
            yield i, old[1], results

    def terms(self) -> list[Pointer]:
        """The results of the pass, with zero for those that are not finite."""
        buffers = [Pointer.on_stack(F32, BLOCK) for _ in self.spec.pass_.reductions]
        for i, _, terms in self.results():
            for buffer, term in zip(buffers, terms, strict=True):
                buffer.store(i, where(abs(term) <= torch.finfo(torch.bfloat16).max, term, 0.0))
        return buffers

    def add_to(self, totals: Sequence[Variable], length: Value) -> None:
        """Add the first `length` terms of each sum: in float32 where that loses nothing, else float64."""
        squared = [reduction.op == "sum_squares" for reduction in self.spec.pass_.reductions]
        sums = [Variable(constant(0, F32).spread(LANES)) for _ in totals]
        bits = [Variable(constant(0, I32).spread(LANES)) for _ in totals]
        for _, _, terms in self.results():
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

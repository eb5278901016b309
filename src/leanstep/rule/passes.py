"""Cut a trace into passes at its reductions.

Each pass sweeps over the elements once. Earlier passes only read, and compute what they need from the stored
state. The last pass computes that again, and writes. So a step makes no full-size temporary, state is rounded
once, and an element is skipped as a whole.
"""

import functools
import math
from collections.abc import Sequence
from typing import Literal

from leanstep.rule import graph, ops, tracing
from leanstep.rule.graph import GRAD, PARAM, REDUCTIONS, STEP, Extent, Graph, Node, walk
from leanstep.rule.kinds import AxisMaxima, Kind, Slot
from leanstep.rule.ops import Value
from leanstep.rule.tracing import Trace

Sweep = Literal["step", "sums", "lines", "copy"]
"""What a pass does with its results: write them, reduce them by tensor or by line, or copy them out."""

_FROM_THE_ENGINE = {*REDUCTIONS, "total", "item", "state", "count"}
"""The values of a tensor that kernels are given, since they cannot compute them."""


def reduces_elements(value: Node) -> bool:
    """Whether it takes a pass to find `value`. `on_matrix` counts, since it needs all elements at once."""
    return value.op == "matrix" or (value.op in REDUCTIONS and value.args[0].extent == Extent.ELEMENT)


def _sweep_for(value: Node) -> Sweep:
    return "copy" if value.op == "matrix" else "sums" if value.extent == Extent.TENSOR else "lines"


def _is_outside(value: Node) -> bool:
    return value.extent != Extent.ELEMENT or value.op == "matrix"


def _spreads_nan(value: Node) -> bool:
    """Whether `value` is sure not to be finite where the gradient is not."""
    spreading = {GRAD}
    for each in walk([value], _is_outside):
        args = each.args[:1] if each.op in ("div", "div_positive") else each.args
        is_strict = each.op in ("add", "sub", "mul", "div", "div_positive", "neg", "abs", "sqrt")
        if is_strict and not spreading.isdisjoint(args):
            spreading.add(each)
    return value in spreading


def _terms(consumer: Node) -> Node:
    """What a reduction or `on_matrix` takes. Back ends leave out the terms that are not finite."""
    terms = graph.for_each_element(consumer.args[0])
    if GRAD not in walk([terms], _is_outside) or _spreads_nan(terms):
        return terms
    return ops.where(abs(Value(GRAD)) < math.inf, Value(terms), math.inf).node


class Pass:
    """One sweep over a batch's elements.

    `coefficients` runs in float64, once for each tensor. It takes the step count, the hyperparameters and
    `scalars`. `elements` takes the weight, the gradient, `slots`, the accumulator if there is one, the
    coefficients, `vectors` and `matrices`. It gives the terms of `reductions`, or in the last
    pass the new weight, slots and accumulator.
    """

    def __init__(
        self,
        outputs: Sequence[Node],
        reductions: tuple[Node, ...],
        kinds: dict[str, Kind],
        hyperparams: tuple[Node, ...],
    ) -> None:
        nodes = walk(outputs, _is_outside)
        names = {x.detail for x in nodes if x.op == "state"} if reductions else set(kinds)
        names |= {getattr(kinds[name], "relative_to", None) for name in names}
        self.reductions = reductions
        self.sweep: Sweep = _sweep_for(reductions[0]) if reductions else "step"
        self.writes = not reductions
        self.reads_weights = self.writes or PARAM in nodes
        self.slots = {name: x for name, x in kinds.items() if name in names and isinstance(x, Slot)}
        self.accumulator = next(
            (n for n, x in kinds.items() if n in names and isinstance(x, AxisMaxima)), None
        )
        self.num_hyperparams = len(hyperparams)

        # What is the same for all elements of a tensor is computed once, outside the sweep.
        hoisted = [x for x in nodes if x.extent <= Extent.TENSOR and x.op != "constant"]
        self.scalars = [x for x in walk(hoisted, _is_given) if _is_given(x)]
        self.vectors = [x for x in nodes if Extent.TENSOR < x.extent < Extent.ELEMENT]
        self.coefficients = Graph([STEP, *hyperparams, *self.scalars], hoisted)

        state = [tracing.read(name, kinds[name]) for name in (*self.slots, self.accumulator) if name]
        self.matrices = [x for x in nodes if x.op == "matrix"]
        self.elements = Graph([PARAM, GRAD, *state, *hoisted, *self.vectors, *self.matrices], outputs)
        self.uses_shape = bool(self.vectors or self.matrices) or self.sweep in ("lines", "copy")
        self.spreads_nan = any(map(_spreads_nan, outputs))
        """Whether some result is sure not to be finite where the gradient is not."""
        self.num_coefficients = len(hoisted)
        self.advances = self.writes or bool(hoisted)
        """Whether there is anything to do for each tensor before the sweep."""
        counts = (len(hyperparams), self.coefficients.digest) if hoisted else ()
        arrays = [*self.vectors, *self.matrices, *reductions]
        facts = [
            (x.op in REDUCTIONS and x.op, int(x.extent), x.op == "matrix" and x.detail[1]) for x in arrays
        ]
        self.digest = self.elements.digest, *counts, self.accumulator, len(self.vectors), *facts


def _is_given(value: Node) -> bool:
    return value.op in _FROM_THE_ENGINE


@functools.cache
def _reading_pass(
    reductions: tuple[Node, ...], kinds: tuple[tuple[str, Kind], ...], hyperparams: tuple[Node, ...]
) -> Pass:
    return Pass([_terms(x) for x in reductions], reductions, dict(kinds), hyperparams)


class Program:
    """The passes of a trace, and the small state that the engine computes between them."""

    def __init__(self, trace: Trace) -> None:
        kinds = dict(trace.kinds)
        by_element = {name: new for name, new in trace.state if isinstance(kinds[name], Slot | AxisMaxima)}
        assigned = [new for name, new in by_element.items() if new is not tracing.read(name, kinds[name])]
        needed = set(walk([trace.param, *assigned], _is_outside))
        references = {getattr(kinds[name], "relative_to", None) for name in by_element}
        by_element = {name: new for name, new in by_element.items() if new in needed or name in references}
        names = sorted(by_element, key=lambda name: isinstance(kinds[name], AxisMaxima))
        outputs = [trace.param, *(by_element[name] for name in names)]
        self.totals = trace.totals
        self.hyperparams = trace.hyperparams
        self.small_state = {
            old: new
            for name, new in trace.state
            if name not in by_element and new is not (old := tracing.read(name, kinds[name]))
        }
        """The new value of each, by its old one."""
        nodes = walk([*outputs, *self.small_state, *self.small_state.values(), *trace.totals])

        # Each reduction waits as long as it can, and so shares a pass with as many others as it can.
        passes_after = dict.fromkeys(nodes, 0)
        for value in reversed(nodes):
            for arg in value.args:
                passes_after[arg] = max(passes_after[arg], passes_after[value] + reduces_elements(value))
        reductions = [x for x in nodes if reduces_elements(x)]
        together: dict[object, list[Node]] = {}
        for x in sorted(reductions, key=passes_after.__getitem__, reverse=True):
            together.setdefault(x if x.op == "matrix" else (passes_after[x], _sweep_for(x)), []).append(x)
        self.passes = [_reading_pass(tuple(x), trace.kinds, trace.hyperparams) for x in together.values()]
        self.passes.append(Pass(outputs, (), {name: kinds[name] for name in names}, trace.hyperparams))
        self.pass_of = {reduction: k for k, each in enumerate(self.passes) for reduction in each.reductions}

        last = self.passes[-1]
        self.is_one_pass = not (reductions or last.scalars or last.vectors or self.small_state or self.totals)
        """Whether the kernel needs nothing but its hyperparameters."""
        self.calls_on_matrix = any(x.op == "matrix" for x in reductions)
        has_rows = any(Extent.TENSOR < x.extent < Extent.ELEMENT for x in nodes)
        self.needs_matrix_shape = has_rows or self.calls_on_matrix
        self.needs_shape = self.needs_matrix_shape or last.accumulator is not None
        self.needs_tensor_norms = any(x.op in REDUCTIONS for each in self.passes for x in each.scalars)

    @staticmethod
    @functools.cache
    def reductions_under(roots: tuple[Node, ...]) -> list[Node]:
        """The reductions that `roots` need, in an order that works, as far as the totals and passes."""
        nodes = walk(roots, lambda x: x.op == "total" or reduces_elements(x))
        return [x for x in nodes if x.op in REDUCTIONS or x.op == "matrix"]


cut = functools.cache(Program)

"""A pass over one tensor, in plain torch."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep.backends.base import Inputs, KernelSpec, State
from leanstep.codecs import LIMIT, dither, gradient, residual
from leanstep.codecs.floats import FLOAT64
from leanstep.rule.graph import OPERATORS, Extent, Graph
from leanstep.state.layout import Chunks, spans, to_blocks
from leanstep.state.schema import accumulators, local_real_view
from leanstep.state.segments import Places

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **OPERATORS,
    **{name: getattr(torch, name) for name in ("sqrt", "exp", "log", "sign", "where")},
    "exact_sqrt": torch.sqrt,
    "pow": operator.pow,
    "minimum": torch.fmin,
    "maximum": torch.fmax,
    "clamp_size": lambda x, limit: x.clamp(-limit, limit),
}


def operations(like: Tensor) -> dict[str, Callable[..., Any]]:
    """A graph's operations in torch, for values of this tensor's dtype and device."""
    return {
        **_OPERATIONS,
        "constant": lambda x: like.new_full((), x),
        "broadcast": lambda x: x.expand_as(like),
    }


def widened(values: Tensor, op: str) -> Tensor:
    """The terms of a reduction in float64. Those that are not finite have no effect on it."""
    neutral = -math.inf if op == "max" else 0.0
    # Apple's GPUs and some of Intel's have no float64.
    terms = (values if values.is_cuda else values.cpu()).nan_to_num(neutral, neutral, neutral).double()
    return terms.square() if op == "sum_squares" else terms


class Part(NamedTuple):
    """Some of a tensor's elements, as they are stored."""

    where: Any
    indices: Tensor
    weights: Tensor
    grads: Tensor
    slots: Mapping[str, Tensor]
    places: list[Tensor]
    """The elements' indices in each accumulator."""


class Sweep:
    """A pass over one tensor, a span at a time."""

    def __init__(
        self,
        spec: KernelSpec,
        param: Tensor,
        grad: Tensor,
        state: State,
        coefficients: list[Tensor],
        inputs: Inputs,
        position: int,
    ) -> None:
        self.spec = spec
        self.param = local_real_view(param)
        self.grad = grad
        self.state = state
        self.inputs = inputs
        self.precision = torch.promote_types(spec.weights.to_real(), torch.float32)
        self.coefficients = [x.to(self.precision) for x in coefficients]
        self.vectors = [
            x[..., position].to(self.precision).to(param.device).flatten() for x in inputs.vectors
        ]
        self.accumulators = accumulators(state, spec.pass_.accumulator) if spec.pass_.accumulator else []
        self.old_accumulators = [x.view(-1) for x in self.accumulators]
        self.matrices = [x[position].view(-1) for x in inputs.matrices]

    def parts(self) -> Iterator[Part]:
        for span in spans(self.param):
            index = torch.arange(span.start, span.stop, device=self.param.device)
            blocks = self.spec.layout.read(self.state, span, self.param.device)
            slots = {name: x.view(-1)[: len(index)] for name, x in blocks.items()}
            shape = self.param.shape
            places = [index // math.prod(shape[k + 1 :]) % x.numel() for k, x in enumerate(self.accumulators)]
            if self.spec.packed:
                grads = gradient.read(self.grad, span)
            else:
                grads = local_real_view(self.grad).view(-1)[span]
            yield Part(span, index, self.param.view(-1)[span], grads, slots, places)

    def place(self, index: Tensor, extent: Extent) -> Tensor:
        """The row, column or matrix of each element, counted through all matrices."""
        _, rows, columns = self.inputs.shape
        if extent == Extent.COLUMN:
            return index // (rows * columns) * columns + index % columns
        return index // (columns if extent == Extent.ROW else rows * columns)

    def old_state(self, part: Part) -> list[Tensor]:
        old = [part.slots[name].to(self.precision) for name in self.spec.pass_.slots]
        for k, kind in enumerate(self.spec.pass_.slots.values()):
            if kind.every > 1:
                old[k] = old[k].masked_fill(part.indices % kind.every > 0, math.nan)
        bounds = [x[place] for x, place in zip(self.old_accumulators, part.places, strict=True)]
        return [*old, torch.stack(bounds).amin(0)] if bounds else old

    def evaluate(self, graph: Graph, part: Part, old: list[Tensor] | None = None) -> list[Tensor]:
        pass_ = self.spec.pass_
        g = part.grads.to(self.precision)
        p = residual.join(part.weights, part.slots[residual.KEY]) if self.spec.compensated else part.weights
        vectors = [
            x[self.place(part.indices, node.extent)]
            for x, node in zip(self.vectors, pass_.vectors, strict=True)
        ]
        matrices = [x[part.where].to(self.precision) for x in self.matrices]
        state = old or self.old_state(part)
        given = [p.to(self.precision), g, *state, *self.coefficients, *vectors, *matrices]
        return graph.evaluate(given, operations(g))

    def copy_to(self, flat: Tensor) -> None:
        for part in self.parts():
            (values,) = self.evaluate(self.spec.pass_.elements, part)
            flat[part.where] = values.to(flat.dtype).nan_to_num(0.0, 0.0, 0.0)

    def reduce(self) -> list[Tensor]:
        reductions = self.spec.pass_.reductions
        like = self.state["step"].double()
        results = [
            like.new_full(x.extent.shape(self.inputs.shape), -math.inf if x.op == "max" else 0)
            for x in reductions
        ]
        for part in self.parts():
            found = self.evaluate(self.spec.pass_.elements, part)
            for node, result, values in zip(reductions, results, found, strict=True):
                terms = widened(values, node.op)
                if node.extent == Extent.TENSOR:
                    result.copy_(result.maximum(terms.max()) if node.op == "max" else result + terms.sum())
                    continue
                place = self.place(part.indices, node.extent).to(result.device)
                if node.op == "max":
                    result.view(-1).scatter_reduce_(0, place, terms, "amax")
                else:  # in float64, this adds in a fixed order on CPUs and GPUs
                    result.view(-1).index_put_((place,), terms, accumulate=True)
        return results

    def weight_noise(self, part: Part) -> Tensor:
        return dither.noise_at(part.indices, self.state["step"], dither.WEIGHTS)

    def stepped(self, part: Part) -> tuple[Tensor, dict[str, Tensor], Tensor, Tensor]:
        """The new weights, slots and bound of the accumulators, and how many elements were skipped."""
        spec = self.spec
        dtype = part.weights.dtype
        old = self.old_state(part)
        p, *new = self.evaluate(spec.pass_.elements, part, old)
        is_valid = (part.grads.abs() < math.inf) & (p.abs() <= torch.finfo(dtype).max)
        is_double = self.precision == torch.float64 and all(x.codec is FLOAT64 for x in spec.layout)
        for values in new:
            is_valid &= values.isfinite() if is_double else values.abs() <= LIMIT
        new = [torch.where(is_valid, *pair) for pair in zip(new, old, strict=True)]
        slots = dict(zip(spec.pass_.slots, new, strict=False))
        if spec.dithered:
            noise = self.weight_noise(part)
            if spec.compensated:
                p, rest = residual.split(p, noise, dtype)
                slots[residual.KEY] = torch.where(is_valid, rest, part.slots[residual.KEY])
            else:
                p = dither.round_dithered(p, noise, dtype)
        weights = torch.where(is_valid, p.to(dtype), part.weights)
        return weights, slots, new[-1] if new else p, (~is_valid).count_nonzero()

    def chunks(self, write: bool) -> Chunks:
        for part in self.parts():
            weights, slots, bound, missed = self.stepped(part)
            if write:
                part.weights.copy_(weights)
                self.inputs.skipped.add_(missed)
                for accumulator, place in zip(self.accumulators, part.places, strict=True):
                    accumulator.view(-1).scatter_reduce_(0, place, bound, "amax")
            yield part.where, {name: to_blocks(x) for name, x in slots.items()}

    def write(self) -> None:
        self.old_accumulators = [x.clone() for x in self.old_accumulators]
        peaks = self.spec.layout.find_peaks(self.chunks(write=False))
        self.spec.layout.write(self.state, self.chunks(write=True), self.state["step"], peaks)


class SegmentSweep(Sweep):
    """The last pass over the segments that a sparse gradient touches."""

    def weight_noise(self, part: Part) -> Tensor:
        return part.where.noise(self.state["step"], dither.WEIGHTS)

    def write(self) -> None:
        assert self.inputs.entries
        segments, values, absent = self.inputs.entries
        places = Places(segments)
        grads = values.new_full(places.shape, math.nan)  # the padding is skipped, and so stays zero
        grads.view(len(segments.numbers), -1)[:, : segments.length] = values.view(-1, segments.length)
        old = self.spec.layout.read_at(self.state, places)
        part = Part(places, places.scales, places.take(self.param), grads, old, [])
        weights, slots, _, missed = self.stepped(part)
        places.put(self.param, weights)
        self.spec.layout.write_at(self.state, places, slots, self.state["step"])
        self.inputs.skipped.add_(missed - (~places.exists).sum() - absent)


class SparseSweep(Sweep):
    """A pass over the stored entries of a coalesced gradient, whose only state is a row accumulator."""

    def parts(self) -> Iterator[Part]:
        if self.grad.values().numel() == 0:
            return
        where = self.grad.indices().unbind()
        entry = where[0]
        for index, length in zip(where[1:], self.param.shape[1:], strict=False):
            entry = entry * length + index
        grads = self.grad.values().reshape(len(entry), -1)
        index = entry[:, None] * grads.shape[1] + torch.arange(grads.shape[1], device=grads.device)
        slots = {slot.name: self.state[slot.name][where].view_as(grads) for slot in self.spec.layout}
        places = [where[0][:, None] for _ in self.accumulators]
        yield Part(where, index, self.param[where].reshape(grads.shape), grads, slots, places)

    def write(self) -> None:
        for part in self.parts():
            weights, slots, bound, missed = self.stepped(part)
            self.param[part.where] = weights.view_as(self.grad.values())
            for name, values in slots.items():
                self.state[name][part.where] = values.view_as(self.grad.values())
            self.accumulators[0].scatter_reduce_(0, part.where[0], bound.amax(1), "amax")
            self.inputs.skipped.add_(missed)

"""Sort tensors into batches: those that one kernel can take in one launch, whatever their groups."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import add, gt, itemgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from leanstep import backends
from leanstep._compat.tensor_memory import Digest
from leanstep.backends import Inputs, KernelSpec, Runner, Tensors
from leanstep.backends.base import Entries
from leanstep.backends.reference import TorchRunner
from leanstep.codecs import gradient, residual
from leanstep.codecs.floats import FLOAT64
from leanstep.engine import capture, sparse
from leanstep.engine.group_list import Groups
from leanstep.rule import denormals, passes
from leanstep.rule.graph import Extent
from leanstep.rule.kinds import AxisMaxima, Square
from leanstep.rule.passes import Program
from leanstep.rule.tracing import Trace
from leanstep.state import sharding
from leanstep.state.config import HALVES, GroupConfig
from leanstep.state.layout import Layout
from leanstep.state.tensors import extent, is_channels_last, is_ordinary, is_wrapper, ordinary

Route = Literal["direct", "staged", "subclass", "segments", "strided segments", "sparse", "empty"]
"""How tensors reach a back end: where they lie, as plain contiguous copies, or by their sparse entries."""

_FUSED = "direct", "staged", "segments"
"""The others take the torch back end."""
_LAZY = "segments", "strided segments"
_COPIED = "staged", "subclass"

STAGED_ELEMENTS = 1 << 24
"""Strided tensors and `on_matrix` go through contiguous copies, of about this many elements at a time."""

STACKED_ON_CPU = 1 << 21
"""A CPU is busy with fewer matrices, and is faster while they fit its cache."""


class BatchKind(NamedTuple):
    """What the tensors of a batch have in common."""

    program: Program
    specs: tuple[KernelSpec, ...]
    """One for each pass."""
    backend: str
    device: torch.device
    route: Route
    is_inference: bool
    """The weights were made in inference mode, and can be written only there."""
    shape: tuple[int, int, int]
    """The matrices, rows and columns, if the rule needs them."""
    flattens: bool
    whole: tuple[torch.Size, Any] | None
    """For a rule with `on_matrix`, the shape and sharding of the whole. Ranks must make the same stacks."""


@functools.cache
def _kernels(
    config: GroupConfig, trace: Trace, layout: Layout, weights: torch.dtype, grads: torch.dtype
) -> tuple[Program, tuple[KernelSpec, ...]]:
    used = {name: dict(trace.kinds)[name] for name, _ in trace.state}
    squares = [x.codec for x in layout if isinstance(used.get(x.name), Square)]
    has_squares = squares or any(isinstance(kind, AxisMaxima) for kind in used.values())
    if config.tiny_eps and has_squares and FLOAT64 not in layout.codecs.values():
        trace = denormals.keep_denormals(trace, any(codec.dtype.itemsize < 4 for codec in squares))
    program = passes.cut(trace)
    specs = []
    for each in program.passes:
        read = Layout(
            x for x in layout if x.name in each.slots or (x.name == residual.KEY and each.reads_weights)
        )
        dithered = each.writes and config.weight_rounding != "nearest" and weights in HALVES
        dtype = weights if each.reads_weights or read or grads == gradient.DTYPE else grads
        specs.append(KernelSpec(each, read, dtype, grads, dithered))
    return program, tuple(specs)


def _is_lazy(config: GroupConfig, specs: Sequence[KernelSpec]) -> bool:
    """Whether a step can do without the elements that a sparse gradient lacks."""
    reads_only_gradients = not any(spec.pass_.reads_weights or spec.layout for spec in specs[:-1])
    has_blocks = not any(slot.codec.per_tensor for slot in specs[-1].layout)
    return ("is_lazy", True) in config.flags and reads_only_gradients and has_blocks


def _route(
    config: GroupConfig, specs: Sequence[KernelSpec], param: Tensor, grad: Tensor, state: Mapping[str, Any]
) -> Route:
    if param.numel() == 0:
        return "empty"
    if is_wrapper(param) or is_wrapper(grad):
        return "subclass"
    if grad.is_sparse and grad.sparse_dim() > 0 and config.has_row_only_state(param, state, grad):
        return "sparse"
    if grad.is_sparse and _is_lazy(config, specs) and not param.is_complex():
        return "segments" if is_ordinary(param) else "strided segments"
    return "direct" if is_ordinary(param) and is_ordinary(grad) and not param.is_complex() else "staged"


def matrix_shape(shape: Sequence[int], flattens: bool) -> tuple[int, int, int]:
    stack = len(Extent.MATRIX.axes(len(shape), flattens))
    first_column = len(Extent.ROW.axes(len(shape), flattens))
    return math.prod(shape[:stack]), math.prod(shape[stack:first_column]), math.prod(shape[first_column:])


def kind_of(config: GroupConfig, whole: Tensor, grad: Tensor, state: Mapping[str, Any]) -> BatchKind:
    """The batch that a checked parameter belongs in. `grad` is that of its local shard."""
    param = sharding.local(whole)
    layout = config.schema(whole, state, grad).layout
    program, specs = _kernels(config, config.trace(whole, state, grad), layout, param.dtype, grad.dtype)
    flattens = program.needs_matrix_shape and config.flattens
    shape = matrix_shape(param.shape, flattens) if program.needs_matrix_shape else (1, 1, 1)
    route = _route(config, specs, param, grad, state)
    if route == "staged" and param.is_cpu and not (program.needs_shape or specs[-1].packed):
        is_known = all(is_ordinary(x) or is_channels_last(x) for x in (param, grad))
        specs = tuple(spec._replace(channels_last=is_known) for spec in specs)
    outline = (whole.shape, sharding.layout_of(whole)) if program.calls_on_matrix else None
    where = param.device, route, param.is_inference()
    return BatchKind(program, specs, config.backend, *where, shape, flattens, outline)


class Batch:
    """Tensors that one back-end call steps: where they lie, through copies, or by their sparse entries."""

    __slots__ = (
        "_is_direct",
        "_runners",
        "_share",
        "backends",
        "elements",
        "groups",
        "kind",
        "positions",
        "rows",
    )

    def __init__(self, kind: BatchKind) -> None:
        """This loads the kernels. Where one fails, or torch has the last pass, torch has them all."""
        self.kind = kind
        *reading, writing = kind.specs
        last = backends.select(kind.backend, writing, kind.device) if kind.route in _FUSED else "torch"
        choice = "torch" if last == "torch" else kind.backend
        self.backends = [*(backends.select(choice, spec, kind.device) for spec in reading), last]
        if kind.backend == "auto" and any((spec, kind.device) in backends.failures for spec in reading):
            self.backends = ["torch"] * len(kind.specs)
        reorders = writing.channels_last and set(self.backends) == {"numba"}
        self._is_direct = kind.route == "direct" or reorders
        self.positions: list[int] = []
        self.groups: dict[int, int] = {}
        """For each of the step's groups that has tensors here, its row of hyperparameters."""
        self.rows: list[int] = []
        """That row for each tensor."""
        self.elements = 0
        self._runners: list[Runner] = []
        self._share: Callable[[Sequence[Any]], Sequence[Any]]
        """Picks this batch's items from a list for the whole step. `prepare` sets it."""

    def can_drop_step(self, device: torch.device) -> bool:
        """Whether a flag on this device can keep the step from changing anything."""
        program = self.kind.program
        is_plain = not (program.small_state or program.needs_shape)
        return is_plain and (self.backends[-1], self.kind.route, self.kind.device) == (
            "triton",
            "direct",
            device,
        )

    def has_room_for(self, elements: int) -> bool:
        if whole := self.kind.whole:
            most = STACKED_ON_CPU if self.kind.device.type == "cpu" else STAGED_ELEMENTS
            return (len(self.positions) + 1) * whole[0].numel() <= most
        if self.kind.route in _LAZY:
            return False
        return (
            self._is_direct or self.kind.route not in _COPIED or self.elements + elements <= STAGED_ELEMENTS
        )

    def add(self, position: int, group: int, elements: int) -> None:
        self.positions.append(position)
        self.rows.append(self.groups.setdefault(group, len(self.groups)))
        self.elements += elements

    def pick(self, tensors: Tensors) -> Tensors:
        """This batch's share of the step's tensors."""
        if len(self.positions) == len(tensors.params):
            return tensors
        return Tensors(*map(self._share, tensors))

    def inputs(self, groups: Groups, tensors: Tensors, skipped: Tensor, digest: Digest | None) -> Inputs:
        hyperparams = groups.hyperparams(self.groups)
        if digest and self._is_direct:
            addresses = digest.grad_addresses
            if len(self.positions) < len(addresses):
                addresses = self._share(addresses)
            return Inputs(hyperparams, skipped, self.kind.shape, grad_addresses=addresses)
        if self.kind.route not in _LAZY:
            return Inputs(hyperparams, skipped, self.kind.shape)
        (k,) = self.positions
        layout = self.kind.specs[-1].layout
        entries = sparse.entries_of(tensors.grads[k], tensors.params[k], layout, self.backends[-1])
        return Inputs(hyperparams, skipped, entries=entries)

    def _runner(self, number: int, own: Tensors) -> Runner:
        return backends.get(self.backends[number]).prepare(self.kind.specs[number], own, self.rows)

    def prepare(self, tensors: Tensors) -> None:
        """Build the tables now, so that running out of memory for them comes before any batch has stepped."""
        first, *others = self.positions
        self._share = itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))
        if self._is_direct:
            self._runners = [self._runner(k, self.pick(tensors)) for k in range(len(self.backends))]
        elif self.kind.route in _LAZY:
            backend = backends.get(self.backends[-1])
            self._runners = [backend.prepare_sparse(self.kind.specs[-1], self.pick(tensors))]

    def _run_sparse(self, number: int, own: Tensors, inputs: Inputs, entries: Entries) -> Sequence[Tensor]:
        spec = self.kind.specs[number]
        if spec.pass_.writes and entries.values.numel():
            return self._runners[0].run(own, inputs)
        stored = Tensors([entries.values], [entries.values], own.states)
        runner = self._runner(number, stored) if entries.values.numel() else TorchRunner(spec, self.rows)
        return runner.run(stored, inputs._replace(entries=None))

    def run(self, number: int, own: Tensors, inputs: Inputs) -> Sequence[Tensor]:
        """Run the pass of this number on this batch's `own` tensors."""
        run = self._runners[number].run if self._is_direct else functools.partial(self._run_indirect, number)
        if not self.kind.is_inference:
            return run(own, inputs)
        with torch.inference_mode():
            return run(own, inputs)

    def _run_indirect(self, number: int, own: Tensors, inputs: Inputs) -> Sequence[Tensor]:
        spec = self.kind.specs[number]
        if inputs.entries:
            return self._run_sparse(number, own, inputs, inputs.entries)
        if self.kind.route not in _COPIED:
            grads = [grad.coalesce() if grad.is_sparse else grad for grad in own.grads]
            runner = TorchRunner(spec, self.rows, self.kind.route == "sparse")
            return runner.run(own._replace(grads=grads), inputs)
        grads = list(map(ordinary, own.grads))
        params = list(map(ordinary, own.params)) if spec.pass_.reads_weights or spec.packed else grads
        copies = Tensors(params, grads, own.states)
        results = self._runner(number, copies).run(copies, inputs)
        for param, copy in zip(own.params, copies.params, strict=True):
            if spec.pass_.writes and copy is not param:
                param.copy_(copy)
        return results

    def step(self, tensors: Tensors, inputs: Inputs) -> None:
        self.run(-1, self.pick(tensors), inputs)


def _overlap_groups(params: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """Each position, with a number that differs between parameters that may share memory.

    Threads would race on shared elements. A parameter that is listed twice is stepped once.
    """
    first_places = {id(param): k for k, param in reversed(list(enumerate(params)))}
    starts = {k: 0 if is_wrapper(params[k]) else params[k].data_ptr() for k in first_places.values()}
    end = 0
    turn = 0
    for k in sorted(starts, key=lambda k: (starts[k], k)):
        if starts[k] and params[k].numel():
            turn = turn + 1 if starts[k] < end else 0
            end = max(end, starts[k] + extent(params[k]))
        yield k, turn


def may_overlap(params: Sequence[Tensor]) -> bool:
    """Whether two of these plain tensors may share memory."""
    starts = list(map(Tensor.data_ptr, params))
    stops = sorted(map(add, starts, map(extent, params)))
    return any(map(gt, stops, sorted(starts)[1:]))


def make_batches(
    params: Sequence[Tensor], kinds: Sequence[BatchKind], groups: Sequence[int], capturing: bool
) -> list[Batch]:
    """Sort local tensors by their kinds, and load the kernels. `groups` has each one's group number."""
    batches: dict[Any, list[Batch]] = defaultdict(list)
    for position, turn in sorted(_overlap_groups(params), key=lambda pair: pair[::-1]):
        kind = kinds[position]
        size = params[position].numel()
        alike = batches[kind, turn]
        if not alike or not alike[-1].has_room_for(size):
            is_fused = kind.route in _FUSED
            if capturing and is_fused and not backends.was_selected(kind.backend, kind.specs, kind.device):
                raise capture.unprepared()
            alike.append(Batch(kind))
        alike[-1].add(position, groups[position], size)
    return list(itertools.chain.from_iterable(batches.values()))

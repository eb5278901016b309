"""Sort a group's tensors into batches, and notice when that has to be done again.

Frameworks swap weights, gradients and state between steps, so every step takes a fingerprint of them. A plan
is reused only while that stays the same, and it holds no tensor, so it keeps no memory alive.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, Literal

import torch
from torch import Tensor

from leanstep import backends
from leanstep.backends import Inputs, KernelSpec, Runner, Tensors
from leanstep.backends.reference import EmptyRunner, SparseRunner
from leanstep.engine import capture
from leanstep.engine.config import GroupConfig, by_rows
from leanstep.state import sharding
from leanstep.state.tensors import extent, has_memory, is_ordinary, is_wrapper, ordinary

Route = Literal["direct", "staged", "subclass", "sparse", "empty"]
"""The second and third go through plain, contiguous copies. The last three take the torch back end."""

_FUSED = "direct", "staged"
_COPIED = "staged", "subclass"

STAGED_ELEMENTS = 1 << 24
"""Strided tensors go through contiguous copies, of about this many elements at a time."""

_bytes = attrgetter("nbytes")
_FACTS: list[Callable[[Tensor], Any]] = [
    type,
    attrgetter("dtype"),
    attrgetter("shape"),
    Tensor.is_neg,
    has_memory,
]


def gather(params: Sequence[Tensor], state: Mapping[Tensor, Any]) -> tuple[Sequence[Tensor], Tensors]:
    """The parameters that have gradients, and their weights, gradients and state on this rank."""
    grads: list[Any] = list(map(attrgetter("grad"), params))
    kinds = set(map(type, grads))
    if type(None) in kinds:
        params = [param for param, grad in zip(params, grads, strict=True) if grad is not None]
        grads = [grad for grad in grads if grad is not None]
    states = list(map(state.get, params, itertools.repeat({})))
    if kinds <= {Tensor, type(None)}:
        return params, Tensors(params, grads, states)
    return params, Tensors(
        list(map(sharding.local, params)), list(map(sharding.local_grad, params, grads)), states
    )


def fingerprint(config: GroupConfig, tensors: Tensors) -> list[Any] | None:
    """Everything that a plan relies on, or None if something is too odd to describe.

    With many small tensors this is most of a step, hence `map` in place of loops.
    """
    params, grads, states = tensors
    ours = config.keys()
    try:
        stored = [value for state in states for key, value in state.items() if key in ours]
        facts = [list(map(fact, both)) for both in (params, grads) for fact in _FACTS]
        facts += [list(map(fact, stored)) for fact in (id, Tensor.data_ptr, _bytes)]
        places = list(map(Tensor.data_ptr, params)), list(map(Tensor.get_device, grads))
        strides = [None if x.is_contiguous() else x.stride() for both in (params, grads) for x in both]
        return [facts, places, strides, list(map(tuple, states))]
    except (RuntimeError, TypeError, AttributeError):
        return None


class Batch:
    """Tensors that one back-end call steps: where they lie, through copies, or by their sparse entries."""

    def __init__(
        self, config: GroupConfig, spec: KernelSpec, device: torch.device, route: Route, inference: bool
    ) -> None:
        """`inference` says that the weights were made in inference mode, and can be written only there."""
        self.spec = spec
        self.device = device
        self.route = route
        self._mode = torch.inference_mode if inference else contextlib.nullcontext
        self.backend = backends.select(config.backend, spec, device) if route in _FUSED else "torch"
        self.positions: list[int] = []
        self.elements = 0
        self._runner: Runner | None = None

    def pick(self, group: Tensors) -> Tensors:
        """This batch's share of its group's tensors."""
        if len(self.positions) == len(group.params):
            return group
        return Tensors._make([column[k] for k in self.positions] for column in group)

    def prepare(self, group: Tensors) -> None:
        """Build the tables now, so that running out of memory for them comes before any batch has stepped."""
        if self.route == "direct":
            self._runner = backends.get(self.backend).prepare(self.spec, self.pick(group))

    def _ready(self, tensors: Tensors) -> tuple[Runner, Tensors]:
        if self.route == "empty":
            return EmptyRunner(self.spec), tensors
        if self.route == "sparse":
            return SparseRunner(self.spec), tensors._replace(grads=[g.coalesce() for g in tensors.grads])
        if self.route in _COPIED:
            copies = Tensors(
                list(map(ordinary, tensors.params)), list(map(ordinary, tensors.grads)), tensors.states
            )
            return backends.get(self.backend).prepare(self.spec, copies), copies
        assert self._runner is not None
        return self._runner, tensors

    def squared_norms(self, group: Tensors) -> Tensor:
        """For each of this batch's gradients, the sum of its finite squares."""
        with self._mode():
            runner, tensors = self._ready(self.pick(group))
            return runner.squared_norms(tensors.grads)

    def measure(self, group: Tensors, inputs: Inputs) -> Tensor:
        """For each of this batch's tensors, the squared norms that a measured rule needs."""
        with self._mode():
            runner, tensors = self._ready(self.pick(group))
            return runner.measure(tensors, inputs)

    def step(self, group: Tensors, inputs: Inputs, skipped: Tensor) -> None:
        originals = self.pick(group)
        with self._mode():
            runner, tensors = self._ready(originals)
            runner.step(tensors, inputs, skipped)
            if self.route in _COPIED:
                for param, copy in zip(originals.params, tensors.params, strict=True):
                    if copy is not param:
                        param.copy_(copy)


def _turns(params: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """Each position, with a turn that differs between parameters that may share memory.

    Threads would race on shared elements. A parameter that is listed twice is stepped once.
    """
    first_places = {id(param): k for k, param in reversed(list(enumerate(params)))}
    starts = {k: 0 if is_wrapper(params[k]) else params[k].data_ptr() for k in first_places.values()}
    end = turn = 0
    for k in sorted(starts, key=lambda k: (starts[k], k)):
        if starts[k] and params[k].numel():
            turn = turn + 1 if starts[k] < end else 0
            end = max(end, starts[k] + extent(params[k]))
        yield k, turn


def _route(config: GroupConfig, param: Tensor, grad: Tensor, state: Mapping[str, Any]) -> Route:
    if param.numel() == 0:
        return "empty"
    if is_wrapper(param) or is_wrapper(grad):
        return "subclass"
    if config.rule.factored and grad.is_sparse and grad.sparse_dim() > 0 and by_rows(param, state, grad):
        return "sparse"
    return "direct" if is_ordinary(param) and is_ordinary(grad) and not param.is_complex() else "staged"


def make_batches(
    config: GroupConfig, wholes: Sequence[Tensor], tensors: Tensors, clipped: bool, capturing: bool
) -> list[Batch]:
    """Sort checked tensors by device and kernel, and load the kernels. No tensor changes."""
    batches: dict[Any, list[Batch]] = defaultdict(list)
    for position, turn in sorted(_turns(tensors.params)):
        param, grad, state = tensors.params[position], tensors.grads[position], tensors.states[position]
        route = _route(config, param, grad, state)
        spec = config.spec(wholes[position], state, grad, clipped)
        if capturing and route in _FUSED and not backends.was_selected(config.backend, spec, param.device):
            raise capture.unprepared()
        kind = spec, param.device, route, param.is_inference()
        alike = batches[kind, turn]
        if not alike or (route in _COPIED and alike[-1].elements + param.numel() > STAGED_ELEMENTS):
            alike.append(Batch(config, *kind))
        alike[-1].positions.append(position)
        alike[-1].elements += param.numel()
    return list(itertools.chain.from_iterable(batches.values()))

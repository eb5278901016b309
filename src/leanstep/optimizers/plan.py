"""Sort a group's tensors into batches, and notice when that has to be done again.

Frameworks swap weights, gradients and state between steps, so every step takes a fingerprint of them. A plan
is reused only while that stays the same, and it holds no tensor, so it keeps no memory alive.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, Literal

import torch
from torch import Tensor

from leanstep import backends, sharding
from leanstep.backends import Inputs, Recipe, Runner, Tensors
from leanstep.backends.torch import EmptyRunner, SparseRunner
from leanstep.optimizers import capture
from leanstep.optimizers.config import Config, by_rows

Route = Literal["direct", "staged", "sparse", "empty"]

STAGED_ELEMENTS = 1 << 24
"""Strided tensors go through contiguous copies, of about this many elements at a time."""

_bytes = attrgetter("nbytes")
_FACTS: list[Callable[[Tensor], Any]] = [attrgetter("dtype"), _bytes, Tensor.is_contiguous]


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


def fingerprint(config: Config, tensors: Tensors) -> list[Any] | None:
    """Everything that a plan relies on, or None if something is too odd to describe.

    With many small tensors this is most of a step, hence `map` in place of loops.
    """
    params, grads, states = tensors
    try:
        state: list[Any] = list(itertools.chain.from_iterable(map(dict.values, states)))  # type: ignore[arg-type]
        facts = [list(map(fact, both)) for both in (params, grads) for fact in _FACTS]
        facts += [list(map(fact, state)) for fact in (Tensor.data_ptr, _bytes)]
        facts += [list(map(fact, grads)) for fact in (Tensor.get_device, Tensor.is_neg)]
        shapes = [tensor.shape for tensor in (*params, *grads)] if config.rule.factored else None
        has_memory = list(map(bool, map(Tensor.data_ptr, grads)))
        return [facts, shapes, has_memory, list(map(Tensor.data_ptr, params)), list(map(len, states))]
    except (RuntimeError, TypeError):
        return None


def _dense(tensor: Tensor) -> Tensor:
    return tensor.to_dense().resolve_conj().resolve_neg().contiguous()


def _is_direct(tensor: Tensor) -> bool:
    return not (tensor.is_sparse or tensor.is_neg() or tensor.is_complex()) and tensor.is_contiguous()


class Batch:
    """Tensors that one back-end call steps: where they lie, through copies, or by their sparse entries."""

    def __init__(self, config: Config, recipe: Recipe, device: torch.device, route: Route) -> None:
        self.recipe, self.device, self.route = recipe, device, route
        self.backend = (
            "torch" if route in ("sparse", "empty") else backends.select(config.backend, recipe, device)
        )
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
            self._runner = backends.get(self.backend).prepare(self.recipe, self.pick(group))

    def _ready(self, tensors: Tensors) -> tuple[Runner, Tensors]:
        if self.route == "empty":
            return EmptyRunner(self.recipe), tensors
        if self.route == "sparse":
            return SparseRunner(self.recipe), tensors._replace(grads=[g.coalesce() for g in tensors.grads])
        if self.route == "staged":
            copies = Tensors(
                list(map(_dense, tensors.params)), list(map(_dense, tensors.grads)), tensors.states
            )
            return backends.get(self.backend).prepare(self.recipe, copies), copies
        assert self._runner is not None
        return self._runner, tensors

    def squared_norms(self, group: Tensors) -> Tensor:
        """For each of this batch's gradients, the sum of its finite squares."""
        runner, tensors = self._ready(self.pick(group))
        return runner.squared_norms(tensors.grads)

    def measure(self, group: Tensors, inputs: Inputs) -> Tensor:
        """For each of this batch's tensors, the squared norms that a measured rule needs."""
        runner, tensors = self._ready(self.pick(group))
        return runner.measure(tensors, inputs)

    def step(self, group: Tensors, inputs: Inputs, skipped: Tensor) -> None:
        originals = self.pick(group)
        runner, tensors = self._ready(originals)
        runner.step(tensors, inputs, skipped)
        if self.route == "staged":
            for param, copy in zip(originals.params, tensors.params, strict=True):
                if copy is not param:
                    param.copy_(copy)


def _turns(params: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """Each position, with a turn that differs between parameters that share memory.

    Threads would race on shared elements. A parameter that is listed twice is stepped once.
    """
    first_places = {id(param): k for k, param in reversed(list(enumerate(params)))}
    end = turn = 0
    for k in sorted(first_places.values(), key=lambda k: (params[k].data_ptr(), k)):
        if params[k].numel():
            turn = turn + 1 if params[k].data_ptr() < end else 0
            end = max(end, params[k].data_ptr() + params[k].nbytes)
        yield k, turn


def make_batches(
    config: Config, wholes: Sequence[Tensor], tensors: Tensors, clipped: bool, capturing: bool
) -> list[Batch]:
    """Sort checked tensors by device and kernel, and load the kernels. No tensor changes."""
    batches: dict[Any, list[Batch]] = defaultdict(list)
    for position, turn in sorted(_turns(tensors.params)):
        param, grad, state = tensors.params[position], tensors.grads[position], tensors.states[position]
        route: Route = "direct" if _is_direct(param) and _is_direct(grad) else "staged"
        if config.rule.factored and grad.is_sparse and grad.sparse_dim() > 0 and by_rows(param, state, grad):
            route = "sparse"
        if param.numel() == 0:
            route = "empty"
        recipe = config.recipe(wholes[position], state, grad, clipped)
        if capturing and route != "empty" and not backends.was_selected(config.backend, recipe, param.device):
            raise capture.unprepared()
        kind = recipe, param.device, route
        alike = batches[kind, turn]
        if not alike or (route == "staged" and alike[-1].elements + param.numel() > STAGED_ELEMENTS):
            alike.append(Batch(config, *kind))
        alike[-1].positions.append(position)
        alike[-1].elements += param.numel()
    return list(itertools.chain.from_iterable(batches.values()))

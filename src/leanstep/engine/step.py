"""One step, from gathered tensors to updated weights."""

import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from leanstep.backends import Inputs, Tensors, forks, load_tensor_digest
from leanstep.engine import capture, clipping, collectives, interrupts, validate
from leanstep.engine.backward import BackwardHandle
from leanstep.engine.batches import Batch, fingerprint, gather, make_batches
from leanstep.engine.config import GroupConfig
from leanstep.engine.groups import (
    Group,
    PendingConversions,
    States,
    allocate_and_convert,
    choose_resident_params,
)
from leanstep.state import watch
from leanstep.state.placement import Placement
from leanstep.state.schema import NORMS
from leanstep.state.tensors import outside_inference_mode

_MANY = 32
"""From so many tensors on, a native glance at them repays loading it."""


@dataclass
class _Plan:
    config: GroupConfig
    clipped: bool
    fingerprint: list[Any] | None
    batches: list[Batch]
    versions: watch.Versions
    glance: bytes | None = None
    """A digest of tensors that had this fingerprint."""


@dataclass
class _Work:
    """A group's share of this step."""

    key: tuple[int, int]
    """The bucket, which is 0 outside backward, and the group's place among all groups."""
    group: Group
    clipped: bool
    params: Sequence[Tensor]
    """Those with gradients. `tensors` has their local shards."""
    tensors: Tensors
    batches: list[Batch] = field(default_factory=list)
    misfits: PendingConversions = field(default_factory=dict)

    @property
    def sharded(self) -> bool:
        return self.params is not self.tensors.params


class Stepper:
    """What an optimizer remembers between steps apart from its state.

    Lightning's and Fabric's wrappers run our methods on themselves, and share this object with the optimizer.
    """

    def __init__(self) -> None:
        self._plans: dict[tuple[int, int], _Plan] = {}
        self._partition = collectives.enclosing_partition()
        self._captured = False
        self.lock = threading.RLock()
        """Held by whatever reads or writes the state as a whole."""
        self.thread = threading.current_thread()
        """The one that called step() last."""
        self.backward: BackwardHandle | None = None
        self.skipped: dict[torch.device, Tensor] = {}
        self.clip: Tensor | None = None
        """The latest factor of max_grad_norm."""

    def __getstate__(self) -> dict[str, Any]:
        total = torch.tensor(sum(map(int, self.skipped.values())), device="cpu")
        return {"skipped": {total.device: total}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Stepper.__init__(self)
        self._partition = None
        with outside_inference_mode():
            self.skipped = {device: count.clone() for device, count in state["skipped"].items()}

    def runs_elsewhere(self) -> bool:
        """Whether another thread may step while this one goes on."""
        return self.thread is not threading.current_thread() and self.thread.is_alive()

    def state_will_move(self) -> None:
        """A CUDA graph holds the addresses of the state that it was captured with."""
        if self._captured:
            self._captured = False
            warnings.warn(capture.OUTDATED, RuntimeWarning, stacklevel=2)

    def backends(self) -> set[str]:
        """The back ends of the latest step."""
        return {batch.backend for known in self._plans.values() for batch in known.batches if batch.elements}

    def step(
        self,
        groups: Sequence[Group],
        states: States,
        placement: Placement,
        max_norm: float | None,
        bucket: tuple[int, Sequence[Group]] | None = None,
    ) -> None:
        """Check every group, and only then change anything. A `bucket` is a number and parts of groups."""
        number, parts = bucket or (0, groups)
        works = []
        capturing = capture.is_capturing()
        with self.lock, outside_inference_mode():
            for index, group in enumerate(parts):
                clipped = max_norm is not None or group.config.percentile_clipping < NORMS
                works.append(_Work((number, index), group, clipped, *gather(group.params, states)))
            # A graph must own the tables that it reads, so a capture neither uses nor leaves a plan.
            if stale := [work for work in works if capturing or not self._reuse(work)]:
                if capturing:  # so that the ordinary step which a refusal asks for checks everything
                    for known in self._plans.values():
                        known.fingerprint = None
                choose_resident_params(groups, states, placement)
                for work in stale:
                    self._check(work, states, placement, capturing)
                if any(found and found.tensors for work in stale for found, _ in work.misfits.values()):
                    self.state_will_move()
            with interrupts.deferred():
                if stale:
                    with forks.avoiding_lost_threads():
                        self._set_up(stale, states, placement, capturing)
                self._run(works, states, max_norm)
            self._captured |= capturing

    def _run(self, works: list[_Work], states: States, max_norm: float | None) -> None:
        factors = self._clip_factors(works, max_norm)
        norms = _measure([work for work in works if work.group.config.rule.measured], factors)
        for work in works:
            for batch in work.batches:
                inputs = Inputs(work.group.settings, factors.get(batch), norms.get(batch))
                batch.step(work.tensors, inputs, self.skipped[batch.device])
            # Kernels write behind autograd's back, and it must still refuse a graph built on old weights.
            torch.autograd.graph.increment_version(
                [*work.params, *(work.tensors.params if work.sharded else ())]
            )
        factored = (work for work in works if work.sharded and work.group.config.rule.factored)
        collectives.share_accumulators((param, states[param]) for work in factored for param in work.params)

    def _reuse(self, work: _Work) -> bool:
        """Take the batches of the last step, if nothing that they rely on has changed."""
        known, config = self._plans.get(work.key), work.group.config
        if (
            known is None
            or known.fingerprint is None
            or (known.config, known.clipped) != (config, work.clipped)
            or not known.versions.are_unchanged()
        ):
            return False
        work.batches = known.batches
        glance = load_tensor_digest()(work.tensors) if len(work.params) >= _MANY else None
        if glance is None or glance != known.glance:
            if known.fingerprint != fingerprint(config, work.tensors):
                return False
            known.glance = glance
        return True

    def _check(self, work: _Work, states: States, placement: Placement, capturing: bool) -> None:
        group, (weights, grads, _) = work.group, work.tensors
        for param, local, grad in zip(work.params, weights, grads, strict=True):
            problem = validate.sharding_problem(param, group.config, work.clipped)
            if problem := problem or validate.problem(local, grad, group.config.rule):
                raise RuntimeError(f"Cannot step {group.label_of(param)}: {problem}.")
        if capturing:
            capture.check_tensors(work.tensors, group.settings)
        work.misfits = group.misfits(zip(work.params, grads, strict=True), states, placement, capturing)
        if capturing and any(local.device not in self.skipped for local in weights):
            raise capture.unprepared()
        work.batches = make_batches(group.config, work.params, work.tensors, work.clipped, capturing)
        for batch in work.batches if capturing else ():
            if batch.elements and any(placement.leaves(work.params[k]) for k in batch.positions):
                capture.check_backend(batch.backend, batch.device)

    def _set_up(self, works: list[_Work], states: States, placement: Placement, capturing: bool) -> None:
        misfits: PendingConversions = {}
        for work in works:
            misfits |= work.misfits
            work.misfits = {}  # lets converted state be freed one at a time
        allocate_and_convert(misfits, states, placement)
        for work in works:
            config = work.group.config
            work.group.record_width(work.params, states)
            work.tensors = work.tensors._replace(states=[states[param] for param in work.params])
            for batch in work.batches:
                batch.prepare(work.tensors)
                if batch.device not in self.skipped:
                    self.skipped[batch.device] = torch.zeros((), dtype=torch.int64, device=batch.device)
            if not capturing:
                facts = fingerprint(config, work.tensors)
                versions = watch.Versions(work.tensors.states, config.slots)
                self._plans[work.key] = _Plan(config, work.clipped, facts, work.batches, versions)

    def _clip_factors(self, works: list[_Work], max_norm: float | None) -> dict[Batch, Tensor]:
        """What each batch's gradients are multiplied by: one factor, or one for each tensor."""
        batches = [(work, batch) for work in works if work.clipped for batch in work.batches]
        squares = _of_wholes(batches, [batch.squared_norms(work.tensors) for work, batch in batches])
        shared = None
        if max_norm is not None:
            device = torch.device("cpu") if self._partition is None else self._partition.first_param.device
            total = clipping.total(squares, device)
            if self._partition is not None:
                total = collectives.sum_over_partition(total, self._partition)
            shared = clipping.global_factor(total, max_norm)
        self.clip, factors = shared, {}
        for (work, batch), square in zip(batches, squares, strict=True):
            factors[batch] = factor = square.new_ones(()) if shared is None else shared.to(square.device)
            if (percentile := work.group.config.percentile_clipping) < NORMS:
                states = batch.pick(work.tensors).states
                factors[batch] = factor * clipping.percentile_factors(square * factor**2, states, percentile)
        return factors


def _measure(works: list[_Work], factors: dict[Batch, Tensor]) -> dict[Batch, Tensor]:
    """The squared norms that each batch of a measured rule needs."""
    batches = [(work, batch) for work in works for batch in work.batches]
    squares = [b.measure(work.tensors, Inputs(work.group.settings, factors.get(b))) for work, b in batches]
    return {batch: whole for (_, batch), whole in zip(batches, _of_wholes(batches, squares), strict=True)}


def _of_wholes(batches: list[tuple[_Work, Batch]], squares: list[Tensor]) -> list[Tensor]:
    """Each batch's squared norms, summed over the ranks where they are those of shards."""
    if not any(work.sharded for work, _ in batches):
        return squares
    places = [((work.key, k), work.params[k]) for work, batch in batches for k in batch.positions]
    return collectives.sum_over_shards(squares, places)

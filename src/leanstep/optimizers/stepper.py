"""One step, from gathered tensors to updated weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep.backends import Tensors
from leanstep.optimizers import checks, clipping, plan
from leanstep.optimizers.config import Config
from leanstep.optimizers.group import Group, Misfits, States, apportion
from leanstep.placement import Placement
from leanstep.schema import NORMS


class _Plan(NamedTuple):
    config: Config
    fingerprint: list[Any] | None
    batches: list[plan.Batch]


@dataclass
class _Work:
    index: int
    group: Group
    tensors: Tensors
    batches: list[plan.Batch] = field(default_factory=list)
    misfits: Misfits = field(default_factory=dict)


class Stepper:
    """What an optimizer remembers between steps apart from its state: plans, and the count of skips."""

    def __init__(self) -> None:
        self._plans: dict[int, _Plan] = {}
        self.skipped: dict[torch.device, Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        total = torch.tensor(sum(map(int, self.skipped.values())), device="cpu")
        return {"_plans": {}, "skipped": {total.device: total}}

    def backends(self) -> set[str]:
        """The back ends of the latest step."""
        return {batch.backend for known in self._plans.values() for batch in known.batches}

    def step(
        self, groups: Sequence[Group], states: States, placement: Placement, max_norm: float | None
    ) -> None:
        """Check every group, and only then change anything."""
        capturing = _capturing()
        works = [_Work(index, group, plan.gather(group.params, states)) for index, group in enumerate(groups)]
        # A graph must own the tables that it reads, so a capture neither uses nor leaves a plan.
        if stale := [work for work in works if capturing or not self._reuse(work)]:
            apportion(groups, states, placement)
            for work in stale:
                self._check(work, states, placement, capturing)
            for work in stale:
                self._set_up(work, states, placement, capturing)
        batches = [(work, batch) for work in works for batch in work.batches]
        squares = {
            batch: batch.squared_norms(work.tensors)
            for work, batch in batches
            if max_norm is not None or work.group.config.percentile_clipping < NORMS
        }
        shared = clipping.global_factor(list(squares.values()), max_norm) if max_norm and batches else None
        for work in works:
            # Kernels write behind autograd's back, and it must still refuse a graph built on old weights.
            torch.autograd.graph.increment_version(work.tensors.params)
        for work, batch in batches:
            clip, percentile = shared, work.group.config.percentile_clipping
            if percentile < NORMS:
                factor = 1.0 if shared is None else shared.to(squares[batch].device)
                own = batch.pick(work.tensors).states
                clip = factor * clipping.percentile_factors(squares[batch] * factor**2, own, percentile)
            batch.step(work.tensors, work.group.settings, clip, self.skipped[batch.device])

    def _reuse(self, work: _Work) -> bool:
        """Take the batches of the last step, if nothing that they rely on has changed."""
        known, config = self._plans.get(work.index), work.group.config
        if known is None or known.fingerprint is None or known.config != config:
            return False
        work.batches = known.batches
        return known.fingerprint == plan.fingerprint(config, work.tensors)

    def _check(self, work: _Work, states: States, placement: Placement, capturing: bool) -> None:
        group, tensors = work.group, work.tensors
        pairs = list(zip(tensors.params, tensors.grads, strict=True))
        for param, grad in pairs:
            if problem := checks.problem(param, grad, group.config.rule.factored):
                raise RuntimeError(f"Cannot step {group.label_of(param)}: {problem}.")
        work.misfits = group.misfits(pairs, states, placement)
        if capturing:
            self._check_capture(group, tensors, ready=not work.misfits)
        work.batches = plan.make_batches(group.config, tensors)

    def _check_capture(self, group: Group, tensors: Tensors, ready: bool) -> None:
        hosted = [value for value in (*tensors.params, *group.settings) if isinstance(value, Tensor)]
        if not all(tensor.is_cuda for tensor in hosted):
            raise RuntimeError(
                "A CUDA graph would not replay work on the CPU. Put parameters and a tensor lr on the GPU."
            )
        if any(grad.is_sparse for grad in tensors.grads):
            raise RuntimeError("A CUDA graph cannot follow sparse gradients. Use dense ones.")
        if not ready or any(param.device not in self.skipped for param in tensors.params if param.numel()):
            raise RuntimeError(
                "A CUDA graph would create the optimizer's state anew at each replay. Take one ordinary step "
                "before the capture."
            )

    def _set_up(self, work: _Work, states: States, placement: Placement, capturing: bool) -> None:
        params = work.tensors.params
        work.tensors = work.tensors._replace(states=())  # lets converted state be freed one at a time
        work.group.refit(work.misfits, states, placement)
        work.tensors = plan.gather(params, states)
        for batch in work.batches:
            if batch.device not in self.skipped:
                self.skipped[batch.device] = torch.zeros((), dtype=torch.int64, device=batch.device)
        if not capturing:
            self._plans[work.index] = _Plan(
                work.group.config, plan.fingerprint(work.group.config, work.tensors), work.batches
            )


def _capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

"""One step, from gathered tensors to updated weights."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep import placement
from leanstep.backends import Tensors
from leanstep.checkpoint import entry
from leanstep.optimizers import checks, plan
from leanstep.optimizers.config import Config

States = MutableMapping[Tensor, Any]


class Group(NamedTuple):
    """A parameter group as it stands at this step."""

    source: Mapping[str, Any]
    number: int
    config: Config
    settings: Sequence[float | Tensor]

    def label(self, param: Tensor) -> str:
        position = next(k for k, listed in enumerate(self.source["params"]) if listed is param)
        return checks.label(self.source, self.number, position)

    def inspect(self, param: Tensor, state: Mapping[str, Any]) -> entry.Entry:
        """Check the structure of live state, which frameworks and users write to directly."""
        try:
            return entry.identify(state, param, self.config.slots, lenient=True)
        except entry.StateError as error:
            raise ValueError(
                f"The state of {self.label(param)} {error}. Restore it with load_state_dict(), or delete it "
                "from optimizer.state to start it afresh."
            ) from None

    def misfits(self, params: Sequence[Tensor], states: States) -> dict[Tensor, entry.Entry | None]:
        """The parameters whose state must be converted, or created (None), before a kernel may take it."""
        return {
            param: self.inspect(param, states[param]) if states.get(param) else None
            for param in params
            if not entry.fits(states.get(param, {}), self.config.layout(param), param)
        }

    def refit(self, misfits: dict[Tensor, entry.Entry | None], states: States) -> None:
        """Convert or create that state, letting go of each old one in turn."""
        for param in list(misfits):
            found, layout = misfits.pop(param), self.config.layout(param)
            states[param] = (
                entry.convert(found, layout, param) if found else placement.allocate(layout, param)
            )


class _Plan(NamedTuple):
    config: Config
    fingerprint: list[Any] | None
    batches: list[plan.Batch]


@dataclass
class _Work:
    group: Group
    tensors: Tensors
    batches: list[plan.Batch]
    misfits: dict[Tensor, entry.Entry | None] | None = None
    """None if the batches are those of the last step."""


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

    def step(self, groups: Sequence[Group], states: States, max_norm: float | None) -> None:
        """Check every group, and only then change anything."""
        capturing = _capturing()
        works = [self._check(group, states, capturing) for group in groups]
        for work in works:
            if work.misfits is not None:
                self._set_up(work, states, capturing)
        batches = [(work, batch) for work in works for batch in work.batches]
        clip: float | Tensor = 1.0
        if max_norm is not None and batches:
            clip = _clip_factor([batch.squared_norm(work.tensors) for work, batch in batches], max_norm)
        for work in works:
            # Kernels write behind autograd's back, and it must still refuse a graph built on old weights.
            torch.autograd.graph.increment_version(work.tensors.params)
        for work, batch in batches:
            batch.step(work.tensors, work.group.settings, clip, self.skipped[batch.device])

    def _check(self, group: Group, states: States, capturing: bool) -> _Work:
        tensors = plan.gather(group.source["params"], states)
        known = self._plans.get(group.number)
        # A graph must own the tables that it reads, so a capture neither uses nor leaves a plan.
        reusable = known and known.fingerprint is not None and known.config == group.config and not capturing
        if known and reusable and known.fingerprint == plan.fingerprint(tensors):
            return _Work(group, tensors, known.batches)
        for param, grad in zip(tensors.params, tensors.grads, strict=True):
            if problem := checks.problem(param, grad):
                raise RuntimeError(f"Cannot step {group.label(param)}: {problem}.")
        misfits = group.misfits(tensors.params, states)
        if capturing:
            self._check_capture(group, tensors, ready=not misfits)
        return _Work(group, tensors, plan.make_batches(group.config, tensors), misfits)

    def _check_capture(self, group: Group, tensors: Tensors, ready: bool) -> None:
        hosted = [value for value in (*tensors.params, *group.settings) if isinstance(value, Tensor)]
        if not all(tensor.is_cuda for tensor in hosted):
            raise RuntimeError(
                "A CUDA graph would not replay work on the CPU. Put all parameters, and a tensor lr, on the GPU."
            )
        if not ready or any(param.device not in self.skipped for param in tensors.params if param.numel()):
            raise RuntimeError(
                "A CUDA graph would create the optimizer's state anew at each replay. Take one ordinary step "
                "before the capture."
            )

    def _set_up(self, work: _Work, states: States, capturing: bool) -> None:
        assert work.misfits is not None
        params = work.tensors.params
        work.tensors = work.tensors._replace(states=())  # lets converted state be freed one at a time
        work.group.refit(work.misfits, states)
        work.tensors = plan.gather(params, states)
        for batch in work.batches:
            if batch.device not in self.skipped:
                self.skipped[batch.device] = torch.zeros((), dtype=torch.int64, device=batch.device)
        if not capturing:
            fingerprint = plan.fingerprint(work.tensors)
            self._plans[work.group.number] = _Plan(work.group.config, fingerprint, work.batches)


def _capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _clip_factor(squares: list[Tensor], max_norm: float) -> Tensor:
    """The factor of torch.nn.utils.clip_grad_norm_, computed where the first gradients live."""
    total = torch.stack([square.to(squares[0].device) for square in squares]).sum()
    return (max_norm / (total.sqrt() + 1e-6)).clamp(max=1.0)

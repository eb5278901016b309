"""An optimizer's methods that show and set its state, as floats."""

from collections.abc import Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor

from leanstep.codecs import residual
from leanstep.engine import interrupts, moments
from leanstep.engine.core import Core
from leanstep.engine.groups import Group, choose_resident_params
from leanstep.state import master_weights, sharding, tensors


class Memory(TypedDict):
    """What `memory()` returns."""

    total: int
    places: dict[str, int]
    backend: str | None


class StateAccess(Core):
    """The part of `Optimizer` that reads and writes moments and full weights, and counts their memory."""

    def _group_of(self, param: Tensor) -> Group:
        group = self._stepper.singles.group_of(self._groups(), param)
        self._placement.wait()
        return group

    def moments(self, param: Tensor) -> dict[str, Tensor]:
        """Decoded float32 copies of the state of `param`, by torch's names. Zeros before its first step."""
        with self._stepper.lock:
            return self._to_torch(moments.decode(self._group_of(param), param, self.state))

    def set_moments(self, param: Tensor, /, *, step: int | Tensor | None = None, **given: Tensor) -> None:
        """Quantize these floats into the state of `param`: the inverse of `moments(param)`.

        A moment that is not named stays, as do the step count, unless `step` is given, and a wrapper's keys.
        With every moment named, the present ones need not fit `param`, which may have been pruned or grown.
        If anything is refused, nothing changes.

        Example:
            >>> import torch, leanstep
            >>> weight = torch.nn.Parameter(torch.zeros(4096))
            >>> optimizer = leanstep.AdamW([weight])
            >>> optimizer.set_moments(weight, exp_avg=torch.ones(4096), exp_avg_sq=torch.ones(4096), step=9)
            >>> optimizer.moments(weight)["exp_avg"].mean().item(), optimizer.state[weight]["exp_avg"].dtype
            (1.0, torch.int8)
        """
        with self._stepper.lock, interrupts.deferred(), tensors.outside_inference_mode():
            group = self._group_of(param)
            state = self.state.get(param, {})
            if missing := moments.missing(group, param, state, given):
                present = self.moments(param)
                given = {**{name: present[name] for name in missing & present.keys()}, **given}
            found = moments.read(group, param, state, given, step)
            choose_resident_params(self._groups(), self.state, self._placement)
            self._fit_state([(group, param)], {param: found})

    @torch.no_grad()
    def full_weights(self, param: Tensor) -> Tensor:
        """A float32 copy of `param`, with what `weight_rounding="compensated"` has kept of it."""
        with self._stepper.lock:
            found = self._group_of(param).inspect(param, self.state.get(param, {}))
            return master_weights.read(param, found.tensors.get(residual.KEY))

    @torch.no_grad()
    def load_full_weights(self, param: Tensor, values: Tensor) -> None:
        """Set `param` to `values`. If it is compensated, that keeps 8 more bits of them than its dtype."""
        with self._stepper.lock, interrupts.deferred():
            group = self._group_of(param)
            values = master_weights.checked(param, values)
            rest = None
            if group.config.compensates(param):
                if not group.has_state(param, self.state):  # state may start as the weights
                    master_weights.write(param, None, values)
                choose_resident_params(self._groups(), self.state, self._placement)
                self._fit_state([(group, param)])
                rest = self.state[param][residual.KEY]
            master_weights.write(param, rest, values)

    def memory(self) -> Memory:
        """Bytes of state, in `total` and by place in `places`, and the `backend` of the latest step.

        A place is a device, "host" or "disk". State is allocated at a parameter's first step.
        Several back ends are joined by "+".
        """
        with self._stepper.lock:
            states = (state for state in self.state.values() if isinstance(state, Mapping))
            values: list[Any] = [sharding.local(value) for state in states for value in state.values()]
            places = self._placement.count_bytes(filter(tensors.is_plain, values))
            backend = "+".join(sorted(self._stepper.backends())) or None
        return {"total": places.total(), "places": dict(places), "backend": backend}

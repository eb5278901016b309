"""What every part of an optimizer needs: its parsed groups, and state that fits them."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep.engine import capture, interrupts
from leanstep.engine.group_list import Groups
from leanstep.engine.groups import (
    Group,
    PendingConversions,
    allocate_and_convert,
    choose_resident_params,
    find_outdated_state,
)
from leanstep.engine.hyperparams import HyperparamSpec
from leanstep.engine.step import Stepper
from leanstep.state.placement import Placement

_EDITED = (
    "A constant that the rule {} reads has changed, so it gets new kernels. If it changes often, make it a "
    "hyperparameter."
)


class Core(torch.optim.Optimizer):
    """Reads the groups, and keeps the state in the form and place that they ask for."""

    _spec: HyperparamSpec
    _stepper: Stepper
    _placement: Placement

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _follow_edits(self) -> bool:
        """Trace a user's rule again, and say whether its arithmetic has changed."""
        if (rule := self._spec.rule.up_to_date()) is self._spec.rule:
            return False
        type(self)._spec = dataclasses.replace(self._spec, rule=rule)
        return True

    def _split(self, source: dict[str, Any], number: int) -> list[Group]:
        """A parameter group, in parts whose parameters share all their options."""
        return [Group(source, number, source["params"], *self._spec.configure(source, self.defaults))]

    def _groups(self) -> Groups:
        for group in self.param_groups if capture.is_capturing() else ():
            capture.check_options(group, self._spec.parsers)
        return self._split_all()

    def _split_all(self) -> Groups:
        if self._spec.rule.may_be_edited() and self._follow_edits():
            warnings.warn(_EDITED.format(self._spec.rule.name), RuntimeWarning, stacklevel=2)
        return self._stepper.reader.read(self.param_groups, self._spec, self.defaults)

    def _sync_state_with_options(self, also: Sequence[Tensor] = ()) -> None:
        """Bring all state into the form and place that the options ask for now, and let it come to rest.

        The parameters in `also` get state if they have none.
        """
        with self._stepper.lock, interrupts.deferred():
            groups = self._groups()
            choose_resident_params(groups, self.state, self._placement)
            wanted = set(also)
            self._fit_state(
                [(x, p) for x in groups for p in x.params if p in wanted or x.has_state(p, self.state)]
            )
            self._placement.wait()

    def _fit_state(
        self, members: list[tuple[Group, Tensor]], pending: PendingConversions | None = None
    ) -> None:
        """Create or convert the state of these parameters: from `pending`, or else from what they have."""
        if pending is None:
            pending = find_outdated_state(
                {p: (group, None) for group, p in members}, self.state, self._placement
            )
        if any(found and found.tensors for found, _ in pending.values()):
            self._stepper.state_will_move()
        allocate_and_convert(pending, self.state, self._placement, self._spec.rule.slots)
        for group, param in members:
            group.record_width([param], self.state)

    @staticmethod
    def _to_torch(state: dict[str, Any]) -> dict[str, Any]:
        """One parameter's decoded state, in torch's terms."""
        return state

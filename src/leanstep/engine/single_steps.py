"""What `step_parameter` remembers: where each parameter is listed, and which gradients it has used."""

import weakref

from torch import Tensor

from leanstep._compat.torch_private import write_count
from leanstep.engine.group_list import Groups
from leanstep.engine.groups import Group


class SingleSteps:
    def __init__(self) -> None:
        self._places: dict[int, tuple[int, int]] = {}
        self._used: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def _listed(self, groups: Groups, param: Tensor) -> Group | None:
        number, position = self._places.get(id(param), (len(groups), 0))
        found = groups[number].params[position : position + 1] if number < len(groups) else ()
        return groups[number] if found and found[0] is param else None

    def group_of(self, groups: Groups, param: Tensor) -> Group:
        """The group of `param`, found without a search unless the groups have changed."""
        if self._listed(groups, param) is None:
            self._places = {id(p): (n, k) for n, own in enumerate(groups.members) for k, p in enumerate(own)}
        if group := self._listed(groups, param):
            return group
        raise ValueError("This tensor is not among the optimizer's parameters. Pass the parameter itself.")

    def note(self, param: Tensor, grad: Tensor) -> None:
        self._used[id(param)] = weakref.ref(grad), write_count(grad)

    def _has_used(self, param: Tensor) -> bool:
        grad = param.grad
        used, version = self._used.get(id(param), (lambda: None, 0))
        return grad is not None and used() is grad and write_count(grad) == version

    def remaining(self, groups: Groups) -> Groups | None:
        """The parameters whose gradients are not yet used, or None for all of them. It ends the round."""
        if not self._used:
            return None
        rest = Groups(x._replace(params=[p for p in x.params if not self._has_used(p)]) for x in groups)
        self._used = {}
        return rest

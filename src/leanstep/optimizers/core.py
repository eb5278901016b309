"""The half of every optimizer that trains: its options, its groups and step()."""

import copy
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from leanstep.optimizers import backward, capture, options, settings
from leanstep.optimizers.config import Config
from leanstep.optimizers.group import Group, apportion
from leanstep.optimizers.settings import Options, Settings
from leanstep.optimizers.stepper import Stepper
from leanstep.placement import Placement
from leanstep.rules import Rule
from leanstep.schema import Array

_CONFIG = {"state_bits", "min_quantized_numel", "weight_rounding", "maximize"}
_CONFIG |= {"block_wise", "percentile_clipping", "skip_zeros"}
_PLACE = "offload", "offload_dir", "resident_bytes"


class Core(torch.optim.Optimizer):
    _rule: Rule
    _settings: Settings
    _arrays: tuple[Array, ...] = ()
    """Further state that the class keeps for each parameter."""
    _backward: backward.BackwardHandle | None = None

    def _arguments(self, group: Options) -> tuple[tuple[float | Tensor, ...], Any]:
        """The rule's settings and options, from a group's parsed options. It may refuse a combination."""
        raise NotImplementedError

    def _rule_of(self, group: Options) -> Rule:
        return self._rule

    def __init__(self, params: ParamsT, arguments: Options, keywords: Options) -> None:
        defaults = self._settings.defaults(type(self).__name__, arguments, keywords)
        self._stepper, self._placement = Stepper(), Placement()
        self._placement.choose(*(defaults[name] for name in _PLACE))
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        self._placement.wait()
        return {**super().__getstate__(), "_stepper": copy.copy(self._stepper)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "defaults" in state:  # a copy, which takes memory of its own at its next step
            self._placement = Placement(*(self.defaults[name] for name in _PLACE))
        # torch adds this default, and a constructor that is given `defaults` would refuse it.
        if "differentiable" not in self._settings.parsers:
            del self.defaults["differentiable"]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, at any time. Its options are checked first."""
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict, not a {type(param_group).__name__}.")
        group = self._settings.new_group(param_group, self.defaults, self.param_groups)
        self._arguments(self._settings.parse(group, self.defaults))
        super().add_param_group(group)
        # As in torch, the caller's own dict becomes the live group.
        param_group.clear()
        param_group.update({name: x for name, x in group.items() if name not in settings.MACHINE_PARSERS})
        self.param_groups[-1] = param_group

    def _group(self, source: Options, number: int, params: Sequence[Tensor], override: Options) -> Group:
        given = {**source, **override}
        if capture.is_capturing():
            capture.check_options(given, [*settings.GROUP_PARSERS, *self._settings.parsers])
        parsed = self._settings.parse(given, self.defaults)
        values, flags = self._arguments(parsed)
        chosen = {name: parsed[name] for name in _CONFIG & parsed.keys()}
        pinned = "state_bits" in override or "min_quantized_numel" in override
        rule = self._rule_of(parsed)
        kernel = rule, flags, len(values), rule.slots(values, flags)
        chosen["four_bit"] = settings.four_bit_code(source)
        config = Config(
            *kernel, **chosen, backend=self.defaults["backend"], arrays=self._arrays, pinned=pinned
        )
        return Group(source, number, params, config, values)

    def _split(self, source: Options, number: int) -> list[Group]:
        """A parameter group, in parts whose parameters share all their options."""
        return [self._group(source, number, source["params"], {})]

    def _groups(self) -> list[Group]:
        return [part for number, group in enumerate(self.param_groups) for part in self._split(group, number)]

    @torch.compiler.disable  # the step is fused already, and a compiler cannot see through raw addresses
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have gradients, and return the closure's result."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            if self._backward and self._backward.active:
                self._backward._end_round(self._params())
            else:
                self._update(self._groups())
        return loss

    def _update(self, groups: list[Group], bucket: tuple[int, list[Group]] | None = None) -> None:
        max_norm = None if bucket else settings.max_norm(self.param_groups)
        self._stepper.step(groups, self.state, self._placement, max_norm, bucket)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def step_in_backward(self, bucket_bytes: int = 32 << 20) -> backward.BackwardHandle:
        """From now on, step the parameters during backward, and free their gradients.

        Gradients wait until they fill `bucket_bytes`, so that launches stay few. Keep the loop's `step()`:
        it updates nothing twice. The handle has `remove()`, and `accumulate()` for gradient accumulation.
        """
        backward.check(self._params(), settings.max_norm(self.param_groups))
        size = options.count("bucket_bytes", bucket_bytes)
        self._backward = backward.BackwardHandle(self._params(), size, self._bucket_update)
        return self._backward

    def _bucket_update(self) -> backward.Update:
        """Read the groups, once for all the buckets of a backward pass."""
        groups, max_norm = self._groups(), settings.max_norm(self.param_groups)
        owners = {param: k for k, group in enumerate(groups) for param in group.params}

        @torch.no_grad()
        def update(params: Sequence[Tensor], number: int) -> None:
            backward.check(params, max_norm)
            members = defaultdict(list)
            for param in filter(owners.__contains__, params):
                members[owners[param]].append(param)
            self._update(groups, (number, [groups[k]._replace(params=own) for k, own in members.items()]))

        return update

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler asks this first in its step(), which is our only sign of it."""
        if self._backward and self._backward.active:
            raise backward.refusal(
                "has stepped before GradScaler could unscale. Use bfloat16 without a scaler"
            )
        return False

    def _settle(self) -> None:
        """Bring all state into the form and place that the options ask for now, and let it come to rest."""
        groups = self._groups()
        apportion(groups, self.state, self._placement)
        for group in groups:
            stepped = [(param, None) for param in group.params if self.state.get(param)]
            misfits = group.misfits(stepped, self.state, self._placement)
            if misfits:
                self._stepper.state_will_move()
            group.refit(misfits, self.state, self._placement)
        self._placement.wait()

    def set_offload(
        self,
        offload: str | None,
        *,
        offload_dir: str | os.PathLike[str] | None = None,
        resident_bytes: int = 0,
    ) -> None:
        """Change the three options of these names, and move the state now. `None` brings all of it back."""
        given = zip(_PLACE, (offload, offload_dir, resident_bytes), strict=True)
        chosen = {name: settings.MACHINE_PARSERS[name](name, value) for name, value in given}
        before = self._placement.offload, self._placement.folder, self._placement.budget
        self._placement.choose(*chosen.values())
        try:
            self._settle()
        except BaseException:  # whatever has moved by now returns at the next step
            self._placement.offload, self._placement.folder, self._placement.budget = before
            raise
        self.defaults.update(chosen)

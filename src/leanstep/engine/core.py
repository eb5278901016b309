"""The half of every optimizer that trains: its options, its groups and step()."""

import copy
import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from leanstep.checkpoint import extras
from leanstep.engine import backward, capture, guards, hyperparams, interrupts
from leanstep.engine.config import GroupConfig
from leanstep.engine.groups import Group, PendingConversions, allocate_and_convert, choose_resident_params
from leanstep.engine.hyperparams import HyperparamSpec, Options
from leanstep.engine.step import Stepper
from leanstep.rule import parsers
from leanstep.rules import Rule
from leanstep.state import watch
from leanstep.state.placement import Placement
from leanstep.state.schema import AuxTensor

_CONFIG = {"state_bits", "min_quantized_numel", "weight_rounding", "maximize"}
_CONFIG |= {"block_wise", "percentile_clipping", "skip_zeros"}
_PLACE = "offload", "offload_dir", "resident_bytes"


class Core(torch.optim.Optimizer):
    _rule: Rule
    _settings: HyperparamSpec
    _arrays: tuple[AuxTensor, ...] = ()
    """Further state that the class keeps for each parameter."""
    _tiny_eps = 1e-16
    """Below this, eps does not hide a second moment that was flushed to zero."""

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

    def _param_states(self) -> list[tuple[Tensor, dict[str, Any]]]:
        """The state without what a wrapper keeps at its top."""
        return [(key, x) for key, x in self.state.items() if isinstance(key, Tensor) and isinstance(x, dict)]

    def __getstate__(self) -> dict[str, Any]:
        with self._stepper.lock:
            if any(watch.is_edited(state, watch.slot_names(state)) for _, state in self._param_states()):
                self._sync_state_with_options()  # a copy could not tell
            self._placement.wait()
            pickled = {**super().__getstate__(), "_stepper": copy.copy(self._stepper)}
            if self._stepper.runs_elsewhere():  # pickle reads the tensors later
                pickled["state"] = defaultdict(dict, extras.copied(dict(self.state)))
                pickled["param_groups"] = [dict(group) for group in self.param_groups]
            return pickled

    def __deepcopy__(self, memo: dict[int, Any]) -> "Core":
        """No step comes between the copies of the weights and of the state."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        with self._stepper.lock:
            twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not isinstance(self._stepper, Stepper):
            old, self._stepper = self._stepper, Stepper()
            self._stepper.__setstate__(vars(old))
        if "defaults" in state:  # a copy, which takes memory of its own at its next step
            self._placement = Placement(*(self.defaults[name] for name in _PLACE))
            for param, own in self._param_states():
                watch.trust(own, watch.slot_names(own), param)
        # torch adds this default, and a constructor that is given `defaults` would refuse it.
        if "differentiable" not in self._settings.parsers:
            self.defaults.pop("differentiable", None)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, at any time. Its options are checked first."""
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict, not a {type(param_group).__name__}.")
        group = self._settings.new_group(param_group, self.defaults, self.param_groups)
        self._arguments(self._settings.parse(group, self.defaults))
        self._check_decay(param_group)
        with self._stepper.lock, interrupts.deferred():
            super().add_param_group(group)
            # As in torch, the caller's own dict becomes the live group.
            param_group.clear()
            param_group.update(
                {name: x for name, x in group.items() if name not in hyperparams.MACHINE_PARSERS}
            )
            self.param_groups[-1] = param_group

    def _check_decay(self, group: Options) -> None:
        default = hyperparams.DEFAULT_GROUP_DECAY
        if group.get("weight_decay") is default and self.defaults.get("weight_decay", default) != default:
            warnings.warn(
                f"parameter_groups() has set its default weight_decay={default}, which beats the optimizer's "
                f"{self.defaults['weight_decay']}. Pass the one that you want to parameter_groups().",
                stacklevel=2,
            )

    def _group(self, source: Options, number: int, params: Sequence[Tensor], override: Options) -> Group:
        given = {**source, **override}
        if capture.is_capturing():
            capture.check_options(given, [*hyperparams.GROUP_PARSERS, *self._settings.parsers])
        parsed = self._settings.parse(given, self.defaults)
        values, flags = self._arguments(parsed)
        chosen = {name: parsed[name] for name in _CONFIG & parsed.keys()}
        pinned = "state_bits" in override or "min_quantized_numel" in override
        rule = self._rule_of(parsed)
        kernel = rule, flags, len(values), rule.slots(values, flags)
        chosen["four_bit"] = hyperparams.four_bit_code(source)
        chosen["tiny_eps"] = parsed.get("eps", 1) < self._tiny_eps
        config = GroupConfig(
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
        with self._stepper.lock, torch.no_grad():
            self._stepper.thread = threading.current_thread()
            if self._backward and self._backward.active:
                self._backward._end_round(self._params())
            else:
                self._update(self._groups())
        return loss

    def _update(self, groups: list[Group], bucket: tuple[int, list[Group]] | None = None) -> None:
        max_norm = None if bucket else hyperparams.max_norm(self.param_groups)
        self._stepper.step(groups, self.state, self._placement, max_norm, bucket)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def step_in_backward(self, bucket_bytes: int = 32 << 20) -> backward.BackwardHandle:
        """From now on, step the parameters during backward, and free their gradients.

        Gradients wait until they fill `bucket_bytes`, so that launches stay few. Keep the loop's `step()`:
        it updates nothing twice. The handle has `remove()`, and `accumulate()` for gradient accumulation.
        """
        backward.check(self._params(), hyperparams.max_norm(self.param_groups))
        size = parsers.count("bucket_bytes", bucket_bytes)
        self._stepper.backward = backward.BackwardHandle(self._params(), size, self._bucket_update)
        return self._stepper.backward

    @property
    def _backward(self) -> backward.BackwardHandle | None:
        return self._stepper.backward

    def _bucket_update(self) -> backward.Update:
        """Read the groups, once for all the buckets of a backward pass."""
        groups, max_norm = self._groups(), hyperparams.max_norm(self.param_groups)
        owners = {param: k for k, group in enumerate(groups) for param in group.params}

        @torch.no_grad()
        def update(params: Sequence[Tensor], number: int) -> None:
            backward.check(params, max_norm)
            members = defaultdict(list)
            for param in filter(owners.__contains__, params):
                members[owners[param]].append(param)
            with self._stepper.lock:
                self._update(groups, (number, [groups[k]._replace(params=own) for k, own in members.items()]))

        return update

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler asks this first in its step(), which is our only sign of it."""
        if self._backward and self._backward.active:
            raise guards.scaler_refusal()
        return False

    def _sync_state_with_options(self, also: Sequence[Tensor] = ()) -> None:
        """Bring all state into the form and place that the options ask for now, and let it come to rest.

        The parameters in `also` get state if they have none.
        """
        with self._stepper.lock, interrupts.deferred():
            groups = self._groups()
            choose_resident_params(groups, self.state, self._placement)
            wanted = set(also)
            members = [[p for p in x.params if p in wanted or x.has_state(p, self.state)] for x in groups]
            misfits: PendingConversions = {}
            for group, params in zip(groups, members, strict=True):
                misfits |= group.misfits(((param, None) for param in params), self.state, self._placement)
            if any(found and found.tensors for found, _ in misfits.values()):
                self._stepper.state_will_move()
            allocate_and_convert(misfits, self.state, self._placement)
            for group, params in zip(groups, members, strict=True):
                group.record_width(params, self.state)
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
        chosen = {name: hyperparams.MACHINE_PARSERS[name](name, value) for name, value in given}
        with self._stepper.lock, interrupts.deferred():
            before = self._placement.offload, self._placement.folder, self._placement.budget
            self._placement.choose(*chosen.values())
            try:
                self._sync_state_with_options()
            except BaseException:  # whatever has moved by now returns at the next step
                self._placement.offload, self._placement.folder, self._placement.budget = before
                raise
            self.defaults.update(chosen)

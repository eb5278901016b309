"""The base of every optimizer: how it is built, copied and stepped."""

import copy
import inspect
import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._compat import grad_scaler, step_hooks
from leanstep._compat.torch_private import NoGrad, ParamsT, Partition, enclosing_partition, scaler_overflow
from leanstep.engine import backward, guards, hyperparams, interrupts
from leanstep.engine.group_list import Groups
from leanstep.engine.hyperparams import HyperparamSpec, Options
from leanstep.engine.saving import Saving
from leanstep.engine.state_access import StateAccess
from leanstep.engine.step import Stepper
from leanstep.rule import parsers
from leanstep.rule.define import Rule
from leanstep.state import extras, watch
from leanstep.state.placement import Placement

_PLACE = "offload", "offload_dir", "resident_bytes"


class Optimizer(Saving, StateAccess):
    """The base of every optimizer here, and of your own: `class Mine(leanstep.Optimizer, rule=my_rule)`.

    Such a class takes the parameters and `lr`, and by keyword the rule's other hyperparameters, `maximize`
    and the common options that `AdamW` lists. `leanstep.rule.rule` has an example.
    """

    profile_hook_step = staticmethod(step_hooks.wrap_step)  # type: ignore[assignment]

    def __init_subclass__(
        cls,
        rule: Rule | None = None,
        hints: Mapping[str, Any] = {},
        omit: Collection[str] = (),
        fixed: Mapping[str, Any] = {},
        aliases: Mapping[str, Any] = {},
        if_on: Collection[str] = (),
        **others: Any,
    ) -> None:
        """Only `rule` is public. `hints` parses further options. Those in `omit` keep their defaults."""
        super().__init_subclass__(**others)
        if rule is not None and not isinstance(rule, Rule):
            raise TypeError(f"{rule!r:.60} is no rule. Put @leanstep.rule.rule(...) above the function.")
        if rule:
            rule = hyperparams.with_common_options(rule)
            known = {name: x for name, x in hyperparams.parsers_of(rule).items() if name not in omit}
            cls._spec = HyperparamSpec(rule, {**known, **hints}, fixed, aliases, if_on=if_on)

    def __init__(self, params: ParamsT, lr: Any = ..., **options: Any) -> None:
        if not hasattr(self, "_spec"):
            raise TypeError(f"{type(self).__name__} has no rule. Write class Mine(Optimizer, rule=my_rule).")
        self._follow_edits()
        defaults = self._spec.defaults(type(self).__name__, options if lr is ... else {"lr": lr, **options})
        self._stepper = Stepper(enclosing_partition())
        self._placement = Placement()
        self._placement.choose(*(defaults[name] for name in _PLACE))
        super().__init__(params, defaults)

    def _param_states(self) -> list[tuple[Tensor, dict[str, Any]]]:
        """The state without what a wrapper keeps at its top."""
        return [(key, x) for key, x in self.state.items() if isinstance(key, Tensor) and isinstance(x, dict)]

    def __getstate__(self) -> dict[str, Any]:
        with self._stepper.lock:
            if any(watch.is_edited(state, self._spec.rule.slots) for _, state in self._param_states()):
                self._sync_state_with_options()  # a copy could not tell
            self._placement.wait()
            pickled = {**super().__getstate__(), "_skipped": self._stepper.skipped()}
            if self._stepper.packer.whole:
                pickled["_whole_gradients"] = list(self._stepper.packer.whole)
            if self._stepper.runs_elsewhere():  # pickle reads the tensors later
                pickled["state"] = defaultdict(dict, extras.copied(dict(self.state)))
                pickled["param_groups"] = [dict(group) for group in self.param_groups]
            return pickled

    def __deepcopy__(self, memo: dict[int, Any]) -> "Optimizer":
        """No step comes between the copies of the weights and of the state."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        with self._stepper.lock:
            twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        skipped = state.pop("_skipped", 0)
        whole_gradients = state.pop("_whole_gradients", ())
        if "_stepper" in state:  # as earlier releases pickled it
            skipped = sum(map(int, state.pop("_stepper").skipped.values()))
        super().__setstate__(state)
        if "defaults" in state:  # a copy, which takes memory of its own at its next step
            self.defaults.setdefault("grad_bits", None)
            self._stepper = Stepper(skipped_before=skipped)
            self._stepper.packer.whole = set(whole_gradients)
            self._placement = Placement(*(self.defaults[name] for name in _PLACE))
            for param, own in self._param_states():
                watch.trust(own, self._spec.rule.slots, param)
        # torch adds this default, and a constructor that is given `defaults` would refuse it.
        if "differentiable" not in self._spec.parsers:
            self.defaults.pop("differentiable", None)
        self._stepper.packer.watch(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, at any time. Its options are checked first."""
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict, not a {type(param_group).__name__}.")
        group = self._spec.new_group(param_group, self.defaults, self.param_groups)
        self._check_decay(param_group)
        with self._stepper.lock, interrupts.deferred():
            super().add_param_group(group)
            try:
                self._stepper.packer.watch(self)
            except ValueError:
                self.param_groups.pop()
                raise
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

    @torch.compiler.disable  # the step is fused already, and a compiler cannot see through raw addresses
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have gradients, and return the closure's result."""
        overflow = scaler_overflow(self) if self._stepper.expects_overflow else None
        self._stepper.expects_overflow = False
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with self._stepper.lock, NoGrad():
            self._stepper.thread = threading.current_thread()
            self._stepper.packer.watch(self)
            if handle := self._steps_in_backward():
                handle._end_round(self._params())
            else:
                groups = self._groups()
                rest = self._stepper.singles.remaining(groups)
                bucket = None if rest is None else (0, rest)
                if overflow is None:
                    self._update(groups, bucket)
                else:
                    groups.check_max_norm()
                    self._stepper.step(groups, self.state, self._placement, bucket, overflow)
        return loss

    @torch.compiler.disable
    @torch.no_grad()
    def step_parameter(self, p: Tensor, group: Any = None, index: int | None = None) -> None:
        """Update one parameter now, as from a trainer's own gradient hook. Its gradient is left as it is.

        A later `step()` does not use that gradient again, unless it has changed. `group` and `index` are
        harmless hints: the parameter's present group gives the options.
        """
        with self._stepper.lock:
            if self._steps_in_backward():
                raise guards.refusal("already steps each parameter. Remove step_parameter()")
            groups = self._groups()
            own = self._stepper.singles.group_of(groups, p)
            if problem := backward.why_not_alone(own.config):
                raise RuntimeError(f"step_parameter() {problem}, or call step().")
            if p.grad is not None:
                self._update(groups, (id(p), Groups([own._replace(params=[p])])))
                self._stepper.singles.note(p, p.grad)

    def _update(self, groups: Groups, bucket: tuple[int, Groups] | None = None) -> None:
        if not bucket:
            groups.check_max_norm()
        self._stepper.step(groups, self.state, self._placement, bucket)

    def step_in_backward(
        self, bucket_bytes: int = backward.BUCKET_BYTES, *, max_tensor_norm: float | None = None
    ) -> backward.BackwardHandle:
        """From now on, step the parameters during backward, and free their gradients.

        Gradients wait until they fill `bucket_bytes`, so that launches stay few. Keep the loop's `step()`:
        it updates nothing twice. The handle has `remove()`, and `accumulate()` for gradient accumulation.
        With `max_tensor_norm`, each gradient is first clipped by its own norm.
        """
        backward.check(self._params(), {group.config for group in self._groups()})
        size = parsers.count("bucket_bytes", bucket_bytes)
        limit = parsers.optional(parsers.positive)("max_tensor_norm", max_tensor_norm)
        self._stepper.packer.watch(self)
        self._stepper.backward = backward.BackwardHandle(self._params(), size, limit, self._bucket_update)
        return self._stepper.backward

    def _steps_in_backward(self) -> backward.BackwardHandle | None:
        handle = self._stepper.backward
        return handle if handle and handle.active else None

    def _bucket_update(self) -> backward.Update:
        """Read the groups, once for all the buckets of a backward pass."""
        groups = self._groups()
        configs = {group.config for group in groups}
        owners = {param: k for k, group in enumerate(groups) for param in group.params}

        @torch.no_grad()
        def update(params: Sequence[Tensor], number: int) -> None:
            backward.check(params, configs)
            members = defaultdict(list)
            for param in filter(owners.__contains__, params):
                members[owners[param]].append(param)
            parts = Groups(groups[k]._replace(params=own) for k, own in members.items())
            with self._stepper.lock:
                self._update(groups, (number, parts))

        return update

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler asks this first in its step(), which is our only sign of it."""
        if self._steps_in_backward():
            raise guards.scaler_refusal()
        cls = type(self)
        is_own_step = (
            inspect.unwrap(cls.step) is inspect.unwrap(Optimizer.step) and cls._update is Optimizer._update
        )
        can_drop = is_own_step and self._stepper.can_drop_step(self._placement)
        self._stepper.expects_overflow = can_drop and grad_scaler.take_over(self)
        return self._stepper.expects_overflow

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

    def set_partition_group(self, group: Any) -> None:
        """Say that each rank of this process group steps other parameters, so `max_grad_norm` must span them.

        An optimizer that torch's ZeroRedundancyOptimizer builds finds that group by itself.
        """
        self._stepper.partition = Partition(group, self._params()[0])

    def skipped(self) -> int:
        """How many element updates were left out so far as not finite. Reading it waits for the device."""
        with self._stepper.lock:
            return self._stepper.skipped()

"""The base of every optimizer."""

import copy
import dataclasses
import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from leanstep._compat.torch_private import NoGrad, ParamsT, Partition, StateDict, enclosing_partition
from leanstep.checkpoint import export, load
from leanstep.checkpoint.bnb_formats import BnbFormat
from leanstep.checkpoint.dialect import Dialect
from leanstep.checkpoint.form import read_form
from leanstep.codecs import residual
from leanstep.engine import backward, capture, checkpoints, guards, hyperparams, interrupts, moments
from leanstep.engine.group_list import Groups
from leanstep.engine.groups import (
    Group,
    PendingConversions,
    allocate_and_convert,
    choose_resident_params,
    find_outdated_state,
)
from leanstep.engine.hyperparams import HyperparamSpec, Options
from leanstep.engine.step import Stepper
from leanstep.rule import parsers
from leanstep.rule.define import Rule
from leanstep.state import extras, master_weights, sharding, tensors, watch
from leanstep.state.placement import Placement

_PLACE = "offload", "offload_dir", "resident_bytes"

_EDITED = (
    "A constant that the rule {} reads has changed, so it gets new kernels. If it changes often, make it a "
    "hyperparameter."
)


class Memory(TypedDict):
    """What `memory()` returns."""

    total: int
    places: dict[str, int]
    backend: str | None


class Optimizer(torch.optim.Optimizer):
    """The base of every optimizer here, and of your own: `class Mine(leanstep.Optimizer, rule=my_rule)`.

    Such a class takes the parameters and `lr`, and by keyword the rule's other hyperparameters, `maximize`
    and the common options that `AdamW` lists. `leanstep.rule.rule` has an example.
    """

    _spec: HyperparamSpec
    _bnb_format: BnbFormat | None = None
    """How bitsandbytes saves this algorithm, if it has it."""
    _keeps_saved_width = False
    _dialect = Dialect()
    _exports_weights = False
    """The state that it exports is computed from the weights."""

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

    def _follow_edits(self) -> bool:
        """Trace a user's rule again, and say whether its arithmetic has changed."""
        if (rule := self._spec.rule.up_to_date()) is self._spec.rule:
            return False
        type(self)._spec = dataclasses.replace(self._spec, rule=rule)
        return True

    def _param_states(self) -> list[tuple[Tensor, dict[str, Any]]]:
        """The state without what a wrapper keeps at its top."""
        return [(key, x) for key, x in self.state.items() if isinstance(key, Tensor) and isinstance(x, dict)]

    def __getstate__(self) -> dict[str, Any]:
        with self._stepper.lock:
            if any(watch.is_edited(state, self._spec.rule.slots) for _, state in self._param_states()):
                self._sync_state_with_options()  # a copy could not tell
            self._placement.wait()
            pickled = {**super().__getstate__(), "_skipped": self._stepper.skipped()}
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
        if "_stepper" in state:  # as earlier releases pickled it
            skipped = sum(map(int, state.pop("_stepper").skipped.values()))
        super().__setstate__(state)
        if "defaults" in state:  # a copy, which takes memory of its own at its next step
            self.defaults.setdefault("grad_bits", None)
            self._stepper = Stepper(skipped_before=skipped)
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

    @torch.compiler.disable  # the step is fused already, and a compiler cannot see through raw addresses
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have gradients, and return the closure's result."""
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
                self._update(groups, None if rest is None else (0, rest))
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
            hyperparams.max_norm(self.param_groups)
        self._stepper.step(groups, self.state, self._placement, bucket)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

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
        return False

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

    @staticmethod
    def _to_torch(state: dict[str, Any]) -> dict[str, Any]:
        """One parameter's decoded state, in torch's terms."""
        return state

    def state_dict(self) -> StateDict:
        """The state, in the form that `checkpoint_form` asks for.

        Packed, it is the live tensors, as in torch; a thread other than the one that steps gets copies.
        Decoded, it is copies with their parameters' shapes.
        """
        with self._stepper.lock, interrupts.deferred():
            kind = checkpoints.form_for(self.defaults["checkpoint_form"], self._params())
            self._sync_state_with_options()
            with self.register_state_dict_post_hook(lambda _, x: self._finish_saving(x, kind), prepend=True):
                return super().state_dict()

    def _finish_saving(self, packed: StateDict, kind: str) -> None:
        checkpoints.finish_saving(packed, self._groups(), self.state, kind)
        if self._stepper.runs_elsewhere():
            packed.update(extras.copied(packed))

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of a checkpoint, ours or another library's. If it is refused, nothing changes."""
        states: dict[Any, Any] = {}

        def read(_: Any, saved: StateDict) -> StateDict:
            with tensors.outside_inference_mode():
                return {"state": {}, "param_groups": self._read(saved, states)}

        if not isinstance(state_dict, Mapping):
            load.check_outline(state_dict, self.param_groups)
        # torch would cast the state to the weights' dtype, so it gets only the groups. As the last hook
        # before and the first hook after, ours leave the user's hooks their usual view.
        with (
            self._stepper.lock,
            interrupts.deferred(),
            self.register_load_state_dict_pre_hook(read),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(dict(state_dict))

    def _read_groups(self, saved: StateDict) -> tuple[list[dict[str, Any]], list[Group]]:
        """The groups that loading gives, and their parts."""
        from_bitsandbytes = load.is_from_bitsandbytes(saved)
        bnb_format = self._bnb_format
        groups: list[dict[str, Any]] = []
        parts: list[Group] = []
        for number, (theirs, ours) in enumerate(zip(saved["param_groups"], self.param_groups, strict=True)):
            try:
                translated = bnb_format.read_group(theirs, ours, from_bitsandbytes) if bnb_format else theirs
                groups.append(
                    self._spec.loaded_group(self._dialect.read_group(translated), ours, self.defaults)
                )
                hyperparams.max_norm(groups)
                parts += self._split({**ours, **groups[-1], "params": ours["params"]}, number)
            except ValueError as error:
                raise ValueError(
                    f"In group {number} of the checkpoint, {error} Nothing was changed."
                ) from None
            read_form(theirs)
        return groups, parts

    def _read(self, saved: StateDict, states: dict[Any, Any]) -> list[dict[str, Any]]:
        """The groups that loading gives. The converted state goes into `states`, once all is checked."""
        load.check_outline(saved, self.param_groups)
        self._placement.wait()
        groups, parts = self._read_groups(saved)
        reader = load.Reader(self._bnb_format, self._keeps_saved_width, self._dialect)
        found, others = checkpoints.read_states(saved, parts, reader)
        outlines = {p: x.extras | x.arrays | x.tensors for p, (x, _) in found.items() if x}
        choose_resident_params(parts, outlines, self._placement)
        del outlines
        self._stepper.state_will_move()
        allocate_and_convert(found, states, self._placement, self._spec.rule.slots)
        states |= others
        return groups

    def export_state_dict(self, format: str) -> StateDict:
        """A checkpoint for another library, with its state on the CPU.

        "torch" holds decoded moments, for the class that this one replaces. "bitsandbytes" is for that
        library's class of the same algorithm, in its 8-bit code where ours has 8 bits or fewer.
        """
        for_torch = parsers.one_of("torch", "bitsandbytes")("format", format) == "torch"
        bnb_format = None if for_torch else self._bnb_format
        if not (for_torch or bnb_format):
            raise ValueError('bitsandbytes has no such optimizer. Export to "torch".')
        with self._stepper.lock:
            self._sync_state_with_options()
            packed = super().state_dict()
            parsed = ({**saved, **self._spec.parse(saved, self.defaults)} for saved in packed["param_groups"])
            groups = [checkpoints.exported_group(group, self._bnb_format, bnb_format) for group in parsed]
            states = checkpoints.own_dicts(packed)
            for key, found, param, schema in checkpoints.stepped(packed, self._groups(), self.state):
                states[key] = self._to_torch(export.foreign(found, param, schema, bnb_format))
        return checkpoints.in_dialect({**packed, "state": states, "param_groups": groups}, self._dialect)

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

    def skipped(self) -> int:
        """How many element updates were left out so far as not finite. Reading it waits for the device."""
        with self._stepper.lock:
            return self._stepper.skipped()

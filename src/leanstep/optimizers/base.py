"""The base of every optimizer: options, step(), checkpoints and reports."""

import copy
import difflib
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from leanstep import backends, placement
from leanstep.checkpoint import FORMAT, FORMAT_KEY, entry, load
from leanstep.optimizers import checks, options
from leanstep.optimizers.config import Config
from leanstep.optimizers.stepper import Group, Stepper
from leanstep.rules import Rule


class CommonOptions(TypedDict, total=False):
    """The keyword options of every optimizer."""

    state_bits: int
    min_quantized_numel: int
    weight_rounding: str
    max_grad_norm: float | None
    backend: str


class Memory(TypedDict):
    """What `memory()` returns."""

    total: int
    places: dict[str, int]
    backend: str | None


_DEFAULTS: CommonOptions = {
    "state_bits": 8,
    "min_quantized_numel": 4096,
    "weight_rounding": "stochastic",
    "max_grad_norm": None,
    "backend": "auto",
}
_GROUP_PARSERS: dict[str, options.Parser] = {
    "lr": options.rate,
    "state_bits": options.one_of(32, 16, 8),
    "min_quantized_numel": options.count,
    "weight_rounding": options.one_of("stochastic", "nearest"),
    "max_grad_norm": options.optional(options.positive),
}
# These stay out of the groups, so that no checkpoint holds them.
_MACHINE_PARSERS: dict[str, options.Parser] = {"backend": options.one_of(*backends.NAMES)}


class FusedOptimizer(torch.optim.Optimizer):
    """A rule with defaults. A subclass sets `_rule` and `_parsers`, and defines `_arguments`."""

    _rule: ClassVar[Rule]
    _parsers: ClassVar[Mapping[str, options.Parser]]
    _fixed: ClassVar[Mapping[str, Any]] = {}
    """Group options that the class decides."""

    def _arguments(self, group: Mapping[str, Any]) -> tuple[tuple[float | Tensor, ...], tuple[bool, ...]]:
        """The rule's settings and options, from a group's parsed options."""
        raise NotImplementedError

    def __init__(self, params: ParamsT, defaults: Mapping[str, Any], common: Mapping[str, Any]) -> None:
        for name in common.keys() - _DEFAULTS.keys():
            close = difflib.get_close_matches(name, [*defaults, *_DEFAULTS], 1, 0.5)
            hint = f"Did you mean {close[0]!r}?" if close else "Remove it."
            raise TypeError(f"{type(self).__name__} has no option {name!r}. {hint}")
        given = {**_DEFAULTS, **defaults, **common}
        parsers = {**_GROUP_PARSERS, **_MACHINE_PARSERS, **self._parsers}
        parsed = {name: parsers[name](name, value) for name, value in given.items()}
        options.non_negative("lr", parsed["lr"])
        self._stepper = Stepper()
        super().__init__(params, {name: value for name, value in parsed.items() if name not in self._fixed})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_stepper": copy.copy(self._stepper)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        known = set(state.get("defaults", self.__dict__.get("defaults", ())))
        super().__setstate__(state)
        if "differentiable" not in known:  # torch adds it, and not every constructor takes it
            del self.defaults["differentiable"]

    def _parse(self, group: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: parse(name, group[name] if name in group else self._default(name))
            for parsers in (_GROUP_PARSERS, self._parsers)
            for name, parse in parsers.items()
        }

    def _default(self, name: str) -> Any:
        return self._fixed[name] if name in self._fixed else self.defaults[name]

    def _group(self, group: Mapping[str, Any], number: int) -> Group:
        parsed = self._parse(group)
        settings, flags = self._arguments(parsed)
        storage = parsed["state_bits"], parsed["min_quantized_numel"], parsed["weight_rounding"]
        slots = self._rule.slots(settings, flags)
        config = Config(self._rule, flags, len(settings), slots, *storage, self.defaults["backend"])
        return Group(group, number, config, settings)

    def _groups(self) -> list[Group]:
        return [self._group(group, number) for number, group in enumerate(self.param_groups)]

    def _max_norm(self, groups: list[dict[str, Any]]) -> float | None:
        parse = _GROUP_PARSERS["max_grad_norm"]
        norms = {
            parse("max_grad_norm", g.get("max_grad_norm", self.defaults["max_grad_norm"])) for g in groups
        }
        if len(norms) > 1:
            raise ValueError(
                f"max_grad_norm limits the norm over all groups, but they have different values: {norms}. "
                "Pass it to the constructor, or set it alike in every group."
            )
        return norms.pop() if norms else None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, at any time. Its options are checked first."""
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict, not a {type(param_group).__name__}.")
        inherited = {"max_grad_norm": self.param_groups[0].get("max_grad_norm")} if self.param_groups else {}
        parsed = self._parse({**inherited, **param_group})
        options.non_negative("lr", parsed["lr"])
        self._max_norm([*self.param_groups, parsed])
        machine = {
            name: parse(name, param_group[name])
            for name, parse in _MACHINE_PARSERS.items()
            if name in param_group
        }
        for name, value in {**machine, **{name: parsed[name] for name in self._fixed}}.items():
            if value != self._default(name):
                raise ValueError(
                    f"{name} is {self._default(name)!r} for the whole of this {type(self).__name__}, and cannot "
                    f"be {value!r} in one group. Remove it from the group."
                )
        param_group.update(parsed, **{FORMAT_KEY: FORMAT})
        super().add_param_group(param_group)
        for name in _MACHINE_PARSERS:
            del param_group[name]

    @torch.compiler.disable  # the step is fused already, and a compiler cannot see through raw addresses
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have gradients, and return the closure's result."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._stepper.step(self._groups(), self.state, self._max_norm(self.param_groups))
        return loss

    def state_dict(self) -> StateDict:
        """The state as it is stored, in plain tensors. Like torch's, it refers to the live tensors."""
        for group in self._groups():  # an option may have changed since the state was last used
            stepped = [param for param in group.source["params"] if self.state.get(param)]
            group.refit(group.misfits(stepped, self.state), self.state)
        return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of a checkpoint of ours or of torch's. If any of it is unusable, nothing changes."""
        states: dict[Tensor, Any] = {}

        def read(_: Any, saved: StateDict) -> StateDict:
            return {"state": {}, "param_groups": self._read(saved, states)}

        if not isinstance(state_dict, Mapping):
            load.check_outline(state_dict, self.param_groups)
        # torch would cast the state to the weights' dtype, so it gets only the groups. As the last hook
        # before and the first hook after, ours leave the user's hooks their usual view.
        with (
            self.register_load_state_dict_pre_hook(read),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(dict(state_dict))

    def _read(self, saved: StateDict, states: dict[Tensor, Any]) -> list[dict[str, Any]]:
        """The groups that loading gives. The converted state goes into `states`."""
        load.check_outline(saved, self.param_groups)
        groups = []
        for number, (theirs, ours) in enumerate(zip(saved["param_groups"], self.param_groups, strict=True)):
            merged = {**self._parse(ours), **theirs, **self._fixed, FORMAT_KEY: FORMAT}
            merged = {name: value for name, value in merged.items() if name not in _MACHINE_PARSERS}
            try:
                merged.update(self._parse(merged))
            except ValueError as error:
                raise ValueError(
                    f"In group {number} of the checkpoint, {error} Nothing was changed."
                ) from None
            config = self._group(merged, number).config
            for position, (key, param) in enumerate(zip(theirs["params"], ours["params"], strict=True)):
                if (state := saved["state"].get(key, {})) != {}:
                    label, layout = checks.label(ours, number, position), config.layout(param)
                    states[param] = load.read_state(
                        state, param, label, config.slots, layout, FORMAT_KEY in theirs
                    )
            groups.append(merged)
        self._max_norm(groups)
        return groups

    def export_state_dict(self, format: str) -> StateDict:
        """A checkpoint for another library: "torch" gives one for the torch.optim class of the same name.

        It holds decoded copies of the moments, 8 bytes per parameter for Adam, on the CPU.
        """
        options.one_of("torch")("format", format)
        exported = self.state_dict()
        states = {}
        for group, packed in zip(self._groups(), exported["param_groups"], strict=True):
            for key, param in zip(packed["params"], group.source["params"], strict=True):
                if self.state.get(param):
                    found = group.inspect(param, self.state[param])
                    moments = {name: value.cpu() for name, value in entry.decode(found, param).items()}
                    states[key] = {"step": found.step.float().cpu(), **moments, **found.extras}
            packed.update(self._parse(packed))
            for name in (*_DEFAULTS, FORMAT_KEY):
                packed.pop(name, None)
        return {**exported, "state": states}

    def moments(self, param: Tensor) -> dict[str, Tensor]:
        """Decoded float32 copies of the state of `param`, by torch's names. Zeros before its first step."""
        for group in self._groups():
            if any(listed is param for listed in group.source["params"]):
                state = self.state.get(param) or placement.allocate(group.config.layout(param), param)
                return entry.decode(group.inspect(param, state), param)
        raise ValueError("This tensor is not among the optimizer's parameters. Pass the parameter itself.")

    def memory(self) -> Memory:
        """Bytes of state, in `total` and by device in `places`, and the `backend` of the latest step.

        State is allocated at a parameter's first step. Several back ends are joined by "+".
        """
        places: Counter[str] = Counter()
        for state in self.state.values():
            for value in state.values():
                if isinstance(value, Tensor):
                    places[str(value.device)] += value.nbytes
        backend = "+".join(sorted(self._stepper.backends())) or None
        return {"total": places.total(), "places": dict(places), "backend": backend}

    def skipped(self) -> int:
        """How many element updates were left out so far as not finite. Reading it waits for the device."""
        return sum(map(int, self._stepper.skipped.values()))

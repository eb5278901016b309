"""The base of every optimizer: step(), checkpoints and reports."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from leanstep import sharding
from leanstep.checkpoint import FORM_KEY, bitsandbytes, entry, export, load, sharded
from leanstep.optimizers import options, settings
from leanstep.optimizers.config import Config
from leanstep.optimizers.group import Group, Misfits, apportion, install
from leanstep.optimizers.settings import Options, Settings
from leanstep.optimizers.stepper import Stepper
from leanstep.placement import Placement
from leanstep.rules import Rule
from leanstep.schema import Array, Schema, is_accumulator

_STORAGE = "state_bits", "min_quantized_numel", "weight_rounding", "block_wise", "percentile_clipping"
_PLACE = "offload", "offload_dir", "resident_bytes"


class Memory(TypedDict):
    """What `memory()` returns."""

    total: int
    places: dict[str, int]
    backend: str | None


class FusedOptimizer(torch.optim.Optimizer):
    """A rule with defaults. A subclass sets `_rule` and `_settings`, and defines `_arguments`."""

    _rule: ClassVar[Rule]
    _settings: ClassVar[Settings]
    _arrays: ClassVar[tuple[Array, ...]] = ()
    """Further state that the class keeps for each parameter."""
    _keeps_saved_width: ClassVar[bool] = False
    """Whether state from bitsandbytes stays as wide as it was saved."""

    def _arguments(self, group: Options) -> tuple[tuple[float | Tensor, ...], Any]:
        """The rule's settings and options, from a group's parsed options."""
        raise NotImplementedError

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
        super().add_param_group(group)
        # As in torch, the caller's own dict becomes the live group.
        param_group.clear()
        param_group.update({name: x for name, x in group.items() if name not in settings.MACHINE_PARSERS})
        self.param_groups[-1] = param_group

    def _group(self, source: Options, number: int, params: Sequence[Tensor], override: Options) -> Group:
        parsed = self._settings.parse({**source, **override}, self.defaults)
        values, flags = self._arguments(parsed)
        chosen = {name: parsed[name] for name in _STORAGE if name in parsed}
        pinned = "state_bits" in override or "min_quantized_numel" in override
        rule = self._rule, flags, len(values), self._rule.slots(values, flags)
        config = Config(*rule, **chosen, backend=self.defaults["backend"], arrays=self._arrays, pinned=pinned)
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
            self._update()
        return loss

    def _update(self) -> None:
        self._stepper.step(self._groups(), self.state, self._placement, settings.max_norm(self.param_groups))

    def _settle(self) -> None:
        """Bring all state into the form and place that the options ask for now, and let it come to rest."""
        groups = self._groups()
        apportion(groups, self.state, self._placement)
        for group in groups:
            stepped = [(param, None) for param in group.params if self.state.get(param)]
            group.refit(group.misfits(stepped, self.state, self._placement), self.state, self._placement)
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

    def _stepped(self, packed: StateDict) -> Iterator[tuple[Any, entry.Entry, Tensor, Schema]]:
        """The key in `packed`, the state, the parameter and the schema of each parameter that has state."""
        pairs = zip(self.param_groups, packed["param_groups"], strict=True)
        keys = {
            p: key for live, saved in pairs for p, key in zip(live["params"], saved["params"], strict=True)
        }
        for group in self._groups():
            for param in filter(self.state.get, group.params):
                state = self.state[param]
                yield keys[param], group.inspect(param, state), param, group.config.schema(param, state)

    def _decodes(self) -> bool:
        form = self.defaults["checkpoint_form"]
        params = [param for group in self.param_groups for param in group["params"]]
        split = any(sharding.is_sharded(param) or sharding.is_flat_shard(param) for param in params)
        if split and form == "packed":
            raise ValueError(
                "A distributed checkpoint would keep one rank's packed state and drop the others'. Use "
                'checkpoint_form="auto" with sharded parameters.'
            )
        return split or form == "decoded"

    def state_dict(self) -> StateDict:
        """The state, in the form that `checkpoint_form` asks for.

        Packed, it is the live tensors, as in torch. Decoded, it is copies with their parameters' shapes.
        """
        decodes = self._decodes()

        def finish(_: Any, packed: StateDict) -> None:
            for group in packed["param_groups"]:
                group[FORM_KEY] = "decoded" if decodes else "packed"
            if decodes:
                packed["state"] = {
                    key: export.decoded(x, p, schema) for key, x, p, schema in self._stepped(packed)
                }

        self._settle()
        with self.register_state_dict_post_hook(finish, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of a checkpoint, ours or another library's. If it is refused, nothing changes."""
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
        self._placement.wait()
        from_bitsandbytes = any(map(bitsandbytes.recognizes, saved["state"].values()))
        groups: list[dict[str, Any]] = []
        parts: list[Group] = []
        found: Misfits = {}
        for number, (theirs, ours) in enumerate(zip(saved["param_groups"], self.param_groups, strict=True)):
            translated = bitsandbytes.read_group(theirs) if from_bitsandbytes else theirs
            try:
                groups.append(self._settings.loaded_group(translated, ours, self.defaults))
                settings.max_norm(groups)
            except ValueError as error:
                raise ValueError(
                    f"In group {number} of the checkpoint, {error} Nothing was changed."
                ) from None
            parts += (own := self._split({**ours, **groups[-1], "params": ours["params"]}, number))
            part_of, form = {param: part for part in own for param in part.params}, load.saved_form(theirs)
            for position, (key, param) in enumerate(zip(theirs["params"], ours["params"], strict=True)):
                if (state := saved["state"].get(key, {})) != {}:
                    part, keep = part_of[param], self._keeps_saved_width
                    schema_of = partial(part.config.schema, param)
                    found[param] = load.read_state(state, param, part.label(position), form, schema_of, keep)
        outlines = {param: read.extras | read.arrays for param, (read, _) in found.items() if read}
        apportion(parts, outlines, self._placement)
        install(found, states, self._placement)
        return groups

    def export_state_dict(self, format: str) -> StateDict:
        """A checkpoint for another library, with its state on the CPU.

        "torch" holds decoded moments, for the class that this one replaces. "bitsandbytes" is for the Adam
        and AdamW of that library, in its 8-bit code where ours has 8 bits.
        """
        library = str(options.one_of("torch", "bitsandbytes")("format", format))
        self._settle()
        packed, groups = super().state_dict(), []
        for saved in packed["param_groups"]:
            group = {**saved, **self._settings.parse(saved, self.defaults)}
            group = {name: x for name, x in group.items() if name not in (*settings.COMMON, *settings.TAGS)}
            groups.append(group if library == "torch" else bitsandbytes.write_group(group))
        states = {
            key: export.foreign(found, param, schema, library)
            for key, found, param, schema in self._stepped(packed)
        }
        return {**packed, "state": states, "param_groups": groups}

    def moments(self, param: Tensor) -> dict[str, Tensor]:
        """Decoded float32 copies of the state of `param`, by torch's names. Zeros before its first step."""
        for group in self._groups():
            if any(listed is param for listed in group.params):
                self._placement.wait()
                schema = group.config.schema(param, self.state.get(param, {}))
                state = self.state.get(param) or next(Placement().allocate([(schema, param)]))
                decoded = entry.decode(group.inspect(param, state), param, param.device)
                names = [name for name in decoded if name in schema.layout.names or is_accumulator(name)]
                return sharded.join({name: decoded[name] for name in names}, param, schema)
        raise ValueError("This tensor is not among the optimizer's parameters. Pass the parameter itself.")

    def memory(self) -> Memory:
        """Bytes of state, in `total` and by place in `places`, and the `backend` of the latest step.

        A place is a device, "host" or "disk". State is allocated at a parameter's first step.
        Several back ends are joined by "+".
        """
        values = (value for state in self.state.values() for value in state.values())
        places = self._placement.count_bytes(value for value in values if isinstance(value, Tensor))
        backend = "+".join(sorted(self._stepper.backends())) or None
        return {"total": places.total(), "places": dict(places), "backend": backend}

    def skipped(self) -> int:
        """How many element updates were left out so far as not finite. Reading it waits for the device."""
        return sum(map(int, self._stepper.skipped.values()))

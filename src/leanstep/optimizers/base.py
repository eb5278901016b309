"""The base of every optimizer. It adds checkpoints and reports to the core."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from leanstep import sharding
from leanstep.checkpoint import CODE_KEY, FORM_KEY, bitsandbytes, entry, export, load, sharded
from leanstep.checkpoint.dialects import Dialect
from leanstep.codes import residual
from leanstep.optimizers import options, settings, weights
from leanstep.optimizers.core import Core
from leanstep.optimizers.group import Group, Misfits, apportion, install
from leanstep.optimizers.settings import Options
from leanstep.placement import Placement
from leanstep.schema import Schema, is_accumulator

_ONLY_OURS = {*settings.COMMON, *settings.TAGS, CODE_KEY}


class Memory(TypedDict):
    """What `memory()` returns."""

    total: int
    places: dict[str, int]
    backend: str | None


class FusedOptimizer(Core):
    """A rule with defaults. A subclass sets `_rule` and `_settings`, and defines `_arguments`."""

    _dialect: Dialect | None = None
    """How bitsandbytes saves this algorithm, if it has it."""
    _keeps_saved_width = False

    @staticmethod
    def _from_torch(state: Mapping[str, Any], group: Options) -> Mapping[str, Any]:
        """One parameter's state as torch saved it, in our terms."""
        return state

    @staticmethod
    def _to_torch(state: dict[str, Any]) -> dict[str, Any]:
        """The reverse, for decoded state."""
        return state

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
        split = any(sharding.is_sharded(param) or sharding.is_flat_shard(param) for param in self._params())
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
                group.update(settings.tags(group, self._settings.parse(group, self.defaults)["state_bits"]))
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
        dialect = self._dialect
        groups: list[dict[str, Any]] = []
        parts: list[Group] = []
        found: Misfits = {}
        for number, (theirs, ours) in enumerate(zip(saved["param_groups"], self.param_groups, strict=True)):
            try:
                translated = dialect.read_group(theirs, ours, from_bitsandbytes) if dialect else theirs
                groups.append(self._settings.loaded_group(translated, ours, self.defaults))
                settings.max_norm(groups)
                parts += (own := self._split({**ours, **groups[-1], "params": ours["params"]}, number))
            except ValueError as error:
                raise ValueError(
                    f"In group {number} of the checkpoint, {error} Nothing was changed."
                ) from None
            reader = load.Reader(
                partial(self._from_torch, group=groups[-1]), dialect, self._keeps_saved_width
            )
            part_of, form = {param: part for part in own for param in part.params}, load.saved_form(theirs)
            for position, (key, param) in enumerate(zip(theirs["params"], ours["params"], strict=True)):
                if (state := saved["state"].get(key, {})) != {}:
                    part = part_of[param]
                    schema_of = partial(part.config.schema, param)
                    found[param] = load.read_state(
                        state, param, part.label(position), form, schema_of, reader
                    )
        outlines = {param: read.extras | read.arrays for param, (read, _) in found.items() if read}
        apportion(parts, outlines, self._placement)
        self._stepper.state_will_move()
        install(found, states, self._placement)
        return groups

    def export_state_dict(self, format: str) -> StateDict:
        """A checkpoint for another library, with its state on the CPU.

        "torch" holds decoded moments, for the class that this one replaces. "bitsandbytes" is for that
        library's class of the same algorithm, in its 8-bit code where ours has 8 bits or fewer.
        """
        for_torch = options.one_of("torch", "bitsandbytes")("format", format) == "torch"
        dialect = None if for_torch else self._dialect
        if not (for_torch or dialect):
            raise ValueError('bitsandbytes has no such optimizer. Export to "torch".')
        self._settle()
        packed, groups = super().state_dict(), []
        for saved in packed["param_groups"]:
            group = {**saved, **self._settings.parse(saved, self.defaults)}
            group = {name: x for name, x in group.items() if name not in _ONLY_OURS}
            group = self._dialect.unpack(group) if self._dialect else group
            groups.append(dialect.write_group(group) if dialect else group)
        states = {
            key: self._to_torch(export.foreign(found, param, schema, dialect))
            for key, found, param, schema in self._stepped(packed)
        }
        return {**packed, "state": states, "param_groups": groups}

    def _group_of(self, param: Tensor) -> Group:
        for group in self._groups():
            if any(listed is param for listed in group.params):
                self._placement.wait()
                return group
        raise ValueError("This tensor is not among the optimizer's parameters. Pass the parameter itself.")

    def moments(self, param: Tensor) -> dict[str, Tensor]:
        """Decoded float32 copies of the state of `param`, by torch's names. Zeros before its first step."""
        group = self._group_of(param)
        schema = group.config.schema(param, self.state.get(param, {}))
        state = self.state.get(param) or next(Placement().allocate([(schema, param)]))
        decoded = entry.decode(group.inspect(param, state), param, param.device)
        decoded.pop(residual.KEY, None)
        names = [name for name in decoded if name in schema.layout.names or is_accumulator(name)]
        return self._to_torch(sharded.join({name: decoded[name] for name in names}, param, schema))

    @torch.no_grad()
    def full_weights(self, param: Tensor) -> Tensor:
        """A float32 copy of `param`, with what `weight_rounding="compensated"` has kept of it."""
        group, state = self._group_of(param), self.state.get(param)
        return weights.read(param, group.inspect(param, state).tensors.get(residual.KEY) if state else None)

    @torch.no_grad()
    def load_full_weights(self, param: Tensor, values: Tensor) -> None:
        """Set `param` to `values`. If it is compensated, that keeps 8 more bits of them than its dtype."""
        group = self._group_of(param)
        values, rest = weights.checked(param, values), None
        if group.config.compensates(param):
            apportion(self._groups(), self.state, self._placement)
            misfits = group.misfits([(param, None)], self.state, self._placement)
            group.refit(misfits, self.state, self._placement)
            rest = self.state[param][residual.KEY]
        weights.write(param, rest, values)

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

"""The part of every optimizer that saves, loads and exports."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from leanstep._compat.torch_private import StateDict
from leanstep.checkpoint import CODE_KEY, FORM_KEY, WRAPPER_KEYS, export, extras, load
from leanstep.checkpoint.bnb_formats import BnbFormat
from leanstep.engine import hyperparams, interrupts
from leanstep.engine.core import Core
from leanstep.engine.groups import Group, PendingConversions, allocate_and_convert, choose_resident_params
from leanstep.rule import parsers
from leanstep.state import sharding, stored
from leanstep.state.schema import Schema
from leanstep.state.tensors import outside_inference_mode

_ONLY_OURS = {*hyperparams.COMMON, *hyperparams.TAGS, CODE_KEY}


def _own_dicts(packed: StateDict) -> dict[Any, Any]:
    """The state, with new dicts for the parameters: a conversion rewrites the live ones."""
    unlisted = load.unlisted(packed)
    return {
        key: x if key in unlisted else dict(x) for key, x in packed["state"].items() if key in unlisted or x
    }


class Checkpoints(Core):
    _bnb_format: BnbFormat | None = None
    """How bitsandbytes saves this algorithm, if it has it."""
    _keeps_saved_width = False

    @staticmethod
    def _to_torch(state: dict[str, Any]) -> dict[str, Any]:
        """One parameter's decoded state, in torch's terms."""
        return state

    def _stepped(self, packed: StateDict) -> Iterator[tuple[Any, stored.StoredState, Tensor, Schema]]:
        """The key in `packed`, the state, the parameter and the schema of each parameter that has state."""
        pairs = zip(self.param_groups, packed["param_groups"], strict=True)
        keys = {
            p: key for live, saved in pairs for p, key in zip(live["params"], saved["params"], strict=True)
        }
        for group in self._groups():
            for param in (param for param in group.params if group.has_state(param, self.state)):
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

    def _finish_saving(self, packed: StateDict, decodes: bool) -> None:
        for group in packed["param_groups"]:
            group.update(hyperparams.tags(group, self._settings.parse(group, self.defaults)["state_bits"]))
            group[FORM_KEY] = "decoded" if decodes else "packed"
        for group in self._groups():
            saved = packed["param_groups"][group.number]
            used = {
                key for param in group.params for key in extras.TELLING & self.state.get(param, {}).keys()
            }
            if theirs := used - group.config.keys():
                saved[WRAPPER_KEYS] = sorted({*saved.get(WRAPPER_KEYS, ()), *theirs})
        packed["state"] = _own_dicts(packed)
        if decodes:
            packed["state"] |= {
                key: export.decoded(x, p, schema) for key, x, p, schema in self._stepped(packed)
            }
        if self._stepper.runs_elsewhere():
            packed.update(extras.copied(packed))

    def state_dict(self) -> StateDict:
        """The state, in the form that `checkpoint_form` asks for.

        Packed, it is the live tensors, as in torch; a thread other than the one that steps gets copies.
        Decoded, it is copies with their parameters' shapes.
        """
        with self._stepper.lock, interrupts.deferred():
            decodes = self._decodes()
            self._sync_state_with_options()
            with self.register_state_dict_post_hook(
                lambda _, x: self._finish_saving(x, decodes), prepend=True
            ):
                return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of a checkpoint, ours or another library's. If it is refused, nothing changes."""
        states: dict[Any, Any] = {}

        def read(_: Any, saved: StateDict) -> StateDict:
            with outside_inference_mode():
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
                groups.append(self._settings.loaded_group(translated, ours, self.defaults))
                hyperparams.max_norm(groups)
                parts += self._split({**ours, **groups[-1], "params": ours["params"]}, number)
            except ValueError as error:
                raise ValueError(
                    f"In group {number} of the checkpoint, {error} Nothing was changed."
                ) from None
            load.saved_form(theirs)
        return groups, parts

    def _read(self, saved: StateDict, states: dict[Any, Any]) -> list[dict[str, Any]]:
        """The groups that loading gives. The converted state goes into `states`, once all is checked."""
        load.check_outline(saved, self.param_groups)
        self._placement.wait()
        groups, parts = self._read_groups(saved)
        reader = load.Reader(self._bnb_format, self._keeps_saved_width)
        part_of = {param: part for part in parts for param in part.params}
        found: PendingConversions = {}
        wrappers_only = {}
        for theirs, ours in zip(saved["param_groups"], self.param_groups, strict=True):
            for position, (key, param) in enumerate(zip(theirs["params"], ours["params"], strict=True)):
                state = saved["state"].get(key, {})
                if isinstance(state, Mapping) and not state:
                    continue
                part = part_of[param]
                schema_of = partial(part.config.schema, param)
                if read := load.read_state(state, theirs, param, part.label(position), schema_of, reader):
                    found[param] = read
                else:
                    wrappers_only[param] = dict(state)

        found = {p: (stored.copy_extras(x, p), schema) for p, (x, schema) in found.items() if x}
        outlines = {p: x.extras | x.arrays | x.tensors for p, (x, _) in found.items() if x}
        choose_resident_params(parts, outlines, self._placement)
        del outlines
        self._stepper.state_will_move()
        allocate_and_convert(found, states, self._placement)
        states |= {param: extras.copied(state, param.device) for param, state in wrappers_only.items()}
        states |= extras.copied(load.unlisted(saved))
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
            groups = [self._exported_group(saved, bnb_format) for saved in packed["param_groups"]]
            states = _own_dicts(packed)
            for key, found, param, schema in self._stepped(packed):
                states[key] = self._to_torch(export.foreign(found, param, schema, bnb_format))
        return {**packed, "state": states, "param_groups": groups}

    def _exported_group(self, saved: Mapping[str, Any], bnb_format: BnbFormat | None) -> dict[str, Any]:
        group = {**saved, **self._settings.parse(saved, self.defaults)}
        group = {name: x for name, x in group.items() if name not in _ONLY_OURS}
        group = self._bnb_format.unpack(group) if self._bnb_format else group
        return bnb_format.write_group(group) if bnb_format else group

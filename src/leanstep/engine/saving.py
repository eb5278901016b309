"""An optimizer's methods that save, load and export checkpoints."""

from collections.abc import Mapping
from typing import Any

from leanstep._compat.torch_private import StateDict
from leanstep.checkpoint import export, load
from leanstep.checkpoint.bnb_formats import BnbFormat
from leanstep.checkpoint.dialect import Dialect
from leanstep.checkpoint.form import read_form
from leanstep.engine import checkpoints, hyperparams, interrupts
from leanstep.engine.core import Core
from leanstep.engine.groups import Group, allocate_and_convert, choose_resident_params
from leanstep.rule import parsers
from leanstep.state import extras, tensors


class Saving(Core):
    """The part of `Optimizer` that deals with checkpoints."""

    _bnb_format: BnbFormat | None = None
    """How bitsandbytes saves this algorithm, if it has it."""
    _keeps_saved_width = False
    _dialect = Dialect()
    _exports_weights = False
    """The state that it exports is computed from the weights."""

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

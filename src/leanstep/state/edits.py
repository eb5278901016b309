"""Follow what a program has done to quantized state, or refuse it. docs/editing.md lists the cases."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep.state import cast_codes, sharding, stored, tensors, values, watch
from leanstep.state.layout import scale_key, spans
from leanstep.state.schema import Schema, local_real_view
from leanstep.state.stored import StateError
from leanstep.state.watchlists import Slots


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _keeps_or_zeroes(new: Tensor, old: Tensor) -> bool:
    """Whether each element of `new` is that of `old`, or zero."""
    if (new.shape, new.dtype) != (old.shape, old.dtype):
        return False
    new = new.reshape(-1)
    old = old.reshape(-1)
    return all(((new[span] == old[span].to(new.device)) | (new[span] == 0)).all() for span in spans(new))


class _Edit:
    """One parameter's state as a program has left it, beside what is known of it from before."""

    def __init__(
        self, state: Mapping[str, Any], param: Tensor, schema: Schema, watches: dict[str, watch.Watch]
    ) -> None:
        self.state = state
        self.param = param
        self.schema = schema
        self.watches = watches
        replaced = {key: known.replaced_by(state.get(key)) for key, known in self.watches.items()}
        self.replaced = {key: tensor for key, tensor in replaced.items() if tensor is not None}
        try:
            self.before: stored.StoredState | None = self._parse({**state, **self.replaced})
        except StateError:  # the old tensors are lost, or the parameter has another shape
            self.before = None

    def _parse(self, state: Mapping[str, Any]) -> stored.StoredState:
        return stored.parse_state(state, self.param, self.schema)

    def _check_codes(self, name: str) -> None:
        """Beside the same scales, new codes must be the old ones or zero."""
        scales = self.watches.get(scale_key(name))
        if name not in self.watches or scales is None or scales.tensor is not self.state[scale_key(name)]:
            return
        new = stored.check_tensor(self.state, name)
        old = torch.zeros_like(new) if self.watches[name].is_lost() else self.replaced.get(name)
        if old is not None and not _keeps_or_zeroes(new, old):
            raise StateError(f"has codes for {name!r} that were moved or changed apart from their scales")

    def without_stale_scales(self) -> dict[str, Any]:
        """Floats that were assigned to a slot have no scales."""
        followed = dict(self.state)
        for slot in self.schema.slots:
            name = stored.source_of(slot, self.state)
            if not (scale_key(name) in self.state and isinstance(self.state.get(name), Tensor)):
                continue
            if not _is_float(self.state[name]):
                self._check_codes(name)
            elif cast_codes.come_from_codes(
                stored.take_floats(self.state, name, self.param), self.before, slot.name
            ):
                raise StateError(f"has floats for {name!r} that come from its codes, which are no moments")
            else:
                del followed[scale_key(name)]
        return followed

    def with_momenta_kept(self, followed: dict[str, Any]) -> dict[str, Any]:
        """A momentum's codes may be relative to a second moment, so that a new one changes their meaning."""
        found = self._parse(followed)
        for slot in found.layout:
            if slot.reference and found.tensors[slot.name].any():
                followed = self._with_momentum_kept(found, followed, slot.name, slot.reference)
        return followed

    def _with_momentum_kept(
        self, found: stored.StoredState, followed: dict[str, Any], first: str, second: str
    ) -> dict[str, Any]:
        if self.before and second in self.replaced:
            if torch.equal(self.replaced[second].cpu(), found.tensors[second].cpu()):
                return followed
            old = self.before._replace(tensors={**self.before.tensors, first: found.tensors[first]})
            others = {key: value for key, value in followed.items() if key != scale_key(first)}
            return {**others, first: stored.decode(old, self.param, self.param.device)[first]}
        if scale_key(second) in self.state.keys() - followed.keys() or self._is_apart(found, first, second):
            raise StateError(f"has a new {second!r} beside old codes of {first!r}, which were relative to it")
        return followed

    def _is_apart(self, found: stored.StoredState, first: str, second: str) -> bool:
        if not {first, second} <= self.watches.keys() or self.watches[first].was_written:
            return False  # where both were written, as by zeroing some rows, they still belong together
        if self.watches[second].tensor is self.state[second] and not self.watches[second].was_written:
            return False
        zeroed = (((x[second] == 0) & (x[first] != 0)).any() for _, x in found.read(self.param))
        return _is_float(self.state[second]) or any(zeroed)


def with_representable_zeros(state: Mapping[str, Any], param: Tensor, schema: Schema) -> Mapping[str, Any]:
    """A relative codec cannot hold m beside a v that is all zero. A negligible v acts alike."""
    for first, _, second, *_ in schema.layout:
        if second and _is_float(state.get(second)):
            found = stored.parse_state(state, param, schema)
            if not found.tensors[second].any() and found.tensors[first].any():
                momentum = local_real_view(stored.decode(found, param, param.device)[first])
                state = {**state, second: (momentum * 2.0**-20).square()}
    return state


def _unwrapped(state: Mapping[str, Any], param: Tensor, schema: Schema) -> Mapping[str, Any]:
    """`zeros_like(param)` is of the parameter's own subclass, such as DTensor."""
    keys = (stored.source_of(slot, state) for slot in schema.slots)
    wrapped = [key for key in keys if _is_float(state.get(key)) and tensors.is_wrapper(state[key])]
    if not (wrapped and tensors.is_wrapper(param)):
        return state
    return {**state, **{key: tensors.ordinary(sharding.local_grad(param, state[key])) for key in wrapped}}


def follow(state: Mapping[str, Any], param: Tensor, schema: Schema, slots: Slots) -> Mapping[str, Any]:
    """`state` itself if its tensors can stay as they are, or else one that says what the program meant."""
    state = _unwrapped(state, param, schema)
    has_stale_scales = any(_is_float(state.get(x.name)) and scale_key(x.name) in state for x in schema.slots)
    if not (has_stale_scales or watch.is_edited(state, slots)):
        return state
    edit = _Edit(state, param, schema, watch.watches(state, slots))
    followed = edit.with_momenta_kept(edit.without_stale_scales())
    if followed.keys() != state.keys():
        return with_representable_zeros(followed, param, schema)
    values.check(stored.parse_state(state, param, schema), param, schema)
    return state

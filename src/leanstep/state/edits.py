"""Follow what a program has done to quantized state, or refuse it. docs/editing.md lists the cases."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep.codecs import choice
from leanstep.state import cast_codes, sharding, stored, tensors, values, watch
from leanstep.state.layout import scale_key, spans
from leanstep.state.schema import Schema, local_real_view
from leanstep.state.stored import StateError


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

    def __init__(self, state: Mapping[str, Any], param: Tensor, schema: Schema) -> None:
        self.state = state
        self.param = param
        self.schema = schema
        self.record = watch.record_of(state, schema.layout.names)
        replaced = {key: known.replaced_by(state.get(key)) for key, known in self.record.items()}
        self.replaced = {key: tensor for key, tensor in replaced.items() if tensor is not None}
        try:
            self.before: stored.StoredState | None = self._parse({**state, **self.replaced})
        except StateError:  # the old tensors are lost, or the parameter has another shape
            self.before = None

    def _parse(self, state: Mapping[str, Any]) -> stored.StoredState:
        return stored.parse_state(state, self.param, self.schema, lenient=True)

    def _check_codes(self, name: str) -> None:
        """Beside the same scales, new codes must be the old ones or zero."""
        scales = self.record.get(scale_key(name))
        if name not in self.record or scales is None or scales() is not self.state[scale_key(name)]:
            return
        new = stored.check_tensor(self.state, name)
        old = torch.zeros_like(new) if self.record[name].is_lost() else self.replaced.get(name)
        if old is not None and not _keeps_or_zeroes(new, old):
            raise StateError(f"has codes for {name!r} that were moved or changed apart from their scales")

    def without_stale_scales(self) -> dict[str, Any]:
        """Floats that were assigned to a slot have no scales."""
        followed = dict(self.state)
        for index, slot in enumerate(self.schema.slots):
            name = stored.source_of(slot, self.state)
            if not (name and scale_key(name) in self.state and isinstance(self.state.get(name), Tensor)):
                continue
            if not _is_float(self.state[name]):
                self._check_codes(name)
            elif cast_codes.come_from_codes(
                stored.take_floats(self.state, name, self.param), self.before, index
            ):
                raise StateError(f"has floats for {name!r} that come from its codes, which are no moments")
            else:
                del followed[scale_key(name)]
        return followed

    def with_momentum_kept(self, followed: dict[str, Any]) -> dict[str, Any]:
        """The first moment's codes may be relative to the second, so that a new one changes their meaning."""
        first, second = self.schema.layout.names[:2]
        found = self._parse(followed)
        if not choice.is_relative(found.layout.codes[0]) or not found.tensors[first].any():
            return followed
        if self.before and second in self.replaced:
            if torch.equal(self.replaced[second].cpu(), found.tensors[second].cpu()):
                return followed
            old = self.before._replace(tensors={**self.before.tensors, first: found.tensors[first]})
            others = {key: value for key, value in followed.items() if key != scale_key(first)}
            return {**others, first: stored.decode(old, self.param, self.param.device)[first]}
        if self._has_lost_momentum(found, followed):
            raise StateError(f"has a new {second!r} beside old codes of {first!r}, which were relative to it")
        return followed

    def _has_lost_momentum(self, found: stored.StoredState, followed: Mapping[str, Any]) -> bool:
        first, second = self.schema.layout.names[:2]
        if scale_key(second) in self.state.keys() - followed.keys():
            return True
        if not {first, second} <= self.record.keys() or self.record[first].was_written():
            return False  # where both were written, as by zeroing some rows, they still belong together
        if self.record[second]() is self.state[second] and not self.record[second].was_written():
            return False
        zeroed = (((v == 0) & (m != 0)).any() for _, (m, v, *_) in found.read(self.param))
        return _is_float(self.state[second]) or any(zeroed)


def with_representable_zeros(state: Mapping[str, Any], param: Tensor, schema: Schema) -> Mapping[str, Any]:
    """A relative code cannot hold m beside a v that is all zero. A negligible v acts alike."""
    first, second = schema.layout.names[:2]
    if not (choice.is_relative(schema.layout.codes[0]) and _is_float(state.get(second))):
        return state
    found = stored.parse_state(state, param, schema, lenient=True)
    if found.tensors[second].any() or not found.tensors[first].any():
        return state
    momentum = local_real_view(stored.decode(found, param, param.device)[first])
    return {**state, second: (momentum * 2.0**-20).square()}


def _unwrapped(state: Mapping[str, Any], param: Tensor, schema: Schema) -> Mapping[str, Any]:
    """`zeros_like(param)` is of the parameter's own subclass, such as DTensor."""
    keys = (stored.source_of(slot, state) for slot in schema.slots if slot.name)
    wrapped = [key for key in keys if _is_float(state.get(key)) and tensors.is_wrapper(state[key])]
    if not (wrapped and tensors.is_wrapper(param)):
        return state
    return {**state, **{key: tensors.ordinary(sharding.local_grad(param, state[key])) for key in wrapped}}


def follow(state: Mapping[str, Any], param: Tensor, schema: Schema) -> Mapping[str, Any]:
    """`state` itself if its tensors can stay as they are, or else one that says what the program meant."""
    state = _unwrapped(state, param, schema)
    names = schema.layout.names
    has_stale_scales = any(_is_float(state.get(name)) and scale_key(name) in state for name in names if name)
    if not (has_stale_scales or watch.is_edited(state, names)):
        return state
    edit = _Edit(state, param, schema)
    followed = edit.with_momentum_kept(edit.without_stale_scales())
    if followed.keys() != state.keys():
        return with_representable_zeros(followed, param, schema)
    values.check(stored.parse_state(state, param, schema, lenient=True), param, schema.slots)
    return state

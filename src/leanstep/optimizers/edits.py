"""Follow what a program has done to quantized state, or refuse it. docs/editing.md lists the cases."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep.checkpoint import entry, values
from leanstep.checkpoint.entry import StateError
from leanstep.codes import choice
from leanstep.codes.layout import scale_key, spans
from leanstep.optimizers import watch
from leanstep.schema import Schema, as_stepped


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _keeps_or_zeroes(new: Tensor, old: Tensor) -> bool:
    """Whether each element of `new` is that of `old`, or zero."""
    if (new.shape, new.dtype) != (old.shape, old.dtype):
        return False
    new = new.reshape(-1)
    old = old.reshape(-1)
    return all(((new[span] == old[span].to(new.device)) | (new[span] == 0)).all() for span in spans(new))


def _before(
    state: Mapping[str, Any], record: watch.Record, param: Tensor, schema: Schema
) -> entry.Entry | None:
    """The state with the tensors that were replaced put back, if they are known and fit the parameter."""
    replaced = {key: known.replaced_by(state.get(key)) for key, known in record.items()}
    try:
        return entry.identify(
            {**state, **{k: x for k, x in replaced.items() if x is not None}}, param, schema, True
        )
    except StateError:
        return None


def _largest(before: entry.Entry | None, param: Tensor, index: int) -> float:
    """The largest magnitude that a slot held, or zero if that is not known."""
    return (
        max((float(slots[index].abs().max()) for _, slots in before.read(param)), default=0) if before else 0
    )


def _without_stale_scales(
    state: Mapping[str, Any], before: entry.Entry | None, record: watch.Record, param: Tensor, schema: Schema
) -> dict[str, Any]:
    """Floats that were assigned have no scales. Codes that were assigned must still match theirs."""
    followed = dict(state)
    for index, slot in enumerate(schema.slots):
        name = entry.source_of(slot, state)
        if scale_key(name) not in state or not isinstance(state.get(name), Tensor):
            continue
        if _is_float(state[name]):
            floats = entry.take_floats(state, name, param)
            if values.come_from_codes(floats, _largest(before, param, index)):
                raise StateError(
                    f"has floats for {name!r} that were computed from its codes, which are no moments"
                )
            del followed[scale_key(name)]
        elif (
            name in record
            and scale_key(name) in record
            and record[scale_key(name)]() is state[scale_key(name)]
        ):
            old = record[name].replaced_by(state[name])
            if old is not None and not _keeps_or_zeroes(entry.check_tensor(state, name), old):
                raise StateError(f"has codes for {name!r} that were moved or changed apart from their scales")
    return followed


def _with_momentum_kept(
    state: dict[str, Any], before: entry.Entry | None, record: watch.Record, param: Tensor, schema: Schema
) -> dict[str, Any]:
    """The first moment's codes are relative to the second moment, so a new one would change their meaning."""
    first, second = schema.layout.names[:2]
    found = entry.identify(state, param, schema, lenient=True)
    if not choice.is_relative(found.layout.codes[0]) or not found.tensors[first].any():
        return state
    known = record.get(second)
    if known and known.is_intact(state[second]):
        return state
    old = known.replaced_by(state[second]) if known else None
    if before and old is not None:
        if torch.equal(old.cpu(), found.tensors[second].cpu()):
            return state
        codes = {**before.tensors, first: found.tensors[first]}
        momentum = entry.decode(before._replace(tensors=codes), param, param.device)[first]
        return {key: x for key, x in state.items() if key != scale_key(first)} | {first: momentum}
    if first in record and not record[first].is_intact(state[first]):
        return state  # both were written in place, as by zeroing some rows
    if known and _is_float(state[second]):
        raise _lost_momentum(first, second)
    if known and any(((v == 0) & (m != 0)).any() for _, (m, v, *_) in found.read(param)):
        raise _lost_momentum(first, second)
    return state


def _lost_momentum(first: str, second: str) -> StateError:
    return StateError(f"has a new {second!r} beside the old codes of {first!r}, which were relative to it")


def with_representable_zeros(state: Mapping[str, Any], param: Tensor, schema: Schema) -> Mapping[str, Any]:
    """A relative code cannot hold m beside a v that is all zero. A negligible v acts alike."""
    first, second = schema.layout.names[:2]
    if not (choice.is_relative(schema.layout.codes[0]) and _is_float(state.get(second))):
        return state
    found = entry.identify(state, param, schema, lenient=True)
    if found.tensors[second].any() or not found.tensors[first].any():
        return state
    momentum = as_stepped(entry.decode(found, param, param.device)[first])
    return {**state, second: (momentum * 2.0**-20).square()}


def follow(state: Mapping[str, Any], param: Tensor, schema: Schema) -> Mapping[str, Any]:
    """`state` itself if its tensors can stay as they are, or else one that says what the program meant."""
    names = schema.layout.names
    if not watch.is_edited(state, names) and not any(
        _is_float(state.get(name)) and scale_key(name) in state for name in filter(None, names)
    ):
        return state
    record = watch.record_of(state, names)
    before = _before(state, record, param, schema)
    followed = _without_stale_scales(state, before, record, param, schema)
    if scale_key(names[1]) in state.keys() - followed.keys() and not (before and names[1] in record):
        found = entry.identify(followed, param, schema, lenient=True)
        if choice.is_relative(found.layout.codes[0]) and found.tensors[names[0]].any():
            raise _lost_momentum(*names[:2])
    followed = _with_momentum_kept(followed, before, record, param, schema)
    if followed.keys() != state.keys():
        return with_representable_zeros(followed, param, schema)
    values.check(entry.identify(state, param, schema, lenient=True), param, schema.slots)
    return state

"""Follow what a program has done to quantized state, or refuse it. docs/editing.md lists the cases."""

import math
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


def _factor(values: Tensor, base: Tensor) -> float | None:
    """The number by which `base` was multiplied to give `values`, wherever those are not zero, if there is one."""
    ratios = values[values != 0] / base[values != 0].to(values)
    is_one = ratios.isfinite().all() and torch.allclose(ratios, ratios[0], rtol=2**-7, atol=0)
    return abs(float(ratios[0])) if is_one else None


def _is_lattice(sizes: Tensor) -> bool:
    """Whether these distinct magnitudes are multiples of one unit, about as many as a byte can count."""
    if not 1 < len(sizes) <= 255:
        return False
    multiples = sizes / sizes[-1] * (sizes[-1] / sizes.diff().min()).round()
    return bool(32 <= multiples[-1] <= 255 and (multiples - multiples.round()).abs().max() < 1e-3)


def _come_from_codes(floats: Tensor, before: entry.Entry | None, index: int) -> bool:
    """Whether these floats look like arithmetic on a slot's codes, as `0.5 * codes` is, and not like moments."""
    span = values.first_used_span(floats.view(-1))
    sample = floats.view(-1)[span].float()
    sizes = sample[sample != 0].abs().unique()
    if len(sizes) == 0 or values.are_cast_codes(sample):
        return len(sizes) > 0
    has_size_of_codes = len(sizes) > 1 and 16 <= sizes[-1] <= 256
    codes = before.tensors.get(before.layout.names[index]) if before else None
    if before is None or codes is None or codes.is_floating_point():
        return bool(has_size_of_codes) or _is_lattice(sizes)
    if codes.shape != floats.shape:
        return False
    moments = before.layout.read(before.tensors, span, floats.device)[index].view(-1)[: len(sample)]
    of_codes = _factor(sample, codes.view(-1)[span])
    of_moments = _factor(sample, moments)
    if of_codes and of_moments:  # under equal scales it is a multiple of both, and we take the nearer
        return abs(math.log(of_codes)) < abs(math.log(of_moments))
    return bool(of_codes or (has_size_of_codes and sizes[-1] > 16 * moments.abs().max() and not of_moments))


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
            if _come_from_codes(floats, before, index):
                raise StateError(
                    f"has floats for {name!r} that were computed from its codes, which are no moments"
                )
            del followed[scale_key(name)]
        elif {name, scale_key(name)} <= record.keys() and record[scale_key(name)]() is state[scale_key(name)]:
            new = entry.check_tensor(state, name)
            old = torch.zeros_like(new) if record[name].is_lost() else record[name].replaced_by(new)
            if old is not None and not _keeps_or_zeroes(new, old):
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
    if (known := record.get(second)) is None:
        return state
    old = known.replaced_by(state[second])
    if before and old is not None:
        if torch.equal(old.cpu(), found.tensors[second].cpu()):
            return state
        codes = {**before.tensors, first: found.tensors[first]}
        momentum = entry.decode(before._replace(tensors=codes), param, param.device)[first]
        return {key: x for key, x in state.items() if key != scale_key(first)} | {first: momentum}
    is_new = known.was_written() or known() is not state[second]
    # Where both were written, as by zeroing some rows, they still belong together.
    if is_new and first in record and not record[first].was_written():
        zeroed = (((v == 0) & (m != 0)).any() for _, (m, v, *_) in found.read(param))
        if _is_float(state[second]) or any(zeroed):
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

"""Check what `set_moments` is given, and join it with what stays of a parameter's state."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep.checkpoint import sharded
from leanstep.codecs import residual
from leanstep.engine.groups import Group
from leanstep.rule.kinds import Array
from leanstep.state import edits, sharding, stored, values
from leanstep.state.layout import scale_key
from leanstep.state.placement import Placement
from leanstep.state.schema import Schema, SlotInfo, local_real_view


def _torch_name(slot: SlotInfo) -> str:
    other = slot.kind.other_form
    return other.name if other and other.wins else slot.name


def _statistics(schema: Schema) -> set[str]:
    return {array.name for array in schema.arrays if not isinstance(array.kind, Array)}


def _names(schema: Schema, idle: bool) -> set[str]:
    """The names that `moments()` gives, and with `idle` those that the options do not use now."""
    slots = (slot for slot in schema.slots if slot.name != residual.KEY and (idle or not slot.idle))
    return {*map(_torch_name, slots), *_statistics(schema)}


def decode(group: Group, param: Tensor, states: Mapping[Tensor, Any]) -> dict[str, Tensor]:
    """The moments that the options use now, as floats."""
    schema = group.config.schema(param, states.get(param, {}))
    has_state = group.has_state(param, states)
    state = states[param] if has_state else next(Placement().allocate([(schema, param)]))
    decoded = stored.decode(group.inspect(param, state), param, param.device)
    in_use = [slot.name for slot in schema.slots if not slot.idle and slot.name != residual.KEY]
    for name in (name for name in in_use if name not in decoded):  # an option has just switched it on
        dtype = torch.promote_types(param.dtype, torch.float32)
        decoded[name] = torch.zeros(sharding.local(param).shape, dtype=dtype, device=param.device)
    names = {*in_use, *_statistics(schema)}
    return sharded.join({name: x for name, x in decoded.items() if name in names}, param, schema)


def missing(group: Group, param: Tensor, state: Mapping[str, Any], given: Mapping[str, Any]) -> set[str]:
    """The moments that are to stay as they are. It refuses names and types that are no moments."""
    schema = group.config.schema(param, {**state, **given})
    names = _names(schema, idle=True)
    for name, value in given.items():
        if name not in names:
            known = ", ".join(sorted(names)) or "none, with these options"
            raise ValueError(f"This optimizer has no moment {name!r}. It has {known}.")
        if not (isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())):
            kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"{name} must be a tensor of floats, as moments() gives, not {kind}.")
    return _names(schema, idle=False) - given.keys()


def _what_stays(
    group: Group, param: Tensor, state: Mapping[str, Any], given: Mapping[str, Tensor]
) -> dict[str, Any]:
    """All but the moments. Idle moments and the weights' residual stay only if they still fit `param`."""
    shape = local_real_view(param).shape
    replaced = set(given)
    for slot in group.config.schema(param, state).slots:
        is_carried = (slot.idle or slot.name == residual.KEY) and slot.name not in given
        if not (is_carried and getattr(state.get(slot.name), "shape", None) == shape):
            replaced |= {slot.name, stored.source_of(slot, state)}
    replaced |= set(map(scale_key, replaced))
    return {key: value for key, value in state.items() if key not in replaced}


def read(
    group: Group, param: Tensor, state: Mapping[str, Any], given: Mapping[str, Tensor], step: Any
) -> tuple[stored.StoredState, Schema]:
    """The state with these moments, checked, and what it is to become."""
    kept = _what_stays(group, param, state, given)
    schema = group.config.schema(param, {**kept, **given})
    if step is not None:
        kept["step"] = step
    elif not schema.count_starts_with:
        kept.setdefault("step", 0)
    try:
        joined: Mapping[str, Any] = {**kept, **sharded.split(given, param, schema)}
        values.check(stored.parse_state(joined, param, schema), param, schema)
        joined = edits.with_representable_zeros(joined, param, schema)
        return stored.parse_state(joined, param, schema), schema
    except stored.StateError as error:
        raise ValueError(
            f"The new state of {group.label_of(param)} {error}. Give finite moments of the shapes that "
            "moments() gives. Nothing was changed."
        ) from None

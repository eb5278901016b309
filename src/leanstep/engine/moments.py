"""Check what `set_moments` is given, and join it with what stays of a parameter's state."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from leanstep.checkpoint import sharded
from leanstep.engine.groups import Group
from leanstep.rules import Slot
from leanstep.state import edits, stored, values
from leanstep.state.layout import scale_key
from leanstep.state.schema import Schema, is_accumulator, local_real_view


def _torch_name(slot: Slot) -> str:
    return slot.other_form.name if slot.other_form and slot.other_form.wins else slot.name


def _names(schema: Schema, idle: bool) -> set[str]:
    """The names that `moments()` gives, and with `idle` those that the options do not use now."""
    slots = (slot for slot in schema.slots if slot.kind not in ("unused", "residual"))
    accumulators = {array.name for array in schema.arrays if is_accumulator(array.name)}
    return {_torch_name(slot) for slot in slots if idle or not slot.idle} | accumulators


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
        is_carried = (slot.idle or slot.kind == "residual") and slot.name not in given
        if slot.name and not (is_carried and getattr(state.get(slot.name), "shape", None) == shape):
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
    elif not any(slot.starts_count for slot in schema.slots):
        kept.setdefault("step", 0)
    try:
        joined: Mapping[str, Any] = {**kept, **sharded.split(given, param, schema)}
        values.check(stored.parse_state(joined, param, schema, lenient=True), param, schema.slots)
        joined = edits.with_representable_zeros(joined, param, schema)
        return stored.parse_state(joined, param, schema, lenient=True), schema
    except stored.StateError as error:
        raise ValueError(
            f"The new state of {group.label_of(param)} {error}. Give finite moments of the shapes that "
            "moments() gives. Nothing was changed."
        ) from None

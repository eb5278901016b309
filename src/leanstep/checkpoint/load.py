"""Check a whole checkpoint, without changing the optimizer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep.checkpoint import (
    FORMAT,
    FORMAT_KEY,
    WRAPPER_KEYS,
    bitsandbytes,
    flashoptim,
    lookup,
    sharded,
    torchao,
)
from leanstep.checkpoint.bnb_formats import BnbFormat
from leanstep.checkpoint.dialect import Dialect
from leanstep.checkpoint.form import Form, read_form
from leanstep.state import cast_codes, extras, stored, values
from leanstep.state.config import GroupConfig
from leanstep.state.layout import Layout, scale_key
from leanstep.state.schema import WIDTH_KEY, Schema

CURE = "Load a checkpoint that this kind of optimizer saved for this model. Nothing was changed."


class Reader(NamedTuple):
    """How an optimizer takes other libraries' state."""

    bnb_format: BnbFormat | None
    keeps_width: bool
    """State from bitsandbytes stays as wide as it was saved, as it would there."""
    dialect: Dialect


def _refuse(problem: str) -> ValueError:
    return ValueError(f"{problem}. {CURE}")


def check_outline(saved: Any, groups: Sequence[Mapping[str, Any]]) -> None:
    """Check that `saved` is an optimizer's state dict whose groups match `groups`."""
    if not (
        isinstance(saved, Mapping)
        and isinstance(saved.get("state"), Mapping)
        and isinstance(saved.get("param_groups"), list | tuple)
    ):
        raise _refuse("This is not an optimizer's state dict, which holds 'state' and 'param_groups'")
    if len(saved["param_groups"]) != len(groups):
        raise _refuse(f"The checkpoint has {len(saved['param_groups'])} parameter groups, not {len(groups)}")
    listed: set[int | str] = set()
    for index, (theirs, ours) in enumerate(zip(saved["param_groups"], groups, strict=True)):
        keys = theirs.get("params") if isinstance(theirs, Mapping) else None
        if not (isinstance(keys, list | tuple) and all(isinstance(key, int | str) for key in keys)):
            raise _refuse(f"Group {index} of the checkpoint has no list of 'params'")
        if len(keys) != len(ours["params"]):
            raise _refuse(
                f"Group {index} has {len(keys)} parameters in the checkpoint and {len(ours['params'])} here"
            )
        version = theirs.get(FORMAT_KEY, FORMAT)
        if type(version) is not int or not 1 <= version <= FORMAT:
            raise ValueError(
                f"The checkpoint has format version {version!r}, and this release of leanstep reads up to "
                f"version {FORMAT}. Upgrade leanstep. Nothing was changed."
            )
        names, our_names = theirs.get("param_names", []), ours.get("param_names", [])
        if not isinstance(names, list | tuple) or len(names) not in (0, len(keys)):
            raise _refuse(f"Group {index} of the checkpoint does not have one name for each parameter")
        if list(names) != our_names and sorted(map(str, names)) == sorted(our_names):
            raise _refuse(f"Group {index} lists the same named parameters in another order in the checkpoint")
        listed.update(keys)
        declared = theirs.get(WRAPPER_KEYS, [])
        if not (isinstance(declared, list | tuple) and all(isinstance(key, str) for key in declared)):
            raise _refuse(f"Group {index} of the checkpoint has no list of names for {WRAPPER_KEYS!r}")
    for key, value in unlisted(saved).items():
        if type(key) in set(map(type, listed)) and extras.is_parameters_state(key, value):
            raise _refuse(f"The checkpoint has state for {key!r}, which none of its groups lists")


def unlisted(saved: Mapping[str, Any]) -> dict[Any, Any]:
    """What a state dict holds at the top of its "state" for no parameter."""
    listed = {key for group in saved["param_groups"] for key in group["params"]}
    return {key: value for key, value in saved["state"].items() if key not in listed}


def is_from_bitsandbytes(saved: Mapping[str, Any]) -> bool:
    groups = (group for group in saved["param_groups"] if WRAPPER_KEYS not in group)
    return any(
        bitsandbytes.recognizes(saved["state"].get(key)) for group in groups for key in group["params"]
    )


def _check_form(found: stored.StoredState, wanted: Layout, form: str | None) -> None:
    """Distributed checkpoints cast what they load to the dtypes of a template, codes included."""
    for name, code in found.layout.codecs.items():
        expected = wanted.codecs[name]
        if code.scale_dtype and form is None:
            raise stored.StateError(f"has 8-bit codes, but its group has no {FORMAT_KEY!r} to say which")
        if code.scale_dtype and form == "decoded":
            raise stored.StateError(
                f"has {code.name} for {name!r}, but its group says that it was saved decoded"
            )
        if form != "packed" or bool(code.scale_dtype) == bool(expected.scale_dtype):
            continue
        # Moments that the user has put under our own groups are floats too, but are no codes.
        if code.scale_dtype or cast_codes.are_cast_codes(found.tensors[name]):
            raise stored.StateError(
                f"has {code.name} for {name!r}, but its group says {expected.name}, packed"
            )


def _check_codecs(form: Form, schema: Schema) -> None:
    """Another rule may keep a slot of the same name in a codec that ours cannot be in."""
    for slot in schema.slots if form.kind == "packed" else ():
        if unfit := {*form.codecs.get(slot.name, ())} - {codec.name for codec in stored.candidates(slot)}:
            raise stored.StateError(f"has {slot.name!r} in {min(unfit)}, as the rule {form.rule!r} keeps it")


def _read_bitsandbytes(
    saved: Mapping[str, Any], param: Tensor, config: GroupConfig, reader: Reader
) -> tuple[stored.StoredState, Schema]:
    if reader.bnb_format is None:
        raise stored.StateError("comes from bitsandbytes, whose formulas differ from this optimizer's")
    schema = config.schema(param, saved)
    found = bitsandbytes.read(saved, param, schema, reader.bnb_format)
    width = {WIDTH_KEY: torch.tensor(bitsandbytes.width(found), device="cpu")}
    if reader.keeps_width and config.schema(param, width) != schema:
        return found._replace(extras={**found.extras, **width}), config.schema(param, width)
    return found, schema


def _refuse_other_moments(found: stored.StoredState, keys: Iterable[str]) -> None:
    if foreign := sorted(found.extras.keys() & {*extras.MOMENTS, *keys}):
        raise stored.StateError(
            f"has {foreign[0]!r}, which this optimizer, with these options, does not keep"
        )


def _read_lookups(
    saved: Mapping[str, Any], slots: Mapping[str, lookup.LookupSlot], param: Tensor, config: GroupConfig
) -> tuple[stored.StoredState, Schema]:
    """The state of torchao or flashoptim, under torch's keys."""
    schema = config.schema(param, saved)
    found = lookup.parse_state(sharded.split(saved, param, schema), slots, param, schema)
    _refuse_other_moments(found, slots)
    return found, schema


def _read_moments(saved: Mapping[str, Any], param: Tensor, schema: Schema, form: Form) -> stored.StoredState:
    """State under torch's keys: ours, or another library's, which may stand under our own groups."""
    _check_codecs(form, schema)
    is_ours = form.kind is not None and getattr(saved.get("step"), "dtype", None) == torch.int64
    found = stored.parse_state(sharded.split(saved, param, schema), param, schema, lenient=not is_ours)
    _refuse_other_moments(found, form.codecs)
    _check_form(found, schema.layout, form.kind)
    return found


def _without_placeholders(saved: Mapping[str, Any], config: GroupConfig) -> dict[str, Any]:
    """A flattened distributed checkpoint gives {} for each key that only the live state has."""
    ours = {*config.keys(), *extras.MOMENTS, *map(scale_key, extras.MOMENTS)}
    return {key: x for key, x in saved.items() if not (key in ours and isinstance(x, dict) and not x)}


def parse_saved(
    saved: Any, group: Mapping[str, Any], param: Tensor, config: GroupConfig, reader: Reader
) -> tuple[stored.StoredState, Schema] | None:
    """As `read_state`, but without a look at the numbers. It raises StateError."""
    form = read_form(group)
    if not isinstance(saved, Mapping):
        raise stored.StateError(f"is a {type(saved).__name__}, not a dict")
    saved = _without_placeholders(saved if form.kind else reader.dialect.read_state(saved, group), config)
    theirs = {
        key: saved.pop(key) for key in (saved.keys() & set(group.get(WRAPPER_KEYS, ()))) - config.keys()
    }
    schema = config.schema(param, saved)
    if bitsandbytes.recognizes(saved):
        found, schema = _read_bitsandbytes(saved, param, config, reader)
    elif flashoptim.recognizes(saved, group):
        found, schema = _read_lookups(*flashoptim.read(saved, param), param, config)
    elif slots := torchao.read_slots(saved, param):
        found, schema = _read_lookups(saved, slots, param, config)
    elif form.kind and stored.is_blank(saved, schema) and extras.MOMENTS.isdisjoint(saved):
        return None
    else:
        found = _read_moments(saved, param, schema, form)
    return found._replace(extras=found.extras | theirs), schema


def read_state(
    saved: Any, group: Mapping[str, Any], param: Tensor, label: str, config: GroupConfig, reader: Reader
) -> tuple[stored.StoredState, Schema] | None:
    """One parameter's saved state, checked, and what it is to become. None if it is all a wrapper's.

    `group` is the saved one, and `config` is what the optimizer will have after the load.
    """
    try:
        parsed = parse_saved(saved, group, param, config, reader)
        if parsed:
            values.check(parsed[0], param, parsed[1])
    except stored.StateError as error:
        raise _refuse(f"The saved state of {label} {error}") from None
    flashoptim.warn_if_residual(saved)
    return parsed

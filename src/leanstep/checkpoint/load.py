"""Check a whole checkpoint, without changing the optimizer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep.checkpoint import CODE_KEY, FORM_KEY, FORMAT, FORMAT_KEY, bitsandbytes, entry, sharded
from leanstep.checkpoint.dialects import Dialect
from leanstep.codes import Layout, choice
from leanstep.schema import WIDTH_KEY, Schema

SchemaOf = Callable[[Mapping[str, Any]], Schema]

CURE = "Load a checkpoint that this kind of optimizer saved for this model. Nothing was changed."


class Reader(NamedTuple):
    """How an optimizer takes other libraries' state."""

    from_torch: Callable[[Mapping[str, Any]], Mapping[str, Any]]
    dialect: Dialect | None
    keeps_width: bool
    """State from bitsandbytes stays as wide as it was saved, as it would there."""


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
    if strays := [key for key in saved["state"] if key not in listed]:
        raise _refuse(f"The checkpoint has state for {strays[0]!r}, which none of its groups lists")


def _check_form(found: Layout, wanted: Layout, form: str | None) -> None:
    """Distributed checkpoints cast what they load to the dtypes of a template, codes included."""
    for name, code, expected in zip(found.names, found.codes, wanted.codes, strict=True):
        if code and code.scale_dtype and form is None:
            raise entry.StateError(f"has 8-bit codes, but its group has no {FORMAT_KEY!r} to say which")
        if code and code.scale_dtype and form == "decoded":
            raise entry.StateError(
                f"has {code.name} for {name!r}, but its group says that it was saved decoded"
            )
        if (
            code
            and expected
            and form == "packed"
            and min(code.dtype.itemsize, 4) != min(expected.dtype.itemsize, 4)
        ):
            raise entry.StateError(
                f"has {code.name} for {name!r}, but its group says {expected.name}, packed"
            )


def saved_form(group: Mapping[str, Any]) -> str | None:
    """How a group's state was saved, or None if another library saved it."""
    form = group.get(FORM_KEY, "packed") if FORMAT_KEY in group else None
    if FORMAT_KEY in group and not (isinstance(form, str) and form in ("packed", "decoded")):
        raise _refuse(f"The checkpoint has the unknown form {form!r:.60}")
    code = group.get(CODE_KEY, choice.DEFAULT_FOUR_BIT)
    if form == "packed" and not (isinstance(code, str) and code in choice.FOUR_BIT):
        raise ValueError(
            f"The checkpoint has the 4-bit code {code!r:.60}, which this release does not know. "
            "Upgrade leanstep. Nothing was changed."
        )
    return form


def read_state(
    saved: Any, param: Tensor, label: str, form: str | None, schema_of: SchemaOf, reader: Reader
) -> tuple[entry.Entry, Schema]:
    """One parameter's saved state, checked, and what it is to become.

    `form` is its group's `saved_form`. `schema_of(state)` says what the state should become.
    """
    try:
        if not isinstance(saved, Mapping):
            raise entry.StateError(f"is a {type(saved).__name__}, not a dict")
        # A flattened distributed checkpoint gives {} for each key that only the live state has.
        saved = {key: value for key, value in saved.items() if not (isinstance(value, dict) and not value)}
        schema = schema_of(saved)
        if bitsandbytes.recognizes(saved):
            if reader.dialect is None:
                raise entry.StateError("comes from bitsandbytes, whose formulas differ from this optimizer's")
            found = bitsandbytes.read(saved, param, schema, reader.dialect)
            pin = {WIDTH_KEY: torch.tensor(bitsandbytes.width(found), device="cpu")}
            if reader.keeps_width and schema_of(pin) != schema:
                found, schema = found._replace(extras={**found.extras, **pin}), schema_of(pin)
        else:
            saved = reader.from_torch(saved) if form is None else saved
            found = entry.identify(sharded.split(saved, param, schema), param, schema, lenient=form is None)
            _check_form(found.layout, schema.layout, form)
        entry.check_values(found, param, schema.slots)
    except entry.StateError as error:
        raise _refuse(f"The saved state of {label} {error}") from None
    return entry.copy_extras(found, param), schema

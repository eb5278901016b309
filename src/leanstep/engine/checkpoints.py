"""Turn what torch.optim has packed into one of our checkpoints, and a checkpoint into checked state."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from leanstep._compat.torch_private import StateDict
from leanstep.checkpoint import CODE_KEY, FORM_KEY, WRAPPER_KEYS, export, form, load
from leanstep.checkpoint.bnb_formats import BnbFormat
from leanstep.checkpoint.dialect import Dialect
from leanstep.engine import hyperparams
from leanstep.engine.groups import Group, PendingConversions, States
from leanstep.state import extras, sharding, stored
from leanstep.state.schema import Schema

_ONLY_OURS = {*hyperparams.COMMON, *hyperparams.TAGS, CODE_KEY}


def own_dicts(packed: StateDict) -> dict[Any, Any]:
    """The state, with new dicts for the parameters: a conversion rewrites the live ones."""
    unlisted = load.unlisted(packed)
    return {
        key: x if key in unlisted else dict(x) for key, x in packed["state"].items() if key in unlisted or x
    }


def stepped(
    packed: StateDict, groups: Sequence[Group], states: States
) -> Iterator[tuple[Any, stored.StoredState, Tensor, Schema]]:
    """The key in `packed`, the state, the parameter and the schema of each parameter that has state."""
    for group in groups:
        keys = dict(zip(group.source["params"], packed["param_groups"][group.number]["params"], strict=True))
        for param in (param for param in group.params if group.has_state(param, states)):
            state = states[param]
            yield keys[param], group.inspect(param, state), param, group.config.schema(param, state)


def form_for(choice: str, params: Sequence[Tensor]) -> str:
    """What the option `checkpoint_form` comes to."""
    is_split = any(sharding.is_sharded(param) or sharding.is_flat_shard(param) for param in params)
    if is_split and choice == "packed":
        raise ValueError(
            "A distributed checkpoint would keep one rank's packed state and drop the others'. Use "
            'checkpoint_form="auto" with sharded parameters.'
        )
    return "decoded" if is_split or choice == "decoded" else "packed"


def finish_saving(packed: StateDict, groups: Sequence[Group], states: States, kind: str) -> None:
    """Describe the state in its groups, and decode it if `kind` says so."""
    for number, parts in itertools.groupby(groups, lambda group: group.number):
        saved = packed["param_groups"][number]
        config = (own := list(parts))[0].config
        with_state = [(x.config, p) for x in own for p in x.params if x.has_state(p, states)]
        layouts = (each.schema(param, states[param]).layout for each, param in with_state)
        saved.update(hyperparams.tags(saved, min(x.config.state_bits for x in own)))
        saved[FORM_KEY] = form.describe(kind, config.rule.name, layouts)
        used = extras.TELLING & {key for param in own[0].source["params"] for key in states.get(param, {})}
        if theirs := used - config.keys():
            saved[WRAPPER_KEYS] = sorted({*saved.get(WRAPPER_KEYS, ()), *theirs})
    packed["state"] = own_dicts(packed)
    if kind == "decoded":
        packed["state"] |= {
            key: export.decoded(x, p, schema) for key, x, p, schema in stepped(packed, groups, states)
        }


def exported_group(
    group: Mapping[str, Any], ours: BnbFormat | None, wanted: BnbFormat | None
) -> dict[str, Any]:
    """A parsed group for torch, or for bitsandbytes in the format `wanted`."""
    exported = {name: x for name, x in group.items() if name not in _ONLY_OURS}
    exported = ours.unpack(exported) if ours else exported
    return wanted.write_group(exported) if wanted else exported


def read_states(
    saved: StateDict, groups: Sequence[Group], reader: load.Reader
) -> tuple[PendingConversions, dict[Any, Any]]:
    """Check each parameter's saved state. Return ours, and a copy of all that belongs to wrappers."""
    found: PendingConversions = {}
    others = extras.copied(load.unlisted(saved))
    for group in groups:
        theirs = saved["param_groups"][group.number]
        members = set(group.params)
        for position, (key, param) in enumerate(zip(theirs["params"], group.source["params"], strict=True)):
            state = saved["state"].get(key, {})
            if param not in members or (isinstance(state, Mapping) and not state):
                continue
            if read := load.read_state(state, theirs, param, group.label(position), group.config, reader):
                found[param] = stored.copy_extras(read[0], param), read[1]
            else:
                others[param] = extras.copied(dict(state), param.device)
    return found, others


def in_dialect(exported: StateDict, dialect: Dialect) -> StateDict:
    states = dict(exported["state"])
    groups = []
    for group in exported["param_groups"]:
        own = {key: states[key] for key in group["params"] if "step" in states.get(key, {})}
        groups.append(dialect.write_group(group, max((int(x["step"]) for x in own.values()), default=0)))
        states |= {key: dialect.write_state(state, group) for key, state in own.items()}
    return {**exported, "state": states, "param_groups": groups}

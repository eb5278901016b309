"""The state of bitsandbytes' Adam, of every generation: reading it, and writing it for release 0.50."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep import sharding
from leanstep.checkpoint.entry import Entry, StateError, decode, take_arrays, take_step, take_tensor
from leanstep.codes import BLOCK, Code, Layout, books
from leanstep.codes.floats import FLOAT32
from leanstep.codes.layout import scale_key
from leanstep.schema import NORMS_KEY, Schema

_WRAPPER = "__bnb_optimizer_quant_state__"
_OLD_BLOCK = 2048
_MOMENTS = "exp_avg", "exp_avg_sq"
_KEYS = {f"{stem}{k}" for stem in ("state", "qmap", "absmax", "max", "new_max") for k in (1, 2)}
_GROUP_EXTRAS = {"alpha": 0.0, "t_alpha": None, "t_beta3": None}


def recognizes(state: Any) -> bool:
    return isinstance(state, Mapping) and (_WRAPPER in state or "state1" in state or "state2" in state)


def read_group(group: Mapping[str, Any]) -> dict[str, Any]:
    """A saved group in our terms. Weight decay is decoupled in bitsandbytes' Adam too."""
    kept = {key: value for key, value in group.items() if key not in _GROUP_EXTRAS}
    return {**kept, "decoupled_weight_decay": True}


def _take_floats(state: Mapping[str, Any], key: str, lengths: list[int], what: str) -> Tensor:
    length = state[key].numel() if isinstance(state.get(key), Tensor) else lengths[0]
    value = take_tensor(state, key, (length if length in lengths else lengths[0],), f" ({what})")
    if value.dtype != torch.float32:
        raise StateError(f"has {value.dtype} for {key!r}, where float32 is needed")
    return value


def _read_moment(state: Mapping[str, Any], k: int, param: Tensor) -> tuple[Code, dict[str, Tensor]]:
    name, values = _MOMENTS[k - 1], take_tensor(state, f"state{k}", param.shape)
    if values.dtype == torch.float32 and f"qmap{k}" not in state:
        return FLOAT32, {name: values}
    if values.dtype != torch.uint8:
        raise StateError(f"has {values.dtype} for 'state{k}', not uint8 with a code book or float32 without")
    # Releases 0.36.0 to 0.41.0 built a book of 524 entries, and used the first 256.
    entries = _take_floats(state, f"qmap{k}", [256, 524], "a code book")[:256]
    per_tensor = f"max{k}" in state and f"absmax{k}" not in state
    if per_tensor:
        scales = _take_floats(state, f"max{k}", [1], "one scale for the tensor")
    else:
        counts = [-(-param.numel() // block) for block in (BLOCK, _OLD_BLOCK)]
        scales = _take_floats(state, f"absmax{k}", counts, f"or {counts[1]}, for blocks of {_OLD_BLOCK}")
        if len(scales) != counts[0]:
            scales = scales.repeat_interleave(_OLD_BLOCK // BLOCK)
    if (scales < 0).any():
        raise StateError(f"has negative scales for 'state{k}'")
    return books.Book("bitsandbytes", entries, k == 1, per_tensor), {name: values, scale_key(name): scales}


def read(saved: Mapping[str, Any], param: Tensor, schema: Schema) -> Entry:
    """Check the structure of one parameter's state, flat or wrapped."""
    inner = saved.get(_WRAPPER, {})
    if schema.layout.names[:2] != _MOMENTS or param.is_complex() or not isinstance(inner, Mapping):
        raise StateError("comes from bitsandbytes, in a form that this optimizer cannot continue")
    if sharding.is_sharded(param):
        raise StateError(
            'comes from bitsandbytes: load it unsharded, and save it with checkpoint_form="decoded"'
        )
    state = {**saved, **inner}
    (first, m), (second, v) = (_read_moment(state, k, param) for k in (1, 2))
    if first.dtype != second.dtype:
        raise StateError(f"has {first.dtype} for 'state1' but {second.dtype} for 'state2'")
    known = {*_KEYS, _WRAPPER, "step", NORMS_KEY, "unorm_vec"}
    extras = {key: value for key, value in state.items() if key not in known}
    # bitsandbytes records norms that are not finite. Zero marks a place as empty.
    arrays = {key: x.nan_to_num(0.0, 0.0, 0.0) for key, x in take_arrays(state, schema.arrays).items()}
    return Entry(Layout(schema.layout.names, (first, second, None)), m | v, take_step(state), arrays, extras)


def width(entry: Entry) -> int:
    """8 if the state is stored in bytes, else 32."""
    return 8 if any(code and code.dtype.itemsize == 1 for code in entry.layout.codes) else 32


def write_group(group: Mapping[str, Any]) -> dict[str, Any]:
    """One of our groups, as bitsandbytes takes it."""
    if "betas" not in group:
        raise ValueError('bitsandbytes has no such optimizer. Export to "torch".')
    coupled = group["weight_decay"] != 0 and not group["decoupled_weight_decay"]
    lacking = {
        "amsgrad": group["amsgrad"],
        "maximize": group["maximize"],
        "decay that is not decoupled": coupled,
    }
    for what, needed in lacking.items():
        if needed:
            raise ValueError(f'bitsandbytes would go on without {what}. Turn that off, or export to "torch".')
    return {**group, "lr": float(group["lr"]), "betas": tuple(map(float, group["betas"])), **_GROUP_EXTRAS}


def write(entry: Entry, param: Tensor) -> dict[str, Any]:
    """One parameter's state on the CPU, in the flat form, which every release loads."""
    if param.is_complex() or sharding.is_sharded(param):
        raise ValueError('bitsandbytes cannot step complex or sharded parameters. Export to "torch".')
    cpu = torch.device("cpu")
    state: dict[str, Any] = {
        "step": int(entry.step),
        **{key: x.to(cpu, copy=True) for key, x in entry.arrays.items()},
    }
    if width(entry) == 32:
        moments = decode(entry, param, cpu)
        return state | {f"state{k}": moments[name].float() for k, name in enumerate(_MOMENTS, 1)}
    codes = books.dynamic(True, False), books.dynamic(False, False)
    layout = Layout(entry.layout.names, (*codes, None))
    made = {
        key: torch.empty(shape, dtype=dtype, device=cpu)
        for key, (shape, dtype) in layout.tensors(param.shape).items()
    }
    layout.write(made, entry.read(param), (), entry.step)
    for k, (name, code) in enumerate(zip(_MOMENTS, codes, strict=True), 1):
        state |= {
            f"state{k}": made[name],
            f"absmax{k}": made[scale_key(name)],
            f"qmap{k}": code.entries.clone(),
        }
    return state

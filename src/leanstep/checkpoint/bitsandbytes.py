"""The state of bitsandbytes' optimizers, of every generation: reading it, and writing it for release 0.50."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep.checkpoint.bnb_formats import BnbFormat
from leanstep.codecs import BLOCK, Codec, books
from leanstep.codecs.floats import FLOAT32
from leanstep.state import sharding
from leanstep.state.layout import scale_key
from leanstep.state.schema import Schema
from leanstep.state.stored import StateError, StoredState, decode, take_arrays, take_step, take_tensor
from leanstep.state.tensors import has_memory, is_plain

NORM_HISTORY_KEY = "gnorm_vec"

_WRAPPER = "__bnb_optimizer_quant_state__"
_OLD_BLOCK = 2048
_KEYS = {f"{stem}{k}" for stem in ("state", "qmap", "absmax", "max", "new_max") for k in (1, 2)}


def recognizes(state: Any) -> bool:
    return isinstance(state, Mapping) and (_WRAPPER in state or "state1" in state or "state2" in state)


def _take_floats(
    state: Mapping[str, Any], key: str, lengths: list[int], what: str, stack: tuple[int, ...] = ()
) -> Tensor:
    length = state[key].shape[-1] if isinstance(state.get(key), Tensor) and state[key].dim() else None
    value = take_tensor(state, key, (*stack, length if length in lengths else lengths[0]), f" ({what})")
    if value.dtype != torch.float32:
        raise StateError(f"has {value.dtype} for {key!r}, where float32 is needed")
    return value


def _unshift(scales: Tensor, second: Any) -> Tensor:
    """On CUDA, AdEMAMix's slow scales start one place early if the last block is short.

    That leaves the last place zero. It is rightly zero only if the block had no gradients at all.
    """
    used = scales[0, -1] > 0 or (
        is_plain(second) and has_memory(second) and second.numel() and second[(-1,) * second.dim()] != 0
    )
    return torch.stack([scales[0], scales.view(-1).roll(1).view_as(scales)[1]]) if used else scales


def _read_state(
    state: Mapping[str, Any], k: int, names: tuple[str, ...], param: Tensor
) -> tuple[Codec, dict[str, Tensor]]:
    """The code of "state1" or "state2", and the tensors of the slots that it holds."""
    stack = (2,) if len(names) == 2 else ()
    values = take_tensor(state, f"state{k}", (*stack, *param.shape))
    tensors = dict(zip(names, values if stack else [values], strict=True))
    if values.dtype == torch.float32 and f"qmap{k}" not in state:
        return FLOAT32, tensors
    if values.dtype != torch.uint8:
        raise StateError(f"has {values.dtype} for 'state{k}', not uint8 with a code book or float32 without")
    # Releases 0.36.0 to 0.41.0 built a book of 524 entries, and used the first 256.
    entries = _take_floats(state, f"qmap{k}", [256, 524], "a code book")[:256]
    per_tensor = f"max{k}" in state and f"absmax{k}" not in state
    if per_tensor:
        scales = _take_floats(state, f"max{k}", [1], "one scale for the tensor", stack)
    else:
        counts = [-(-param.numel() // block) for block in (BLOCK, _OLD_BLOCK)]
        scales = _take_floats(
            state, f"absmax{k}", counts, f"or {counts[1]}, for blocks of {_OLD_BLOCK}", stack
        )
        if scales.shape[-1] != counts[0]:
            scales = scales.repeat_interleave(_OLD_BLOCK // BLOCK, -1)
        elif stack and param.numel() % BLOCK and scales[1, -1] == 0:
            scales = _unshift(scales, state.get("absmax2"))
    if (scales < 0).any():
        raise StateError(f"has negative scales for 'state{k}'")
    tensors.update(zip(map(scale_key, names), scales if stack else [scales], strict=True))
    return books.Book("bitsandbytes", entries, k == 1, per_tensor), tensors


def read(saved: Mapping[str, Any], param: Tensor, schema: Schema, bnb_format: BnbFormat) -> StoredState:
    """Check the structure of one parameter's state, flat or wrapped."""
    inner = saved.get(_WRAPPER, {})
    used = {slot.name for slot in schema.slots}
    required = {slot.name for slot in schema.slots if not slot.optional}
    if not required <= set(bnb_format.names) <= used or param.is_complex() or not isinstance(inner, Mapping):
        raise StateError("comes from bitsandbytes, in a form that this optimizer cannot continue")
    if sharding.is_sharded(param):
        raise StateError(
            'comes from bitsandbytes: load it unsharded, and save it with checkpoint_form="decoded"'
        )
    state = {**saved, **inner}
    if "state2" in state and not bnb_format.state2:
        raise StateError("has 'state2', so it comes from another algorithm")
    codes: dict[str, Codec] = {}
    tensors: dict[str, Tensor] = {}
    for k, names in enumerate(filter(None, bnb_format[:2]), 1):
        code, found = _read_state(state, k, names, param)
        codes |= dict.fromkeys(names, code)
        tensors |= found
    if len(dtypes := [*{code.dtype: None for code in codes.values()}]) > 1:
        raise StateError(f"has {dtypes[0]} for 'state1' but {dtypes[1]} for 'state2'")
    known = {*_KEYS, _WRAPPER, "step", NORM_HISTORY_KEY, "unorm_vec"}
    extras = {key: value for key, value in state.items() if key not in known}
    # bitsandbytes records norms that are not finite. Zero marks a place as empty.
    arrays = {key: x.nan_to_num(0.0, 0.0, 0.0) for key, x in take_arrays(state, schema.arrays).items()}
    return StoredState(schema.layout_in(codes), tensors, take_step(state), arrays, extras)


def width(found: StoredState) -> int:
    """8 if the moments are stored in bytes, else 32."""
    return 8 if any(slot.codec.scale_dtype for slot in found.layout) else 32


def write(found: StoredState, param: Tensor, schema: Schema, bnb_format: BnbFormat) -> dict[str, Any]:
    """One parameter's state on the CPU, in the flat form, which every release loads."""
    if param.is_complex() or sharding.is_sharded(param):
        raise ValueError('bitsandbytes cannot step complex or sharded parameters. Export to "torch".')
    if missing := [name for name in bnb_format.names if name not in found.tensors]:
        raise ValueError(
            f'bitsandbytes needs {missing[0]}, which these options do not keep. Export to "torch".'
        )
    cpu = torch.device("cpu")
    state: dict[str, Any] = {
        "step": int(found.step),
        **{key: x.to(cpu, copy=True) for key, x in found.arrays.items()},
    }
    # "state1" has the signed book even where it holds squares.
    slots = (slot for slot in schema.slots if slot.name in bnb_format.names)
    codes = {
        slot.name: books.dynamic(slot.name in bnb_format.state1, False, not slot.kind.signed)
        for slot in slots
    }
    if width(found) == 32:
        made = {name: moment.float() for name, moment in decode(found, param, cpu).items()}
    else:
        layout = schema.layout_in(codes)
        made = {
            key: torch.empty(shape, dtype=dtype, device=cpu)
            for key, (shape, dtype) in layout.tensors(param.shape).items()
        }
        layout.write(made, found.read(param), found.step, {})
    for k, names in enumerate(filter(None, bnb_format[:2]), 1):
        join = torch.stack if len(names) == 2 else lambda parts: parts[0]
        state[f"state{k}"] = join([made[name] for name in names])
        if width(found) == 8:
            state[f"absmax{k}"] = join([made[scale_key(name)] for name in names])
            state[f"qmap{k}"] = codes[names[0]].entries.clone()
    return state

"""The state of flashoptim's optimizers."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep.checkpoint import FORMAT_KEY
from leanstep.checkpoint.lookup import Lookup, LookupSlot, refuse_sharded
from leanstep.state.stored import StateError, take_tensor

CODES = "::quantized"
SCALES = "::scales"
"""What it adds to a slot's name, in the keys of a quantized one."""

RESIDUAL_KEY = "error_bits"
GROUP_KEYS = frozenset(["master_bytewidth", "quantize"])

_BLOCK = 32


def is_its_group(group: Mapping[str, Any]) -> bool:
    """Our own groups carry its keys along after a load."""
    return group.keys() >= GROUP_KEYS and FORMAT_KEY not in group


def recognizes(state: Mapping[str, Any], group: Mapping[str, Any]) -> bool:
    return is_its_group(group) or RESIDUAL_KEY in state or any(str(key).endswith(CODES) for key in state)


def _read_slot(state: Mapping[str, Any], name: str, param: Tensor) -> LookupSlot:
    refuse_sharded(param, "flashoptim")
    codes = take_tensor(state, name + CODES, param.shape)
    scales = take_tensor(state, name + SCALES, (-(-param.numel() // _BLOCK),))
    is_square = name == "exp_avg_sq"
    if codes.dtype != (torch.uint8 if is_square else torch.int8) or scales.itemsize != 2:
        raise StateError(f"has {codes.dtype} codes and {scales.dtype} scales for {name!r}, so they were cast")
    scales = scales.view(torch.float16).float()  # beside bf16 weights it saves the same bits as bf16
    numbers = torch.arange(256, device="cpu").to(codes.dtype).float()
    if is_square:  # the root is quantized, in even steps
        table = (numbers / 255).square()
        scales = scales * scales.abs()
    else:  # the inverse of the softsign function
        table = numbers / (254 - numbers.abs())
    return LookupSlot(Lookup("flashoptim8", table[:, None]), codes.view(torch.uint8), scales, _BLOCK)


def read(state: Mapping[str, Any], param: Tensor) -> tuple[dict[str, Any], dict[str, LookupSlot]]:
    """The state under torch's keys, and the slots among those that are quantized."""
    names = [key.removesuffix(CODES) for key in map(str, state) if key.endswith(CODES)]
    slots = {name: _read_slot(state, name, param) for name in names}
    used = {RESIDUAL_KEY, *(name + suffix for name in names for suffix in (CODES, SCALES))}
    renamed = {key: value for key, value in state.items() if key not in used}
    renamed |= {name: slot.codes for name, slot in slots.items()}
    if "exp_avg_sq" not in renamed:  # its Lion and its SGD keep no count
        renamed.setdefault("step", 1)
    return renamed, slots


def warn_if_residual(state: Mapping[str, Any]) -> None:
    """Its residuals could be converted only with the weights' signs, and the model may be loaded later."""
    if RESIDUAL_KEY in state:
        warnings.warn(
            f"flashoptim's {RESIDUAL_KEY} are not loaded, so each weight stays rounded to its own dtype. To "
            'keep them, use weight_rounding="compensated", and give load_full_weights() the values from '
            "flashoptim's get_fp32_model_state_dict().",
            stacklevel=1,
        )

"""The state of torchao's low-bit Adam, whose moments are tensor subclasses. Reading them needs no torchao."""

import importlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep._compat.wrapper_tensor import InertWrapper
from leanstep.checkpoint.lookup import Lookup, LookupSlot, refuse_sharded
from leanstep.state.stored import StateError, check_tensor, take_tensor

_MODULES = {
    "OptimState8bit": "subclass_8bit",
    "OptimState4bit": "subclass_4bit",
    "OptimStateFp8": "subclass_fp8",
}

STAND_INS: list[Any] = [
    (type(name, (InertWrapper,), {}), f"torchao.optim.{module}.{name}") for name, module in _MODULES.items()
]
"""Safe globals, with which torch.load opens torchao's checkpoints without importing torchao."""


def allow_loading() -> None:
    """Let a trainer's own `torch.load(…, weights_only=True)` open torchao's checkpoints."""
    try:
        importlib.import_module("torchao.optim")  # it registers its classes, which its own optimizers need
    except Exception:  # a release for another torch fails in many ways
        torch.serialization.add_safe_globals(STAND_INS)


def is_quantized(value: Any) -> bool:
    return isinstance(value, Tensor) and type(value).__name__ in _MODULES


def _table(value: Tensor) -> Tensor:
    every_byte = torch.arange(256, device="cpu")
    if type(value).__name__ == "OptimStateFp8":
        return every_byte.to(torch.uint8).view(torch.float8_e4m3fn).float()[:, None]
    if type(value).__name__ == "OptimState8bit":
        return take_tensor(vars(value), "qmap", (256,)).float()[:, None]
    halves = torch.stack([every_byte >> 4, every_byte & 15], dim=1)
    return take_tensor(vars(value), "qmap", (16,)).float().cpu()[halves]


def _read_slot(name: str, value: Tensor, param: Tensor) -> LookupSlot:
    refuse_sharded(param, "torchao")
    if value.shape != param.shape:
        raise StateError(f"has shape {tuple(value.shape)} for {name!r}, where {tuple(param.shape)} is needed")
    parts = vars(value)
    codec = Lookup(type(value).__name__, _table(value))
    is_halved = codec.table.shape[1] == 2
    codes = take_tensor(parts, "codes", ((param.numel() + 1) // 2,) if is_halved else param.shape)
    count = check_tensor(parts, "scale").numel()
    if codes.itemsize != 1 or not 0 < count <= param.numel() or param.numel() % count:
        raise StateError(f"has codes and scales in {name!r} that do not make blocks of bytes")
    scales = take_tensor(parts, "scale", (count,)).float()
    return LookupSlot(codec, codes.view(torch.uint8), scales, param.numel() // count)


def read_slots(state: Mapping[str, Any], param: Tensor) -> dict[str, LookupSlot]:
    """The slots that torchao has quantized. It keeps small tensors as floats."""
    return {name: _read_slot(name, value, param) for name, value in state.items() if is_quantized(value)}

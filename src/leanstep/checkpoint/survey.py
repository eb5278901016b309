"""What a state dict says of itself without its model: the library that saved it, and the parameters."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from leanstep.checkpoint import FORMAT_KEY, bitsandbytes, flashoptim, load, torchao
from leanstep.checkpoint.dialect import FactoredDialect
from leanstep.codecs import residual
from leanstep.state import extras
from leanstep.state.layout import scale_key
from leanstep.state.schema import SHAPE_ATTRIBUTE

State = Mapping[str, Any]


def check_outline(saved: Mapping[str, Any]) -> None:
    """As `load.check_outline`, with no optimizer to compare with."""
    groups = saved["param_groups"]
    listed = groups if isinstance(groups, list | tuple) else ()
    if not (listed and all(isinstance(x, Mapping) and isinstance(x.get("params"), list) for x in listed)):
        raise ValueError(
            "Its 'param_groups' are not dicts with lists of 'params'. Use an earlier checkpoint."
        )
    load.check_outline(saved, [{"params": group["params"]} for group in groups])


def states(saved: Mapping[str, Any]) -> Iterator[tuple[int, Any, State]]:
    """The group's number, the key and the state of each parameter that has some."""
    for number, group in enumerate(saved["param_groups"]):
        for key in dict.fromkeys(group["params"]):
            state = saved["state"].get(key, {})
            if not isinstance(state, Mapping):
                raise ValueError(f"The state of parameter {key!r} is no dict. Use an earlier checkpoint.")
            if state:
                yield number, key, state


def library(saved: Mapping[str, Any]) -> str:
    """Any library that has torch's keys and floats passes for torch."""
    if load.is_from_bitsandbytes(saved):
        return "bitsandbytes"
    for number, _, state in states(saved):
        if flashoptim.recognizes(state, saved["param_groups"][number]):
            return "flashoptim"
        if any(map(torchao.is_quantized, state.values())):
            return "torchao"
    return "leanstep" if FORMAT_KEY in saved["param_groups"][0] else "torch"


def tensors(state: State) -> Iterator[tuple[str, Tensor]]:
    """The tensors that hold a state's data, with their keys."""
    for key, value in state.items():
        if torchao.is_quantized(value):
            yield from ((f"{key}.{part}", tensor) for part, tensor in tensors(vars(value)))
        elif isinstance(value, Mapping):
            yield from tensors(value)
        elif isinstance(value, Tensor):
            yield str(key), value


def count_bytes(saved: Mapping[str, Any]) -> int:
    return sum(tensor.numel() * tensor.itemsize for _, tensor in tensors(saved["state"]))


def _values_per_code(state: State) -> int:
    """The second moment's, which is above 1 only in our 4-bit codecs."""
    if getattr(state.get(scale_key("exp_avg_sq")), "dtype", None) == torch.int64:
        return 2
    return 4 if getattr(state.get("exp_avg_sq"), "dtype", None) == torch.int8 else 1


def _recorded_shape(state: State) -> tuple[int, ...] | None:
    beside = getattr(state.get(residual.KEY), "shape", None)
    shape = getattr(state.get(scale_key("exp_avg_sq")), SHAPE_ATTRIBUTE, beside)
    return shape if isinstance(shape, tuple) and all(type(x) is int and x >= 0 for x in shape) else None


def lacks_shape(state: State) -> bool:
    """Whether these are flat 4-bit codes from a checkpoint that does not say what they were made for."""
    return _values_per_code(state) > 1 and _recorded_shape(state) is None


def _shape(state: State) -> tuple[int, ...]:
    if not state:
        return 1, 1  # every class takes a matrix
    named = {key.removesuffix(flashoptim.CODES): x for key, x in tensors(state)}
    named |= {key: value for key, value in state.items() if torchao.is_quantized(value)}
    if _values_per_code(state) > 1 and "exp_avg_sq" in named:
        shape = _recorded_shape(state)
        return (named["exp_avg_sq"].numel() * _values_per_code(state),) if shape is None else shape
    # AdEMAMix stacks two slots in "state1".
    whole = ("state2", "state1", *sorted(extras.MOMENTS - {"accumulator_0", *extras.FACTORS}), residual.KEY)
    for key in filter(named.__contains__, whole):
        return tuple(named[key].shape)
    if {"RMS", "exp_avg_sq_row", "exp_avg_sq_col"} <= state.keys():  # each lacks the axis of the other
        named = dict(tensors(FactoredDialect().read_state(state, {})))
    named.pop(bitsandbytes.NORM_HISTORY_KEY, None)
    try:  # accumulators and factors each span some of the axes
        return tuple(torch.broadcast_shapes(*(x.shape for key, x in named.items() if key != "step")))
    except RuntimeError:
        return ()


def parameter_for(state: State) -> Tensor:
    """A stand-in for the parameter that has this state. It takes no memory."""
    dtypes = {getattr(state.get(key), "dtype", None) for key in extras.MOMENTS}
    wide = dtypes & {torch.float64, torch.complex64, torch.complex128}
    dtype = wide.pop() if wide else torch.bfloat16 if residual.KEY in state else torch.float32
    return torch.zeros((), dtype=dtype, device="cpu").expand(_shape(state))

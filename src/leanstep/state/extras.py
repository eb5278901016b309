"""What wrappers such as Lookahead keep in an optimizer's state, beside ours. It is carried along."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

FACTORS = "row_var", "exp_avg_sq_row", "exp_avg_res_row", "variance_neuron"

MOMENTS = frozenset(
    [
        *("exp_avg", "exp_avg_sq", "exp_avg_slow", "momentum_buffer", "velocity"),
        *("square_avg", "variance", "sum", "accumulator_0", "p0", "z_offset"),
        *FACTORS,
    ]
)
"""In the checkpoint of an optimizer that has no such key, it shows that the state is another algorithm's."""

TELLING = MOMENTS | {"state1", "state2"}
"""The keys by which an algorithm or bitsandbytes is recognized. A group must list a wrapper's use of them."""


def copied(value: Any, device: torch.device | None = None) -> Any:
    """A copy of the tensors in `value`, on `device`, and of the containers around them."""
    if isinstance(value, Tensor):
        # deepcopy leaves an expanded view as small as it is.
        twin = copy.deepcopy(value if value.is_leaf else value.detach())
        return twin if device is None else twin.to(device)
    if type(value) is dict:
        return {key: copied(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(copied(item, device) for item in value)
    return copy.copy(value) if isinstance(value, Collection) else value


def is_parameters_state(key: Any, value: Any) -> bool:
    """Whether an entry that no group lists is some parameter's state, and no wrapper's."""
    if not isinstance(value, Mapping):
        return False
    return not TELLING.isdisjoint(value) or (isinstance(key, int) and not value)

"""Where state lives, and its allocation."""

import torch
from torch import Tensor

from leanstep.schema import Schema


def home(key: str, param: Tensor) -> torch.device:
    """The device of a tensor in the state of `param`."""
    # On a GPU the count must advance on the device, or a CUDA graph would freeze it. Other accelerators
    # may lack the float64 in which coefficients are computed from it.
    return param.device if param.is_cuda or key != "step" else torch.device("cpu")


def allocate(schema: Schema, param: Tensor) -> dict[str, Tensor]:
    """The state of `param` before its first step."""
    return {
        key: torch.zeros(shape, dtype=dtype, device=home(key, param))
        for key, (shape, dtype) in schema.tensors(param).items()
    }

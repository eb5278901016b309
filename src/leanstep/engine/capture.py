"""Refuse to be captured in a CUDA graph whose replay would be wrong, or whose capture would fail.

No capture has run on a GPU. The tests simulate one.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep import backends
from leanstep.backends import Tensors
from leanstep.state.schema import WIDTH_KEY
from leanstep.state.tensors import is_capturing as is_capturing

OUTDATED = (
    "The optimizer's state has moved since step() was captured in a CUDA graph. Capture it again: a replay "
    "of the old graph would write to freed memory."
)


def unprepared() -> RuntimeError:
    return RuntimeError(
        "A CUDA graph cannot create or convert the optimizer's state, nor load its kernels. Take one "
        "ordinary step before the capture, with the same options."
    )


def check_options(group: Mapping[str, Any], names: Iterable[str]) -> None:
    """Only `lr` is read on the device. This comes before parsing, which would wait for a GPU tensor."""
    for name in names:
        value = group.get(name)
        items = value if isinstance(value, tuple | list) else [value]
        if name != "lr" and any(isinstance(item, Tensor) for item in items):
            raise RuntimeError(
                f"A CUDA graph would freeze {name}, which is read on the host although it is a tensor. Give "
                "it as Python numbers. Only lr can change between replays."
            )


def check_tensors(tensors: Tensors, hyperparams: Sequence[float | Tensor]) -> None:
    placed = [value for value in (*tensors.params, *hyperparams) if isinstance(value, Tensor)]
    if not all(value.is_cuda for value in placed):
        raise RuntimeError(
            "A CUDA graph would not replay work on the CPU. Put parameters and a tensor lr on the GPU."
        )
    if others := [value.device for value in placed if value.get_device() != torch.cuda.current_device()]:
        raise RuntimeError(
            f"A CUDA graph captures one GPU, and would not replay the work on {others[0]}. Give each GPU an "
            "optimizer and a graph of its own."
        )
    if any(grad.is_sparse for grad in tensors.grads):
        raise RuntimeError("A CUDA graph cannot follow sparse gradients. Use dense ones.")
    if any(getattr(state.get(WIDTH_KEY), "is_cuda", False) for state in tensors.states):
        raise unprepared()


def check_backend(backend: str, device: torch.device) -> None:
    """For a batch with state in host memory."""
    if not backends.get(backend).reaches_host(device):
        raise RuntimeError(
            'A CUDA graph cannot capture the copies that offload="host" needs where the Triton kernels do '
            "not step it in place. Take one ordinary step after offloading; if the capture is still "
            "refused, use offload=None."
        )

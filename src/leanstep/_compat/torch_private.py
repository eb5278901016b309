"""One name for each thing that we use in torch and that torch does not promise to keep."""

import contextlib
import functools
import operator
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._compat.callers import frames_in

ParamsT = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
StateDict = dict[str, Any]

FSDP_WRAPPER = "_fsdp_wrapped_module"
MODULE_WRAPPERS = "_orig_mod", "_checkpoint_wrapped_module", FSDP_WRAPPER
"""What torch.compile, activation checkpointing and FSDP1 add to the name of a parameter."""

write_count = operator.attrgetter("_version")
"""How many in-place operations torch has run on a tensor or its views. Our kernels do not count."""


def warn_unguarded(consequence: str) -> None:
    """Warn that a library has changed an internal that one of our checks needs."""
    message = f"leanstep does not know this version of a library, so {consequence}. Upgrade leanstep."
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether this is a ZeroTensor: autograd's gradient of zeros, which has no memory."""
    return tensor._is_zerotensor()


def is_fake(tensor: Tensor) -> bool:
    """Whether this is a FakeTensor, which reports a real device but has no memory."""
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_wrapper(tensor: Tensor) -> bool:
    """True for a subclass that handles operations itself, false for one that only adds attributes."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


class NoGrad:
    """torch.no_grad() in a fraction of its time, which counts in a small step."""

    def __enter__(self) -> None:
        self._before = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        torch._C._set_grad_enabled(self._before)


def sparse_values(tensor: Tensor) -> Tensor:
    """The stored values of a sparse COO tensor. The public `values()` refuses an uncoalesced one."""
    return tensor._values()


def sparse_indices(tensor: Tensor) -> Tensor:
    """Its indices, with a row for each sparse axis."""
    return tensor._indices()


def add_to_each(tensors: list[Tensor], scalars: float | Sequence[float]) -> None:
    """Add in place. On a GPU the scalars are kernel arguments, so a CUDA graph records them."""
    torch._foreach_add_(tensors, scalars)


def is_flat_shard(param: Tensor) -> bool:
    """Whether FSDP1 manages `param`. It gives the optimizer a flat slice, without the original shape."""
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    mark = getattr(getattr(fsdp, "_common_utils", None), "FSDP_FLATTENED", None)
    if mark is None and hasattr(fsdp, "FullyShardedDataParallel"):
        warn_unguarded("it may take the flat slices of FSDP1 for whole parameters")
    return getattr(param, mark or "_fsdp_flattened", False)


def wait_for_shard(shard: Any) -> Tensor:
    """A DTensor's local tensor as a plain one. It may be the result of a collective that is still running."""
    return shard.wait() if hasattr(shard, "wait") else shard


def split_axis(placement: Any) -> int | None:
    """The axis that a DTensor placement splits, or None if every rank has the whole shape."""
    if placement.is_replicate() or placement.is_partial():
        return None
    if not hasattr(placement, "dim"):  # is_shard() would miss FSDP2's strided shards
        raise RuntimeError(f"Cannot tell which axis the placement {placement!r} splits. Use Shard.")
    return placement.dim


class Partition(NamedTuple):
    """The ranks among which a ZeroRedundancyOptimizer has divided a model."""

    group: Any
    first_param: Tensor
    """The same parameter on every rank. ZeRO broadcasts it, so the group has a back end for its device."""


def enclosing_partition() -> Partition | None:
    """The ranks of the ZeroRedundancyOptimizer, if one is among our callers. It gives no other sign."""
    for frame in frames_in("torch.distributed.optim.zero_redundancy_optimizer"):
        zero: Any = frame.f_locals.get("self")
        if hasattr(zero, "process_group"):
            first = next(param for group in zero.param_groups for param in group["params"])
            return Partition(zero.process_group, first)
        warn_unguarded("max_grad_norm under ZeroRedundancyOptimizer may see only this rank's gradients")
    return None


def current_backward_pass() -> int:
    """A number that is different for each call of backward(), and negative outside one."""
    return torch._C._current_graph_task_id()


def call_after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass has produced all its gradients."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_last_hook(handle: Any) -> bool:
    """Whether the tensor has no hook of the same kind that runs after this handle's."""
    return next(reversed(handle.hooks_dict_ref() or [handle.id])) == handle.id


def unserializable_hook(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a tensor's hook so that pickling the tensor drops it without a warning."""
    return torch.utils.hooks.unserializable_hook(hook)


def wrapped_function_slot(function: Any) -> tuple[Any, str] | None:
    """The object and attribute that hold what a decorator has wrapped, as in torch's clip functions."""
    inner = getattr(function, "__wrapped__", None)
    cells = getattr(function, "__closure__", None) or ()
    return next(((cell, "cell_contents") for cell in cells if inner and cell.cell_contents is inner), None)


def scaler_overflow(optimizer: torch.optim.Optimizer) -> Tensor | None:
    """While GradScaler runs a fused torch optimizer's step: nonzero if that step must do nothing."""
    return getattr(optimizer, "found_inf", None)


def _clear_cuda_error() -> None:
    """The runtime reports a failed call again at the next launch, which must not be the user's."""
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device="cuda")


def _describe_failure(status: Any) -> str | None:
    if not int(status):
        return None
    _clear_cuda_error()
    return str(torch.cuda.cudart().cudaGetErrorString(status))


def pin_pages(address: int, size: int) -> str | None:
    """Page-lock host memory, or say why that failed. The flags, portable and mapped, let any GPU reach it."""
    return _describe_failure(torch.cuda.cudart().cudaHostRegister(address, size, 1 | 2))


def unpin_pages(address: int) -> str | None:
    """Undo `pin_pages`, or say why that failed."""
    return _describe_failure(torch.cuda.cudart().cudaHostUnregister(address))


@functools.cache
def cpu_multiplies_bfloat16() -> bool:
    """Whether the CPU has instructions for products in bfloat16. Without them, float32 is far faster."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()

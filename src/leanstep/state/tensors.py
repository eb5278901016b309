"""Recognize ordinary tensors: those whose values a kernel can read in order from their address."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from leanstep._compat.torch_private import NoGrad, is_wrapper, is_zero_tensor

_NOTHING = contextlib.nullcontext()


def is_plain(value: Any) -> bool:
    """Whether this is a dense Tensor or Parameter, and not a subclass of them."""
    return (
        type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_nested
    )


def extent(tensor: Tensor) -> int:
    """The bytes from the first element to the end of the last, gaps included."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def has_memory(tensor: Tensor) -> bool:
    """Whether the storage holds every element. Sharding tools shrink storage under a live tensor."""
    try:
        size = extent(tensor)
        start = tensor.storage_offset() * tensor.itemsize
        # A ZeroTensor's storage has a size, but lies at the address 0. Other devices may have no addresses.
        is_null = tensor.data_ptr() == start if tensor.is_cpu or tensor.is_cuda else tensor.is_meta
        return not size or (not is_null and start + size <= tensor.untyped_storage().nbytes())
    except (RuntimeError, NotImplementedError):  # as for a tensor that has escaped from torch.func
        return False


def is_ordinary(tensor: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
    """Whether the tensor is contiguous, with no pending negation or conjugation. It must be validated."""
    if tensor.layout != torch.strided or is_wrapper(tensor):
        return False
    is_contiguous = tensor.is_contiguous(memory_format=memory_format)
    return is_contiguous and not (tensor.is_neg() or tensor.is_conj() or is_zero_tensor(tensor))


def is_channels_last(tensor: Tensor) -> bool:
    """Whether it is a convolution's weight that would be ordinary, but for a channels-last memory format."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return is_plain(tensor) and tensor.dim() in formats and is_ordinary(tensor, formats[tensor.dim()])


def ordinary(tensor: Tensor) -> Tensor:
    """`tensor` if it is ordinary, or else a copy that is."""
    if is_ordinary(tensor):
        return tensor
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    copy.copy_(tensor.to_dense() if tensor.is_sparse else tensor)
    return copy


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two elements of the tensor share memory, as in an expanded view or a sliding window."""
    if tensor.is_contiguous():
        return False
    axes = sorted(
        (stride, size) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1
    )
    reach = 1
    for stride, size in axes:
        if stride < reach:
            break
        reach += (size - 1) * stride
    else:
        return False
    places = extent(tensor) // tensor.itemsize
    if tensor.numel() > places:
        return True
    offsets = torch.arange(places, device="cpu").as_strided(tensor.shape, tensor.stride())  # axes interleave
    return len(offsets.unique()) < tensor.numel()


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def _leaving_inference_mode() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


def outside_inference_mode() -> contextlib.AbstractContextManager:
    """Turn off gradients and inference mode. State made in inference mode could not be written later."""
    if torch.is_inference_mode_enabled():
        return _leaving_inference_mode()
    return NoGrad() if torch.is_grad_enabled() else _NOTHING

"""Zeroed memory outside torch's allocators, in pinned host pages or in a file.

Pinning has not run on a GPU. The tests simulate the CUDA runtime.
"""

import contextlib
import functools
import math
import mmap
import os
import sys
import tempfile
import warnings
from collections.abc import Collection
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from leanstep._compat.torch_private import pin_pages, unpin_pages

ALIGNMENT = 64


def padded(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    """The bytes that a tensor takes in a region."""
    return -(-math.prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT


class Region(np.ndarray):
    """A buffer that holds many tensors. It stays mapped as long as any of them lives."""

    place: str
    folder: str | None = None
    devices: Collection[torch.device] = ()
    """The GPUs whose kernels may write here."""
    pinned_by: int | None = None
    """The process that pinned the pages."""
    _used = 0

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    @functools.cached_property
    def address(self) -> int:
        return self.__array_interface__["data"][0]

    def holds(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and 0 <= tensor.data_ptr() - self.address < len(self)

    def cut(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate the next tensor. It has its own storage, so saving it does not save the whole region."""
        offset = self._used
        self._used += padded(shape, dtype)
        return torch.frombuffer(self, dtype=dtype, count=math.prod(shape), offset=offset).view(shape).detach()

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        """This runs while the pages are still mapped. Neither a fork nor an ending process can use CUDA."""
        if self.pinned_by is not None and not is_finalizing() and self.pinned_by == os.getpid():
            _unpin(self)


def _region(memory: Any) -> Region:
    return np.frombuffer(memory, np.uint8).view(Region)


def _on_first_device(devices: Collection[torch.device]) -> Any:
    """The runtime works on the current device, and would open a context on GPU 0 for a model elsewhere."""
    return torch.cuda.device(min((device.index for device in devices), default=-1))


def _pin(region: Region, devices: Collection[torch.device]) -> str | None:
    with _on_first_device(devices):
        failure = pin_pages(region.address, len(region))
    if failure is None:
        region.devices = devices
        region.pinned_by = os.getpid()
    return failure


def _unpin(region: Region) -> None:
    for device in region.devices:  # a kernel may still be writing to the pages
        torch.cuda.synchronize(device)
    with _on_first_device(region.devices):
        failure = unpin_pages(region.address)
    if failure:
        message = f"Could not unpin {len(region):,} bytes of offloaded optimizer state ({failure})."
        warnings.warn(message, RuntimeWarning, stacklevel=1)


@functools.cache
def _can_pin(devices: frozenset[torch.device]) -> bool:
    return _pin(_region(mmap.mmap(-1, mmap.PAGESIZE)), devices) is None


def on_host(size: int, devices: set[torch.device]) -> Region:
    """Host memory for state of these devices, pinned where the platform can.

    torch's pinned allocator would round the size up to a power of two, and keep the memory once it is freed.
    """
    try:
        region = _region(mmap.mmap(-1, size))
        failure = _pin(region, devices) if _can_pin(frozenset(devices)) else None
    except OSError as error:
        failure = error.strerror
    if failure:
        raise MemoryError(
            f"Cannot pin {size:,} bytes of host memory for optimizer state ({failure}). Free some RAM, "
            "or keep more on the GPU with resident_bytes. No state was lost."
        )
    region.place = "host"
    return region


def _reserve(file: IO[bytes], size: int) -> None:
    """Allocate the disk blocks now. On a full disk, a write to a hole in a mapped file kills the process."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        for start in range(0, size, 1 << 24):
            file.write(bytes(min(1 << 24, size - start)))
        file.flush()


def _map(file: IO[bytes], size: int) -> Any:
    """Python's own mapping would keep the file open, and a process may have only about 1,000 open."""
    path = f"/dev/fd/{file.fileno()}"
    if os.path.exists(path):  # not on Windows, which has no such limit
        with contextlib.suppress(RuntimeError):  # some file systems cannot open a nameless file again
            return torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device="cpu").numpy()
    return mmap.mmap(file.fileno(), size)


def on_disk(size: int, folder: str) -> Region:
    """A mapped file that has no name, so no other process opens it and it cannot outlive this one."""
    try:
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, prefix="leanstep-") as file:
            _reserve(file, size)
            region = _region(_map(file, size))
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot put {size:,} bytes of optimizer state in {folder!r} ({error.strerror}). Make room "
            "there, or set offload_dir to a writable folder on another disk. No state was lost.",
        ) from None
    region.place = "disk"
    region.folder = folder
    return region

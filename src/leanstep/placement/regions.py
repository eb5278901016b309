"""Zeroed memory outside torch's allocators, in pinned host pages or in a file."""

import contextlib
import functools
import math
import mmap
import os
import tempfile
import weakref
from typing import IO

import torch
from torch import Tensor

ALIGNMENT = 64
_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags: every device may address the pages


def padded(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    """The bytes that a tensor takes in a region."""
    return -(-math.prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT


class Region(mmap.mmap):
    """Memory that tensors are cut from. It lives as long as any of them."""

    place: str
    folder: str | None = None
    _used = 0

    @functools.cached_property
    def address(self) -> int:
        return torch.frombuffer(self, dtype=torch.uint8).data_ptr()

    def holds(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and 0 <= tensor.data_ptr() - self.address < len(self)

    def cut(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The next tensor. It has a storage of its own, so that saving it saves nothing else."""
        offset, self._used = self._used, self._used + padded(shape, dtype)
        return torch.frombuffer(self, dtype=dtype, count=math.prod(shape), offset=offset).view(shape).detach()


def _forget_failure() -> None:
    """The runtime reports a failed call once more, at the next launch. Let that be ours, not the user's."""
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device="cuda")


def _register(region: Region) -> str | None:
    """Pin the pages, or say why that failed."""
    runtime = torch.cuda.cudart()
    status = runtime.cudaHostRegister(region.address, len(region), _PORTABLE_AND_MAPPED)
    if int(status):
        _forget_failure()
        return str(runtime.cudaGetErrorString(status))
    return None


def _unregister(address: int, devices: set[torch.device]) -> None:
    for device in devices:  # a kernel may still be writing to the pages
        torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)


def _pin(region: Region, devices: set[torch.device]) -> str | None:
    failure = _register(region)
    if failure is None:
        weakref.finalize(region, _unregister, region.address, devices).atexit = False
    return failure


@functools.cache
def _can_pin() -> bool:
    return _pin(Region(-1, mmap.PAGESIZE), set()) is None


def on_host(size: int, devices: set[torch.device]) -> Region:
    """Host memory for state of these devices, pinned where the platform can.

    torch's pinned allocator would round the size up to a power of two, and keep the memory once it is freed.
    """
    try:
        region = Region(-1, size)
        failure = _pin(region, devices) if _can_pin() else None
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
    """Take the blocks now. A write to a hole in a mapped file on a full disk would kill the process."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        for start in range(0, size, 1 << 24):
            file.write(bytes(min(1 << 24, size - start)))
        file.flush()


def on_disk(size: int, folder: str) -> Region:
    """A mapped file that has no name, so no other process opens it and it cannot outlive this one."""
    try:
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, prefix="leanstep-") as file:
            _reserve(file, size)
            region = Region(file.fileno(), size)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot put {size:,} bytes of optimizer state in {folder!r} ({error.strerror}). Make room "
            "there, or set offload_dir to a writable folder on another disk. No state was lost.",
        ) from None
    region.place, region.folder = "disk", folder
    return region

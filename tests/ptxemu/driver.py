"""A stand-in for Triton's CUDA driver. Triton specializes and compiles as ever, and the emulator launches."""

import contextlib
import importlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from leanstep.backends import Inputs
from ptxemu import kernel, memory
from ptxemu.counts import Counts
from ptxemu.errors import Fault
from ptxemu.formats import encode
from ptxemu.threads import Options

_FLOATS = {"fp16": "f16", "bf16": "bf16", "fp32": "f32", "fp64": "f64"}


def _bits(kinds: Iterable[Any], arguments: Iterable[Any], gpu: Any) -> Iterator[int]:
    """The parameters that the compiled kernel has. Constants, such as an integer that is 1, are gone."""
    for kind, argument in zip(kinds, arguments, strict=True):
        if isinstance(kind, tuple):
            yield from _bits(kind, argument, gpu)
        elif kind in _FLOATS:
            yield int(encode(np.array([argument], float), _FLOATS[kind])[0])
        elif isinstance(argument, torch.Tensor):
            yield memory.announce(gpu.mapping(argument))
        elif kind != "constexpr":
            yield int(argument or 0)


class Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self.kinds, self.metadata = list(source.signature.values()), metadata
        self.ptx = Path(get_cache_manager(metadata.hash).get_file(f"{source.name[:150]}.ptx")).read_text()

    def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
        gpu = triton.runtime.driver.active  # Triton keeps launchers longer than a context lasts
        loaded = kernel.load(self.ptx, gpu.options.contract)
        if x * y * z == 0:
            return
        bits = list(_bits(self.kinds, rest[len(rest) - len(self.kinds) :], gpu))
        bits += [0, 0]  # Triton's scratch buffers
        try:
            counts = loaded.launch(
                (x, y, z), self.metadata.num_warps, self.metadata.shared, bits, gpu.options
            )
        except Fault as fault:
            raise type(fault)(f"{loaded.module.name}: {fault}") from None
        gpu.launches.append(counts)
        gpu.ptx[counts.name] = self.ptx


class EmulatedGPU:
    launcher_cls = Launcher

    def __init__(self, capability: int, options: Options) -> None:
        self.capability, self.options, self.utils = capability, options, self
        self.launches: list[Counts] = []
        self.ptx: dict[str, str] = {}
        """The text of the latest kernel of each name."""
        self.mapping = lambda tensor: tensor
        """Where the device has a tensor that is an argument. It need not be where the host has it."""

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps the compiled kernels of each device apart

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": 99 << 10}

    def load_binary(self, name: str, binary: bytes, shared: int, device: int) -> tuple[Any, ...]:
        return object(), name, 0, 0, 1024

    def unload_module(self, module: object) -> None:
        pass


def _leanstep_on_the_cpu() -> contextlib.AbstractContextManager[Any]:
    """Let `backend="triton"` take CPU tensors. Its other obstacles stay."""
    backend = importlib.import_module("leanstep.backends.triton")
    obstacle = backend.obstacle
    return mock.patch.object(backend, "obstacle", lambda spec, _: obstacle(spec, torch.device("cuda")))


def _addresses_of(inputs: Inputs, grads: Any, original: Any = Inputs.addresses_of) -> Any:
    """A digest finds addresses without `data_ptr`."""
    for grad in grads:
        memory.announce(grad)
    return original(inputs, grads)


@contextlib.contextmanager
def emulated_gpu(capability: int = 90, **options: Any) -> Iterator[EmulatedGPU]:
    """In this context, Triton's kernels run in the emulator, on CPU tensors. See Options for `options`."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("Unset TRITON_INTERPRET before any kernel is imported, or none is compiled.")
    gpu = EmulatedGPU(capability, Options(**options))
    with (
        mock.patch.object(triton.runtime.driver, "_active", gpu),
        mock.patch.object(torch.Tensor, "data_ptr", memory.announce),  # to learn the addresses in tables
        mock.patch.object(Inputs, "addresses_of", _addresses_of),
        _leanstep_on_the_cpu(),
    ):
        yield gpu

"""The GPU back end: one Triton launch steps a whole batch, and the host never waits for it."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from leanstep.backends.base import FIRST, Recipe, Tensors, build_table
from leanstep.backends.triton import kernels
from leanstep.backends.triton.specialize import specialize
from leanstep.backends.triton.upload import Upload, upload


def obstacle(recipe: Recipe, device: torch.device) -> str | None:
    if triton.knobs.runtime.interpret:
        return None if device.type == "cpu" else "TRITON_INTERPRET is set, which needs them on the CPU"
    return None if device.type == "cuda" else f"it runs on CUDA and ROCm devices, and they are on {device}"


def _on(device: torch.device) -> Any:
    """Triton launches on the current device, wherever its arguments live."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@functools.cache
def load(recipe: Recipe, device: torch.device) -> None:
    dtypes = torch.int32, torch.int64, torch.float32, torch.float64
    i32, i64, f32, f64 = (torch.empty(1, dtype=dtype, device=device) for dtype in dtypes)
    constants = specialize(recipe)
    with _on(device):  # a launch of no programs compiles and loads a kernel
        kernels.advance[(0,)](i64, f64, f32, 0, **constants.advance)
        kernels.step[(0,)](i64, i32, i64, f32, i64, **constants.step)


def prepare(recipe: Recipe, tensors: Tensors) -> "TritonRunner":
    return TritonRunner(recipe, tensors)


class TritonRunner:
    """Holds a batch's tables on its device."""

    def __init__(self, recipe: Recipe, tensors: Tensors) -> None:
        self.device = device = tensors.params[0].device
        self.constants = specialize(recipe)
        rows, self.tiles = build_table(recipe.layout, tensors, kernels.TILE.value)
        self.tensors = len(rows)
        self.table = upload([cell for row in rows for cell in row], torch.int64, device).view(len(rows), -1)
        tiles = torch.arange(self.tiles, device=device)
        self.owners = torch.searchsorted(
            self.table[1:, FIRST].contiguous(), tiles, right=True, out_int32=True
        )
        self.coefficients = torch.empty(
            len(rows), self.constants.advance["WIDTH"], dtype=torch.float32, device=device
        )
        self.grads, self.settings = Upload(torch.int64, device), Upload(torch.float64, device)

    def squared_norm(self, grads: Sequence[Tensor]) -> Tensor:
        addresses = self.grads.of(list(map(Tensor.data_ptr, grads)))
        sums = torch.empty(self.tiles, dtype=torch.float64, device=self.device)
        with _on(self.device):
            kernels.sum_squares[(self.tiles,)](
                self.table, self.owners, addresses, sums, **self.constants.sum_squares
            )
        return sums.sum()

    def step(
        self, tensors: Tensors, settings: Sequence[float | Tensor], clip: float | Tensor, skipped: Tensor
    ) -> None:
        addresses = self.grads.of(list(map(Tensor.data_ptr, tensors.grads)))
        scalars = clip, *settings
        remote = {k: x for k, x in enumerate(scalars) if isinstance(x, Tensor) and not x.is_cpu}
        # Infinity, which no setting can be, holds the places of those that are copied on the device.
        values = self.settings.of([math.inf if k in remote else float(x) for k, x in enumerate(scalars)])
        for k, value in remote.items():
            values[k] = value.reshape(())
        programs = triton.cdiv(self.tensors, kernels.COUNTERS.value)
        with _on(self.device):
            kernels.advance[(programs,)](
                self.table, values, self.coefficients, self.tensors, **self.constants.advance
            )
            kernels.step[(self.tiles,)](
                self.table, self.owners, addresses, self.coefficients, skipped, **self.constants.step
            )

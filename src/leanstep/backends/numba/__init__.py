"""The CPU back end: vector kernels, compiled by Numba, that walk a table of tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep.backends.base import Recipe, Tensors, build_table
from leanstep.backends.numba import kernels, threads
from leanstep.backends.numba.jit import CONVERTS_FLOAT16, compile_kernel
from leanstep.codes import Layout

_compile = functools.cache(compile_kernel)


def obstacle(recipe: Recipe, device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"it runs on the CPU, and they are on {device}"
    if torch.float16 in (recipe.weights, recipe.grads) and not CONVERTS_FLOAT16:
        return "this CPU has no instructions for float16"
    return None


@functools.cache
def load(recipe: Recipe, device: torch.device) -> tuple[Any, Any]:
    any_tensors = recipe._replace(layout=Layout((), ()), weights=torch.float32, dithered=False)
    return _compile(kernels.advance, any_tensors), _compile(kernels.step, recipe)


def prepare(recipe: Recipe, tensors: Tensors) -> "NumbaRunner":
    return NumbaRunner(recipe, tensors)


class NumbaRunner:
    """Holds a batch's table, and the job that points the kernels to it."""

    def __init__(self, recipe: Recipe, tensors: Tensors) -> None:
        self.any_tensors = recipe._replace(layout=Layout((), ()), weights=torch.float32, dithered=False)
        self.advance, self.update = load(recipe, tensors.params[0].device)
        rows, pieces = build_table(recipe.layout, tensors, kernels.PIECE)
        self.table = np.array(rows, np.int64)
        self.grads = np.zeros(len(rows), np.int64)
        self.settings = np.zeros(1 + recipe.settings, np.float64)
        self.coefficients = np.zeros((len(rows), 1 + recipe.count_coefficients()), np.float32)
        self.sums = np.zeros(pieces, np.float64)
        arrays = self.table, self.grads, self.settings, self.coefficients, self.sums
        self.job = np.array([*(array.ctypes.data for array in arrays), len(rows), pieces, 0, 0], np.int64)
        self.address = self.job.ctypes.data
        self.useful_threads = -(-sum(param.numel() for param in tensors.params) // kernels.PIECE)

    def _run(self, kernel: Any, grads: Sequence[Tensor]) -> None:
        self.grads[:] = list(map(Tensor.data_ptr, grads))
        self.job[kernels.CLAIMED] = self.job[kernels.SKIPPED] = 0
        threads.run(kernel, self.address, min(torch.get_num_threads(), self.useful_threads))

    def squared_norm(self, grads: Sequence[Tensor]) -> Tensor:
        self._run(_compile(kernels.sum_squares, self.any_tensors), grads)
        return torch.from_numpy(np.asarray(self.sums.sum()))

    def step(
        self, tensors: Tensors, settings: Sequence[float | Tensor], clip: float | Tensor, skipped: Tensor
    ) -> None:
        self.settings[:] = [float(value) for value in (clip, *settings)]
        self.advance.ctypes(self.address)
        self._run(self.update, tensors.grads)
        if count := int(self.job[kernels.SKIPPED]):
            skipped += count

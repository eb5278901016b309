"""The CPU back end: vector kernels, compiled by Numba, that walk a table of tensors."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep.backends import factors
from leanstep.backends.base import FIRST, Inputs, KernelSpec, Tensors, build_table
from leanstep.backends.cpu import factored, job, kernels
from leanstep.codecs.residual import RESIDUAL
from leanstep.llvm import threads
from leanstep.llvm.jit import CONVERTS_FLOAT16, LANES, compile_function
from leanstep.llvm.vectors import Pointer
from leanstep.state.layout import Layout


@functools.cache
def _compile(emit: Callable[[KernelSpec, Pointer], None], spec: KernelSpec) -> Any:
    """Compile one of the kernels for a spec."""
    rule = spec.rule
    facts = spec._replace(rule=None, layout=None), rule.factored, rule.measured  # type: ignore[arg-type]
    codes = [code and code.name for code in spec.layout.codes]
    text = inspect.getsource(rule.update) + inspect.getsource(rule.coefficients)
    return compile_function(functools.partial(emit, spec), emit.__name__, (facts, codes, text))


def obstacle(spec: KernelSpec, device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"it runs on the CPU, and they are on {device}"
    if torch.float16 in (spec.weights, spec.grads) and not CONVERTS_FLOAT16:
        return "this CPU has no instructions for float16"
    return spec.unknown_code({*kernels.EMITTERS, RESIDUAL.name})


def _general(spec: KernelSpec) -> KernelSpec:
    """Kernels that touch neither weights nor slots serve many specs."""
    return spec._replace(
        layout=Layout((), ()),
        weights=torch.float32,
        dithered=False,
        clipped=False,
        options=None,
        tiny_squares=None,
    )


@functools.cache
def load(spec: KernelSpec, device: torch.device) -> dict[Any, Any]:
    serial = [kernels.advance, *([factored.gather, factored.scatter] if spec.rule.factored else [])]
    whole = [kernels.step, *([kernels.measure] if spec.rule.measured else [])]
    kinds = (whole, spec), (serial, _general(spec))
    return {kernel: _compile(kernel, kind) for own, kind in kinds for kernel in own}


def prepare(spec: KernelSpec, tensors: Tensors) -> "NumbaRunner":
    return (FactoredRunner if spec.rule.factored else NumbaRunner)(spec, tensors)


def reaches_host(device: torch.device) -> bool:
    return False


class NumbaRunner:
    """Holds a batch's tables, and the job that points the kernels to them."""

    def __init__(self, spec: KernelSpec, tensors: Tensors) -> None:
        self.general = _general(spec)
        self.kernels = load(spec, tensors.params[0].device)
        piece = kernels.piece_size(spec)
        rows, pieces = build_table(spec.layout, tensors, piece)
        self.useful_threads = -(-sum(param.numel() for param in tensors.params) // piece)
        self.job = np.zeros(job.FIELDS, np.int64)
        self.address = self.job.ctypes.data
        self.job[job.TENSORS], self.job[job.PIECES] = len(rows), pieces
        self.arrays: dict[int, np.ndarray] = {}
        self._attach(job.TABLE, np.array(rows, np.int64))
        self._attach(job.GRADS, np.zeros(len(rows), np.int64))
        self._attach(job.SETTINGS, np.zeros(spec.settings, np.float64))
        self._attach(job.COEFFICIENTS, np.zeros((len(rows), 1 + spec.count_coefficients()), np.float32))
        self._attach(job.NORMS, np.zeros((len(rows), 2), np.float64))
        self._attach(job.SUMS, np.zeros((pieces, 2), np.float64))

    def _attach(self, field: int, array: np.ndarray) -> None:
        self.arrays[field], self.job[field] = array, array.ctypes.data

    def _run(self, kernel: Any, grads: Sequence[Tensor], team: int) -> None:
        self.arrays[job.GRADS][:] = list(map(Tensor.data_ptr, grads))
        self.job[job.CLAIMED : job.SKIPPED + 1] = 0
        threads.run(kernel, self.address, team if self.useful_threads > 1 else 1)

    def _sums(self, kernel: Any, grads: Sequence[Tensor]) -> Tensor:
        self._run(kernel, grads, torch.get_num_threads())
        return torch.from_numpy(np.add.reduceat(self.arrays[job.SUMS], self.arrays[job.TABLE][:, FIRST]))

    def squared_norms(self, grads: Sequence[Tensor]) -> Tensor:
        return self._sums(_compile(kernels.sum_squares, self.general), grads)[:, 0]

    def _advance(self, inputs: Inputs, commit: bool) -> None:
        self.job[job.COMMIT] = commit
        self.arrays[job.SETTINGS][:] = list(map(float, inputs.settings))
        self.arrays[job.COEFFICIENTS][:, 0] = 1 if inputs.clip is None else inputs.clip.cpu().numpy()
        if inputs.norms is not None:
            self.arrays[job.NORMS][:] = np.sqrt(inputs.norms.cpu().numpy())
        self.kernels[kernels.advance].ctypes(self.address)

    def measure(self, tensors: Tensors, inputs: Inputs) -> Tensor:
        self._advance(inputs, False)
        return self._sums(self.kernels[kernels.measure], tensors.grads)

    def step(self, tensors: Tensors, inputs: Inputs, skipped: Tensor) -> None:
        self._advance(inputs, True)
        self._update(tensors.grads, torch.get_num_threads())
        if count := int(self.job[job.SKIPPED]):
            skipped += count

    def _update(self, grads: Sequence[Tensor], team: int) -> None:
        self._run(self.kernels[kernels.step], grads, team)


class FactoredRunner(NumbaRunner):
    """Also holds the edges of each tensor."""

    def __init__(self, spec: KernelSpec, tensors: Tensors) -> None:
        super().__init__(spec, tensors)
        matrices, axes, edges = factors.factorize(tensors)
        self._attach(job.MATRICES, np.array(matrices, np.int64))
        self._attach(job.AXES, np.array(axes, np.int64))
        self._attach(job.OLD_EDGES, np.empty(edges + LANES, np.float32))
        self._attach(job.NEW_EDGES, np.empty(edges, np.float32))
        self._attach(job.LOCKS, np.zeros(len(matrices), np.int32))
        self._attach(job.SCRATCH, np.zeros(0, np.int32))
        self.job[job.AXIS_COUNT] = len(axes)
        self.job[job.SCRATCH_LENGTH] = (
            min(max(row[factors.WIDTH] for row in matrices), factored.PIECE) + LANES
        )

    def _update(self, grads: Sequence[Tensor], team: int) -> None:
        gather, scatter = self.kernels[factored.gather], self.kernels[factored.scatter]
        if len(self.arrays[job.SCRATCH]) < team:
            self._attach(job.SCRATCH, np.zeros((team, self.job[job.SCRATCH_LENGTH]), np.int32))
        self.arrays[job.OLD_EDGES].fill(np.inf)
        self.arrays[job.NEW_EDGES].fill(0)
        gather.ctypes(self.address)
        super()._update(grads, team)
        scatter.ctypes(self.address)

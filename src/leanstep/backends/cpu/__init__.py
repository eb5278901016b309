"""The CPU back end: vector kernels, compiled by Numba, that walk a table of tensors."""

import functools
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep.backends import factors, operands
from leanstep.backends.base import FIRST, SIZE, Inputs, KernelSpec, Tensors, accumulation, build_table
from leanstep.backends.cpu import channels_last, factored, gradient, job, kernels, lines, segments
from leanstep.backends.cpu import entries as entries
from leanstep.backends.cpu.pieces import piece_size
from leanstep.llvm import threads
from leanstep.llvm.jit import CONVERTS_FLOAT16, LANES, compile_function

_compiled: dict[tuple[Any, str | None], Any] = {}


def _compile(emit: Callable[..., None], spec: KernelSpec | None = None, facts: str | None = None) -> Any:
    """`facts` are all of `spec` that shapes the code, if that is less than its key."""
    key = emit, facts or (spec.key if spec else None)
    if key not in _compiled:
        specialized = functools.partial(emit, spec) if spec else emit
        _compiled[key] = compile_function(specialized, emit.__name__, key[1])
    return _compiled[key]


def obstacle(spec: KernelSpec, device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"it runs on the CPU, and they are on {device}"
    if torch.float16 in (spec.weights, spec.grads) and not CONVERTS_FLOAT16:
        return "this CPU has no instructions for float16"
    return None


@functools.cache
def load(spec: KernelSpec, device: torch.device) -> dict[str, Any]:
    if spec.accumulates:
        return {"sweep": _compile(gradient.accumulate, spec)}
    loaded = {"sweep": _compile(kernels.SWEEPS[spec.pass_.sweep], spec)}
    if spec.pass_.advances:
        loaded["advance"] = _compile(kernels.advance, spec, kernels.advance_facts(spec))
    if spec.pass_.accumulator:
        loaded.update(gather=_compile(factored.gather), scatter=_compile(factored.scatter))
    return loaded


def prepare(spec: KernelSpec, tensors: Tensors, groups: Sequence[int]) -> "NumbaRunner":
    return (FactoredRunner if spec.pass_.accumulator else NumbaRunner)(spec, tensors, groups)


def prepare_sparse(spec: KernelSpec, tensors: Tensors) -> "SegmentRunner":
    return SegmentRunner(spec, tensors)


def accumulate(codes: Tensor, grad: Tensor, step: Tensor, writes: int) -> None:
    addresses = codes.data_ptr(), grad.data_ptr(), step.data_ptr()
    team = 1 if grad.numel() <= gradient.PIECE else torch.get_num_threads()
    own = np.array([*addresses, grad.numel(), writes, 0, team], np.int64)
    threads.run(load(accumulation(grad.dtype), grad.device)["sweep"], own.ctypes.data, team)


def reaches_host(device: torch.device) -> bool:
    return False


def _aligned_zeros(rows: int, columns: int) -> np.ndarray:
    """int32 that begin with a cache line. torch.zeros would wait for its threads in a forked child."""
    spare = np.zeros(rows * columns + 16, np.int32)
    first = -spare.ctypes.data % 64 // spare.itemsize
    return spare[first : first + rows * columns].reshape(rows, columns)


class NumbaRunner:
    """Holds a batch's tables, and the job that points the kernels to them."""

    __slots__ = "address", "arrays", "is_small", "job", "kernels", "pass_"

    fields = job.FIELDS

    def __init__(self, spec: KernelSpec, tensors: Tensors, groups: Sequence[int]) -> None:
        self.pass_ = spec.pass_
        self.kernels = load(spec, tensors.params[0].device)
        piece = piece_size(spec)
        table, pieces = build_table(spec.layout, tensors, groups, piece)
        rows = np.frombuffer(table, np.int64).reshape(len(groups), -1)
        self.is_small = int(rows[:, SIZE].sum()) <= piece
        self.job = array("q", [0] * self.fields)
        self.address = self.job.buffer_info()[0]
        self.job[job.TENSORS] = len(rows)
        self.job[job.PIECES] = pieces
        self.arrays: dict[int, Any] = {}
        self._attach(job.TABLE, rows)
        self._attach(job.SCALARS, np.zeros((len(rows), len(self.pass_.scalars)), np.float64))
        self._attach(job.COEFFICIENTS, np.zeros((len(rows), self.pass_.num_coefficients), np.float32))
        self._attach(job.SUMS, np.zeros((pieces, len(self.pass_.reductions)), np.float64))
        if spec.channels_last:
            self.job[job.SCRATCH_LENGTH] = 2 * piece
            pairs = zip(tensors.grads, tensors.params, strict=True)
            self._attach(
                job.CHANNELS, np.array([list(map(channels_last.describe, x)) for x in pairs], np.int64)
            )

    def _attach(self, field: int, values: np.ndarray) -> None:
        self.arrays[field] = values
        self.job[field] = values.ctypes.data

    def _advance(self, kernel: Any, inputs: Inputs) -> None:
        hyperparams: array[Any] = array("d", inputs.hyperparams)
        self.job[job.HYPERPARAMS] = hyperparams.buffer_info()[0]
        if inputs.scalars is not None:
            self.arrays[job.SCALARS][:] = inputs.scalars.numpy()
        kernel.ctypes(self.address)

    def run(self, tensors: Tensors, inputs: Inputs) -> Sequence[Tensor]:
        if self.pass_.advances:
            self._advance(self.kernels["advance"], inputs)
        arrays = self._arrays(tensors, inputs) if self.pass_.uses_shape else None
        addresses = array("q", arrays.table if arrays else inputs.addresses_of(tensors.grads))
        self.job[job.OPERANDS] = addresses.buffer_info()[0]  # the array must outlive the sweep
        for counter in job.COUNTERS:
            self.job[counter] = 0
        self._sweep(1 if self.is_small else torch.get_num_threads())
        if count := self.job[job.SKIPPED]:
            inputs.skipped.add_(count)
        if self.pass_.sweep != "sums":
            return arrays.results() if arrays else ()
        totals = np.add.reduceat(self.arrays[job.SUMS], self.arrays[job.TABLE][:, FIRST])
        return torch.from_numpy(totals).unbind(1)

    def _arrays(self, tensors: Tensors, inputs: Inputs) -> operands.Arrays:
        matrices, rows, columns = inputs.shape
        height = lines.band_height(rows, columns)
        bands = -(-rows // height)
        if self.pass_.sweep == "lines":
            each = matrices * bands if rows >= height else -(-matrices * rows // height)
            self.job[job.HEIGHT : job.PIECES_EACH + 1] = array("q", (height, bands, each))
            self.job[job.PIECES] = each * len(tensors.grads)
        return operands.Arrays(self.pass_, inputs, tensors.grads, 1, bands)

    def _sweep(self, team: int) -> None:
        if self.job[job.SCRATCH_LENGTH] and len(self.arrays.get(job.SCRATCH, ())) < team:
            self._attach(job.SCRATCH, _aligned_zeros(team, self.job[job.SCRATCH_LENGTH]))
        self.job[job.TEAM] = team
        threads.run(self.kernels["sweep"], self.address, team)


class FactoredRunner(NumbaRunner):
    """Also holds the edges of each tensor."""

    def __init__(self, spec: KernelSpec, tensors: Tensors, groups: Sequence[int]) -> None:
        super().__init__(spec, tensors, groups)
        matrices, axes, edges = factors.factorize(tensors, str(spec.pass_.accumulator))
        self._attach(job.MATRICES, np.array(matrices, np.int64))
        self._attach(job.AXES, np.array(axes, np.int64))
        self._attach(job.OLD_EDGES, np.empty(edges + LANES, np.float32))
        self._attach(job.NEW_EDGES, np.empty(edges, np.float32))
        self._attach(job.LOCKS, np.zeros(len(matrices), np.int32))
        self.job[job.AXIS_COUNT] = len(axes)
        widest = max(row[factors.WIDTH] for row in matrices)
        self.job[job.SCRATCH_LENGTH] = min(widest, factored.PIECE) + LANES

    def _sweep(self, team: int) -> None:
        self.arrays[job.OLD_EDGES].fill(np.inf)
        self.arrays[job.NEW_EDGES].fill(0)
        self.kernels["gather"].ctypes(self.address)
        super()._sweep(team)
        self.kernels["scatter"].ctypes(self.address)


class SegmentRunner(NumbaRunner):
    """Also holds the table of the segments, which is written anew at each step."""

    fields = segments.INNER + job.FIELDS

    def __init__(self, spec: KernelSpec, tensors: Tensors) -> None:
        super().__init__(spec, tensors, [0])
        self.expand = _compile(segments.expand, spec)
        self.each = segments.scratch_per_segment(spec)
        self.piece = piece_size(spec)
        self.room = 0

    def run(self, tensors: Tensors, inputs: Inputs) -> Sequence[Tensor]:
        assert inputs.entries
        (numbers, row, length), values, absent = inputs.entries
        if (count := numbers.numel()) > self.room:
            self._attach(segments.SCRATCH, np.empty(count * self.each, np.int64))
            self.room = count
        given = numbers.data_ptr(), values.data_ptr(), row, length, count
        struct.pack_into("5q", self.job, 8 * segments.NUMBERS, *given)
        self._advance(self.expand, inputs)
        team = 1 if count * length <= self.piece else torch.get_num_threads()
        self.job[segments.INNER + job.TEAM] = team
        threads.run(self.kernels["sweep"], self.address + 8 * segments.INNER, team)
        if missed := self.job[segments.INNER + job.SKIPPED] - absent:
            inputs.skipped.add_(missed)
        return ()

"""The GPU back end: one Triton launch steps a whole batch, and the host does not wait for it.

It has not run on a GPU. The tests run its compiled kernels in an emulator.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from leanstep.backends import factors, operands, reference
from leanstep.backends.base import (
    FIRST,
    SIZE,
    STEP,
    Inputs,
    KernelSpec,
    Runner,
    Tensors,
    Unusable,
    build_table,
    segment_pitches,
)
from leanstep.backends.triton import factored, gradient, kernels, lines, streaming
from leanstep.backends.triton.launch import Launcher
from leanstep.backends.triton.specialize import for_accumulation, specialize
from leanstep.backends.triton.tiling import PIECE
from leanstep.backends.upload import Upload, upload
from leanstep.codecs import BLOCK, dither
from leanstep.state.segments import dither_count

_SWEEPS = {
    "lines": lines.line_sums,
    "copy": kernels.copy,
    "sums": kernels.sums,
    "step": kernels.step,
    "factored": factored.step,
}


def _sweep_of(spec: KernelSpec) -> str:
    return "factored" if spec.pass_.writes and spec.pass_.accumulator else spec.pass_.sweep


def obstacle(spec: KernelSpec, device: torch.device) -> str | None:
    if triton.knobs.runtime.interpret:
        if device.type != "cpu":
            return "TRITON_INTERPRET is set, which needs them on the CPU"
    elif device.type != "cuda":
        return f"it runs on CUDA and ROCm devices, and they are on {device}"
    return None


def _on(device: torch.device) -> Any:
    """Triton launches on the current device, wherever its arguments live."""
    is_elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if is_elsewhere else contextlib.nullcontext()


def _check_capability() -> None:
    """Below 7.0 the assembler refuses the kernels' atomics, and Triton prints all of their code."""
    if triton.knobs.runtime.interpret:
        return
    target = triton.runtime.driver.active.get_current_target()
    if target.backend == "cuda" and target.arch < 70:
        raise Unusable(f"needs compute capability 7.0 or more, and this GPU has {target.arch / 10}")


@functools.cache
def load(spec: KernelSpec, device: torch.device) -> None:
    dtypes = torch.int32, torch.int64, torch.float32, torch.float64
    i32, i64, f32, f64 = (torch.empty(1, dtype=dtype, device=device) for dtype in dtypes)
    with _on(device):  # a launch of no programs compiles and loads a kernel
        _check_capability()
        if spec.accumulates:
            gradient.accumulate[(0,)](0, 0, 0, 0, 0, dither.rates(device), **for_accumulation(spec.grads))
            return
        constants = specialize(spec)
        if spec.pass_.advances:
            kernels.advance[(0,)](i64, f64, f64, f32, 0, **constants.advance)
        rates = dither.rates(device)
        arguments = {
            "lines": (i64, i64, f32),
            "copy": (i64, i32, i64, f32),
            "sums": (i64, i32, i64, f32, f64),
            "step": (i64, i32, i64, f32, i64, rates),
            "factored": (i64, i64, i32, i64, f32, i32, i32, i64, rates),
        }
        sweep = _sweep_of(spec)
        _SWEEPS[sweep][(0,)](*arguments[sweep], **constants.sweep)
        if sweep == "sums":
            kernels.add_up[(0,)](i64, f64, f64, 0, 0)
        elif sweep == "factored":
            for gather in (True, False):
                factored.link[(0,)](i64, i32, i64, i32, i32, GATHER=gather)


def prepare(spec: KernelSpec, tensors: Tensors, groups: Sequence[int]) -> Runner:
    device = tensors.params[0].device
    with _on(device):
        hosted = list(streaming.hosted_state(tensors.states, spec.layout, device))
        access = streaming.access(hosted[0].tensor, device) if hosted else "direct"
        if access == "none" and (spec.pass_.accumulator or spec.pass_.uses_shape or spec.is_sampled):
            return reference.TorchRunner(spec, groups)  # their kernels cannot take a chunk at a time
        if access == "none":
            return StreamingRunner(spec, tensors, groups)
        runner = (FactoredRunner if spec.pass_.accumulator else TritonRunner)(spec, tensors, groups)
        if access == "translated":
            streaming.translate(runner.table, hosted)
    return runner


def prepare_sparse(spec: KernelSpec, tensors: Tensors) -> Runner:
    device = tensors.params[0].device
    with _on(device):
        hosted = list(streaming.hosted_state(tensors.states, spec.layout, device))
        access = streaming.access(hosted[0].tensor, device) if hosted else "direct"
        if access == "none":
            return reference.prepare_sparse(spec, tensors)  # it copies only the segments to the device
        runner = SegmentRunner(spec, tensors)
        if access == "translated":
            streaming.translate(runner.table, hosted)
    return runner


def accumulate(codes: Tensor, grad: Tensor, step: Tensor, writes: int) -> None:
    addresses = codes.data_ptr(), grad.data_ptr(), step.data_ptr()
    with _on(grad.device):
        launch = gradient.accumulate[(triton.cdiv(grad.numel(), PIECE),)]
        launch(*addresses, grad.numel(), writes, dither.rates(grad.device), **for_accumulation(grad.dtype))


def reaches_host(device: torch.device) -> bool:
    return streaming.known_access.get(device, "none") != "none"


def _upload_table(rows: list[list[int]], device: torch.device) -> Tensor:
    return upload(list(itertools.chain.from_iterable(rows)), torch.int64, device).view(len(rows), -1)


def _owners(firsts: Tensor, programs: int) -> Tensor:
    """The tensor of each program, from each tensor's first program."""
    numbers = torch.arange(programs, device=firsts.device)
    return torch.searchsorted(firsts.contiguous(), numbers, right=True, out_int32=True).sub_(1)


class TritonRunner:
    """Holds a batch's tables on its device."""

    def __init__(self, spec: KernelSpec, tensors: Tensors, groups: Sequence[int]) -> None:
        self.device = tensors.params[0].device
        self.spec = spec
        self.rates = dither.rates(self.device)
        self.constants = specialize(spec)
        self.count = len(groups)
        self.host_table, self.pieces = build_table(spec.layout, tensors, groups, PIECE)
        self.table = upload(self.host_table, torch.int64, self.device).view(self.count, -1)
        width = max(spec.pass_.num_coefficients, 1)
        self.coefficients = torch.empty(self.count, width, dtype=torch.float32, device=self.device)
        self.operands = Upload(torch.int64, self.device)
        self.hyperparams = Upload(torch.float64, self.device)
        self.owners = _owners(self.table[:, FIRST], self.pieces)
        self.advance = Launcher(kernels.advance, self.constants.advance)
        self.sweep = Launcher(_SWEEPS[_sweep_of(spec)], self.constants.sweep)
        self.active = self.table
        """The table of the present step."""
        self.operands.of(list(map(Tensor.data_ptr, tensors.grads)))

    @functools.cached_property
    def _idle(self) -> tuple[Tensor, Tensor]:
        """A table with which a step changes nothing, and the step counts that it advances instead."""
        counts = torch.zeros(self.count, dtype=torch.int64, device=self.device)
        table = self.table.clone()
        table[:, SIZE].zero_()
        table[:, STEP] = torch.arange(len(counts), device=self.device) * counts.itemsize + counts.data_ptr()
        return table, counts

    def _launches(self, tensors: Tensors, addresses: Tensor) -> Iterator[tuple[int, tuple[Tensor, ...]]]:
        """How many pieces each launch covers, and the tables that a kernel takes for them."""
        yield self.pieces, (self.active, self.owners, addresses, self.coefficients)

    def run(self, tensors: Tensors, inputs: Inputs) -> Sequence[Tensor]:
        with _on(self.device):
            self.active = self.table
            if inputs.overflow is not None:
                self.active = torch.where(inputs.overflow != 0, self._idle[0], self.table)
            if self.spec.pass_.advances:
                hyperparams = self.hyperparams.of_mixed(inputs.hyperparams)
                scalars = inputs.scalars if self.spec.pass_.scalars else hyperparams
                tables = self.active, hyperparams, scalars, self.coefficients
                self.advance(-(-self.count // kernels.COUNTERS.value), *tables, self.count)
            return self._sweep(tensors, inputs)

    def _sweep(self, tensors: Tensors, inputs: Inputs) -> Sequence[Tensor]:
        pass_ = self.spec.pass_
        matrices, rows, columns = inputs.shape
        parts = -(-columns // lines.WIDTH.value)
        bands = -(-rows // lines.HEIGHT.value)
        arrays = operands.Arrays(pass_, inputs, tensors.grads, parts, bands) if pass_.uses_shape else None
        addresses = self.operands.of(arrays.table if arrays else inputs.addresses_of(tensors.grads))
        if pass_.sweep == "sums":
            return self._sums(tensors, addresses)
        if pass_.sweep == "lines":
            self.sweep(self.count * matrices * bands * parts, self.table, addresses, self.coefficients)
        elif pass_.sweep == "copy":
            for pieces, tables in self._launches(tensors, addresses):
                self.sweep(pieces, *tables)
        else:
            self._update(tensors, addresses, inputs.skipped)
        return arrays.results() if arrays else ()

    def _sums(self, tensors: Tensors, addresses: Tensor) -> Sequence[Tensor]:
        parts = []
        for pieces, tables in self._launches(tensors, addresses):
            parts.append(self.table.new_empty(len(self.spec.pass_.reductions), pieces, dtype=torch.float64))
            self.sweep(pieces, *tables, parts[-1])
        sums = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        totals = sums.new_empty(self.count, len(sums))
        kernels.add_up[totals.shape](self.table, sums, totals, self.pieces, self.table.shape[1])
        return totals.unbind(1)

    def _update(self, tensors: Tensors, addresses: Tensor, skipped: Tensor) -> None:
        for pieces, tables in self._launches(tensors, addresses):
            self.sweep(pieces, *tables, skipped, self.rates)


class StreamingRunner(TritonRunner):
    """Steps host state that the device cannot address, a chunk at a time."""

    def _launches(self, tensors: Tensors, addresses: Tensor) -> Iterator[tuple[int, tuple[Tensor, ...]]]:
        owners = torch.zeros(streaming.CHUNK // PIECE, dtype=torch.int32, device=self.device)
        width = self.table.shape[1]
        for k, state in enumerate(tensors.states):
            row = self.host_table[k * width : (k + 1) * width].tolist()
            own = addresses[k : k + 1].clone(), self.coefficients[k].clone()  # aligned copies
            for first in range(0, row[SIZE], streaming.CHUNK):
                pieces = triton.cdiv(min(streaming.CHUNK, row[SIZE] - first), PIECE)
                with streaming.chunk(row, state, self.spec.layout, first, self.device) as moved:
                    yield pieces, (_upload_table([moved], self.device), owners, *own)


class FactoredRunner(TritonRunner):
    """Also holds the edges of each tensor."""

    def __init__(self, spec: KernelSpec, tensors: Tensors, groups: Sequence[int]) -> None:
        super().__init__(spec, tensors, groups)
        matrices, axes, edges = factors.factorize(tensors, str(spec.pass_.accumulator))
        steppers = 0
        linkers = 0
        for matrix in matrices:
            height = matrix[factors.HEIGHT]
            width = matrix[factors.WIDTH]
            blocks = triton.cdiv(height * width, BLOCK)
            pitch = math.lcm(width, BLOCK) // BLOCK
            strips = min(pitch, blocks)
            matrix += [pitch, strips, steppers, linkers]
            steppers += strips * triton.cdiv(blocks, pitch * factored.BAND.value)
            linkers += triton.cdiv(height + width, factored.EDGES.value)
        self.matrices = _upload_table(matrices, self.device)
        self.axes = _upload_table(axes, self.device)
        self.steppers = _owners(self.matrices[:, factored.FIRST_STRIP.value], steppers)
        self.linkers = _owners(self.matrices[:, factored.FIRST_EDGES.value], linkers)
        self.edges = [torch.empty(edges, dtype=torch.int32, device=self.device) for _ in ("old", "new")]

    def _update(self, tensors: Tensors, addresses: Tensor, skipped: Tensor) -> None:
        link = factored.link[(len(self.linkers),)]
        tables = self.table, self.matrices, self.steppers, addresses, self.coefficients
        link(self.matrices, self.linkers, self.axes, *self.edges, GATHER=True)
        self.sweep(len(self.steppers), *tables, *self.edges, skipped, self.rates)
        link(self.matrices, self.linkers, self.axes, *self.edges, GATHER=False)


class SegmentRunner(TritonRunner):
    """Steps the segments that a sparse gradient touches. Each is a tensor of its own to the kernel."""

    def __init__(self, spec: KernelSpec, tensors: Tensors) -> None:
        super().__init__(spec, tensors._replace(grads=tensors.params), [0])  # a sparse tensor has no address
        self.pitches = _upload_table(list(map(list, segment_pitches(spec))), self.device).T

    def _sweep(self, tensors: Tensors, inputs: Inputs) -> Sequence[Tensor]:
        assert inputs.entries
        segments, values, absent = inputs.entries
        count = len(segments.numbers)
        each = triton.cdiv(segments.length, PIECE)
        ranks = torch.arange(count, device=self.device)
        starts = segments.starts()
        counts = dither_count(starts, tensors.states[0]["step"])
        table = (
            self.table
            + starts[:, None] * self.pitches[0]
            + segments.first_scales()[:, None] * self.pitches[1]
        )
        table[:, SIZE] = segments.sizes()
        table[:, FIRST] = ranks * each
        table[:, STEP] = ranks * counts.itemsize + counts.data_ptr()
        grads = ranks * (segments.length * values.itemsize) + values.data_ptr()
        tables = table, _owners(table[:, FIRST], count * each), grads, self.coefficients.repeat(count, 1)
        self.sweep(count * each, *tables, inputs.skipped, self.rates)
        inputs.skipped.sub_(absent)
        return ()

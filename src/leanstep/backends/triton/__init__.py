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

from leanstep.backends import factors
from leanstep.backends.base import FIRST, SIZE, Inputs, KernelSpec, Runner, Tensors, Unusable, build_table
from leanstep.backends.reference import TorchRunner
from leanstep.backends.triton import factored, kernels, streaming
from leanstep.backends.triton.codes import NAMES
from leanstep.backends.triton.specialize import specialize
from leanstep.backends.triton.tiles import TILE
from leanstep.backends.upload import Upload, upload
from leanstep.codecs import BLOCK


def obstacle(spec: KernelSpec, device: torch.device) -> str | None:
    if triton.knobs.runtime.interpret:
        if device.type != "cpu":
            return "TRITON_INTERPRET is set, which needs them on the CPU"
    elif device.type != "cuda":
        return f"it runs on CUDA and ROCm devices, and they are on {device}"
    return spec.unknown_code(NAMES)


def _on(device: torch.device) -> Any:
    """Triton launches on the current device, wherever its arguments live."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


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
    constants = specialize(spec)
    with _on(device):  # a launch of no programs compiles and loads a kernel
        _check_capability()
        kernels.advance[(0,)](i64, f64, f64, f32, 0, 0, **constants.advance)
        if spec.clipped:
            kernels.sum_squares[(0,)](i64, i32, i64, f64, **constants.sum_squares)
        if spec.rule.measured:
            kernels.measure[(0,)](i64, i32, i64, f32, f64, **constants.step)
        if spec.clipped or spec.rule.measured:
            kernels.add_up[(0,)](i64, f64, f64, 0)
        if spec.rule.factored:
            factored.step[(0,)](i64, i64, i32, i64, f32, i32, i32, i64, **constants.step)
            for gather in (True, False):
                factored.link[(0,)](i64, i32, i64, i32, i32, GATHER=gather)
        else:
            kernels.step[(0,)](i64, i32, i64, f32, i64, **constants.step)


def prepare(spec: KernelSpec, tensors: Tensors) -> Runner:
    device = tensors.params[0].device
    with _on(device):
        hosted = list(streaming.hosted_state(tensors.states, spec.layout, device))
        access = streaming.access(hosted[0].tensor, device) if hosted else "direct"
        if access == "none":  # a factored rule's strips are not consecutive, and cannot go through a buffer
            return TorchRunner(spec) if spec.rule.factored else StreamingRunner(spec, tensors)
        runner = (FactoredRunner if spec.rule.factored else TritonRunner)(spec, tensors)
        if access == "translated":
            streaming.translate(runner.table, hosted)
    return runner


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

    def __init__(self, spec: KernelSpec, tensors: Tensors) -> None:
        self.device = device = tensors.params[0].device
        self.constants = specialize(spec)
        rows, self.tiles = build_table(spec.layout, tensors, TILE.value)
        self.tensors, self.table = len(rows), _upload_table(rows, device)
        width = self.constants.advance["WIDTH"]
        self.coefficients = torch.empty(len(rows), width, dtype=torch.float32, device=device)
        self.grads, self.settings = Upload(torch.int64, device), Upload(torch.float64, device)
        self.owners = _owners(self.table[:, FIRST], self.tiles)
        self._addresses(tensors.grads)

    def _add_up(self, sums: Tensor) -> Tensor:
        """Rows of a sum for each tile, as columns of a sum for each tensor."""
        totals = sums.new_empty(self.tensors, len(sums))
        kernels.add_up[totals.shape](self.table, sums, totals, self.tiles)
        return totals

    def squared_norms(self, grads: Sequence[Tensor]) -> Tensor:
        sums = torch.empty(1, self.tiles, dtype=torch.float64, device=self.device)
        with _on(self.device):
            kernels.sum_squares[(self.tiles,)](
                self.table, self.owners, self._addresses(grads), sums, **self.constants.sum_squares
            )
            return self._add_up(sums).view(-1)

    def _addresses(self, grads: Sequence[Tensor]) -> Tensor:
        return self.grads.of(list(map(Tensor.data_ptr, grads)))

    def _advance(self, inputs: Inputs, commit: bool) -> None:
        settings = inputs.settings
        remote = {k: x for k, x in enumerate(settings) if isinstance(x, Tensor) and not x.is_cpu}
        # Infinity, which no setting can be, holds the places of those that are copied on the device.
        values = self.settings.of([math.inf if k in remote else float(x) for k, x in enumerate(settings)])
        for k, value in remote.items():
            values[k] = value.reshape(())
        # A copy, because Triton would compile again for an argument that is not aligned.
        norms = values if inputs.norms is None else inputs.norms.to(self.device, copy=True)
        kernels.advance[(triton.cdiv(self.tensors, kernels.COUNTERS.value),)](
            self.table, values, norms, self.coefficients, self.tensors, int(commit), **self.constants.advance
        )
        if inputs.clip is not None:
            self.coefficients[:, 0].copy_(inputs.clip)

    def _launches(self, tensors: Tensors) -> Iterator[tuple[int, tuple[Tensor, ...]]]:
        """How many tiles each launch covers, and the tables that a kernel takes for them."""
        yield self.tiles, (self.table, self.owners, self._addresses(tensors.grads), self.coefficients)

    def measure(self, tensors: Tensors, inputs: Inputs) -> Tensor:
        parts = []
        with _on(self.device):
            self._advance(inputs, False)
            for tiles, tables in self._launches(tensors):
                parts.append(torch.empty(2, tiles, dtype=torch.float64, device=self.device))
                kernels.measure[(tiles,)](*tables, parts[-1], **self.constants.step)
            return self._add_up(torch.cat(parts, 1) if len(parts) > 1 else parts[0])

    def step(self, tensors: Tensors, inputs: Inputs, skipped: Tensor) -> None:
        with _on(self.device):
            self._advance(inputs, True)
            self._update(tensors, skipped)

    def _update(self, tensors: Tensors, skipped: Tensor) -> None:
        for tiles, tables in self._launches(tensors):
            kernels.step[(tiles,)](*tables, skipped, **self.constants.step)


class StreamingRunner(TritonRunner):
    """Steps host state that the device cannot address, a chunk at a time."""

    def __init__(self, spec: KernelSpec, tensors: Tensors) -> None:
        super().__init__(spec, tensors)
        self.layout = spec.layout
        self.rows, _ = build_table(spec.layout, tensors, TILE.value)
        self.only = torch.zeros(streaming.CHUNK // TILE.value, dtype=torch.int32, device=self.device)

    def _launches(self, tensors: Tensors) -> Iterator[tuple[int, tuple[Tensor, ...]]]:
        grads = self._addresses(tensors.grads)
        for k, (row, state) in enumerate(zip(self.rows, tensors.states, strict=True)):
            own = grads[k : k + 1].clone(), self.coefficients[k].clone()  # aligned copies
            for first in range(0, row[SIZE], streaming.CHUNK):
                tiles = triton.cdiv(min(streaming.CHUNK, row[SIZE] - first), TILE.value)
                with streaming.chunk(row, state, self.layout, first, self.device) as moved:
                    yield tiles, (_upload_table([moved], self.device), self.only, *own)


class FactoredRunner(TritonRunner):
    """Also holds the edges of each tensor."""

    def __init__(self, spec: KernelSpec, tensors: Tensors) -> None:
        super().__init__(spec, tensors)
        matrices, axes, edges = factors.factorize(tensors)
        steppers = linkers = 0
        for matrix in matrices:
            height, width = matrix[factors.HEIGHT], matrix[factors.WIDTH]
            blocks, pitch = triton.cdiv(height * width, BLOCK), math.lcm(width, BLOCK) // BLOCK
            strips = min(pitch, blocks)
            matrix += [pitch, strips, steppers, linkers]
            steppers += strips * triton.cdiv(blocks, pitch * factored.BAND.value)
            linkers += triton.cdiv(height + width, factored.EDGES.value)
        self.matrices, self.axes = _upload_table(matrices, self.device), _upload_table(axes, self.device)
        self.steppers = _owners(self.matrices[:, factored.FIRST_STRIP.value], steppers)
        self.linkers = _owners(self.matrices[:, factored.FIRST_EDGES.value], linkers)
        self.edges = [torch.empty(edges, dtype=torch.int32, device=self.device) for _ in ("old", "new")]

    def _update(self, tensors: Tensors, skipped: Tensor) -> None:
        link, step = factored.link[(len(self.linkers),)], factored.step[(len(self.steppers),)]
        link(self.matrices, self.linkers, self.axes, *self.edges, GATHER=True)
        step(
            self.table,
            self.matrices,
            self.steppers,
            self._addresses(tensors.grads),
            self.coefficients,
            *self.edges,
            skipped,
            **self.constants.step,
        )
        link(self.matrices, self.linkers, self.axes, *self.edges, GATHER=False)

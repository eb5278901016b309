"""The CPU kernels, for any rule. Each takes a job."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from leanstep.backends.base import FIRST, GROUP, SIZE, STEP, WEIGHTS, KernelSpec, column_of
from leanstep.backends.cpu import factored, gradient
from leanstep.backends.cpu import job as fields
from leanstep.backends.cpu.block import Block, operations
from leanstep.backends.cpu.codecs import EMITTERS
from leanstep.backends.cpu.order import order_for
from leanstep.backends.cpu.weights import ELEMENTS, Noise, whole_block
from leanstep.codecs import BLOCK
from leanstep.codecs.dither import WEIGHT_DITHER_PER_STEP
from leanstep.llvm.jit import LANES
from leanstep.llvm.vectors import (
    F32,
    F64,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    constant,
    loop,
    minimum,
    repeat_while,
    when,
)


class _Piece(NamedTuple):
    number: Value
    tensor: Value
    row: Pointer
    start: Value
    stop: Value


def piece_size(spec: KernelSpec) -> int:
    """Elements that a thread claims at a time."""
    return factored.PIECE if spec.pass_.accumulator else 128 * BLOCK


def _row(spec: KernelSpec, job: Pointer, tensor: Value) -> Pointer:
    return Pointer(job.load(fields.TABLE), I64) + tensor * column_of(len(spec.layout))


def advance(spec: KernelSpec, job: Pointer) -> None:
    """Write each tensor's coefficients, and in the last pass count the step. One thread."""
    pass_ = spec.pass_
    with loop(0, job.load(fields.TENSORS)) as tensor:
        row = _row(spec, job, tensor)
        counter = Pointer(row.load(STEP), I64)
        step = counter.load(0) + 1
        if pass_.writes:
            counter.store(0, step)
        hyperparams = Pointer(job.load(fields.HYPERPARAMS), F64) + row.load(GROUP) * pass_.num_hyperparams
        scalars = Pointer(job.load(fields.SCALARS), F64) + tensor * len(pass_.scalars)
        given = [step.convert("sitofp", F64), *map(hyperparams.load, range(pass_.num_hyperparams))]
        given += map(scalars.load, range(len(pass_.scalars)))
        coefficients = Pointer(job.load(fields.COEFFICIENTS), F32) + tensor * pass_.num_coefficients
        for k, x in enumerate(pass_.coefficients.evaluate(given, operations(F64, 1))):
            coefficients.store(k, x.convert("fptrunc", F32))


@contextmanager
def _claimed_pieces(spec: KernelSpec, job: Pointer) -> Iterator[_Piece]:
    """Loop over the pieces that this thread wins."""
    tensor = Variable(constant(0, I64))
    piece = Variable(job.atomic("add", fields.CLAIMED, constant(1, I64)))

    def start() -> Value:
        return (piece.value - _row(spec, job, tensor.value).load(FIRST)) * piece_size(spec)

    with repeat_while(lambda: piece.value < job.load(fields.PIECES)):
        with repeat_while(lambda: start() >= _row(spec, job, tensor.value).load(SIZE)):
            tensor.value += 1
        row = _row(spec, job, tensor.value)
        stop = minimum(start() + piece_size(spec), row.load(SIZE))
        yield _Piece(piece.value, tensor.value, row, start(), stop)
        piece.value = job.atomic("add", fields.CLAIMED, constant(1, I64))


@contextmanager
def _blocks(spec: KernelSpec, job: Pointer, piece: _Piece) -> Iterator[tuple[Value, Block, Noise]]:
    """Loop over a piece's blocks: each one's first index, the block, and the dither of its weights."""
    _, tensor, row, start, stop = piece
    order = order_for(spec)
    count = Pointer(row.load(STEP), I64).load(0)
    own = Pointer(job.load(fields.COEFFICIENTS), F32) + tensor * spec.pass_.num_coefficients
    coefficients = [own.load(k).spread(LANES) for k in range(spec.pass_.num_coefficients)]
    arrays = [(Pointer(Pointer(job.load(fields.GRADS), I64).load(tensor), ELEMENTS[spec.grads]), BLOCK)]
    for k, slot in enumerate(spec.layout):
        codes = Pointer(row.load(column_of(k)), ELEMENTS[slot.codec.dtype])
        arrays.append((codes, slot.codec.codes_per_block))
    if spec.pass_.reads_weights:
        arrays.append((Pointer(row.load(WEIGHTS), ELEMENTS[spec.weights]), BLOCK))
    with loop(start, stop, BLOCK) as first:
        number = first >> (BLOCK.bit_length() - 1)
        parts = [(array + number * n, n) for array, n in arrays]
        nan = 0x80 if spec.packed else 0xFF  # so any rule skips the padding, whose state stays zero
        with whole_block(parts, stop - first, spec.pass_.writes, nan) as (grads, *rest):
            emitters = {}
            for k, slot in enumerate(spec.slots):
                element = I64 if slot.codec.scale_dtype == torch.int64 else I32
                scales = Pointer(row.load(column_of(k) + 1), element)
                noise = Noise(first, count, slot.dither_per_step, order)
                emitters[slot.name] = EMITTERS[slot.codec.name](rest.pop(0), scales + number, noise, order)
            for slot in spec.slots:
                if slot.reference:
                    emitters[slot.reference].dependents.append(emitters[slot.name])
            peak = gradient.header(arrays[0][0].address, number).load(0) if spec.packed else None
            block = Block(spec, order, grads, peak, rest[::-1], emitters, coefficients)
            yield first, block, Noise(first, count, WEIGHT_DITHER_PER_STEP, order)


def sums(spec: KernelSpec, job: Pointer) -> None:
    """Find the sums of each piece. Adding those in order makes the totals independent of the threads."""
    with _claimed_pieces(spec, job) as piece:
        totals = [Variable(constant(0, F64).spread(LANES)) for _ in spec.pass_.reductions]
        with _blocks(spec, job, piece) as (first, block, _):
            block.add_to(totals, piece.stop - first)
        results = Pointer(job.load(fields.SUMS), F64) + piece.number * len(totals)
        for k, total in enumerate(totals):
            results.store(k, total.value.reduce(Value.__add__))


def step(spec: KernelSpec, job: Pointer) -> None:
    """Update weights and state, a block at a time."""
    scratch = factored.claim_scratch(job) if spec.pass_.accumulator else None
    with _claimed_pieces(spec, job) as piece:
        edges = factored.Piece(job, scratch, piece.tensor, piece.start, piece.stop) if scratch else None
        skipped = Variable(-(-piece.stop & (BLOCK - 1)))  # less the padding
        with _blocks(spec, job, piece) as (first, block, noise):
            if edges:
                block.emitters[""] = factored.Factored(edges, first)
            block.step(noise, skipped)
        if edges:
            edges.merge()
        with when(skipped.value > 0):
            job.atomic("add", fields.SKIPPED, skipped.value)

"""The CPU kernels, for any rule. Each takes a job."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from leanstep.backends.base import CODES, COLUMNS, FIRST, RESIDUAL, SCALES, SIZE, STEP, WEIGHTS, KernelSpec
from leanstep.backends.cpu import codes as coders
from leanstep.backends.cpu import factored, four_bit
from leanstep.backends.cpu import job as fields
from leanstep.backends.cpu.block import VOCABULARY, Block, finite_squares
from leanstep.backends.cpu.order import PAIRED, PLAIN, order_for
from leanstep.backends.cpu.weights import ELEMENTS, Noise, widen
from leanstep.codecs import BLOCK
from leanstep.codecs.dither import DITHER_PER_STEP, WEIGHT_DITHER_PER_STEP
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
    where,
)
from leanstep.rules.vocabulary import rebind
from leanstep.state.layout import is_padded, pitch

EMITTERS: dict[str, type[coders.CodecEmitter]] = {
    "float32": coders.Float32,
    "bfloat16": coders.BFloat16,
    "window8": coders.Window,
    "relative8": coders.Relative,
    "minifloat8": coders.Minifloat,
    "window4": four_bit.NibbleWindow,
    "relative4": four_bit.NibbleRelative,
    "window8-quad": four_bit.QuadWindow,
    "relative6": four_bit.QuadRelative,
}


class _Piece(NamedTuple):
    number: Value
    tensor: Value
    row: Pointer
    start: Value
    stop: Value


def piece_size(spec: KernelSpec) -> int:
    """Elements that a thread claims at a time."""
    return factored.PIECE if spec.rule.factored else 128 * BLOCK


def advance(spec: KernelSpec, job: Pointer) -> None:
    """Write each tensor's next coefficients, after the clipping factor, and count the step. One thread."""
    settings = Pointer(job.load(fields.SETTINGS), F64)
    values = [settings.load(k) for k in range(spec.settings)]
    with loop(0, job.load(fields.TENSORS)) as tensor:
        counter = Pointer(Pointer(job.load(fields.TABLE), I64).load(tensor * COLUMNS + STEP), I64)
        step = counter.load(0) + 1
        counter.store(0, step - 1 + job.load(fields.COMMIT))
        norms = [
            Pointer(job.load(fields.NORMS), F64).load(2 * tensor + k) for k in range(2 * spec.rule.measured)
        ]
        h = rebind(spec.rule.coefficients, VOCABULARY)(step.convert("sitofp", F64), (*values, *norms))
        for k, value in enumerate(h, 1):
            Pointer(job.load(fields.COEFFICIENTS), F32).store(
                tensor * (1 + len(h)) + k, value.convert("fptrunc", F32)
            )


@contextmanager
def _claimed_pieces(spec: KernelSpec, job: Pointer) -> Iterator[_Piece]:
    """Loop over the pieces that this thread wins."""
    table, one = Pointer(job.load(fields.TABLE), I64), constant(1, I64)
    tensor, piece = Variable(constant(0, I64)), Variable(job.atomic("add", fields.CLAIMED, one))

    def start() -> Value:
        return (piece.value - table.load(tensor.value * COLUMNS + FIRST)) * piece_size(spec)

    with repeat_while(lambda: piece.value < job.load(fields.PIECES)):
        with repeat_while(lambda: start() >= table.load(tensor.value * COLUMNS + SIZE)):
            tensor.value += 1
        row = table + tensor.value * COLUMNS
        yield _Piece(
            piece.value, tensor.value, row, start(), minimum(start() + piece_size(spec), row.load(SIZE))
        )
        piece.value = job.atomic("add", fields.CLAIMED, one)


@contextmanager
def _whole_block(
    grads: Pointer, written: list[tuple[Pointer, int]], length: Value
) -> Iterator[list[Pointer]]:
    """The arrays themselves, or padded copies if fewer than BLOCK elements remain.

    `written` has each array with its pitch. Gradients are padded with NaN, so that under any rule the
    padding is skipped and its state stays zero.
    """
    parts = [(array, Pointer.on_stack(array.element, n), n) for array, n in [(grads, BLOCK), *written]]
    with when(short := length < BLOCK):
        for array, copy, n in parts:
            copy.fill(0xFF if array is grads else 0, n)
            copy.copy_from(array, (length * n + (BLOCK - 1)) / BLOCK)
    yield [Pointer(where(short, copy.address, array.address), array.element) for array, copy, _ in parts]
    with when(short):
        for array, copy, n in parts[1:]:
            array.copy_from(copy, (length * n + (BLOCK - 1)) / BLOCK)


def _gradient(spec: KernelSpec, job: Pointer, tensor: Value) -> Pointer:
    return Pointer(Pointer(job.load(fields.GRADS), I64).load(tensor), ELEMENTS[spec.grads])


def sum_squares(spec: KernelSpec, job: Pointer) -> None:
    """Sum each piece's finite squared gradients. A sum per piece makes the total independent of threads."""
    order = PAIRED if spec.grads == torch.bfloat16 else PLAIN
    with _claimed_pieces(spec, job) as (piece, tensor, _, start, stop):
        total = Variable(constant(0, F64).spread(LANES))
        with (
            loop(start, stop, BLOCK) as first,
            _whole_block(_gradient(spec, job, tensor) + first, [], stop - first) as (grads,),
        ):
            quick = Variable(constant(0, F32).spread(LANES))
            with loop(0, BLOCK, LANES) as i:
                g = widen(grads.load(i, LANES), order)
                quick.value += g * g
            block = Variable(quick.value.convert("fpext", F64))
            with when((~(quick.value < math.inf)).any()):
                block.value = constant(0, F64).spread(LANES)
                with loop(0, BLOCK, LANES) as i:
                    block.value += finite_squares(widen(grads.load(i, LANES), order))
            total.value += block.value
        Pointer(job.load(fields.SUMS), F64).store(2 * piece, total.value.reduce(Value.__add__))


@contextmanager
def _blocks(spec: KernelSpec, job: Pointer, piece: _Piece) -> Iterator[tuple[Value, Block, Noise]]:
    """Loop over a piece's blocks: each one's first index, the block, and the dither of its weights."""
    _, tensor, row, start, stop = piece
    width, count = 1 + spec.count_coefficients(), Pointer(row.load(STEP), I64).load(0)
    coefficients = Pointer(job.load(fields.COEFFICIENTS), F32) + tensor * width
    h = [coefficients.load(k).spread(LANES) for k in range(width)]
    grads, weights = _gradient(spec, job, tensor), Pointer(row.load(WEIGHTS), ELEMENTS[spec.weights])
    codes = {k: code for k, code in enumerate(spec.layout.codes) if code}
    arrays = {k: Pointer(row.load(CODES + k), ELEMENTS[code.dtype]) for k, code in codes.items()}
    ragged = [k for k, code in codes.items() if not is_padded(code)]
    order = order_for(spec)
    with loop(start, stop, BLOCK) as first:
        number = first >> (BLOCK.bit_length() - 1)
        state = {k: arrays[k] + number * pitch(code) for k, code in codes.items()}
        written = [(weights + first, BLOCK), *((state[k], pitch(codes[k])) for k in ragged)]
        with _whole_block(grads + first, written, stop - first) as (g, p, *whole):
            state.update(zip(ragged, whole, strict=True))
            slots = {
                k: EMITTERS[code.name](
                    state[k],
                    Pointer(row.load(SCALES + k), I64 if code.scale_dtype == torch.int64 else I32) + number,
                    partial(Noise, first, count, DITHER_PER_STEP[k]),
                    stop - first,
                    order,
                )
                for k, code in codes.items()
                if k != RESIDUAL
            }
            own = [p, state[RESIDUAL]] if spec.compensated else [p]
            yield (
                first,
                Block(spec, order, g, own, slots, h),
                Noise(first, count, WEIGHT_DITHER_PER_STEP, order),
            )


def measure(spec: KernelSpec, job: Pointer) -> None:
    """Sum each piece's finite squares, of its weights and of its direction."""
    with _claimed_pieces(spec, job) as piece:
        totals = [Variable(constant(0, F64).spread(LANES)) for _ in range(2)]
        with _blocks(spec, job, piece) as (_, block, _):
            block.measure(*totals)
        for k, total in enumerate(totals):
            Pointer(job.load(fields.SUMS), F64).store(2 * piece.number + k, total.value.reduce(Value.__add__))


def step(spec: KernelSpec, job: Pointer) -> None:
    """Update weights and state, a block at a time."""
    scratch = factored.claim_scratch(job) if spec.rule.factored else None
    with _claimed_pieces(spec, job) as piece:
        edges = factored.Piece(job, scratch, piece.tensor, piece.start, piece.stop) if scratch else None
        skipped = Variable(-(-piece.stop & (BLOCK - 1)))  # less the padding
        with _blocks(spec, job, piece) as (first, block, noise):
            if edges:
                block.coders[1] = factored.Factored(edges, first)
            block.step(noise, skipped)
        if edges:
            edges.merge()
        with when(skipped.value > 0):
            job.atomic("add", fields.SKIPPED, skipped.value)

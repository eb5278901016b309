"""The CPU kernels, for any rule. Each takes a job."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from leanstep.backends import operands
from leanstep.backends.base import GROUP, SIZE, STEP, WEIGHTS, KernelSpec, column_of
from leanstep.backends.cpu import channels_last, factored, gradient, lines, pieces, update
from leanstep.backends.cpu import job as fields
from leanstep.backends.cpu.block import Block, operations
from leanstep.backends.cpu.codecs import EMITTERS
from leanstep.backends.cpu.codecs.base import CodecEmitter
from leanstep.backends.cpu.codecs.relative import Ratio
from leanstep.backends.cpu.codecs.sampled import Sampled
from leanstep.backends.cpu.late import LateSlots
from leanstep.backends.cpu.order import PLAIN, order_for
from leanstep.backends.cpu.pieces import Piece
from leanstep.backends.cpu.weights import ELEMENTS, Noise, narrow, whole_block
from leanstep.codecs import BLOCK, dither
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
    maximum,
    minimum,
    when,
)


def _operands(spec: KernelSpec, job: Pointer, tensor: Value) -> Pointer:
    return Pointer(job.load(fields.OPERANDS), I64) + tensor * operands.count(spec.pass_)


def _shapes(job: Pointer, tensor: Value) -> Pointer:
    return Pointer(job.load(fields.CHANNELS), I64) + 4 * tensor


def advance_facts(spec: KernelSpec) -> str:
    """All that shapes `advance`. A digest counts a graph's inputs, but not how many are hyperparameters."""
    pass_ = spec.pass_
    return repr((pass_.coefficients.digest, pass_.num_hyperparams, pass_.writes, len(spec.layout)))


def advance(spec: KernelSpec, job: Pointer) -> None:
    """Write each tensor's coefficients, and in the last pass count the step. One thread."""
    pass_ = spec.pass_
    with loop(0, job.load(fields.TENSORS)) as tensor:
        row = pieces.row_of(spec, job, tensor)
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
def _in_order(
    spec: KernelSpec, job: Pointer, piece: Piece, arrays: list[tuple[Pointer, int]]
) -> Iterator[tuple[Value, list[tuple[Pointer, int]]]]:
    """Loop over the first indices of a piece's blocks, with `arrays` in logical order there.

    They start with the gradient, and end with the weights if the pass reads them.
    """
    span = piece.start, piece.stop
    ordered = arrays.copy()
    with ExitStack() as stack:
        if spec.channels_last:
            assert piece.scratch
            shapes = _shapes(job, piece.tensor)
            span = stack.enter_context(channels_last.chunks(shapes, *span))
            grads = channels_last.in_order(arrays[0][0], shapes, *span, piece.scratch, writes=False)
            ordered[0] = stack.enter_context(grads), BLOCK
            if spec.pass_.reads_weights:
                scratch = piece.scratch + pieces.piece_size(spec)
                weights = channels_last.in_order(arrays[-1][0], shapes + 2, *span, scratch, spec.pass_.writes)
                ordered[-1] = stack.enter_context(weights), BLOCK
        with loop(*span, BLOCK) as first:
            yield first, ordered


@contextmanager
def _blocks(spec: KernelSpec, job: Pointer, piece: Piece) -> Iterator[tuple[Value, Block, Noise]]:
    """Loop over a piece's blocks: each one's first index, the block, and the dither of its weights."""
    _, tensor, row, start, stop, *_ = piece
    order = order_for(spec)
    count = Pointer(row.load(STEP), I64).load(0)
    streams = [dither.WEIGHTS, *(slot.stream for slot in spec.slots)]
    noises = {stream: Noise.at_step(count, stream, order) for stream in streams}
    own = Pointer(job.load(fields.COEFFICIENTS), F32) + tensor * spec.pass_.num_coefficients
    coefficients = [own.load(k).spread(LANES) for k in range(spec.pass_.num_coefficients)]
    addresses = _operands(spec, job, tensor)
    arrays = [(Pointer(addresses.load(operands.GRAD), ELEMENTS[spec.grads]), BLOCK)]
    for k, node in enumerate(spec.pass_.matrices, operands.first_matrix(spec.pass_)):
        arrays.append((Pointer(addresses.load(k), ELEMENTS[node.detail[1]]), BLOCK))
    codes = [Pointer(row.load(column_of(k)), ELEMENTS[x.codec.dtype]) for k, x in enumerate(spec.layout)]
    arrays += [(codes[k], x.codec.codes_per_block) for k, x in enumerate(spec.layout) if x.every == 1]
    if spec.pass_.reads_weights:
        arrays.append((Pointer(row.load(WEIGHTS), ELEMENTS[spec.weights]), BLOCK))
    in_memory = [arrays[0][0], *[arrays[-1][0]] * spec.pass_.reads_weights]
    ahead = channels_last.further_ahead(_shapes(job, tensor)) if spec.channels_last else 0
    with _in_order(spec, job, piece, arrays) as (first, arrays):
        number = first >> (BLOCK.bit_length() - 1)
        parts = [(array + number * n, n) for array, n in arrays]
        nan = 0x80 if spec.packed else 0xFF  # so any rule skips the padding, whose state stays zero
        with whole_block(parts, stop - first, spec.pass_.writes, nan) as (grads, *rest):
            given = lines.spread_vectors(spec.pass_, addresses, first, stop - first)
            given += [rest.pop(0) for _ in spec.pass_.matrices]
            emitters: dict[str, CodecEmitter] = {}
            for k, slot in enumerate(spec.slots):
                element = I64 if slot.codec.scale_dtype == torch.int64 else I32
                scales = Pointer(row.load(column_of(k) + 1), element)
                noise = noises[slot.stream].of_block(number)
                if slot.every > 1:
                    emitters[slot.name] = Sampled(codes[k], slot.every, first, stop, noise)
                else:
                    kind = Ratio if spec.slots.keeps_ratio(slot) else EMITTERS[slot.codec.name]
                    emitters[slot.name] = kind(rest.pop(0), scales + number, noise, order)
            late = LateSlots(has_previous=first > start, is_last=first + BLOCK >= stop)
            for k, slot in enumerate(spec.slots):
                if slot.reference:
                    emitters[slot.name].follow(emitters[slot.reference], slot.rounding)
                if slot.reference and not spec.slots.keeps_ratio(slot):
                    late.add(emitters[slot.name], codes[k] + (number - 1) * slot.codec.codes_per_block)
            peak = gradient.header(arrays[0][0].address, number).load(0) if spec.packed else None
            weights = rest[::-1]
            upcoming = [grads, *weights]
            if spec.channels_last:  # their copies are in the cache already
                upcoming = [array + (first + ahead) for array in in_memory] + weights[1:]
            block = Block(spec, order, grads, peak, weights, emitters, late, coefficients, given, upcoming)
            yield first, block, noises[dither.WEIGHTS].of_block(number)


def sums(spec: KernelSpec, job: Pointer) -> None:
    """Find the sums of each piece. Adding those in order makes the totals independent of the threads."""
    with pieces.claimed(spec, job) as piece:
        totals = [Variable(constant(0, F64).spread(LANES)) for _ in spec.pass_.reductions]
        with _blocks(spec, job, piece) as (first, block, _):
            block.add_to(totals, piece.stop - first)
        results = Pointer(job.load(fields.SUMS), F64) + piece.number * len(totals)
        for k, total in enumerate(totals):
            results.store(k, total.value.reduce(Value.__add__))


def line_sums(spec: KernelSpec, job: Pointer) -> None:
    """Find the sums of rows, and of each band's columns. A block on the edge of two bands is read twice."""
    height, bands, each = map(job.load, (fields.HEIGHT, fields.BANDS, fields.PIECES_EACH))
    with pieces.claimed_numbers(job) as piece:
        tensor = piece / each
        number = piece - tensor * each
        band = number - number / bands * bands
        row = pieces.row_of(spec, job, tensor)
        own = _operands(spec, job, tensor)
        # The rows of one matrix, or of as many as fit in a piece.
        stretch = maximum(own.load(operands.ROWS), height) * own.load(operands.COLUMNS)
        start = number / bands * stretch + band * height * own.load(operands.COLUMNS)
        stop = minimum(start + height * own.load(operands.COLUMNS), (number / bands + 1) * stretch)
        stop = minimum(stop, row.load(SIZE))
        with _blocks(spec, job, Piece(piece, tensor, row, start & -BLOCK, stop)) as (first, block, _):
            skipped = maximum(start - first, 0)
            terms = [buffer + skipped for buffer in block.terms()]
            length = minimum(stop - first, BLOCK) - skipped
            lines.add_up(spec.pass_, own, terms, first + skipped, length, band, bands)


def copy(spec: KernelSpec, job: Pointer) -> None:
    """Write the argument of `on_matrix`."""
    dtype = spec.pass_.reductions[0].detail[1]
    with pieces.claimed(spec, job) as piece, _blocks(spec, job, piece) as (first, block, _):
        (terms,) = block.terms()
        stored = Pointer.on_stack(ELEMENTS[dtype], BLOCK)
        with loop(0, BLOCK, LANES) as i:
            stored.store(i, narrow(terms.load(i, LANES), dtype, PLAIN))
        address = _operands(spec, job, piece.tensor).load(operands.first_result(spec.pass_))
        (Pointer(address, stored.element) + first).copy_from(stored, minimum(piece.stop - first, BLOCK))


def step(spec: KernelSpec, job: Pointer) -> None:
    """Update weights and state, a block at a time."""
    with pieces.claimed(spec, job) as piece:
        edges = None
        if spec.pass_.accumulator:
            assert piece.scratch
            edges = factored.Piece(job, piece.scratch, piece.tensor, piece.start, piece.stop)
        skipped = Variable(-(-piece.stop & (BLOCK - 1)))  # less the padding
        with _blocks(spec, job, piece) as (first, block, noise):
            if edges:
                block.emitters[""] = factored.Factored(edges, first)
            update.step(block, noise, skipped)
        if edges:
            edges.merge()
        with when(skipped.value > 0):
            job.atomic("add", fields.SKIPPED, skipped.value)


SWEEPS = {"step": step, "sums": sums, "lines": line_sums, "copy": copy}

"""The CPU kernels, for any rule. Each takes a job."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce

import torch

from leanstep.backends.base import CODES, COLUMNS, FIRST, SCALES, SIZE, STEP, WEIGHTS, Recipe
from leanstep.backends.numba import factored
from leanstep.backends.numba import job as fields
from leanstep.backends.numba.codes import CODERS, ELEMENTS, Coder, Noise, narrow, widen
from leanstep.backends.numba.jit import LANES
from leanstep.backends.numba.vectors import (
    F32,
    F64,
    I32,
    I64,
    Array,
    Value,
    Variable,
    call,
    constant,
    loop,
    maximum,
    minimum,
    repeat_while,
    when,
    where,
)
from leanstep.codes import BLOCK, LIMIT
from leanstep.codes.dither import SLOT_WALKS, WEIGHT_WALK
from leanstep.rules.vocabulary import rebind

_VOCABULARY = {
    "sqrt": partial(call, "sqrt"),
    "power": partial(call, "pow"),
    "maximum": maximum,
    "sign": lambda x: where(x > 0, 1.0, where(x < 0, -1.0, 0.0)),
    "where": where,
    "divide": Value.__truediv__,
}


def piece_size(recipe: Recipe) -> int:
    """Elements that a thread claims at a time."""
    return factored.PIECE if recipe.rule.factored else 128 * BLOCK


def advance(recipe: Recipe, job: Array) -> None:
    """Count a step for each tensor and write its coefficients, after the clipping factor. One thread."""
    settings = Array(job.load(fields.SETTINGS), F64)
    values = [settings.load(k) for k in range(recipe.settings)]
    with loop(0, job.load(fields.TENSORS)) as tensor:
        counter = Array(Array(job.load(fields.TABLE), I64).load(tensor * COLUMNS + STEP), I64)
        step = counter.load(0) + 1
        counter.store(0, step)
        h = rebind(recipe.rule.coefficients, _VOCABULARY)(step.convert("sitofp", F64), tuple(values))
        for k, value in enumerate(h, 1):
            Array(job.load(fields.COEFFICIENTS), F32).store(
                tensor * (1 + len(h)) + k, value.convert("fptrunc", F32)
            )


@contextmanager
def _claimed_pieces(recipe: Recipe, job: Array) -> Iterator[tuple[Value, Value, Array, Value, Value]]:
    """Loop over the pieces that this thread wins: each one's number, tensor, table row and elements."""
    table, one = Array(job.load(fields.TABLE), I64), constant(1, I64)
    tensor, piece = Variable(constant(0, I64)), Variable(job.atomic("add", fields.CLAIMED, one))

    def start() -> Value:
        return (piece.value - table.load(tensor.value * COLUMNS + FIRST)) * piece_size(recipe)

    with repeat_while(lambda: piece.value < job.load(fields.PIECES)):
        with repeat_while(lambda: start() >= table.load(tensor.value * COLUMNS + SIZE)):
            tensor.value += 1
        row = table + tensor.value * COLUMNS
        yield piece.value, tensor.value, row, start(), minimum(start() + piece_size(recipe), row.load(SIZE))
        piece.value = job.atomic("add", fields.CLAIMED, one)


@contextmanager
def _whole_block(grads: Array, written: list[Array], length: Value) -> Iterator[list[Array]]:
    """The arrays themselves, or padded copies if fewer than BLOCK elements remain.

    Gradients are padded with NaN, so that under any rule the padding is skipped and its state stays zero.
    """
    arrays = [grads, *written]
    copies = [Array.on_stack(array.element, BLOCK) for array in arrays]
    pairs, short = list(zip(arrays, copies, strict=True)), length < BLOCK
    with when(short):
        for array, copy in pairs:
            copy.fill(0xFF if array is grads else 0, BLOCK)
            copy.copy_from(array, length)
    yield [Array(where(short, copy.address, array.address), array.element) for array, copy in pairs]
    with when(short):
        for array, copy in pairs[1:]:
            array.copy_from(copy, length)


def _gradient(recipe: Recipe, job: Array, tensor: Value) -> Array:
    return Array(Array(job.load(fields.GRADS), I64).load(tensor), ELEMENTS[recipe.grads])


def sum_squares(recipe: Recipe, job: Array) -> None:
    """Sum each piece's finite squared gradients. A sum per piece makes the total independent of threads."""
    with _claimed_pieces(recipe, job) as (piece, tensor, _, start, stop):
        total = Variable(constant(0, F64).spread(LANES))
        with (
            loop(start, stop, BLOCK) as first,
            _whole_block(_gradient(recipe, job, tensor) + first, [], stop - first) as (grads,),
        ):
            quick = Variable(constant(0, F32).spread(LANES))
            with loop(0, BLOCK, LANES) as i:
                g = widen(grads.load(i, LANES))
                quick.value += g * g
            block = Variable(quick.value.convert("fpext", F64))
            with when((~(quick.value < math.inf)).any()):  # float64 cannot overflow, but is half as wide
                block.value = constant(0, F64).spread(LANES)
                with loop(0, BLOCK, LANES) as i:
                    g = widen(grads.load(i, LANES))
                    finite = where(abs(g) < math.inf, g, 0.0).convert("fpext", F64)
                    block.value += finite * finite
            total.value += block.value
        Array(job.load(fields.SUMS), F64).store(piece, total.value.reduce(Value.__add__))


def step(recipe: Recipe, job: Array) -> None:
    """Update weights and state, a block at a time."""
    width = 1 + recipe.count_coefficients()
    slots = {k: code for k, code in enumerate(recipe.layout.codes) if code}
    scratch = factored.claim_scratch(job) if recipe.rule.factored else None
    with _claimed_pieces(recipe, job) as (_, tensor, row, start, stop):
        piece = factored.Piece(job, scratch, tensor, start, stop) if scratch else None
        coefficients = Array(job.load(fields.COEFFICIENTS), F32) + tensor * width
        h = [coefficients.load(k).spread(LANES) for k in range(width)]
        count = Array(row.load(STEP), I64).load(0)
        grads = _gradient(recipe, job, tensor)
        written = [Array(row.load(WEIGHTS), ELEMENTS[recipe.weights])]
        written += [Array(row.load(CODES + k), ELEMENTS[code.dtype]) for k, code in slots.items()]
        skipped = Variable(-(-stop & (BLOCK - 1)))  # less the padding
        with (
            loop(start, stop, BLOCK) as first,
            _whole_block(grads + first, [array + first for array in written], stop - first) as (g, p, *state),
        ):
            coders = {
                k: CODERS[code.name](
                    codes,
                    Array(row.load(SCALES + k), I32) + first / BLOCK,
                    Noise(first, count, SLOT_WALKS[k]),
                )
                for (k, code), codes in zip(slots.items(), state, strict=True)
            }
            if piece:
                coders[1] = factored.Factored(piece, first)
            _step_block(recipe, p, g, coders, h, Noise(first, count, WEIGHT_WALK), skipped)
        if piece:
            piece.merge()
        with when(skipped.value > 0):
            job.atomic("add", fields.SKIPPED, skipped.value)


def _step_block(
    recipe: Recipe,
    weights: Array,
    grads: Array,
    coders: dict[int, Coder],
    coefficients: list[Value],
    noise: Noise,
    skipped: Variable,
) -> None:
    """Several short loops beat one long one, whose chain of dependent instructions would stall the core."""
    clip, *h = coefficients
    zero = constant(0, F32).spread(LANES)
    largest = torch.finfo(recipe.weights).max
    update = rebind(recipe.rule.update, _VOCABULARY)
    for coder, following in itertools.pairwise(coders.values()):
        following.on_stored = coder.anchor

    with loop(0, BLOCK, LANES) as i:
        anchor = zero
        for coder in reversed(coders.values()):
            anchor = coder.unpack(i, anchor)

    with loop(0, BLOCK, LANES) as i:
        before, g = weights.load(i, LANES), widen(grads.load(i, LANES)) * clip
        old = [coders[k].get(i) if k in coders else zero for k in range(3)]
        p, *new = update(widen(before), g, *old, tuple(h), recipe.options)
        after = Variable(narrow(p, recipe.weights, noise.draw() if recipe.dithered else None))
        kept = {k: Variable(new[k]) for k in coders}

        # A square overflows well before its value passes a limit, so one cheap test clears most vectors.
        watched = g, *(new[k] for k in coders), p * 2.0**49 if recipe.weights == torch.float16 else p
        with when((~(reduce(Value.__add__, (x * x for x in watched)) < math.inf)).any()):
            sound = (abs(g) < math.inf) & (abs(p) <= largest)
            for k in coders:
                sound &= abs(new[k]) <= LIMIT
            skipped.value += (~sound).convert("zext", I32).reduce(Value.__add__).convert("zext", I64)
            after.value = where(sound, after.value, before)
            for k in coders:
                kept[k].value = where(sound, new[k], old[k])

        weights.store(i, after.value)
        for k, coder in coders.items():
            coder.put(i, kept[k].value)

    for coder in reversed(coders.values()):
        coder.finish()

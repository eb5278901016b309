"""One block of weights and state on the CPU: decode it, apply the rule, and encode it."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import NamedTuple

import torch

from leanstep.backends.base import RESIDUAL, Recipe
from leanstep.backends.numba.codes import Coder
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
    when,
    where,
)
from leanstep.backends.numba.weights import Noise, join, narrow, split, widen
from leanstep.codes import BLOCK, LIMIT
from leanstep.rules.vocabulary import rebind

VOCABULARY = {
    **{name: partial(call, name) for name in ("sqrt", "exp", "log")},
    "power": partial(call, "pow"),
    "minimum": minimum,
    "maximum": maximum,
    "sign": lambda x: where(x > 0, 1.0, where(x < 0, -1.0, 0.0)),
    "where": where,
    "divide": Value.__truediv__,
}


def finite_squares(values: Value) -> Value:
    """In float64, which cannot overflow but is half as wide."""
    finite = where(abs(values) < math.inf, values, 0.0).convert("fpext", F64)
    return finite * finite


class Block(NamedTuple):
    """Several short loops over it beat one long one, whose chain of instructions would stall the core."""

    recipe: Recipe
    grads: Array
    weights: list[Array]
    """The weights, and their residuals if they are compensated."""
    coders: dict[int, Coder]
    coefficients: list[Value]

    @contextmanager
    def _vectors(self) -> Iterator[tuple[Value, list[Value], list[Value], list[Value]]]:
        """Loop over each vector's offset, its weights as stored, the rule's arguments, and its results."""
        recipe, (clip, *h) = self.recipe, self.coefficients
        zero = constant(0, F32).spread(LANES)
        with loop(0, BLOCK, LANES) as i:
            anchor = zero
            for coder in reversed(self.coders.values()):
                anchor = coder.unpack(i, anchor)
        with loop(0, BLOCK, LANES) as i:
            stored = [array.load(i, LANES) for array in self.weights]
            p = join(*stored) if recipe.compensated else widen(*stored)
            g = widen(self.grads.load(i, LANES)) * (-clip if recipe.maximize else clip)
            old = [p, g, *(self.coders[k].get(i) if k in self.coders else zero for k in range(RESIDUAL))]
            yield i, stored, old, rebind(recipe.rule.update, VOCABULARY)(*old, tuple(h), recipe.options)

    def measure(self, weights: Variable, direction: Variable) -> None:
        """Add the finite squares of the weights and of the direction to these sums."""
        with self._vectors() as (_, _, (p, g, *_), new):
            weights.value += finite_squares(p)
            direction.value += finite_squares(where(abs(g) < math.inf, new[-1], 0.0))

    def step(self, noise: Noise, skipped: Variable) -> None:
        recipe, coders = self.recipe, self.coders
        for coder, following in itertools.pairwise(coders.values()):
            following.on_stored = coder.anchor

        with self._vectors() as (i, stored, (_, g, *old), (p, *new)):
            if recipe.compensated:
                rounded = [*split(p, recipe.weights, noise.draw())]
            else:
                rounded = [narrow(p, recipe.weights, noise.draw() if recipe.dithered else None)]
            slots = [new[k] for k in coders]
            before, after = [*stored, *(old[k] for k in coders)], list(map(Variable, [*rounded, *slots]))

            def keep_unless(moves: Value) -> None:
                for variable, kept in zip(after, before, strict=True):
                    variable.value = where(moves, variable.value, kept)

            # A square overflows well before its value passes a limit, so one cheap test clears most vectors.
            watched = g, *slots, p * 2.0**49 if recipe.weights == torch.float16 else p
            with when((~(reduce(Value.__add__, (x * x for x in watched)) < math.inf)).any()):
                sound = (abs(g) < math.inf) & (abs(p) <= torch.finfo(recipe.weights).max)
                for slot in slots:
                    sound &= abs(slot) <= LIMIT
                missed = ~sound & (g != 0) if recipe.skip_zeros else ~sound
                skipped.value += missed.convert("zext", I32).reduce(Value.__add__).convert("zext", I64)
                keep_unless(sound)
            if recipe.skip_zeros:
                keep_unless(g != 0)

            writers = [*(array.store for array in self.weights), *(coder.put for coder in coders.values())]
            for write, variable in zip(writers, after, strict=True):
                write(i, variable.value)

        for coder in reversed(coders.values()):
            coder.finish()

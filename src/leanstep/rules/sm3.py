"""SM3: Adagrad whose sum of squares is bounded by one accumulator for each axis."""

from typing import Any, NamedTuple

from leanstep.rules.base import UNUSED, Rule, Slot
from leanstep.rules.vocabulary import Real, Reals, divide, sqrt, where


class Options(NamedTuple):
    momentum: bool


def slots(settings: tuple[Any, ...], options: Options) -> tuple[Slot, Slot, Slot]:
    buffer = Slot("momentum_buffer", "momentum", optional=True, idle=not options.momentum)
    return buffer, UNUSED, UNUSED


def coefficients(step: Real, settings: Reals) -> Reals:
    lr, momentum, beta, eps, decay = settings
    return lr, 1 - momentum, where(beta > 0, beta, beta + 1), 1 - beta, eps, 1 - lr * decay


def update(p: Real, g: Real, m: Real, square: Real, unused: Real, h: Reals, options: Options) -> Reals:
    lr, momentum_gain, keep, gain, eps, shrink = h
    square = keep * square + gain * g * g
    u = where(g == 0, g, divide(g, sqrt(square + eps)))  # 0 / 0 otherwise, at eps = 0
    if options.momentum:
        m = m - momentum_gain * m + momentum_gain * u
        u = m
    return p * shrink - lr * u, m, square, unused


SM3 = Rule(slots, coefficients, update, factored=True, sparse=True)

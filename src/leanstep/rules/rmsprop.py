"""RMSprop, by torch.optim's formulas."""

from typing import Any, NamedTuple

from leanstep.rules.base import Rule, Slot
from leanstep.rules.vocabulary import Real, Reals, divide, sqrt


class Options(NamedTuple):
    momentum: bool
    centered: bool


def slots(settings: tuple[Any, ...], options: Options) -> tuple[Slot, Slot, Slot]:
    # torch's square_avg − grad_avg² would go negative once both are rounded, so we keep that difference.
    return (
        Slot("momentum_buffer", "momentum" if options.momentum else "unused", optional=True),
        Slot("variance" if options.centered else "square_avg", "square", signed=False),
        Slot("grad_avg", "momentum" if options.centered else "unused"),
    )


def coefficients(step: Real, settings: Reals) -> Reals:
    lr, alpha, momentum, eps, decay = settings
    return lr, alpha, 1 - alpha, momentum, eps, decay


def update(p: Real, g: Real, m: Real, v: Real, mean: Real, h: Reals, options: Options) -> Reals:
    lr, alpha, gain, momentum, eps, decay = h
    g = g + decay * p
    if options.centered:
        surprise = g - mean
        v = alpha * (v + gain * surprise * surprise)
        mean = mean + gain * surprise
    else:
        v = alpha * v + gain * g * g
    u = divide(g, sqrt(v) + eps)
    if options.momentum:
        m = momentum * m + u
        u = m
    return p - lr * u, m, v, mean


RMSPROP = Rule(slots, coefficients, update)

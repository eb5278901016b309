"""RMSprop, by torch.optim's formulas."""

from typing import Any, NamedTuple

from leanstep.rules.base import OtherForm, Rule, Slot
from leanstep.rules.vocabulary import Real, Reals, divide, sqrt


class Options(NamedTuple):
    momentum: bool
    centered: bool


def _less_square_of_mean(m: Real, square: Real, mean: Real) -> Real:
    return (square - mean * mean).clamp(min=0)


def _plus_square_of_mean(m: Real, variance: Real, mean: Real) -> Real:
    return variance + mean * mean


# torch's square_avg − grad_avg² would go negative once both are rounded, so we keep that difference.
VARIANCE = Slot("variance", "square", False, other_form=OtherForm("square_avg", _less_square_of_mean, True))
SQUARE = Slot("square_avg", "square", False, other_form=OtherForm("variance", _plus_square_of_mean, False))


def slots(settings: tuple[Any, ...], options: Options) -> tuple[Slot, Slot, Slot]:
    return (
        Slot("momentum_buffer", "momentum", optional=True, idle=not options.momentum),
        VARIANCE if options.centered else SQUARE,
        Slot("grad_avg", "momentum", optional=True, idle=not options.centered),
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

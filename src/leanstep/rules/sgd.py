"""SGD with momentum, by torch.optim's formulas."""

from typing import Any, NamedTuple

from leanstep.rules.base import UNUSED, Rule, Slot
from leanstep.rules.vocabulary import Real, Reals, where


class Options(NamedTuple):
    momentum: bool
    nesterov: bool


def slots(settings: tuple[Any, ...], options: Options) -> tuple[Slot, Slot, Slot]:
    buffer = Slot("momentum_buffer", "momentum", optional=True, idle=not options.momentum, starts_count=True)
    return buffer, UNUSED, UNUSED


def coefficients(step: Real, settings: Reals) -> Reals:
    lr, momentum, dampening, decay = settings
    return lr, momentum, where(step == 1, step, 1 - dampening), decay


def update(p: Real, g: Real, m: Real, s1: Real, s2: Real, h: Reals, options: Options) -> Reals:
    lr, momentum, gain, decay = h
    u = g + decay * p
    if options.momentum:
        m = momentum * m + gain * u
        u = u + momentum * m if options.nesterov else m
    return p - lr * u, m, s1, s2, u


SGD = Rule(slots, coefficients, update, sparse=True)

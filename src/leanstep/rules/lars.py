"""LARS: momentum whose every addition is a fixed share of the length of the tensor's weights."""

from typing import Any

from leanstep.rules.base import UNUSED, Rule, Slot
from leanstep.rules.sgd import Options
from leanstep.rules.vocabulary import Real, Reals, where


def slots(settings: tuple[Any, ...], options: Options) -> tuple[Slot, Slot, Slot]:
    # It holds the learning rate, so it is not SGD's momentum_buffer.
    return Slot("velocity", "momentum", optional=True, idle=not options.momentum), UNUSED, UNUSED


def coefficients(step: Real, settings: Reals) -> Reals:
    lr, momentum, decay, trust, adaptive, weight_norm, grad_norm = settings
    local = trust * weight_norm / (grad_norm + decay * weight_norm)
    return where(adaptive * weight_norm * grad_norm > 0, lr * local, lr), momentum, decay


def update(p: Real, g: Real, m: Real, s1: Real, s2: Real, h: Reals, options: Options) -> Reals:
    rate, momentum, decay = h
    u = rate * (g + decay * p)
    if options.momentum:
        m = momentum * m + u
        u = u + momentum * m if options.nesterov else m
    return p - u, m, s1, s2, g


LARS = Rule(slots, coefficients, update, measured=True)

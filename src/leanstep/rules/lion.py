"""Lion: the sign of a blend of momentum and gradient."""

from typing import Any

from leanstep.rules.base import UNUSED, NoOptions, Rule, Slot
from leanstep.rules.vocabulary import Real, Reals, sign


def slots(settings: tuple[Any, ...], options: NoOptions) -> tuple[Slot, Slot, Slot]:
    return Slot("exp_avg", "momentum"), UNUSED, UNUSED


def coefficients(step: Real, settings: Reals) -> Reals:
    lr, beta1, beta2, decay = settings
    return lr, beta1, 1 - beta1, 1 - beta2, 1 - lr * decay


def update(p: Real, g: Real, m: Real, s1: Real, s2: Real, h: Reals, options: NoOptions) -> Reals:
    lr, beta1, gain1, gain2, shrink = h
    return p * shrink - lr * sign(beta1 * m + gain1 * g), m - gain2 * m + gain2 * g, s1, s2


LION = Rule(slots, coefficients, update)

"""LAMB: AdamW's direction, stretched to the length of each tensor's weights."""

from typing import Any

from leanstep.rules.adam import first_moment
from leanstep.rules.base import UNUSED, NoOptions, Rule, Slot
from leanstep.rules.vocabulary import Real, Reals, divide, power, sqrt, where


def slots(settings: tuple[Any, ...], options: NoOptions) -> tuple[Slot, Slot, Slot]:
    return first_moment(*settings[1:3]), Slot("exp_avg_sq", "square", signed=False), UNUSED


def coefficients(step: Real, settings: Reals) -> Reals:
    lr, beta1, beta2, eps, decay, adaptive, weight_norm, direction_norm = settings
    rate = where(adaptive * weight_norm * direction_norm > 0, lr * weight_norm / direction_norm, lr)
    first, second = 1 / (1 - power(beta1, step)), 1 / sqrt(1 - power(beta2, step))
    return 1 - beta1, beta2, 1 - beta2, first, second, eps, decay, rate


def update(p: Real, g: Real, m: Real, v: Real, s2: Real, h: Reals, options: NoOptions) -> Reals:
    gain1, beta2, gain2, first, second, eps, decay, rate = h
    m = m - gain1 * m + gain1 * g
    v = beta2 * v + gain2 * g * g
    u = first * divide(m, sqrt(v) * second + eps) + decay * p
    return p - rate * u, m, v, s2, u


LAMB = Rule(slots, coefficients, update, measured=True)

"""AdEMAMix: AdamW with a second, much slower momentum."""

from typing import Any

from leanstep.rules.adam import first_moment
from leanstep.rules.base import NoOptions, Rule, Slot
from leanstep.rules.vocabulary import Real, Reals, divide, exp, log, minimum, power, sqrt, where


def slots(settings: tuple[Any, ...], options: NoOptions) -> tuple[Slot, Slot, Slot]:
    # A step changes the slow momentum by 1e-4, and 8 bits would leave mostly rounding noise.
    square = Slot("exp_avg_sq", "square", signed=False)
    return first_moment(*settings[1:3]), square, Slot("exp_avg_slow", "delicate")


def coefficients(step: Real, settings: Reals) -> Reals:
    lr, beta1, beta2, beta3, alpha, t_alpha, t_beta3, eps, decay = settings
    alpha = where(step < t_alpha, alpha * step / t_alpha, alpha)
    progress = step / t_beta3  # the half-life grows linearly, from that of β₁
    rising = exp(1 / ((1 - progress) / log(beta1) + progress / log(beta3)))
    beta3 = where(step < t_beta3, minimum(rising, beta3), beta3)
    fast, correction = lr / (1 - power(beta1, step)), 1 / sqrt(1 - power(beta2, step))
    return 1 - beta1, beta2, 1 - beta2, 1 - beta3, fast, lr * alpha, correction, eps, 1 - lr * decay


def update(p: Real, g: Real, m: Real, v: Real, s: Real, h: Reals, options: NoOptions) -> Reals:
    gain1, beta2, gain2, gain3, fast, slow, correction, eps, shrink = h
    m = m - gain1 * m + gain1 * g
    v = beta2 * v + gain2 * g * g
    s = s + gain3 * (g - s)
    return p * shrink - divide(fast * m + slow * s, sqrt(v) * correction + eps), m, v, s


ADEMAMIX = Rule(slots, coefficients, update)

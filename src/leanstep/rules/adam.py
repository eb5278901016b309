"""Adam and AdamW, by torch.optim's formulas."""

from typing import Any, NamedTuple

from leanstep.rules.base import Rule, Slot
from leanstep.rules.vocabulary import Real, Reals, divide, maximum, minimum, power, sqrt


class Options(NamedTuple):
    decoupled: bool
    amsgrad: bool
    coarse: bool
    """The moments are rounded so coarsely that m / √v could pass its bound."""


def first_moment(beta1: float, beta2: float) -> Slot:
    """|m| / √v is bounded only if m² decays faster than v."""
    return Slot("exp_avg", "bounded" if beta1**2 < beta2 else "delicate")


def slots(settings: tuple[Any, ...], options: Options) -> tuple[Slot, Slot, Slot]:
    # At 8 bits a running maximum of v would ratchet up on the rounding noise.
    return (
        first_moment(*settings[1:3]),
        Slot("exp_avg_sq", "delicate" if options.amsgrad else "square", signed=False),
        Slot("max_exp_avg_sq", "delicate", signed=False, optional=True, idle=not options.amsgrad),
    )


def coefficients(step: Real, settings: Reals) -> Reals:
    lr, beta1, beta2, eps, decay = settings
    step_size = lr / (1 - power(beta1, step))
    correction = 1 / sqrt(1 - power(beta2, step))
    return 1 - beta1, beta2, 1 - beta2, step_size, correction, eps, decay, 1 - lr * decay


def update(p: Real, g: Real, m: Real, v: Real, v_max: Real, h: Reals, options: Options) -> Reals:
    gain1, beta2, gain2, step_size, correction, eps, decay, shrink = h
    if options.decoupled:
        p = p * shrink
    else:
        g = g + decay * p
    m = m - gain1 * m + gain1 * g  # exact at β₁ = 0, and unbiased by float32 rounding near β₁ = 1
    v = beta2 * v + gain2 * g * g
    if options.amsgrad:
        v_max = maximum(v_max, v)
    root = sqrt(v_max if options.amsgrad else v)
    if options.coarse:  # no gradients can take exact moments further, by the Cauchy–Schwarz inequality
        most = root * (gain1 / sqrt(gain2 * (1 - (1 - gain1) * (1 - gain1) / beta2)))
        m = maximum(minimum(m, most), -most)
    u = divide(m, root * correction + eps)
    return p - step_size * u, m, v, v_max, u


ADAM = Rule(slots, coefficients, update)

"""Adam and AdamW, by torch.optim's formulas."""

from typing import Any, NamedTuple

from leanstep.rules.base import Rule, Slot
from leanstep.rules.vocabulary import Real, Reals, divide, maximum, power, sqrt, where


class Options(NamedTuple):
    decoupled: bool
    amsgrad: bool
    maximize: bool
    skip_zeros: bool = False


def slots(settings: tuple[Any, ...], options: Options) -> tuple[Slot, Slot, Slot]:
    _, beta1, beta2, _, _ = settings
    # |m| / √v is bounded only if m² decays faster than v. At 8 bits a running maximum of v would
    # ratchet up on the rounding noise.
    return (
        Slot("exp_avg", "bounded" if beta1**2 < beta2 else "delicate"),
        Slot("exp_avg_sq", "delicate" if options.amsgrad else "square", signed=False),
        Slot("max_exp_avg_sq", "delicate" if options.amsgrad else "unused", signed=False, optional=True),
    )


def coefficients(step: Real, settings: Reals) -> Reals:
    lr, beta1, beta2, eps, decay = settings
    step_size = lr / (1 - power(beta1, step))
    correction = 1 / sqrt(1 - power(beta2, step))
    return 1 - beta1, beta2, 1 - beta2, step_size, correction, eps, decay, 1 - lr * decay


def update(p: Real, g: Real, m: Real, v: Real, v_max: Real, h: Reals, options: Options) -> Reals:
    gain1, beta2, gain2, step_size, correction, eps, decay, shrink = h
    idle, old_p, old_m, old_v = g == 0, p, m, v
    if options.maximize:
        g = -g
    if options.decoupled:
        p = p * shrink
    else:
        g = g + decay * p
    m = m - gain1 * m + gain1 * g  # exact at β₁ = 0, and unbiased by float32 rounding near β₁ = 1
    v = beta2 * v + gain2 * g * g
    square = v
    if options.amsgrad:
        v_max = maximum(v_max, v)
        square = v_max
    p = p - step_size * divide(m, sqrt(square) * correction + eps)
    if options.skip_zeros:
        p, m, v = where(idle, old_p, p), where(idle, old_m, m), where(idle, old_v, v)
    return p, m, v, v_max


ADAM = Rule(slots, coefficients, update)

"""The LAMB and LARS of bitsandbytes: Adam and SGD whose step is shortened, but never stretched.

A direction may be at most `max_unorm` times as long as the weights. Weights that are all zero set no limit.
"""

from leanstep.rules.adam import ADAM
from leanstep.rules.sgd import SGD
from leanstep.rules.vocabulary import Real, Reals, power, sqrt, where


def lamb_coefficients(step: Real, settings: Reals) -> Reals:
    lr, beta1, beta2, eps, decay, corrected, as_cuda, max_unorm, weight_norm, direction_norm = settings
    first = where(corrected > 0, 1 - power(beta1, step), corrected + 1)
    second = where(corrected > 0, sqrt(1 - power(beta2, step)), corrected + 1)
    # Adam's direction is m / (√v/second + eps). bitsandbytes measures it with both corrections on CUDA,
    # and with neither on the CPU.
    length, limit = direction_norm / where(as_cuda > 0, first, second), max_unorm * weight_norm
    rate = where((length > limit) & (limit > 0), lr * limit / length, lr)
    return 1 - beta1, beta2, 1 - beta2, rate / first, 1 / second, eps, decay, 1 - lr * decay


def lars_coefficients(step: Real, settings: Reals) -> Reals:
    lr, momentum, dampening, decay, max_unorm, weight_norm, length = settings
    limit = max_unorm * weight_norm
    rate = where((length > limit) & (limit > 0), lr * limit / length, lr)
    return rate, momentum, where(step == 1, step, 1 - dampening), decay


LAMB = ADAM._replace(coefficients=lamb_coefficients, measured=True)
LARS = SGD._replace(coefficients=lars_coefficients, measured=True)

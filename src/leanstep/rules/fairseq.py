"""fairseq's Adam, which adds eps before the bias correction."""

from leanstep.rules.adam import ADAM
from leanstep.rules.vocabulary import Real, Reals, power, sqrt


def coefficients(step: Real, settings: Reals) -> Reals:
    lr, beta1, beta2, eps, decay = settings
    correction = 1 / sqrt(1 - power(beta2, step))
    step_size = lr / (1 - power(beta1, step))
    return 1 - beta1, beta2, 1 - beta2, step_size, correction, eps * correction, decay, 1 - lr * decay


FAIRSEQ_ADAM = ADAM._replace(coefficients=coefficients)

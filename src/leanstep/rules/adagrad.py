"""Adagrad, by torch.optim's formulas."""

from typing import Any

from leanstep.rules.base import UNUSED, NoOptions, Rule, Slot
from leanstep.rules.vocabulary import Real, Reals, divide, sqrt, where


def slots(settings: tuple[Any, ...], options: NoOptions) -> tuple[Slot, Slot, Slot]:
    return Slot("sum", "square", signed=False), UNUSED, UNUSED


def coefficients(step: Real, settings: Reals) -> Reals:
    lr, lr_decay, initial, eps, decay = settings
    return lr / (1 + (step - 1) * lr_decay), initial, eps, decay


def update(p: Real, g: Real, total: Real, s1: Real, s2: Real, h: Reals, options: NoOptions) -> Reals:
    lr, initial, eps, decay = h
    g = g + decay * p
    total = where(total == 0, initial, total) + g * g  # all state starts from zero
    return p - lr * divide(g, sqrt(total) + eps), total, s1, s2


ADAGRAD = Rule(slots, coefficients, update, sparse=True)

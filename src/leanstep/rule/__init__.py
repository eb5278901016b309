"""The language of rules: an optimizer's arithmetic, written once and traced for every back end."""

from leanstep.rule import ops
from leanstep.rule.define import Rule, rule
from leanstep.rule.hyperparams import Count, Flag, Fraction, NonNegative, Real
from leanstep.rule.kinds import Array, AxisMaxima, Momentum, Square, Statistic, Weights
from leanstep.rule.ops import Value
from leanstep.rule.tracing import Hyperparams, State

__all__ = [
    "Array",
    "AxisMaxima",
    "Count",
    "Flag",
    "Fraction",
    "Hyperparams",
    "Momentum",
    "NonNegative",
    "Real",
    "Rule",
    "Square",
    "State",
    "Statistic",
    "Value",
    "Weights",
    "ops",
    "rule",
]

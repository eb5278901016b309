"""The language of rules: an optimizer's arithmetic, written once and traced for every back end.

The names in ``__all__``, and those in ``ops.__all__``, are public. docs/rules.md teaches them.
"""

from leanstep.rule import ops
from leanstep.rule.define import rule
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
    "Square",
    "State",
    "Statistic",
    "Value",
    "Weights",
    "ops",
    "rule",
]

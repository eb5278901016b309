"""The kinds of state that a rule can declare."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from leanstep.rule.ops import Per


class OtherForm(NamedTuple):
    """The same quantity as it is kept under other options."""

    name: str
    convert: Callable[[Tensor, Mapping[str, Tensor]], Tensor]
    """From its values in that form, and those of all slots, to its values in this form."""
    wins: bool
    """Whether it replaces the slot where state has both."""


@dataclass(frozen=True, kw_only=True)
class Slot:
    """One value for each weight, which `state_bits` quantizes."""

    signed: ClassVar[bool] = True
    takes_spread_rates: ClassVar[bool] = True
    """Of the dither, if it is signed and not relative."""
    fades: ClassVar[bool] = False
    """Whether it decays quickly enough for the quick rounding of the relative codec."""
    relative_to: str | None = None
    """The name of a `Square` v, as the author's claim that |m| / √v is bounded. It gets a better codec."""
    min_bits: int = 4
    """16 or 32 for a value that cannot take a few percent of rounding noise."""
    init: Callable[[Tensor], Tensor] | None = None
    """From weights to their first values. Without it, they are zero."""
    starts_count: bool = False
    """The rule's first step treats it apart, so the step count starts with it, and torch keeps none."""
    other_form: OtherForm | None = None
    every: int = 1
    """Keep only one element in so many, in 16 bits or more. The others read as NaN."""


class Momentum(Slot):
    """A slot of either sign."""


class SensitiveMomentum(Momentum):
    """A momentum that is rounded with the dither's `RATES`, and not its `SPREAD_RATES`.

    `RATES` leave less error in each step. But weights that add up the momentum itself, as SGD's do, then
    drift under gradients that repeat. `benchmarks/rounding.py` measures drift. In doubt, use `Momentum`.
    """

    takes_spread_rates = False


class FadingMomentum(Momentum):
    """A relative momentum whose β is at most `relative.QUICK_BETA`, so that the quick rounding will do."""

    fades = True


class Square(Slot):
    """A slot that is never negative, such as a second moment."""

    signed = False


@dataclass(frozen=True, kw_only=True)
class Weights(Slot):
    """A slot that starts as the weights, in float32. If it is never assigned, bfloat16 weights stay that."""

    min_bits: int = 32
    init: Callable[[Tensor], Tensor] | None = torch.clone


@dataclass(frozen=True)
class AxisMaxima:
    """An upper bound on a value that is never negative, kept as one accumulator for each axis.

    An element reads the least of its accumulators. Writing raises each to the largest value along its axis.
    """


@dataclass(frozen=True)
class Statistic:
    """One float for each row, column, matrix or tensor, or one in the groups for the whole optimizer."""

    per: Per
    signed: bool = True
    init: Callable[[Mapping[str, Any]], float] = lambda options: 0.0
    """For the whole optimizer: from the first group's options to the first value. Others start at zero."""
    is_float64: bool = False
    """For a sum over all steps, of which each tensor has one."""


@dataclass(frozen=True)
class Array:
    """So many numbers for each tensor, zero at first and never negative. `ops.on_tensors` takes them."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32


Kind = Slot | AxisMaxima | Statistic | Array

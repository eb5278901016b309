"""The functions that a rule may call.

These are the torch meanings. The other back ends bind the same names to their own with `rebind`.
"""

import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

Real = Any
"""Floats as the back end holds them: a torch tensor, a Triton tile or an LLVM vector."""

Reals = tuple[Real, ...]

sqrt = torch.sqrt
power = torch.pow
exp = torch.exp
log = torch.log
minimum = torch.minimum
maximum = torch.maximum
sign = torch.sign
where = torch.where
divide = torch.div
"""`/` for a denominator that is not negative. Triton compiles it to three instructions in place of nine."""


def rebind(function: Callable[..., Any], names: Mapping[str, Any]) -> Callable[..., Any]:
    """A copy of `function` in which the global `names` have new meanings."""
    return types.FunctionType(function.__code__, {**function.__globals__, **names}, function.__name__)

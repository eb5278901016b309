"""A parameter group's options, in the terms of rules, codes and back ends."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep.backends import Recipe
from leanstep.codes import Layout
from leanstep.codes.layout import choose_code
from leanstep.rules import Rule, Slot


@functools.cache
def _layout(slots: tuple[Slot, ...], bits: int, double: bool) -> Layout:
    return Layout(tuple(s.name for s in slots), tuple(choose_code(s.kind, bits, double) for s in slots))


class Config(NamedTuple):
    """What decides a group's codes and kernels. The settings, which a scheduler changes, are not in it."""

    rule: Rule
    options: tuple[bool, ...]
    settings: int
    slots: tuple[Slot, ...]
    state_bits: int
    min_quantized_numel: int
    weight_rounding: str
    backend: str

    def layout(self, param: Tensor) -> Layout:
        """How the state of `param` is stored."""
        bits = self.state_bits if param.numel() >= self.min_quantized_numel else 32
        return _layout(self.slots, bits, param.dtype in (torch.float64, torch.complex128))

    def recipe(self, param: Tensor, grad: Tensor) -> Recipe:
        """The kernel that `param` needs."""
        dithered = self.weight_rounding == "stochastic" and param.dtype in (torch.bfloat16, torch.float16)
        layout = self.layout(param)
        return Recipe(self.rule, self.options, self.settings, layout, param.dtype, grad.dtype, dithered)

"""The iteration that takes Muon's momentum to a nearly orthogonal matrix."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._compat.torch_private import cpu_multiplies_bfloat16
from leanstep.rule import parsers

Triple = tuple[float, ...]

COEFFICIENTS = 3.4445, -4.775, 2.0315
MOST_STEPS = 99

_MOST_GROWTH = 3e5
"""In the Gram form, each step multiplies a rounding error of 10⁻⁷ by a². Past this, it starts afresh."""

_SPLIT_FROM = 256
"""From so many rows on, it pays to compute only three quarters of a symmetric product."""


def parse_coefficients(name: str, value: Any) -> Any:
    """One triple, or one for each step."""
    triple = parsers.several(3, parsers.finite)
    if isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple):
        if len(value) > MOST_STEPS:
            raise ValueError(f"{name} has {len(value)} steps, and the limit is {MOST_STEPS}.")
        return tuple(tuple(map(float, triple(f"{name}[{k}]", item))) for k, item in enumerate(value))
    return tuple(map(float, triple(name, value)))


def parse_steps(name: str, value: Any) -> int:
    if (steps := parsers.count(name, value)) > MOST_STEPS:
        raise ValueError(f"{name} must be at most {MOST_STEPS}, not {steps}.")
    return steps


def schedule(coefficients: Any, steps: int) -> tuple[Triple, ...]:
    """A triple for each step. A list that is too short repeats its last."""
    given = coefficients if isinstance(coefficients[0], tuple) else (coefficients,)
    if len(given) > max(steps, 1):
        raise ValueError(f"ns_coefficients has {len(given)} steps, but ns_steps is {steps}. Raise ns_steps.")
    return tuple(given[min(k, len(given) - 1)] for k in range(steps))


def _symmetric(left: Tensor, right: Tensor, beta: float = 0, alpha: float = 1) -> Tensor:
    """beta·left + alpha·left·rightᵀ, where that is known to be symmetric."""
    count, size, _ = left.shape

    def part(rows: slice, columns: slice) -> Tensor:
        added = left[:, rows, columns] if beta else left.new_empty(())
        return torch.baddbmm(added, left[:, rows], right[:, columns].mT, beta=beta, alpha=alpha)

    if size < _SPLIT_FROM or not left.is_cpu:
        return part(slice(None), slice(None))
    upper = slice(size // 2)
    lower = slice(size // 2, size)
    result = left.new_empty(count, size, size)
    result[:, upper] = part(upper, slice(None))
    result[:, lower, lower] = part(lower, lower)
    result[:, lower, upper] = result[:, upper, lower].mT
    return result


def _direct(x: Tensor, steps: Sequence[Triple]) -> Tensor:
    for a, b, c in steps:
        gram = _symmetric(x, x)
        x = torch.baddbmm(x, _symmetric(gram, gram, b, c), x, beta=a)
    return x


def _by_gram(x: Tensor, steps: Sequence[Triple]) -> Tensor:
    """The same in float32, on the small matrix x·xᵀ alone. Every factor is a polynomial in that matrix."""
    x = x.float()
    while steps:
        growths = (math.prod(a * a for a, _, _ in steps[:k]) for k in range(1, len(steps) + 1))
        count = max(1, sum(growth <= _MOST_GROWTH for growth in growths))
        gram = _symmetric(x, x)
        product = x
        for k, (a, b, c) in enumerate(steps[:count]):
            factor = _symmetric(gram, gram, b, c)
            factor.diagonal(dim1=1, dim2=2).add_(a)
            product = _symmetric(factor, product) if k else factor
            if k + 1 < count:
                gram = _symmetric(_symmetric(factor, gram), factor)
        x = product @ x
        steps = steps[count:]
    return x


class NewtonSchulz(NamedTuple):
    """A function for `on_matrix`: X ← a·X + (b·A + c·A²)·X with A = X·Xᵀ, for each triple."""

    steps: tuple[Triple, ...]
    eps: float

    def __call__(self, stack: Tensor) -> Tensor:
        is_tall = stack.shape[1] > stack.shape[2]
        norms = torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True)
        x = stack.div_(norms.clamp(min=max(self.eps, torch.finfo(torch.float32).tiny)))
        x = x.mT if is_tall else x
        aspect = x.shape[2] / x.shape[1]
        if x.is_cpu and aspect >= (5 if cpu_multiplies_bfloat16() else 1.5):
            x = _by_gram(x, self.steps)
        else:
            x = _direct(x.float() if x.is_cpu and not cpu_multiplies_bfloat16() else x, self.steps)
        return x.mT if is_tall else x

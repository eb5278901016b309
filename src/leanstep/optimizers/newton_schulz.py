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
"""From so many rows on, a CPU takes one matrix at a time, and three quarters of each symmetric product."""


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
    if count > 1 or size < _SPLIT_FROM or not left.is_cpu:
        return torch.baddbmm(left if beta else left.new_empty(()), left, right.mT, beta=beta, alpha=alpha)
    half = size // 2
    result = left.new_empty(size, size)
    added = left[0] if beta else result
    torch.addmm(added[:half], left[0, :half], right[0].T, beta=beta, alpha=alpha, out=result[:half])
    corner = torch.addmm(added[half:, half:], left[0, half:], right[0, half:].T, beta=beta, alpha=alpha)
    result[half:, half:] = corner
    result[half:, :half] = result[:half, half:].T
    return result[None]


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


def _on_cpu(x: Tensor, steps: Sequence[Triple]) -> Tensor:
    """The Gram form has less to do from 1.5 columns per row on, but bfloat16 is over twice as fast."""
    aspect = x.shape[2] / x.shape[1]
    if cpu_multiplies_bfloat16():
        return _by_gram(x, steps) if aspect >= 5 else _direct(x, steps)
    return _by_gram(x, steps) if aspect >= 1.5 else _direct(x.float(), steps)


class NewtonSchulz(NamedTuple):
    """A function for `on_matrix`: X ← a·X + (b·A + c·A²)·X with A = X·Xᵀ, for each triple."""

    steps: tuple[Triple, ...]
    eps: float

    def __call__(self, stack: Tensor) -> Tensor:
        is_tall = stack.shape[1] > stack.shape[2]
        norms = torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True)
        x = stack.div_(norms.clamp(min=max(self.eps, torch.finfo(torch.float32).tiny)))
        x = x.mT if is_tall else x
        if not x.is_cpu:
            x = _direct(x, self.steps)
        else:
            for part in x.split(1) if x.shape[1] >= _SPLIT_FROM else [x]:
                part.copy_(_on_cpu(part.contiguous(), self.steps))
        return x.mT if is_tall else x

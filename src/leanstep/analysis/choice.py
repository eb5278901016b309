"""Choose the bits of each tensor's state and gradient from its measured errors."""

import itertools
import math
from collections.abc import Sequence

from leanstep.analysis.drift import EIGHT, FOUR, GRADIENTS, SIXTEEN
from leanstep.analysis.saved import Drift
from leanstep.engine.hyperparams import COMMON

_BYTES_PER_PARAM = {4: 1 + 1 / 16, 8: 2 + 1 / 32, 16: 4, 32: 8}

_FEWEST_STEPS = 100
"""The first steps have next to no error at any width, so a shorter watch does not earn 4 bits."""

Errors = dict[int, float]
"""A tensor's error at each width that it may have, the narrowest first."""


def count_bytes(sizes: Sequence[int], widths: Sequence[int]) -> float:
    return sum(size * _BYTES_PER_PARAM[bits] for size, bits in zip(sizes, widths, strict=True))


def _errors(drift: Drift) -> list[Errors]:
    """A small tensor keeps 32 bits, and one that was not measured gets the default."""
    found = []
    for size, span, *errors in zip(
        drift.sizes, drift.spans, *map(drift.errors, (FOUR, EIGHT, SIXTEEN)), strict=True
    ):
        measured = {bits: x for bits, x in zip((4, 8, 16), errors, strict=True) if not math.isnan(x)}
        if span < _FEWEST_STEPS:
            measured.pop(4, None)
        is_large = size >= COMMON["min_quantized_numel"]
        found.append(({**measured, 32: 0.0} if measured else {8: 0.0}) if is_large else {32: 0.0})
    return found


def _spend(budget: float, sizes: Sequence[int], errors: Sequence[Errors]) -> list[int]:
    widths = list(map(min, errors))
    left = budget - count_bytes(sizes, widths)
    if left < 0:
        raise ValueError(f"max_bytes is too small: the state takes at least {budget - left:,.0f} bytes.")
    steps = []
    for k, own in enumerate(errors):
        gain = math.inf
        for bits, wider in itertools.pairwise(own):
            added = _BYTES_PER_PARAM[wider] - _BYTES_PER_PARAM[bits]
            # The squared error that each byte saves. A tensor's steps must stay in their order.
            gain = min(gain, (own[bits] ** 2 - own[wider] ** 2) / added)
            steps.append((-gain, bits, k, wider, added * sizes[k]))
    for loss, bits, k, wider, cost in sorted(steps):
        if widths[k] == bits and (loss < 0 or bits < 8) and cost <= left:
            widths[k] = wider
            left -= cost
    return widths


def state_bits(drift: Drift, limit: float | None, budget: float | None) -> list[int]:
    """Each tensor's bits: the fewest that keep its error within `limit`, or the best use of `budget`."""
    if budget is not None:
        return _spend(budget, drift.sizes, _errors(drift))
    return [min(bits for bits, error in own.items() if error <= (limit or 0)) for own in _errors(drift)]


def take_packed_gradients(drift: Drift, widths: Sequence[int], limit: float) -> list[bool | None]:
    """Whether each tensor stays within `limit` with 8-bit gradients too. None if it is small or unmeasured.

    The two roundings are independent, so their errors add as squares. Where a budget has left the state's own
    error above the limit, the gradients are judged alone.
    """
    answers = []
    for size, bits, own, error in zip(
        drift.sizes, widths, _errors(drift), drift.errors(GRADIENTS), strict=True
    ):
        is_judged = size >= COMMON["min_quantized_numel"] and not math.isnan(error)
        answers.append(
            math.hypot(error, own[bits] if own[bits] <= limit else 0) <= limit if is_judged else None
        )
    return answers

"""Tell moments from floats that a program has made of codes, by a cast or by arithmetic.

A program that was written for torch takes codes for moments, and nothing but the values shows it.
"""

import math

import torch
from torch import Tensor

from leanstep.state import stored
from leanstep.state.layout import spans


def _first_used_span(flat: Tensor) -> slice:
    """The first span that is not all zero, as a sample of the whole."""
    return next((span for span in spans(flat) if flat[span].any()), slice(0, 0))


def are_cast_codes(floats: Tensor) -> bool:
    """Whether these are whole numbers of the size that codes have."""
    flat = floats.view(-1)
    sizes = flat[_first_used_span(flat)].abs()
    return bool(len(sizes) and 32 <= sizes.max() <= 255 and torch.equal(sizes, sizes.round()))


def _factor(values: Tensor, base: Tensor) -> float | None:
    """The size of the one number, if any, that turns `base` into `values` wherever those are not zero."""
    ratios = values[values != 0] / base[values != 0].to(values)
    is_one = ratios.isfinite().all() and torch.allclose(ratios, ratios[0], rtol=2**-7, atol=0)
    return abs(float(ratios[0])) if is_one else None


def _is_lattice(sizes: Tensor) -> bool:
    """Whether these distinct magnitudes are multiples of one unit, about as many as a byte can count."""
    if not 1 < len(sizes) <= 255:
        return False
    multiples = sizes / sizes[-1] * (sizes[-1] / sizes.diff().min()).round()
    return bool(32 <= multiples[-1] <= 255 and (multiples - multiples.round()).abs().max() < 1e-3)


def come_from_codes(floats: Tensor, before: stored.StoredState | None, name: str) -> bool:
    """Whether these floats look like arithmetic on a slot's codes, as `0.5 * codes` is.

    `before` is the state in which they have replaced the slot `name`, if that is known.
    """
    span = _first_used_span(floats.view(-1))
    sample = floats.view(-1)[span].float()
    sizes = sample[sample != 0].abs().unique()
    if len(sizes) == 0 or are_cast_codes(sample):
        return len(sizes) > 0
    has_size_of_codes = len(sizes) > 1 and 16 <= sizes[-1] <= 256
    codes = before.tensors.get(name) if before else None
    if before is None or codes is None or codes.is_floating_point():
        return bool(has_size_of_codes) or _is_lattice(sizes)
    if codes.shape != floats.shape:
        return False
    moments = before.layout.read(before.tensors, span, floats.device)[name].view(-1)[: len(sample)]
    of_codes = _factor(sample, codes.view(-1)[span])
    of_moments = _factor(sample, moments)
    if of_codes and of_moments:  # under equal scales it is a multiple of both, and we take the nearer
        return abs(math.log(of_codes)) < abs(math.log(of_moments))
    return bool(of_codes or (has_size_of_codes and sizes[-1] > 16 * moments.abs().max() and not of_moments))

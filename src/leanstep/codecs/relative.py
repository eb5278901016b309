"""The relative code: 8 bits for a first moment, measured against its second moment."""

import torch
from torch import Tensor

from leanstep.codecs.base import LIMIT, Codec

MIN_EXPONENT = 64
"""Biased exponent of the smallest scale, 2⁻⁶³. Times the smallest root, that is still a normal float."""

PEAK_CARRY = 1 << 17
"""Added to a peak's bits, less one, it carries into the exponent if the mantissa is past 127/64."""

INVERSE_ROOT = 2 * 127 - MIN_EXPONENT
"""The biased exponent of 1 / root(square) is this, less half that of the square."""

INVERSE = 2 * 127
"""The biased exponents of a power of two and of its inverse add up to this."""

MIDDLE = 128
MIDDLE_BITS = (127 + 7) << 23
"""Codes are rounded around 128, where the lower half of a float32 is its fraction. The noise goes there."""

MAX_RATIO = 2.0**60
"""Keeps decoded values finite if imported moments contradict each other. No step comes near it."""


def root(square: Tensor) -> Tensor:
    """A power of two within a factor of two of √square, and 2⁻⁶³ for zero."""
    return (((square.view(torch.int32) >> 24) + 64) << 23).view(torch.float32)


def ratios(values: Tensor, reference: Tensor) -> Tensor:
    return (values.clamp(-LIMIT, LIMIT).float() / root(reference)).clamp(-MAX_RATIO, MAX_RATIO)


def exponents(peak: Tensor, spare: int = 0) -> Tensor:
    """Biased, of the least power of two under which the peak has a code with `spare` low bits of zero."""
    return ((peak.view(torch.int32) + ((PEAK_CARRY << spare) - 1)) >> 23) - 6


def _round(ratio: Tensor, noise: Tensor, exponent: Tensor, core: Tensor) -> tuple[Tensor, Tensor]:
    reach = core * ((exponent - 1) << 23).view(torch.float32)
    inverse_unit = ((INVERSE - exponent) << 23).view(torch.float32)
    lifted = ratio.clamp(-reach, reach).add_(ratio).mul_(inverse_unit)
    lifted += noise.int().bitwise_right_shift_(16).bitwise_and_(0xFFFF).add_(MIDDLE_BITS).view(torch.float32)
    return lifted.floor_().sub_(MIDDLE).to(torch.int8), ((exponent << 23) + core).view(torch.float32)


def _fit(ratio: Tensor) -> tuple[Tensor, Tensor]:
    """The exponent of each block's unit, and the largest core with which code 127 reaches its peak."""
    peak = ratio.abs().amax(1, keepdim=True)
    exponent = exponents(peak).clamp(min=MIN_EXPONENT + 1)
    halves = peak * ((INVERSE + 1 - exponent) << 23).view(torch.float32)
    return exponent, (254 - halves.ceil().int()).clamp(max=127)


class Relative(Codec):
    """A multiple of `root(reference)`, so that the error is even in Adam's update m / √v.

    Codes are a unit apart, which is a power of two, and half a unit apart in the *core*, from -core to core.
    A scale is the unit as a float32, with `core` in its lowest bits. Most values lie far below their peak, so
    the codes that the peak leaves over are best spent there.
    """

    name = "core_relative8"
    dtype = torch.int8
    scale_dtype = torch.float32
    is_relative = True

    def encode(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        ratio = ratios(values, reference)
        return _round(ratio, noise, *_fit(ratio))

    def restore(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        """As `encode`, but exact for values that were decoded. Their peak may have been rounded down."""
        ratio = ratios(values, reference)
        exponent, core = _fit(ratio)
        trial = _round(ratio, noise, exponent, (core - 2).clamp(min=0))
        is_exact = (self.decode(*trial, reference) == values).all(1, keepdim=True)
        codes, scales = _round(ratio, noise, exponent, core)
        return torch.where(is_exact, trial[0], codes), torch.where(is_exact, trial[1], scales)

    def decode(self, codes: Tensor, scales: Tensor | None, reference: Tensor) -> Tensor:
        assert scales is not None
        core = scales.view(torch.int32) & 127
        unit = (scales.view(torch.int32) - core).view(torch.float32)
        return torch.add(codes, codes.clamp(-core, core).float(), alpha=-0.5).mul_(unit).mul_(root(reference))

    def are_possible(self, codes: Tensor, scales: Tensor) -> Tensor:
        """For each block, whether its scale is one that encoding can give."""
        bits = scales.view(torch.int32)
        is_scale = (
            (bits >= MIN_EXPONENT << 23)
            & (bits & 0x7FFF80 == 0)
            & (bits.view(torch.float32) < MAX_RATIO / 16)
        )
        return torch.where(bits == 0, (codes == 0).all(1, keepdim=True), is_scale)


RELATIVE = Relative()

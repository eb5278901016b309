"""The relative code: 8 bits for a first moment, measured against its second moment.

The bit pattern of a float is nearly its logarithm. So half a pattern stands for a square root here, and a sum
of patterns for a product. That is up to an eighth off, but a subtraction undoes it exactly, and a sum of
bfloat16 patterns is a bfloat16 again.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep.codecs.base import LIMIT, Codec
from leanstep.codecs.core_window import CORE_WINDOW

BIAS = 190 << 23
"""A value's pattern is that of its code, plus that of the unit, plus half that of the square, less this."""

SMOOTH = 128
"""Set in every scale that is written now. Without it, the root is *stepped*: a power of two."""

SMOOTH_MASK = 0x7FFE0000
STEPPED_MASK = 0x7F000000
"""The bits of a stored square that count, with and without SMOOTH."""

PEAK_BITS = 0x42FE0000
"""The pattern of 127, which is the code of a block's largest ratio."""

LEAST_UNIT = (127 - 40) << 23
"""The pattern of 2⁻⁴⁰. Zero has a pattern too, and under a much smaller unit it would get a code."""

MAX_RATIO = 2.0**60
MAX_RATIO_BITS = (127 + 60) << 23
"""Keeps decoded values finite if the moments contradict each other. No step of Adam comes near it."""

MAX_SPAN = MAX_RATIO_BITS + (127 << 23) - BIAS
"""The most by which a value's pattern may exceed half that of its square."""

LIFT = 128 << 23
"""Added to such a difference, it gives the pattern of a float even for a value of zero."""

FRACTION = (1 << 23) - 1
INVERSE = (127 << 23) + BIAS - LIFT
"""Less a unit's exponent, it is the power of two that turns a lifted difference into a code."""

MIDDLE = 128
MIDDLE_BITS = (127 + 7) << 23
"""Codes are rounded around 128, where the lower half of a float32 is its fraction. The noise goes there."""

BELOW_MIDDLE = MIDDLE - 2.0**-17
"""Less this, that noise is never 0 or 1."""


class Rounding(NamedTuple):
    """How values are encoded. They decode alike."""

    grain: int
    """A unit's pattern is a multiple of this."""
    by_value: bool
    """Whether the chance of rounding up follows from the values of the two codes, which takes longer.

    Values are not quite linear in their codes, so plain rounding pushes the smallest away from zero.
    """


QUICK = Rounding(1 << 16, by_value=False)
UNBIASED = Rounding(1 << 16, by_value=True)
"""Their unit is any bfloat16. That wastes no codes, but all values are rounded anew at each step."""

NESTED = Rounding(1 << 23, by_value=True)
"""For values that do not decay, and would wander off. Under powers of two, a grid holds the coarser ones."""

QUICK_BETA = 0.96
"""Up to this β₁, a momentum forgets the bias of QUICK soon enough that it stays under 1%."""


def _spans(values: Tensor, square_bits: Tensor) -> Tensor:
    """Each size's pattern, less half that of its square. That is nearly the logarithm of their ratio."""
    sizes = values.abs().clamp_(max=LIMIT).float().view(torch.int32)
    return sizes.sub_(square_bits >> 1).clamp_(max=MAX_SPAN)


def _round_by_value(exact: Tensor, shifts: Tensor, noise: Tensor) -> Tensor:
    """A code's value is in proportion to the float that has its pattern plus its shift.

    To keep temporaries small, this overwrites its arguments.
    """
    below = exact.floor()
    high = (below + 1).view(torch.int32).add_(shifts).view(torch.float32)
    wanted = exact.view(torch.int32).add_(shifts).view(torch.float32)
    low = shifts.add_(below.view(torch.int32)).view(torch.float32)
    distance = torch.sub(high, wanted, out=wanted)
    reach = noise.sub_(BELOW_MIDDLE).mul_(high.sub_(low))
    return below.add_(distance.le_(reach))


def _encode(
    values: Tensor, noise: Tensor, square_bits: Tensor, rounding: Rounding, peak_bits: int = PEAK_BITS
) -> tuple[Tensor, Tensor]:
    """The unit is the least under which no code is past the peak's. It may overwrite `square_bits`."""
    spans = _spans(values, square_bits)
    grain = rounding.grain
    unit = ((spans.amax(1, keepdim=True) + (BIAS - peak_bits + grain - 1)) & -grain).clamp_(min=LEAST_UNIT)
    exact = spans.add_(LIFT - (unit & FRACTION)).view(torch.float32).copysign_(values)
    exact *= (INVERSE - (unit & ~FRACTION)).view(torch.float32)
    noise = noise.int().bitwise_right_shift_(16).bitwise_and_(0xFFFF).add_(MIDDLE_BITS).view(torch.float32)
    if rounding.by_value:
        shifts = square_bits.bitwise_right_shift_(1).add_(unit).bitwise_and_(FRACTION)
        codes = _round_by_value(exact, shifts, noise)
    else:
        codes = exact.add_(noise).floor_().sub_(MIDDLE)
    return codes.to(torch.int8), (unit + SMOOTH).view(torch.float32)


def _encodings(values: Tensor, noise: Tensor, square_bits: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The ways in which decoded values may have been stored. Their peak may be at code 126."""
    smooth_bits = square_bits & SMOOTH_MASK
    nested = NESTED._replace(by_value=False)  # values that lie on the grid need only its grain
    yield _encode(values, noise, smooth_bits, QUICK)
    yield _encode(values, noise, smooth_bits, QUICK, PEAK_BITS - (2 << 16))
    yield _encode(values, noise, smooth_bits, nested)
    codes, scales = _encode(values, noise, square_bits & STEPPED_MASK, nested)
    yield codes, (scales.view(torch.int32) - SMOOTH).view(torch.float32)


class Relative(Codec):
    """A multiple of the reference's root, so that the error is even in Adam's update m / √v.

    A scale is the unit as a float32, with SMOOTH in its lower half.
    """

    name = "smooth_relative8"
    dtype = torch.int8
    scale_dtype = torch.float32
    is_relative = True

    def encode(
        self, values: Tensor, noise: Tensor, reference: Tensor, rounding: Rounding = QUICK
    ) -> tuple[Tensor, Tensor]:
        return _encode(values, noise, reference.float().view(torch.int32) & SMOOTH_MASK, rounding)

    def encode_ratio(
        self, values: Tensor, noise: Tensor, reference: Tensor, rounding: Rounding = QUICK
    ) -> tuple[Tensor, Tensor]:
        """Against a reference that is yet to be rounded. The values then move with its root."""
        square_bits = reference.clamp(max=LIMIT).float().view(torch.int32).clamp_(min=0)
        return _encode(values, noise, square_bits, rounding)

    def restore(self, values: Tensor, noise: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        return self.first_exact(
            values, reference, _encodings(values, noise, reference.float().view(torch.int32))
        )

    def decode(self, codes: Tensor, scales: Tensor | None, reference: Tensor) -> Tensor:
        assert scales is not None
        scale_bits = scales.view(torch.int32)
        # torch.where would choose the mask in twice as many operations.
        mask = STEPPED_MASK + (scale_bits & SMOOTH) * ((SMOOTH_MASK - STEPPED_MASK) // SMOOTH)
        bits = (reference.float().view(torch.int32) & mask).bitwise_right_shift_(1)
        bits.add_((scale_bits & -65536) - BIAS).mul_(codes != 0)
        return bits.add_(codes.float().view(torch.int32)).view(torch.float32)

    def are_possible(self, codes: Tensor, scales: Tensor) -> Tensor:
        """For each block, whether its scale is one that encoding can give."""
        bits = scales.view(torch.int32)
        is_smooth = (bits & 0xFFFF == SMOOTH) & (bits >= LEAST_UNIT)
        is_stepped = (bits & FRACTION == 0) & (bits >= (127 - 63) << 23)
        is_scale = (is_smooth | is_stepped) & (bits.view(torch.float32) < MAX_RATIO / 16)
        return torch.where(bits == 0, (codes == 0).all(1, keepdim=True), is_scale)


RELATIVE = Relative()


def keeps_ratio(codec: object, reference: object) -> bool:
    """Whether a step uses `encode_ratio` for these codecs. A kernel then need not decode the new reference.

    It takes a reference whose grid has no bit outside SMOOTH_MASK, or the values would shrink at every step.
    """
    return codec is RELATIVE and reference is CORE_WINDOW

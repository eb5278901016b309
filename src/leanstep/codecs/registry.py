"""Every codec, and the choice among them."""

from leanstep.codecs import books
from leanstep.codecs.base import Codec
from leanstep.codecs.core_window import CORE_WINDOW
from leanstep.codecs.floats import BFLOAT16, FLOAT32, FLOAT64
from leanstep.codecs.minifloat import MINIFLOAT
from leanstep.codecs.nibble import NIBBLE_RELATIVE, NIBBLE_WINDOW
from leanstep.codecs.quad import QUAD_RELATIVE, QUAD_WINDOW
from leanstep.codecs.relative import RELATIVE
from leanstep.codecs.residual import RESIDUAL

FLOATS = FLOAT64, FLOAT32, BFLOAT16

FOUR_BIT = {"nibble4": (NIBBLE_RELATIVE, NIBBLE_WINDOW), "quad4": (QUAD_RELATIVE, QUAD_WINDOW)}
"""The codecs of a relative momentum and of a second moment, by the name that a checkpoint gives the pair."""

DEFAULT_FOUR_BIT = "nibble4"

EXTENDED_BY = {"window8": CORE_WINDOW.name, "relative8": RELATIVE.name}
"""Older codecs, whose blocks a newer one reads as they are."""


def quantized(signed: bool, relative: bool, four_bit: str | None) -> Codec:
    """The codec of 8 bits or, with the name of a pair, of 4. A momentum that stands alone always gets 8."""
    if signed and not relative:
        return MINIFLOAT
    momentum, square = FOUR_BIT[four_bit] if four_bit else (RELATIVE, CORE_WINDOW)
    return momentum if signed else square


def candidates(signed: bool, relative: bool) -> list[Codec]:
    """Every codec that such a slot may be found in. The dtypes of codes and scales tell them apart."""
    eight_bit, *four_bit = (quantized(signed, relative, name) for name in (None, *FOUR_BIT))
    return [*FLOATS, eight_bit, books.dynamic(signed, True), *four_bit]


def names() -> set[str]:
    return {codec.name for codec in (*candidates(True, True), *candidates(False, False), MINIFLOAT, RESIDUAL)}

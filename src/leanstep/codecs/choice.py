"""Which code a slot gets."""

from leanstep.codecs import books
from leanstep.codecs.base import Codec
from leanstep.codecs.floats import BFLOAT16, FLOAT32, FLOAT64
from leanstep.codecs.minifloat import MINIFLOAT
from leanstep.codecs.nibble import NIBBLE_RELATIVE, NIBBLE_WINDOW
from leanstep.codecs.quad import QUAD_RELATIVE, QUAD_WINDOW
from leanstep.codecs.relative import RELATIVE
from leanstep.codecs.residual import RESIDUAL
from leanstep.codecs.window import WINDOW

_EIGHT_BIT: dict[str, Codec] = {"square": WINDOW, "bounded": RELATIVE, "momentum": MINIFLOAT}

FOUR_BIT: dict[str, dict[str, Codec]] = {
    "nibble4": {"square": NIBBLE_WINDOW, "bounded": NIBBLE_RELATIVE},
    "quad4": {"square": QUAD_WINDOW, "bounded": QUAD_RELATIVE},
}
"""By the name that a checkpoint calls them."""

DEFAULT_FOUR_BIT = "nibble4"


def choose(kind: str, signed: bool, bits: int, double: bool, block_wise: bool, four_bit: str) -> Codec | None:
    """The code for a kind of slot. At 32 bits, `double` weights keep state of their own precision."""
    if kind in ("unused", "residual"):
        return RESIDUAL if kind == "residual" else None
    if bits == 32:
        return FLOAT64 if double else FLOAT32
    is_wide = bits == 16 or kind == "delicate"
    code = BFLOAT16 if is_wide else (_EIGHT_BIT if bits == 8 else FOUR_BIT[four_bit])[kind]
    return code if block_wise or code is BFLOAT16 else books.dynamic(signed, True)


def candidates(kind: str, signed: bool) -> list[Codec]:
    """Every code that a slot may be found in. Their dtypes, of codes and of scales, tell them apart."""
    floats: list[Codec] = [FLOAT64, FLOAT32, BFLOAT16]
    if kind == "residual":
        return [*floats, RESIDUAL]
    if kind == "momentum":
        return [*floats, MINIFLOAT, books.dynamic(signed, True)]
    narrower = (codes["bounded" if signed else "square"] for codes in FOUR_BIT.values())
    return [*floats, RELATIVE if signed else WINDOW, books.dynamic(signed, True), *narrower]


def is_relative(code: Codec | None) -> bool:
    """Whether it measures a slot against the next one."""
    return code in (RELATIVE, NIBBLE_RELATIVE, QUAD_RELATIVE)

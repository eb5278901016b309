"""Which code a slot gets."""

from leanstep.codes import books
from leanstep.codes.base import Code
from leanstep.codes.floats import BFLOAT16, FLOAT32, FLOAT64
from leanstep.codes.minifloat import MINIFLOAT
from leanstep.codes.nibble import NIBBLE_RELATIVE, NIBBLE_WINDOW
from leanstep.codes.quad import QUAD_RELATIVE, QUAD_WINDOW
from leanstep.codes.relative import RELATIVE
from leanstep.codes.residual import RESIDUAL
from leanstep.codes.window import WINDOW

_EIGHT_BIT: dict[str, Code] = {"square": WINDOW, "bounded": RELATIVE, "momentum": MINIFLOAT}

FOUR_BIT: dict[str, dict[str, Code]] = {
    "nibble4": {"square": NIBBLE_WINDOW, "bounded": NIBBLE_RELATIVE},
    "quad4": {"square": QUAD_WINDOW, "bounded": QUAD_RELATIVE},
}
"""By the name that a checkpoint calls them."""

DEFAULT_FOUR_BIT = "nibble4"


def choose(kind: str, signed: bool, bits: int, double: bool, block_wise: bool, four_bit: str) -> Code | None:
    """The code for a kind of slot. At 32 bits, `double` weights keep state of their own precision."""
    if kind in ("unused", "residual"):
        return RESIDUAL if kind == "residual" else None
    if bits == 32:
        return FLOAT64 if double else FLOAT32
    is_wide = bits == 16 or kind == "delicate"
    code = BFLOAT16 if is_wide else (_EIGHT_BIT if bits == 8 else FOUR_BIT[four_bit])[kind]
    return code if block_wise or code is BFLOAT16 else books.dynamic(signed, True)


def candidates(kind: str, signed: bool) -> list[Code]:
    """Every code that a slot may be found in. Their dtypes, of codes and of scales, tell them apart."""
    floats: list[Code] = [FLOAT64, FLOAT32, BFLOAT16]
    if kind == "residual":
        return [*floats, RESIDUAL]
    if kind == "momentum":
        return [*floats, MINIFLOAT, books.dynamic(signed, True)]
    narrower = (codes["bounded" if signed else "square"] for codes in FOUR_BIT.values())
    return [*floats, RELATIVE if signed else WINDOW, books.dynamic(signed, True), *narrower]


def is_relative(code: Code | None) -> bool:
    """Whether it measures a slot against the next one."""
    return code in (RELATIVE, NIBBLE_RELATIVE, QUAD_RELATIVE)

"""Which code a slot gets."""

from leanstep.codes import books
from leanstep.codes.base import Code
from leanstep.codes.floats import BFLOAT16, FLOAT32, FLOAT64
from leanstep.codes.minifloat import MINIFLOAT
from leanstep.codes.relative import RELATIVE
from leanstep.codes.window import WINDOW

_EIGHT_BIT: dict[str, Code] = {
    "square": WINDOW,
    "bounded": RELATIVE,
    "momentum": MINIFLOAT,
    "delicate": BFLOAT16,
}


def choose(kind: str, signed: bool, bits: int, double: bool, block_wise: bool) -> Code | None:
    """The code for a kind of slot. At 32 bits, `double` weights keep state of their own precision."""
    if kind == "unused":
        return None
    if bits == 32:
        return FLOAT64 if double else FLOAT32
    code = BFLOAT16 if bits == 16 else _EIGHT_BIT[kind]
    return code if block_wise or code is BFLOAT16 else books.dynamic(signed, True)


def candidates(signed: bool) -> list[Code]:
    """Every code that a slot may be found in. Their dtypes, of codes and of scales, tell them apart."""
    eight_bit: list[Code] = [RELATIVE, MINIFLOAT] if signed else [WINDOW]
    return [FLOAT64, FLOAT32, BFLOAT16, *eight_bit, books.dynamic(signed, True)]

"""The table from opcodes to their meanings."""

import functools
import re
from collections.abc import Callable
from typing import Any

from ptxemu.errors import Unsupported
from ptxemu.formats import DTYPES, Array
from ptxemu.parse import Instruction
from ptxemu.threads import Threads

Step = Callable[[Threads], None]
Decoder = Callable[..., Step]
"""Takes an instruction and the groups of its pattern. A group that did not match is None."""

INTEGER = r"[su](?:16|32|64)"
FLOAT = r"f64|(?:f32|b?f16)(?:x2)?"

_decoders: list[tuple[re.Pattern[str], Decoder]] = []


def op(pattern: str) -> Callable[[Decoder], Decoder]:
    def register(decoder: Decoder) -> Decoder:
        _decoders.append((re.compile(pattern), decoder))
        return decoder

    return register


@functools.cache
def _find(opcode: str) -> tuple[Decoder, tuple[Any, ...]] | None:
    matches = ((decoder, pattern.fullmatch(opcode)) for pattern, decoder in _decoders)
    return next(((decoder, match.groups()) for decoder, match in matches if match), None)


def decode(instruction: Instruction) -> Step:
    if (found := _find(instruction.opcode)) is None:
        raise Unsupported(str(instruction))
    return found[0](instruction, *found[1])


def pure(instruction: Instruction, function: Callable[..., Array], result: str, *kinds: str) -> Step:
    """An instruction that sets its first operand to a function of the others. One kind serves for all."""
    target, *sources = instruction.operands
    typed = list(zip(sources, kinds * len(sources) if len(kinds) == 1 else kinds, strict=True))
    dtype = DTYPES[result]

    def step(threads: Threads) -> None:
        threads.write(
            target, function(*[threads.read(*source) for source in typed]).astype(dtype, copy=False)
        )

    return step

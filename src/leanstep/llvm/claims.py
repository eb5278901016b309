"""Divide numbered pieces of work among the threads that run a kernel."""

from collections.abc import Iterator
from contextlib import contextmanager

from leanstep.llvm.vectors import (
    I64,
    Pointer,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    repeat_while,
)

LONGEST = 64
"""Of a claim, in pieces. A thread that is slow, or is interrupted, holds up no more than these."""


@contextmanager
def loop_over(claimed: Pointer, total: Value, threads: Value) -> Iterator[Value]:
    """Loop over the numbers that this thread wins, in rising order.

    The threads share the count at `claimed`. Each claims several pieces in a row, since every jump in memory
    misses the cache. The claims shrink towards the end, so that the threads finish together.
    """
    first = Variable(constant(0, I64))
    stop = Variable(constant(0, I64))

    def claim() -> Value:
        left = total - claimed.atomic("add", 0, constant(0, I64))
        count = minimum(maximum(left / (4 * threads), 1), LONGEST)
        first.value = claimed.atomic("add", 0, count)
        stop.value = minimum(first.value + count, total)
        return first.value < stop.value

    with repeat_while(claim), loop(first.value, stop.value) as number:
        yield number

"""Second moments below the smallest normal float32, where eps is too small to hide them.

Every code stores a denormal as zero, since denormals are slow on many CPUs. Without an eps, the next step
would then divide by one gradient alone. So such a slot is stored with TINY added. In float32 that is exact,
and from about 10⁻³⁰ up it changes nothing.
"""

from collections.abc import Callable, Sequence

from leanstep.backends.base import KernelSpec
from leanstep.codecs import Codec
from leanstep.codecs.base import TINY
from leanstep.rules.vocabulary import Real, Reals


def floor(code: Codec | None) -> float:
    """The least share of a stored value that is read back. A narrow code can round to TINY itself."""
    return 2.0**-8 if code and code.dtype.itemsize < 4 else 0.0


def evaluate(
    update: Callable[..., Reals],
    where: Callable[..., Real],
    spec: KernelSpec,
    values: Sequence[Real],
    h: Sequence[Real],
) -> Reals:
    """Call a rule's `update` on p, g and the slots. The slots come and go as they are stored."""
    p, g, *slots = values
    for index in spec.tiny_squares or ():
        lowered = slots[index] - TINY
        least = slots[index] * floor(spec.layout.codes[index])
        slots[index] = where(lowered > least, lowered, least)
    p, *results = update(p, g, *slots, tuple(h), spec.options)
    for index in spec.tiny_squares or ():
        results[index] = where(results[index] > 0, results[index] + TINY, results[index])
    return p, *results

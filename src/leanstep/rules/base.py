"""What a rule declares."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from leanstep.rules.vocabulary import Real, Reals


class OtherForm(NamedTuple):
    """The same quantity as it is kept under other options."""

    name: str
    convert: Callable[..., Real]
    """(s0, s1, s2) as they are found -> this slot."""
    wins: bool
    """Whether it replaces the slot where state has both."""


class Slot(NamedTuple):
    """One state value per weight."""

    name: str
    """Its key in the state, as torch spells it."""

    kind: Literal["square", "bounded", "momentum", "delicate", "residual", "unused"]
    """What a code may assume of it.

    square: never negative, and tolerates a few percent of noise.
    bounded: at most a small multiple of the square root of the next slot.
    momentum: signed, and tolerates a few percent of noise.
    delicate: needs at least 16 bits.
    residual: what a weight lost to rounding. It follows a rule's own three slots.
    unused: not stored. The rule passes it through.
    """

    signed: bool = True
    optional: bool = False
    """An option may switch it on in mid-run, and it then starts from zero."""
    idle: bool = False
    """The rule passes it through under these options. State that has it keeps it, for when it comes back."""
    starts_count: bool = False
    """The rule's first step treats it apart, so the step count starts with it, and torch keeps none."""
    other_form: OtherForm | None = None


UNUSED = Slot("", "unused")


class NoOptions(NamedTuple):
    """For a rule with only one kernel."""


class Rule(NamedTuple):
    """An element-wise optimizer.

    `settings` are the numbers that may change at any step, the learning rate first. `options` is a named
    tuple of flags, for which a kernel is specialized. `coefficients` and `update` use only arithmetic,
    comparisons, `if` on an option, and the vocabulary, because Triton compiles their source and the CPU
    back end traces them.
    """

    slots: Callable[[tuple[Any, ...], Any], tuple[Slot, Slot, Slot]]
    """(settings, options) -> the three slots."""

    coefficients: Callable[[Real, Reals], Reals]
    """(step, settings) -> h. Runs in float64, once for each tensor, with that tensor's own step count."""

    update: Callable[..., Reals]
    """(p, g, s0, s1, s2, h, options) -> p, s0, s1, s2, and for a measured rule the direction."""

    factored: bool = False
    """s1 is kept as one accumulator for each axis. It reads as the least of an element's accumulators, and
    writing it raises each of them to the largest value along its axis. Slot 1 is then declared unused."""

    measured: bool = False
    """The step depends on two norms of each tensor: of its weights, and of the direction that `update`
    returns. A first pass finds them, and they reach `coefficients` as two more settings."""

    sparse: bool = False
    """It takes sparse gradients. Unless it is factored, they are made dense."""

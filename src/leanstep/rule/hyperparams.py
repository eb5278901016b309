"""The kinds of hyperparameter that a rule can declare."""

from dataclasses import dataclass
from typing import Any, ClassVar

from leanstep.rule import parsers


@dataclass(frozen=True)
class Real:
    """A number that may change at any step, with no new kernel."""

    default: Any = ...
    """Leave it out where the optimizer's own signature has the default, or where there is none."""
    optional: bool = False
    """It may be None, which a rule can test with `is None`."""
    length: int | None = None
    """So many numbers in a tuple. A tuple as the default implies it."""
    _parse_one: ClassVar[Any] = staticmethod(parsers.finite)

    @property
    def size(self) -> int | None:
        return len(self.default) if isinstance(self.default, tuple | list) else self.length

    def parser(self) -> parsers.Parser:
        parse = parsers.several(self.size, self._parse_one) if self.size else self._parse_one
        return parsers.optional(parse) if self.optional or self.default is None else parse


class NonNegative(Real):
    _parse_one = staticmethod(parsers.non_negative)


class Fraction(NonNegative):
    """From 0 up to, but not including, 1."""

    _parse_one = staticmethod(parsers.fraction)


class Count(NonNegative):
    _parse_one = staticmethod(parsers.count)


@dataclass(frozen=True)
class Flag:
    """A Python bool, which a rule can test with `if`. Each of its values gets a kernel of its own."""

    default: Any = ...

    def parser(self) -> parsers.Parser:
        return parsers.flag


Hyperparam = Real | Flag

"""Update rules: the arithmetic of each optimizer, written once for every back end."""

from leanstep.rules.base import Rule, Slot

__all__ = ["Rule", "Slot"]

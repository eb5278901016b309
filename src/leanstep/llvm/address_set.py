"""A hash set of addresses in compiled code."""

from leanstep.llvm.vectors import Pointer, Value, Variable, repeat_while, where

HASH_FACTOR = 0x9E3779B97F4A7C15
"""2⁶⁴ over the golden ratio. It is odd, so multiplying by it loses nothing."""


class AddressSet:
    def __init__(self, places: Pointer, length: Value) -> None:
        """`places` are zeros: more of them than addresses will be added, and fewer than 2³¹."""
        self._places = places
        self._length = length

    def add(self, address: Value) -> Value:
        """Whether it is new. Zero never is."""
        fraction = (address * HASH_FACTOR).unsigned_shift(32)
        place = Variable(fraction * self._length >> 32)

        def is_taken_by_another() -> Value:
            found = self._places.load(place.value)
            return (found != 0) & (found != address)

        with repeat_while(is_taken_by_another):
            place.value = where(place.value + 1 < self._length, place.value + 1, 0)
        before = self._places.load(place.value)
        self._places.store(place.value, address)
        return before != address

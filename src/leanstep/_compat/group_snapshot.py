"""Find in one native call that hundreds of parameter groups hold the very same objects, but for their lr."""

import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from leanstep._compat.native_objects import ADDRESSES, Objects, keeping_the_gil
from leanstep.llvm.jit import compile_function
from leanstep.llvm.vectors import F64, I64, Pointer, Value, Variable, constant, loop, minimum, when

# The job: the list of groups and its length, the snapshot and its last place, where the lrs go, a count of
# differences, and what `Objects` needs.
_GROUPS, _COUNT, _SNAPSHOT, _LAST, _LRS, _DIFFERENCES, _OBJECTS = range(7)

_LR = -1
"""Stands for the address of an lr, which may be any float."""


def _compare(job: Pointer) -> None:
    objects = Objects(job + _OBJECTS)
    snapshot = Pointer(job.load(_SNAPSHOT), I64)
    last = job.load(_LAST)
    place = Variable(constant(0, I64))
    differences = Variable(constant(0, I64))

    def next_address() -> Value:
        address = snapshot.load(minimum(place.value, last))
        place.value += 1
        return address

    def expect(condition: Value) -> None:
        differences.value += (~condition).convert("zext", I64)

    with loop(0, job.load(_COUNT)) as k:
        group = objects.list_item(job.load(_GROUPS), k)
        expect((group == next_address()) & objects.is_dict(group))
        with objects.dict_items(group) as (key, value):
            expect(key == next_address())
            before = next_address()
            with when(value != before):
                expect(is_lr := (before == _LR) & objects.is_float(value))
                with when(is_lr, likely=True):
                    Pointer(job.load(_LRS), F64).store(k, objects.float_value(value))
        expect(next_address() == 0)
    job.store(_DIFFERENCES, differences.value)


@functools.cache
def _load() -> Callable[[int], None]:
    return keeping_the_gil(compile_function(_compare, "compare_groups"))


class GroupSnapshot:
    """Of groups that each have an lr."""

    def __init__(self, groups: Sequence[dict[str, Any]]) -> None:
        self._compare = _load()
        self._held = [(group, dict(group)) for group in groups]
        """No other object can take the address of one that is held."""
        addresses = []
        for group, items in self._held:
            addresses.append(id(group))
            for key, value in items.items():
                addresses += id(key), _LR if key == "lr" else id(value)
            addresses.append(0)
        self._addresses = array("q", addresses)

    def lrs_if_unchanged(self, groups: Sequence[dict[str, Any]]) -> Sequence[float] | None:
        """None also if an lr is no float."""
        listed = list(groups)
        if len(listed) != len(self._held):
            return None
        lrs = array("d", [0]) * len(listed)
        start, length = self._addresses.buffer_info()
        job = array("q", [id(listed), len(listed), start, length - 1, lrs.buffer_info()[0], 0, *ADDRESSES])
        self._compare(job.buffer_info()[0])
        return None if job[_DIFFERENCES] else lrs

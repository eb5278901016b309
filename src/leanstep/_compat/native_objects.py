"""Read Python's lists and dicts from compiled code, through CPython's own functions."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from leanstep._compat.tensor_memory import TYPE
from leanstep.llvm.vectors import F64, I32, I64, Pointer, Value, call_address, constant, repeat_while

_FUNCTIONS = ctypes.pythonapi.PyList_GetItem, ctypes.pythonapi.PyDict_Next, ctypes.pythonapi.PyFloat_AsDouble

ADDRESSES = [*(ctypes.cast(x, ctypes.c_void_p).value or 0 for x in _FUNCTIONS), id(dict), id(float)]
"""They differ between processes, so cached code finds them in its job."""

_GET_ITEM, _NEXT_ITEM, _AS_DOUBLE, _DICT, _FLOAT = range(len(ADDRESSES))

_alive: list[Any] = []
"""Compiled code lasts only as long as its object."""


def _type_of(address: Value) -> Value:
    return Pointer(address, I64).load(TYPE)


class Objects:
    """Emits the reads. An object is given by its address."""

    def __init__(self, addresses: Pointer) -> None:
        """`addresses` is where the job has `ADDRESSES`."""
        self._addresses = addresses

    def list_item(self, items: Value, k: Value) -> Value:
        return call_address(self._addresses.load(_GET_ITEM), I64, items, k)

    def is_dict(self, address: Value) -> Value:
        """False for a subclass, which may give Python other items than it holds."""
        return _type_of(address) == self._addresses.load(_DICT)

    def is_float(self, address: Value) -> Value:
        return _type_of(address) == self._addresses.load(_FLOAT)

    def float_value(self, address: Value) -> Value:
        return call_address(self._addresses.load(_AS_DOUBLE), F64, address)

    @contextmanager
    def dict_items(self, mapping: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over the keys and values. An object that is no dict has none."""
        cursor = Pointer.on_stack(I64, 3)  # the position, the key and the value
        cursor.store(0, constant(0, I64))
        places = [(cursor + k).address for k in range(3)]
        with repeat_while(lambda: call_address(self._addresses.load(_NEXT_ITEM), I32, mapping, *places) != 0):
            yield cursor.load(1), cursor.load(2)


def keeping_the_gil(compiled: Any) -> Callable[[int], None]:
    """A compiled function, during whose calls no other thread can change an object."""
    _alive.append(compiled)
    return ctypes.PYFUNCTYPE(None, ctypes.c_int64)(compiled.address)

"""Describe thousands of tensors in one native call, on any device.

It reads the memory of CPython's objects, two words of each, and asks torch's stable C interface for the rest.
From Python the same facts take several times as long. The digest is only a shortcut to knowing that nothing
has changed: when it is None, the caller checks the tensors in Python.
"""

import ctypes
import functools
import itertools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep.llvm.jit import compile_function
from leanstep.llvm.vectors import (
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    call_address,
    constant,
    loop,
    repeat_while,
    when,
    where,
)

_FACTS = "get_dtype", "get_device_index", "get_storage_size", "get_storage_offset"
_TORCH = (
    *_FACTS,
    "get_layout",
    "get_device_type",
    "get_data_ptr",
    "get_numel",
    "is_contiguous",
    "get_dim",
    "get_sizes",
    "get_strides",
)
_PYTHON = "PyList_GetItem", "PyDict_Next"

# The job: three lists, their length and a count of oddities. Then three types, the code of the strided
# layout, the addresses of the functions above, and a result for each parameter.
_PARAMS, _GRADS, _STATES, _COUNT, _ODD, _TENSOR, _PARAMETER, _DICT, _STRIDED, _FUNCTIONS = range(10)
_RESULTS = _FUNCTIONS + len(_TORCH) + len(_PYTHON)

_TYPE, _HANDLE = 1, 2
"""The words of a Python object that hold its type and, for a tensor, torch's handle. `_load` checks both."""


class _Walk:
    """Emits calls into torch and Python, and folds their answers into one number for each parameter."""

    def __init__(self, job: Pointer, anywhere: bool) -> None:
        self.job = job
        self.anywhere = anywhere
        self.answer = Pointer.on_stack(I64, 1)
        self.digest = Variable(constant(0, I64))
        self.odd = Variable(constant(0, I64))

    def call(self, name: str, result: Any, *arguments: Value) -> Value:
        return call_address(self.job.load(_FUNCTIONS + (*_TORCH, *_PYTHON).index(name)), result, *arguments)

    def ask(self, name: str, tensor: Value) -> Value:
        self.answer.store(0, constant(0, I64))
        self.odd.value |= self.call(name, I32, tensor + 8 * _HANDLE, self.answer.address).convert("zext", I64)
        return self.answer.load(0)

    def note(self, fact: Value) -> None:
        """Each part of this is one-to-one, so a change in a single fact always shows."""
        mixed = (self.digest.value + fact) * 0x9E3779B97F4A7C15
        self.digest.value = mixed ^ mixed.unsigned_shift(32)

    def expect(self, condition: Value) -> Value:
        self.odd.value |= (~condition).convert("zext", I64)
        return condition

    def tensor(self, tensor: Value, role: int) -> None:
        kind = Pointer(tensor, I64).load(_TYPE)
        plain = self.expect((kind == self.job.load(_TENSOR)) | (kind == self.job.load(_PARAMETER)))
        with when(plain), when(self.expect(self.ask("get_layout", tensor) == self.job.load(_STRIDED))):
            address = self.ask("get_data_ptr", tensor)
            may_move = self.anywhere or role == _GRADS
            self.note(where(address == 0, constant(0, I64), 1) if may_move else address)
            if self.anywhere:
                self.note(self.ask("get_device_type", tensor))
            elif role == _STATES:  # Python looks at any other object, which may be a view of the same memory
                self.note(tensor)
                self.note(self.ask("get_numel", tensor))
                return
            for name in _FACTS:
                self.note(self.ask(name, tensor))
            self.note_axes("get_sizes", tensor)
            with when(self.ask("is_contiguous", tensor) == 0):
                self.note_axes("get_strides", tensor)

    def note_axes(self, name: str, tensor: Value) -> None:
        rank = self.ask("get_dim", tensor)
        numbers = Pointer(self.ask(name, tensor), I64)
        with loop(0, where(self.odd.value == 0, rank, 0)) as axis:
            self.note(numbers.load(axis))

    def state(self, state: Value) -> None:
        cursor = Pointer.on_stack(I64, 3)  # the position, the key and the value
        cursor.store(0, constant(0, I64))
        places = [(cursor + k).address for k in range(3)]
        with (
            when(self.expect(Pointer(state, I64).load(_TYPE) == self.job.load(_DICT))),
            repeat_while(lambda: self.call("PyDict_Next", I32, state, *places) != 0),
        ):
            self.note(cursor.load(1))
            self.tensor(cursor.load(2), _STATES)


def _describe(anywhere: bool, job: Pointer) -> None:
    walk = _Walk(job, anywhere)
    with loop(0, job.load(_COUNT)) as k:
        walk.digest.value = constant(0, I64)
        for role in (_PARAMS, _GRADS):
            walk.tensor(walk.call("PyList_GetItem", I64, job.load(role), k), role)
        walk.state(walk.call("PyList_GetItem", I64, job.load(_STATES), k))
        job.store(k + _RESULTS, walk.digest.value)
    job.store(_ODD, walk.odd.value)


@functools.cache
def _load(anywhere: bool = False) -> tuple[Callable[[int], None], "array[int]"] | None:
    """The function and the constants in its job, or None on a platform that does not have what it needs."""
    sample = torch.empty(0, device="cpu")
    words = (ctypes.c_uint64 * 3).from_address(id(sample))
    if (words[_TYPE], words[_HANDLE]) != (id(Tensor), sample._cdata):
        return None
    try:
        library = ctypes.CDLL(torch._C.__file__)
        functions = [library[f"aoti_torch_{name}"] for name in _TORCH]
        functions += [ctypes.pythonapi[name] for name in _PYTHON]
        strided = library.aoti_torch_layout_strided()
    except (OSError, AttributeError):
        return None
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
    describe = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(_compiled(anywhere).address)  # this kind keeps the GIL
    return describe, array("q", [id(Tensor), id(torch.nn.Parameter), id(dict), strided, *addresses])


@functools.cache  # the code lives as long as this object
def _compiled(anywhere: bool) -> Any:
    return compile_function(functools.partial(_describe, anywhere), "describe", anywhere)


def tensor_digest(tensors: Sequence[Sequence[Any]], anywhere: bool = False) -> bytes | None:
    """Digest (params, grads, states): every address and size, and all else about weights and gradients.

    A gradient's address counts only as there or not. With `anywhere` that holds for all addresses, and state
    is described as fully as the rest. None means that there is something unusual among them.
    """
    if (loaded := _load(anywhere)) is None:
        return None
    describe, constants = loaded
    params, grads, states = lists = list(map(list, tensors))
    job = array("q", [*map(id, lists), len(params), 0]) + constants
    job.frombytes(bytes(8 * len(params)))
    describe(job.buffer_info()[0])
    if job[_ODD] or any(map(Tensor.is_neg, params + grads)):
        return None
    if anywhere:
        values = list(itertools.chain.from_iterable(map(dict.values, states)))
        if any(map(Tensor.is_neg, values)) or any(map(Tensor.is_inference, params + values)):
            return None
    return job[_RESULTS:].tobytes()

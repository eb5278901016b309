"""Describe thousands of tensors in one native call, on any device.

It reads the memory of their objects, which `tensor_memory` describes. From Python the same facts take ten
times as long. The digest is only a shortcut to knowing that nothing has changed: when it is None, the caller
checks the tensors in Python.
"""

import ctypes
import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._compat import tensor_memory as memory
from leanstep._compat.tensor_memory import Digest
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

# The job: three lists and their length, a count of oddities and one of writes. Then three Python types, a C++
# class and two of Python's functions. Then a digest for each parameter, and the address of each gradient.
_PARAMS, _GRADS, _STATES, _COUNT, _ODD, _WRITES = range(6)
_TENSOR, _PARAMETER, _DICT, _DENSE, _GET_ITEM, _NEXT_ITEM, _RESULTS = range(6, 13)

_KERNEL_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.bits8
_ODD_FACTOR = 0x9E3779B97F4A7C15
_ZERO = array("q", [0])


class _Walk:
    """Emits the reads, and folds what they find into one number for each parameter."""

    def __init__(self, job: Pointer, rank: int, anywhere: bool) -> None:
        self.job = job
        self.rank = rank
        self.anywhere = anywhere
        self.digest = Variable(constant(0, I64))
        self.odd = Variable(constant(0, I64))
        self.writes = Variable(constant(0, I64))

    def item(self, role: int, k: Value) -> Value:
        return call_address(self.job.load(_GET_ITEM), I64, self.job.load(role), k)

    def note(self, *facts: Value) -> None:
        """Each part of this is one-to-one, so a change in a single fact always shows."""
        weighted = (fact * pow(_ODD_FACTOR, k + 2, 1 << 64) for k, fact in enumerate(facts))
        mixed = sum(weighted, self.digest.value * _ODD_FACTOR)
        self.digest.value = mixed ^ mixed.unsigned_shift(32)

    def expect(self, condition: Value) -> Value:
        self.odd.value |= (~condition).convert("zext", I64)
        return condition

    def tensor(self, tensor: Value, may_move: bool, then: Callable[[Pointer], None] | None = None) -> None:
        """Describe a plain tensor, and pass its TensorImpl on."""
        kind = Pointer(tensor, I64).load(memory.TYPE)
        with when(self.expect((kind == self.job.load(_TENSOR)) | (kind == self.job.load(_PARAMETER))), True):
            impl = Pointer(Pointer(tensor, I64).load(memory.IMPL), I64)
            is_dense = (impl.load(memory.CLASS) == self.job.load(_DENSE)) & (impl.load(memory.STORAGE) != 0)
            with when(self.expect(is_dense), True):
                self.storage(Pointer(impl.load(memory.STORAGE), I64), may_move)
                self.view(impl + self.rank)
                if then:
                    then(impl)

    def storage(self, storage: Pointer, may_move: bool) -> None:
        if may_move:
            self.note(storage.load(memory.NBYTES), (storage.load(memory.DATA) == 0).convert("zext", I64))
        else:
            self.note(*map(storage.load, (memory.NBYTES, memory.DATA, memory.DELETER)))

    def view(self, facts: Pointer) -> None:
        rank = facts.load(0)
        kind = facts.load(memory.KIND) & memory.KIND_MASK
        self.note(rank, kind, facts.load(memory.KEYS), facts.load(memory.OFFSET))
        is_inline = rank <= memory.INLINE_AXES
        sizes = Pointer(where(is_inline, (facts + memory.SIZES).address, facts.load(memory.SIZES)), I64)
        strides = sizes + where(is_inline, memory.INLINE_AXES, rank)
        with loop(0, rank) as axis:
            self.note(sizes.load(axis), strides.load(axis))

    def count_writes(self, impl: Pointer) -> None:
        with when(impl.load(memory.COUNTER) != 0, True):
            counter = Pointer(impl.load(memory.COUNTER) + 8 * memory.WRITES, I32)
            self.writes.value += counter.load(0).convert("zext", I64)

    def state(self, state: Value) -> None:
        cursor = Pointer.on_stack(I64, 3)  # the position, the key and the value
        cursor.store(0, constant(0, I64))
        places = [(cursor + k).address for k in range(3)]
        with (
            when(self.expect(Pointer(state, I64).load(memory.TYPE) == self.job.load(_DICT)), True),
            repeat_while(lambda: call_address(self.job.load(_NEXT_ITEM), I32, state, *places) != 0),
        ):
            self.note(cursor.load(1))
            if not self.anywhere:  # Python looks at any other object, which may be a view of the same memory
                self.note(cursor.load(2))
            self.tensor(cursor.load(2), self.anywhere, self.count_writes)


def _store_address(rank: int, itemsizes: Sequence[tuple[int, int]], result: Pointer, impl: Pointer) -> None:
    """Only for the dtypes that kernels take."""
    data = Pointer(impl.load(memory.STORAGE), I64).load(memory.DATA)
    for number, itemsize in itemsizes:
        with when(impl.load(rank + memory.KIND) & memory.DTYPE_MASK == number):
            result.store(0, data + impl.load(rank + memory.OFFSET) * itemsize)


def _describe(rank: int, itemsizes: Sequence[tuple[int, int]], anywhere: bool, job: Pointer) -> None:
    walk = _Walk(job, rank, anywhere)
    digests = job + _RESULTS
    addresses = digests + job.load(_COUNT)
    with loop(0, job.load(_COUNT)) as k:
        walk.digest.value = constant(0, I64)
        walk.tensor(walk.item(_PARAMS, k), anywhere)
        walk.tensor(
            walk.item(_GRADS, k), True, functools.partial(_store_address, rank, itemsizes, addresses + k)
        )
        walk.state(walk.item(_STATES, k))
        digests.store(k, walk.digest.value)
    job.store(_ODD, walk.odd.value)
    job.store(_WRITES, walk.writes.value)


@functools.cache
def _load(anywhere: bool = False) -> tuple[Callable[[int], None], "array[int]"] | None:
    """The function and the constants in its job, or None on a platform that does not have what it needs."""
    if (places := memory.find_places()) is None:
        return None
    itemsizes = tuple((memory.dtype_number(dtype, places), dtype.itemsize) for dtype in _KERNEL_DTYPES)
    compiled = _compiled(places.rank, itemsizes, anywhere)
    describe = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(compiled.address)  # this kind keeps the GIL
    functions = ctypes.pythonapi.PyList_GetItem, ctypes.pythonapi.PyDict_Next
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
    types = map(id, (Tensor, torch.nn.Parameter, dict))
    return describe, _ZERO * _TENSOR + array("q", [*types, places.dense_class, *addresses])


@functools.cache  # the code lives as long as this object
def _compiled(*facts: Any) -> Any:
    return compile_function(functools.partial(_describe, *facts), "describe", facts)


def tensor_digest(tensors: Sequence[Sequence[Any]], anywhere: bool = False) -> Digest | None:
    """Digest (params, grads, states): each tensor's address, storage, shape, strides, dtype and device.

    A gradient's address counts only as there or not. With `anywhere` that holds for all addresses. None means
    that there is something other than a plain, dense tensor among them.
    """
    if (loaded := _load(anywhere)) is None:
        return None
    describe, constants = loaded
    params, grads, states = map(list, tensors)
    count = len(params)
    job = constants + _ZERO * (2 * count)
    job[_PARAMS] = id(params)
    job[_GRADS] = id(grads)
    job[_STATES] = id(states)
    job[_COUNT] = count
    describe(job.buffer_info()[0])
    if job[_ODD]:
        return None
    return Digest(job[_RESULTS : _RESULTS + count].tobytes(), job[_WRITES], job[_RESULTS + count :])

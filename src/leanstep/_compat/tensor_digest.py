"""Describe thousands of tensors in one native call, on any device.

It reads the memory of their objects, which `tensor_memory` describes. From Python the same facts take ten
times as long. The digest is only a shortcut to knowing that nothing has changed: when it is None, the caller
checks the tensors in Python.
"""

import functools
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from leanstep._compat import tensor_memory as memory
from leanstep._compat.native_objects import ADDRESSES, Objects, keeping_the_gil
from leanstep._compat.tensor_memory import Digest
from leanstep.llvm.address_set import HASH_FACTOR, AddressSet
from leanstep.llvm.jit import compile_function
from leanstep.llvm.vectors import (
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    when,
    where,
)

# The job: three lists and their length, the tensors that there is room for and that were found, a count of
# oddities and one of writes. Then two Python types, a C++ class, and what `Objects` needs. Then a digest for
# each parameter, the address of each gradient, and the room for a `_Queue` and an `AddressSet`.
_PARAMS, _GRADS, _STATES, _COUNT, _ROOM, _TOTAL, _ODD, _WRITES = range(8)
_TENSOR, _PARAMETER, _DENSE, _OBJECTS = range(8, 12)
_RESULTS = _OBJECTS + len(ADDRESSES)

_USUAL_TENSORS = 10
"""Of a parameter, with its gradient and state. With more, the first call only counts them."""
_FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.complex128
_DTYPES = *_FLOATS, torch.bits8, torch.int8, torch.uint8, torch.int32, torch.int64
"""Those of gradients and of state."""
_ZERO = array("q", [0])
_AHEAD = 6
"""So many tensors lie between fetching a part of a tensor and reading it."""


def _is_plain(job: Pointer, tensor: Pointer) -> Value:
    kind = tensor.load(memory.TYPE)
    return (kind == job.load(_TENSOR)) | (kind == job.load(_PARAMETER))


class _Queue:
    """Each parameter, its gradient and its state, end to end.

    Forward and backward leave none of these objects in the cache. In a queue they can be prefetched.
    """

    def __init__(self, job: Pointer) -> None:
        self.job = job
        self.ends = job + _RESULTS + 2 * job.load(_COUNT)
        """For each parameter, the place after its state."""
        self.keys = self.ends + job.load(_COUNT)
        self.tensors = self.keys + job.load(_ROOM)
        self.length = Variable(constant(0, I64))
        self.odd = Variable(constant(0, I64))
        objects = Objects(job + _OBJECTS)
        with loop(0, job.load(_COUNT)) as k:
            param, grad, state = (objects.list_item(job.load(x), k) for x in (_PARAMS, _GRADS, _STATES))
            self._append(constant(0, I64), param)
            self._append(constant(0, I64), grad)
            self.odd.value |= (~objects.is_dict(state)).convert("zext", I64)
            with objects.dict_items(state) as item:
                self._append(*item)
            self.ends.store(k, self.length.value)

    def _append(self, key: Value, tensor: Value) -> None:
        with when(self.length.value < self.job.load(_ROOM), True):
            self.keys.store(self.length.value, key)
            self.tensors.store(self.length.value, tensor)
        self.length.value += 1

    def prefetch(self, place: Value, rank: int) -> None:
        """A far tensor's object, a nearer one's TensorImpl, and the nearest one's storage and counter."""
        places = (maximum(minimum(place + k * _AHEAD, self.length.value - 1), 0) for k in (3, 2, 1))
        far, nearer, nearest = (Pointer(self.tensors.load(k), I64) for k in places)
        far.prefetch(constant(memory.TYPE, I64), 1)
        with when(_is_plain(self.job, nearer), True):
            impl = Pointer(nearer.load(memory.IMPL), I64)
            for word in (*range(0, rank + memory.KEYS, 8), rank + memory.KEYS):  # every cache line
                impl.prefetch(constant(word, I64), 1)
        with when(_is_plain(self.job, nearest), True):
            impl = Pointer(nearest.load(memory.IMPL), I64)
            for word in (memory.DATA, memory.NBYTES):
                Pointer(impl.load(memory.STORAGE), I64).prefetch(constant(word, I64), 1)
            Pointer(impl.load(memory.COUNTER), I64).prefetch(constant(memory.WRITES, I64), 1)


def _storage_facts(storage: Pointer, may_move: bool) -> list[Value]:
    if may_move:
        return [storage.load(memory.NBYTES), (storage.load(memory.DATA) == 0).convert("zext", I64)]
    return list(map(storage.load, (memory.NBYTES, memory.DATA, memory.DELETER)))


def _view_facts(facts: Pointer) -> list[Value]:
    rank = facts.load(0)
    is_inline = rank <= memory.INLINE_AXES
    sizes = Pointer(where(is_inline, (facts + memory.SIZES).address, facts.load(memory.SIZES)), I64)
    strides = sizes + where(is_inline, memory.INLINE_AXES, rank)
    axes = Variable(rank)
    with loop(0, rank) as axis:
        axes.value = _folded(axes.value, sizes.load(axis), strides.load(axis))
    kind = facts.load(memory.KIND) & memory.KIND_MASK
    return [axes.value, kind, facts.load(memory.KEYS), facts.load(memory.OFFSET)]


def _folded(digest: Value, *facts: Value) -> Value:
    """Each part of this is one-to-one, so a change in a single fact always shows."""
    weighted = (fact * pow(HASH_FACTOR, k + 2, 1 << 64) for k, fact in enumerate(facts))
    mixed = sum(weighted, digest * HASH_FACTOR)
    return mixed ^ mixed.unsigned_shift(32)


class _Walk:
    """Emits the reads, and folds what they find into one number for each parameter."""

    def __init__(self, job: Pointer, queue: _Queue, rank: int) -> None:
        self.job = job
        self.queue = queue
        self.rank = rank
        self.digest = Variable(constant(0, I64))
        self.odd = queue.odd
        self.writes = Variable(constant(0, I64))

    def expect(self, condition: Value) -> Value:
        self.odd.value |= (~condition).convert("zext", I64)
        return condition

    def add(self, *facts: Value) -> None:
        self.digest.value = _folded(self.digest.value, *facts)

    @contextmanager
    def tensor(self, place: Value, may_move: bool) -> Iterator[Pointer]:
        """Describe a tensor in the queue. The body gets its TensorImpl, and runs only if it is plain."""
        self.queue.prefetch(place, self.rank)
        tensor = Pointer(self.queue.tensors.load(place), I64)
        with when(self.expect(_is_plain(self.job, tensor)), True):
            impl = Pointer(tensor.load(memory.IMPL), I64)
            is_dense = (impl.load(memory.CLASS) == self.job.load(_DENSE)) & (impl.load(memory.STORAGE) != 0)
            with when(self.expect(is_dense), True):
                storage = Pointer(impl.load(memory.STORAGE), I64)
                self.add(*_storage_facts(storage, may_move), *_view_facts(impl + self.rank))
                yield impl

    def count_writes(self, impl: Pointer) -> None:
        with when(impl.load(memory.COUNTER) != 0, True):
            counter = Pointer(impl.load(memory.COUNTER) + 8 * memory.WRITES, I32)
            self.writes.value += counter.load(0).convert("zext", I64)


def _address(rank: int, itemsizes: Sequence[tuple[int, int]], impl: Pointer) -> Value:
    """Zero for a dtype that is not among `_DTYPES`."""
    data = Pointer(impl.load(memory.STORAGE), I64).load(memory.DATA)
    address = constant(0, I64)
    for number, itemsize in itemsizes:
        is_it = impl.load(rank + memory.KIND) & memory.DTYPE_MASK == number
        address = where(is_it, data + impl.load(rank + memory.OFFSET) * itemsize, address)
    return address


def _describe(rank: int, itemsizes: Sequence[tuple[int, int]], anywhere: bool, job: Pointer) -> None:
    queue = _Queue(job)
    walk = _Walk(job, queue, rank)
    digests = job + _RESULTS
    addresses = digests + job.load(_COUNT)
    seen = AddressSet(queue.tensors + job.load(_ROOM), 2 * job.load(_ROOM))
    first = Variable(constant(0, I64))
    is_whole = walk.expect(queue.length.value <= job.load(_ROOM))
    with when(is_whole & (queue.length.value > 0), True), loop(-3 * _AHEAD, 0) as place:
        queue.prefetch(place, rank)
    with when(is_whole, True), loop(0, job.load(_COUNT)) as k:
        walk.digest.value = constant(0, I64)
        with walk.tensor(first.value, anywhere):
            pass  # of a parameter, the description is all that is needed
        with walk.tensor(first.value + 1, may_move=True) as grad:
            addresses.store(k, _address(rank, itemsizes, grad))
        with loop(first.value + 2, queue.ends.load(k)) as place, walk.tensor(place, anywhere) as stored:
            # Python looks at any other object, which may be a view of the same memory.
            identity = [] if anywhere else [queue.tensors.load(place)]
            walk.add(queue.keys.load(place), *identity)
            walk.count_writes(stored)
            if anywhere:
                with when(Pointer(stored.load(memory.STORAGE), I64).load(memory.NBYTES) != 0, True):
                    walk.expect(seen.add(_address(rank, itemsizes, stored)))
        digests.store(k, walk.digest.value)
        first.value = queue.ends.load(k)
    job.store(_TOTAL, queue.length.value)
    job.store(_ODD, walk.odd.value)
    job.store(_WRITES, walk.writes.value)


@functools.cache
def _load(anywhere: bool = False) -> tuple[Callable[[int], None], "array[int]"] | None:
    """The function and the constants in its job, or None on a platform that does not have what it needs."""
    if (places := memory.find_places()) is None:
        return None
    itemsizes = tuple((memory.dtype_number(dtype, places), dtype.itemsize) for dtype in _DTYPES)
    facts = places.rank, itemsizes, anywhere
    describe = keeping_the_gil(compile_function(functools.partial(_describe, *facts), "describe", facts))
    types = map(id, (Tensor, torch.nn.Parameter))
    return describe, _ZERO * _TENSOR + array("q", [*types, places.dense_class, *ADDRESSES])


def tensor_digest(tensors: Sequence[Sequence[Any]], anywhere: bool = False, room: int = 0) -> Digest | None:
    """Digest (params, grads, states): each tensor's address, storage, shape, strides, dtype and device.

    A gradient's address counts only as there or not. None means that there is something other than a plain,
    dense tensor among them. `room` is their number, if known.

    With `anywhere` no address counts, and the result is also None if two tensors of state have the same one.
    """
    if (loaded := _load(anywhere)) is None:
        return None
    describe, constants = loaded
    params, grads, states = map(list, tensors)
    count = len(params)
    room = room or _USUAL_TENSORS * count
    job = constants + _ZERO * (3 * count + (4 if anywhere else 2) * room)
    job[_PARAMS] = id(params)
    job[_GRADS] = id(grads)
    job[_STATES] = id(states)
    job[_COUNT] = count
    job[_ROOM] = room
    describe(job.buffer_info()[0])
    if job[_ODD]:
        return tensor_digest(tensors, anywhere, job[_TOTAL]) if job[_TOTAL] > room else None
    addresses = _RESULTS + count
    return Digest(job[_RESULTS:addresses].tobytes(), job[_WRITES], job[addresses : addresses + count])

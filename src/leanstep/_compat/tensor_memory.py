"""Where CPython and torch keep the facts about a tensor, counted in words of 8 bytes.

Neither promises this, so `find_places` tries every fact on sample tensors first. It follows a pointer only
after the words around it have proved to be what they should.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

TYPE, IMPL = 1, 2
"""In a tensor's Python object: its type, and the address of its TensorImpl."""

CLASS, STORAGE, COUNTER = 0, 2, 5
"""In a TensorImpl: the table of its C++ class, its StorageImpl, and its counter of writes, or zero."""

DATA, DELETER, NBYTES = 2, 3, 6
"""In a StorageImpl. The deleter changes when the memory becomes copy-on-write."""

WRITES = 2
"""In a counter. The count has 32 bits."""

SIZES, OFFSET, KIND, KEYS = 1, 11, 13, 14
"""In a TensorImpl, counted from its rank. KIND has the dtype and device, and KEYS the dispatch keys."""

INLINE_AXES = 5
"""Room for so many sizes is followed by the strides. A tensor with more axes has a pointer there."""

DTYPE_MASK = (1 << 16) - 1
KIND_MASK = (1 << 32) - 1


class Places(NamedTuple):
    """What differs between versions or processes."""

    rank: int
    """The word of a TensorImpl that holds the number of axes."""
    dense_class: int
    """The CLASS of a tensor that has a storage and strides."""


class Digest(NamedTuple):
    """What one native call finds out about a step's tensors."""

    facts: bytes
    """A hash of all that a plan relies on, for each parameter."""
    writes: int
    """How many in-place operations torch has run on all of the state."""
    grad_addresses: Sequence[int]
    """Zero for a dtype that no optimizer takes."""


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


def _impl(tensor: Tensor) -> list[int]:
    return _words(tensor._cdata, 23)


def dtype_number(dtype: torch.dtype, places: Places) -> int:
    return _impl(torch.empty(0, dtype=dtype, device="cpu"))[places.rank + KIND] & DTYPE_MASK


def _has_shape(sample: Tensor, rank: int) -> bool:
    facts = [sample.dim(), *sample.shape, *sample.stride(), sample.storage_offset(), sample.numel()]
    own = _impl(sample)[rank:]
    if own[:KIND] != facts or (own[SIZES], own[OFFSET]) != (sample.size(0), sample.storage_offset()):
        return False
    more = sample[None]
    return _words(_impl(more)[rank + SIZES], 2 * more.dim()) == [*more.shape, *more.stride()]


def _has_kind(sample: Tensor, rank: int) -> bool:
    """The two bytes above the dtype are the device's type and index, which is -1 for these."""
    others = sample.to(torch.int8), sample.to("meta"), sample._neg_view()
    own, cast, meta, _ = (_impl(x)[rank + KIND] & KIND_MASK for x in (sample, *others))
    has_keys = all(_impl(x)[rank + KEYS] == torch._C._dispatch_keys(x).raw_repr() for x in (sample, *others))
    return has_keys and own >> 16 == 0xFF00 and 0 < own ^ cast <= DTYPE_MASK and own ^ meta == 14 << 16


def _has_storage(sample: Tensor) -> bool:
    storage = sample.untyped_storage()
    if _impl(sample)[STORAGE] != storage._cdata:
        return False
    before = _words(storage._cdata, NBYTES + 1)
    if (before[DATA], before[NBYTES]) != (storage.data_ptr(), storage.nbytes()):
        return False
    sample._lazy_clone()
    return _words(storage._cdata, DELETER + 1)[DELETER] != before[DELETER]


def _has_counter(sample: Tensor) -> bool:
    """A view shares the counter, and `.data` does not."""
    own, shared, other = (_impl(x)[COUNTER] for x in (sample, sample[0], sample.data))
    if own != shared or own == other:
        return False
    torch.autograd.graph.increment_version([sample] * 7)
    return ctypes.c_uint32.from_address(own + 8 * WRITES).value == sample._version


@torch.inference_mode(False)
def find_places() -> Places | None:
    """None if anything is not where it should be."""
    sample = torch.zeros(256, dtype=torch.float32, device="cpu").as_strided(
        (2, 3, 5, 1, 4), (6, 7, 8, 9, 10), 11
    )
    if _words(id(sample), IMPL + 1)[TYPE:] != [id(Tensor), sample._cdata]:
        return None
    words = _impl(sample)
    rank = next((k for k in (7, 8) if words[k] == sample.dim()), None)
    if rank and _has_shape(sample, rank) and _has_kind(sample, rank):
        return Places(rank, words[CLASS]) if _has_counter(sample) and _has_storage(sample) else None
    return None

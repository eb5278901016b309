"""Sum a sparse gradient's repeated rows, and lay them out by segment. In torch that is most of a step."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep.backends.base import Entries
from leanstep.llvm.jit import LANES, compile_function
from leanstep.llvm.vectors import F32, I64, Pointer, Variable, constant, either, loop, maximum, minimum, when
from leanstep.state.segments import Segments

_COUNT, _ABSENT, _GIVEN = range(3)
"""The job: how many segments there are, how many of their elements are absent, and then the arguments."""


def _add(total: Pointer, term: Pointer, length: Any) -> None:
    with loop(0, length & -LANES, LANES) as i:
        total.store(i, total.load(i, LANES) + term.load(i, LANES))
    with loop(length & -LANES, length) as i:
        total.store(i, total.load(i) + term.load(i))


def _lay_out(job: Pointer) -> None:
    order, indices, numbers = (Pointer(job.load(_GIVEN + k), I64) for k in range(3))
    values, spread = (Pointer(job.load(_GIVEN + k), F32) for k in range(3, 5))
    entries, width, row, length = (job.load(_GIVEN + k) for k in range(5, 9))
    per_row = (row + length - 1) / length
    count, absent = (Variable(constant(0, I64)) for _ in range(2))
    last_index, last_segment = (Variable(constant(-1, I64)) for _ in range(2))
    with loop(0, entries) as k:
        index = indices.load(order.load(k))
        start = index * width + index * width / row * (per_row * length - row)  # as if rows were padded
        end = (start + width - 1) / length
        with loop(maximum(start / length, last_segment.value + 1), end + 1) as number:
            numbers.store(count.value, number)
            with when(length != width):
                (spread + count.value * length).fill(0xFF, length)
            absent.value += minimum(row - (number - number / per_row * per_row) * length, length)
            count.value += 1
        place = spread + (start + (count.value - 1 - end) * length)
        with either(index != last_index.value) as (is_new, is_repeated):
            with is_new:
                place.copy_from(values + order.load(k) * width, width)
                absent.value -= width
            with is_repeated:
                _add(place, values + order.load(k) * width, width)
        last_index.value = index
        last_segment.value = end
    job.store(_COUNT, count.value)
    job.store(_ABSENT, absent.value)


@functools.cache
def _compiled() -> Any:
    return compile_function(_lay_out, "lay_out")


def find(indices: np.ndarray, order: np.ndarray, values: Tensor, row: int, length: int) -> Entries:
    """`order` sorts the checked `indices`. `values` are contiguous float32, with a row for each."""
    width = values.numel() // len(order)
    most = len(order) * (1 if length == width else (width + 2 * length - 2) // length)
    numbers = torch.empty(most, dtype=torch.int64, device="cpu")
    spread = values.new_empty(most, length)
    arrays = order.ctypes.data, indices.ctypes.data, numbers.data_ptr(), values.data_ptr(), spread.data_ptr()
    job = np.array([0, 0, *arrays, len(order), width, row, length], np.int64)
    _compiled().ctypes(job.ctypes.data)
    count, absent = job[:_GIVEN].tolist()
    return Entries(Segments(numbers.resize_(count), row, length), spread.resize_(count, length), absent)

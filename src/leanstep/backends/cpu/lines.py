"""Rows and columns on the CPU: read a value for each, and add terms up along them."""

from collections.abc import Iterator
from contextlib import contextmanager

from leanstep.backends import operands
from leanstep.codecs import BLOCK
from leanstep.llvm.jit import LANES
from leanstep.llvm.vectors import (
    F32,
    I64,
    Pointer,
    Value,
    Variable,
    constant,
    loop,
    minimum,
    repeat_while,
    when,
)
from leanstep.rule.graph import Extent
from leanstep.rule.passes import Pass


def band_height(rows: int, columns: int) -> int:
    """The rows that a thread claims at a time: a band of one matrix, or several whole ones."""
    least = max(128, 128 * BLOCK // columns)
    return least if rows >= least else least // rows * rows


@contextmanager
def runs(first: Value, length: Value, columns: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Loop over the parts of rows in a range: each one's offset in the range, row, column and length."""
    offset = Variable(constant(0, I64))
    row = Variable(first / columns)
    column = Variable(first - row.value * columns)
    with repeat_while(lambda: offset.value < length):
        run = minimum(columns - column.value, length - offset.value)
        yield offset.value, row.value, column.value, run
        offset.value += run
        row.value += 1
        column.value = constant(0, I64)


def spread_vectors(pass_: Pass, own: Pointer, first: Value, length: Value) -> list[Pointer]:
    """Each vector's value for each element of a block. `own` is the tensor's row of operands."""
    buffers = [Pointer.on_stack(F32, BLOCK + LANES) for _ in pass_.vectors]
    if not buffers:
        return []
    columns = own.load(operands.COLUMNS)
    with when(length < BLOCK):
        for buffer in buffers:
            buffer.fill(0, BLOCK)
    with runs(first, minimum(length, BLOCK), columns) as (offset, row, column, run):
        matrix = row / own.load(operands.ROWS)
        places = {Extent.MATRIX: matrix, Extent.ROW: row, Extent.COLUMN: matrix * columns + column}
        with loop(0, run, LANES) as i:
            for k, (node, buffer) in enumerate(zip(pass_.vectors, buffers, strict=True)):
                vector = Pointer(own.load(operands.ARRAYS + k), F32) + places[node.extent]
                is_by_column = node.extent == Extent.COLUMN
                buffer.store(
                    offset + i, vector.load(i, LANES) if is_by_column else vector.load(0).spread(LANES)
                )
    return buffers


def add_up(
    pass_: Pass, own: Pointer, terms: list[Pointer], first: Value, length: Value, band: Value, bands: Value
) -> None:
    """Add the terms of `length` elements, from the index `first`, to their rows and their band's columns."""
    columns = own.load(operands.COLUMNS)
    with runs(first, length, columns) as (offset, row, column, run):
        whole = run & -LANES
        place = (row / own.load(operands.ROWS) * bands + band) * columns + column
        for k, (node, values) in enumerate(zip(pass_.reductions, terms, strict=True)):
            results = Pointer(own.load(operands.first_result(pass_) + k), F32)
            for start, stop, lanes in ((0, whole, LANES), (whole, run, 1)):
                total = Variable(constant(0, F32).spread(lanes))
                with loop(start, stop, lanes) as i:
                    term = values.load(offset + i, lanes)
                    if node.extent == Extent.COLUMN:
                        results.store(place + i, results.load(place + i, lanes) + term)
                    else:
                        total.value += term
                if node.extent != Extent.COLUMN:
                    added = total.value.reduce(Value.__add__) if lanes > 1 else total.value
                    results.store(row, results.load(row) + added)

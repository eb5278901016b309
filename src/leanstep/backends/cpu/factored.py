"""The accumulators of an `AxisMaxima` on the CPU. `leanstep.backends.factors` explains the edges.

Values that are not negative order like their bits, so all of this is on int32.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from leanstep.backends import factors
from leanstep.backends.cpu import job as fields
from leanstep.backends.cpu import lines
from leanstep.backends.cpu.codecs.base import CodecEmitter
from leanstep.codecs import BLOCK
from leanstep.llvm.jit import LANES
from leanstep.llvm.vectors import (
    F32,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    repeat_while,
    vector,
    when,
    where,
)

PIECE = 1024 * BLOCK
"""Elements in a piece. A thread merges its column maxima, under a lock, once for each piece."""


@contextmanager
def _links(job: Pointer) -> Iterator[tuple[Pointer, Value]]:
    """Loop over each accumulator element with each edge that it belongs to."""
    with loop(0, job.load(fields.AXIS_COUNT)) as number:
        axis = Pointer(job.load(fields.AXES), I64) + number * factors.AXIS_FIELDS
        address, length, stride, start, stop = (axis.load(k) for k in range(factors.AXIS_FIELDS))
        with loop(start, stop, length * stride) as first, loop(0, stride) as inner, loop(0, length) as k:
            yield Pointer(address, I32) + k, first + inner + k * stride


def gather(job: Pointer) -> None:
    """Lower each old edge to its accumulators. One thread."""
    edges = Pointer(job.load(fields.OLD_EDGES), I32)
    with _links(job) as (accumulator, edge):
        edges.store(edge, minimum(edges.load(edge), accumulator.load(0)))


def scatter(job: Pointer) -> None:
    """Raise the accumulators to their new edges. One thread."""
    edges = Pointer(job.load(fields.NEW_EDGES), I32)
    with _links(job) as (accumulator, edge):
        accumulator.store(0, maximum(accumulator.load(0), edges.load(edge)))


class Piece:
    """A thread's piece of one matrix."""

    def __init__(self, job: Pointer, scratch: Pointer, tensor: Value, start: Value, stop: Value) -> None:
        """`scratch` holds this thread's column maxima, and is all zero between pieces."""
        matrix = Pointer(job.load(fields.MATRICES), I64) + tensor * factors.MATRIX_FIELDS
        self.height, self.width, edge = (
            matrix.load(k) for k in (factors.HEIGHT, factors.WIDTH, factors.EDGE)
        )
        self.old, self.new = (Pointer(job.load(k), I32) + edge for k in (fields.OLD_EDGES, fields.NEW_EDGES))
        self.lock = Pointer(job.load(fields.LOCKS), I32) + tensor
        self.scratch, self.start, self.stop = scratch, start, stop
        self.row_maxima = Variable(constant(0, I32).spread(LANES))

    def runs(self, first: Value, length: Value | int) -> AbstractContextManager[tuple[Value, ...]]:
        return lines.runs(first, minimum(self.stop - first, length), self.width)

    def column_maxima(self, element: Value, column: Value) -> Pointer:
        """A piece meets each column of a wider matrix only once, so the scratch need not be that wide."""
        return self.scratch + where(self.width <= PIECE, column, element - self.start)

    def pass_row(self, row: Value, column: Value, element: Value) -> None:
        """Hand the row's maximum over if the row or the piece ends before this column and element."""
        with when((column == self.width) | (element == self.stop)):
            (self.new + row).atomic("max", 0, self.row_maxima.value.reduce(maximum))
            self.row_maxima.value = constant(0, I32).spread(LANES)

    def merge(self) -> None:
        """Hand the column maxima over."""
        with repeat_while(lambda: self.lock.atomic("xchg", 0, constant(1, I32), "acquire") != 0):
            pass
        with self.runs(self.start, self.width) as (offset, _, column, run):
            own, shared = self.column_maxima(self.start + offset, column), self.new + self.height + column
            with loop(0, run) as i:
                shared.store(i, maximum(shared.load(i), own.load(i)))
                own.store(i, constant(0, I32))
        self.lock.atomic("xchg", 0, constant(0, I32), "release")


class Factored(CodecEmitter):
    """The accumulators of one block.

    A block within one row reads the columns directly. Any other gathers them into a buffer, in
    vectors that run past the end of a row, which is why every array here has a margin.
    """

    def __init__(self, piece: Piece, first: Value) -> None:
        self.dependents = []
        self.piece = piece
        self.first = first
        self.row = first / piece.width
        self.column = first - self.row * piece.width
        self.single = self.column + BLOCK <= piece.width
        given, self.new_values = (Pointer.on_stack(element, BLOCK + LANES) for element in (I32, F32))
        with when(~self.single), piece.runs(first, BLOCK) as (offset, row, column, run):
            columns = piece.old + piece.height + column
            with loop(0, run, LANES) as i:
                given.store(offset + i, minimum(columns.load(i, LANES), piece.old.load(row)))
        self.codes = Pointer(
            where(self.single, (piece.old + piece.height + self.column).address, given.address), I32
        )
        self.least = where(self.single, piece.old.load(self.row), 0x7F800000)

    def decode(self, i: Value, reference: Value) -> Value:
        return minimum(self.codes.load(i, LANES), self.least).view(F32)

    def _raise(self, columns: Pointer, i: Value, bits: Value) -> None:
        columns.store(i, maximum(columns.load(i, LANES), bits))
        self.piece.row_maxima.value = maximum(self.piece.row_maxima.value, bits)

    def finish(self) -> None:
        piece, lanes = self.piece, vector(list(range(LANES)), I32)
        with when(self.single):
            columns = piece.column_maxima(self.first, self.column)
            with loop(0, BLOCK, LANES) as i:
                self._raise(columns, i, self.new_values.load(i, LANES).view(I32))
            piece.pass_row(self.row, self.column + BLOCK, self.first + BLOCK)
        with when(~self.single), piece.runs(self.first, BLOCK) as (offset, row, column, run):
            columns = piece.column_maxima(self.first + offset, column)
            with loop(0, run, LANES) as i:
                bits = self.new_values.load(offset + i, LANES).view(I32)
                self._raise(columns, i, where(lanes < (run - i).convert("trunc", I32), bits, 0))
            piece.pass_row(row, column + run, self.first + offset + run)

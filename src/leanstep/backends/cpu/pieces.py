"""A batch is cut into pieces. Results do not depend on which of the CPU's threads takes which."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from leanstep.backends.base import FIRST, SIZE, KernelSpec, column_of
from leanstep.backends.cpu import channels_last, factored
from leanstep.backends.cpu import job as fields
from leanstep.codecs import BLOCK
from leanstep.llvm import claims
from leanstep.llvm.vectors import I32, I64, Pointer, Value, Variable, constant, minimum, repeat_while


class Piece(NamedTuple):
    """Consecutive elements of one tensor."""

    number: Value
    tensor: Value
    row: Pointer
    start: Value
    stop: Value
    scratch: Pointer | None = None
    """This thread's own memory, if the kernel needs any."""


def piece_size(spec: KernelSpec) -> int:
    if spec.channels_last and spec.pass_.sweep == "step" and not spec.pass_.accumulator:
        return 16 * channels_last.USUAL_CHUNK  # sums keep their pieces, and so their order
    return factored.PIECE if spec.pass_.accumulator else 128 * BLOCK


def row_of(spec: KernelSpec, job: Pointer, tensor: Value) -> Pointer:
    return Pointer(job.load(fields.TABLE), I64) + tensor * column_of(len(spec.layout))


def claimed_numbers(job: Pointer) -> AbstractContextManager[Value]:
    return claims.loop_over(job + fields.CLAIMED, job.load(fields.PIECES), job.load(fields.TEAM))


@contextmanager
def claimed(spec: KernelSpec, job: Pointer) -> Iterator[Piece]:
    """Loop over the pieces that this thread wins."""
    scratch = None
    if spec.channels_last or spec.pass_.accumulator:
        thread = job.atomic("add", fields.THREADS, constant(1, I64))
        scratch = Pointer(job.load(fields.SCRATCH), I32) + thread * job.load(fields.SCRATCH_LENGTH)
    size = piece_size(spec)
    tensor = Variable(constant(0, I64))
    with claimed_numbers(job) as number:

        def start() -> Value:
            return (number - row_of(spec, job, tensor.value).load(FIRST)) * size

        with repeat_while(lambda: start() >= row_of(spec, job, tensor.value).load(SIZE)):
            tensor.value += 1
        row = row_of(spec, job, tensor.value)
        stop = minimum(start() + size, row.load(SIZE))
        yield Piece(number, tensor.value, row, start(), stop, scratch)

"""Step the segments that a sparse gradient touches. Each is a tensor of its own to the ordinary kernel."""

from leanstep.backends.base import FIRST, SIZE, STEP, KernelSpec, column_of, segment_pitches
from leanstep.backends.cpu import job as fields
from leanstep.backends.cpu.kernels import advance
from leanstep.backends.cpu.pieces import piece_size
from leanstep.codecs import BLOCK
from leanstep.llvm.vectors import F32, I8, I64, Pointer, constant, loop, minimum
from leanstep.state.segments import dither_count

# What a job holds after its usual fields: the addresses of the segments' numbers and gradients, their `row`
# and `length`, how many they are, the address of scratch memory, and then the job that steps them.
NUMBERS, VALUES, ROW, LENGTH, COUNT, SCRATCH, INNER = range(fields.FIELDS, fields.FIELDS + 7)

_PREFETCHED = 256
"""Bytes from the start of each array's part."""


def scratch_per_segment(spec: KernelSpec) -> int:
    """The int64 for a row of the table, a gradient's address, a count and the coefficients."""
    return column_of(len(spec.layout)) + 2 + spec.pass_.num_coefficients


def expand(spec: KernelSpec, job: Pointer) -> None:
    """Advance the job's one tensor, and fill the inner job. One thread."""
    advance(spec, job)
    whole = Pointer(job.load(fields.TABLE), I64)
    step = Pointer(whole.load(STEP), I64).load(0)
    row, length, count = map(job.load, (ROW, LENGTH, COUNT))
    per_row = (row + length - 1) / length
    blocks = (length + (BLOCK - 1)) / BLOCK
    pieces = (length + (piece_size(spec) - 1)) / piece_size(spec)
    columns = column_of(len(spec.layout))
    table = Pointer(job.load(SCRATCH), I64)
    grads = table + count * columns
    counts = grads + count
    coefficients = Pointer((counts + count).address, F32)
    given = Pointer(job.load(fields.COEFFICIENTS), F32)
    with loop(0, count) as k:
        number = Pointer(job.load(NUMBERS), I64).load(k)
        offset = (number - number / per_row * per_row) * length
        start = number / per_row * row + offset
        own = table + k * columns
        for column, (per_element, per_block) in enumerate(segment_pitches(spec)):
            address = whole.load(column) + start * per_element + number * blocks * per_block
            own.store(column, address)
            if per_element or per_block:  # rows lie far apart, so their misses in the cache should overlap
                with loop(0, minimum(length * per_element + 1, _PREFETCHED), 64) as byte:
                    Pointer(address, I8).prefetch(byte, 1)
        own.store(SIZE, minimum(row - offset, length))
        own.store(FIRST, k * pieces)
        own.store(STEP, (counts + k).address)
        counts.store(k, dither_count(start, step))
        grads.store(k, job.load(VALUES) + k * length * spec.grads.itemsize)
        for i in range(spec.pass_.num_coefficients):
            coefficients.store(k * spec.pass_.num_coefficients + i, given.load(i))
    inner = {
        fields.TABLE: table.address,
        fields.OPERANDS: grads.address,
        fields.COEFFICIENTS: coefficients.address,
        fields.PIECES: count * pieces,
        **dict.fromkeys((fields.CLAIMED, fields.SKIPPED), constant(0, I64)),
    }
    for field, value in inner.items():
        job.store(INNER + field, value)

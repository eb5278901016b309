"""Loads, stores and atomics. Each is checked, logged and counted before it touches memory."""

import numpy as np

from ptxemu import memory
from ptxemu.errors import Misaligned, OutOfBounds
from ptxemu.formats import DTYPES, Array, decode, encode, halves, pairs
from ptxemu.ops.table import Step, op
from ptxemu.ops.warps import REDUCTIONS, meet
from ptxemu.parse import Address, Instruction, Operand
from ptxemu.races import ATOMIC, READ, WRITE, Access
from ptxemu.threads import Threads

_SPACE = r"(global|shared)(?:::cta)?"
_HINTS = r"(?:\.(?:nc|ca|cg|cs|wb|wt|L1::evict_\w+))*"
_KIND = r"(?:\.v[24])?\.([bsu](?:8|16|32|64)|f32|f64)"


def _listed(operand: Operand) -> list[Operand]:
    return operand if isinstance(operand, list) else [operand]


def _addresses(threads: Threads, address: Address, space: str) -> Array:
    return (threads.read(address.base, "s64" if space == "global" else "s32") + address.offset).astype(int)


def _reach(
    threads: Threads, instruction: Instruction, space: str, addresses: Array, kind: int, values: Array
) -> tuple[Array, Array]:
    """Memory as an array, and the indices in it of `values`, which has a row for each active thread."""
    launch, active, size = threads.launch, threads.active, values[0].nbytes
    addresses, ids = addresses[active], threads.ids[active]
    if space == "global":
        outside = launch.bounds.outside(addresses, size)
    else:
        outside = (addresses < 0) | (addresses + size > launch.shared_size)
    for error, bad in ((Misaligned, addresses % size != 0), (OutOfBounds, outside)):
        if bad.any():
            cta, thread = divmod(ids[bad.argmax()], launch.cta_size)
            raise error(f"{addresses[bad.argmax()]:#x} by CTA {cta} thread {thread} in {instruction}")

    if space == "global":
        cells, first = memory.cells(addresses, values.dtype)
        if launch.options.count:
            (launch.counts.loads if kind == READ else launch.counts.stores).add(addresses, ids, size)
    else:
        addresses = addresses + (ids // launch.cta_size - threads.ctas.start) * threads.shared_pitch
        cells, first = threads.shared.view(values.dtype), addresses // values.itemsize
    if launch.options.races:
        times = threads.barriers[active], threads.syncs[active]
        written = values.view("u1") if kind == WRITE else None
        launch.logs[space].append(Access(instruction, kind, size, addresses, ids, *times, written))
    return cells, first[:, None] + np.arange(values.shape[1])


def _deliver(threads: Threads, targets: list[Operand], rows: Array) -> None:
    columns = np.zeros((len(targets), len(threads.ids)), rows.dtype)
    columns[:, threads.active] = rows.T
    for target, column in zip(targets, columns, strict=True):
        threads.write(target, column)


def _load(threads: Threads, instruction: Instruction, space: str, at: Array, kind: str, count: int) -> Array:
    like = np.empty((1, count), DTYPES[kind])
    cells, indices = _reach(threads, instruction, space, at, READ, like)
    return cells[indices]


def _store(threads: Threads, instruction: Instruction, space: str, at: Array, columns: list[Array]) -> None:
    rows = np.stack(columns, 1)[threads.active]
    cells, indices = _reach(threads, instruction, space, at, WRITE, rows)
    cells[indices] = rows


@op(r"ld\.param(?:::entry)?\.([bsu](?:8|16|32|64)|f32|f64)")
def load_param(instruction: Instruction, kind: str) -> Step:
    target, (name, offset) = instruction.operands
    return lambda threads: threads.write(
        target, threads.read(threads.launch.params[name] >> 8 * offset, kind)
    )


@op(rf"ld(?:\.volatile)?\.{_SPACE}{_HINTS}{_KIND}")
def load(instruction: Instruction, space: str, kind: str) -> Step:
    targets, address = _listed(instruction.operands[0]), instruction.operands[1]

    def step(threads: Threads) -> None:
        at = _addresses(threads, address, space)
        _deliver(threads, targets, _load(threads, instruction, space, at, kind, len(targets)))

    return step


@op(rf"st(?:\.volatile)?\.{_SPACE}{_HINTS}{_KIND}")
def store(instruction: Instruction, space: str, kind: str) -> Step:
    address, sources = instruction.operands

    def step(threads: Threads) -> None:
        columns = [threads.read(source, kind) for source in _listed(sources)]
        _store(threads, instruction, space, _addresses(threads, address, space), columns)

    return step


def _transposed(words: Array) -> Array:
    """Each warp's 8×8 matrix of 16-bit elements, two to a lane, transposed."""
    return pairs(halves(words).T.reshape(-1, 8, 8).transpose(0, 2, 1).reshape(-1, 2).T)


@op(r"(ld|st)matrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared(?:::cta)?\.b16")
def matrices(instruction: Instruction, direction: str, transpose: str | None) -> Step:
    """Lane 8·k + r has the address of row r of matrix k, whose four words belong to lanes 4·r and on."""
    names, address = instruction.operands[:: 1 if direction == "ld" else -1]

    def step(threads: Threads) -> None:
        meet(threads, instruction)
        lanes, rows = threads.lanes, _addresses(threads, address, "shared")
        for k, name in enumerate(_listed(names)):
            row = rows[np.arange(len(lanes)) - lanes + 8 * k + lanes // 4]
            if (row[threads.active] % 16).any():
                raise Misaligned(f"a row in {instruction}")
            if direction == "ld":
                words = _load(threads, instruction, "shared", row + lanes % 4 * 4, "b32", 1)[:, 0]
                _deliver(threads, [name], (_transposed(words) if transpose else words)[:, None])
            else:
                words = _transposed(threads.read(name, "b32")) if transpose else threads.read(name, "b32")
                _store(threads, instruction, "shared", row + lanes % 4 * 4, [words])

    return step


def _combine(name: str, kind: str, old: Array, values: Array) -> Array:
    if kind[0] == "f":  # an atomic sum of float32 flushes
        return encode(
            decode(old, kind, kind == "f32") + decode(values, kind, kind == "f32"), kind, ftz=kind == "f32"
        )
    return values if name == "exch" else REDUCTIONS[name](old, values)


@op(
    r"(?:atom|red)\.global(?:\.(?:gpu|cta|sys|relaxed|acquire|release|acq_rel))*"
    rf"\.({'|'.join(REDUCTIONS)}|exch)\.([bsu](?:32|64)|(?<=add\.)f(?:32|64))"
)
def atomic(instruction: Instruction, name: str, kind: str) -> Step:
    *targets, address, source = instruction.operands

    def step(threads: Threads) -> None:
        values, at = threads.read(source, kind)[threads.active, None], _addresses(threads, address, "global")
        cells, indices = _reach(threads, instruction, "global", at, ATOMIC, values)
        # Threads with the same address take turns.
        order, old = np.argsort(indices[:, 0], kind="stable"), np.empty_like(values)
        turns = np.arange(len(order)) - np.searchsorted(indices[order, 0], indices[order, 0])
        for turn in range(turns.max() + 1):
            now = order[turns == turn]
            old[now] = cells[indices[now]]
            cells[indices[now]] = _combine(name, kind, old[now], values[now])
        if targets:
            _deliver(threads, targets, old)

    return step

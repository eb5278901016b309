"""Transpose small matrices in registers."""

from leanstep.llvm.vectors import BYTES, Value


def eight_by_eight(rows: list[Value]) -> list[Value]:
    """Interleave 1, 2 and then 4 lanes at a time. Shuffles are quickest within 16 bytes."""
    within = 16 // BYTES[rows[0].element]
    for group in (1, 2, 4):
        span = max(within, 2 * group)
        lower = [
            start + first + other + k
            for start in range(0, 8, span)
            for first in range(0, span // 2, group)
            for other in (0, 8)
            for k in range(group)
        ]
        pairs = [(rows[k], rows[k + group]) for k in range(8) if not k & group]
        rows = [a.pick((lane + half for lane in lower), b) for a, b in pairs for half in (0, span // 2)]
    return rows if within == 8 else rows[::2] + rows[1::2]


def _rotate(rows: list[Value], direction: int) -> list[Value]:
    """Row k takes lane n from row k + direction·n, around the end. That needs only blends."""
    count = len(rows)
    lanes = rows[0].lanes
    for bit in range((count - 1).bit_length()):
        chosen = [n + lanes * (direction * n % count >> bit & 1) for n in range(lanes)]
        rows = [row.pick(chosen, rows[(k + (1 << bit)) % count]) for k, row in enumerate(rows)]
    return rows


def _interleaved_lanes(row: int, count: int, lanes: int) -> list[int]:
    """Where each lane of a row ends up. As `count` is odd, no two share a lane."""
    return [(n * count + row) % lanes for n in range(lanes)]


def interleave(rows: list[Value]) -> list[Value]:
    """Of an odd number of registers: lane 0 of each, then lane 1 of each, and so on, in as many registers."""
    count = len(rows)
    lanes = rows[0].lanes
    moved = [x.pick(map(_interleaved_lanes(k, count, lanes).index, range(lanes))) for k, x in enumerate(rows)]
    rotated = _rotate(moved, 1)
    return [rotated[k * lanes % count] for k in range(count)]


def deinterleave(registers: list[Value]) -> list[Value]:
    """Undo `interleave`."""
    count = len(registers)
    lanes = registers[0].lanes
    rotated = [registers[k * pow(lanes, -1, count) % count] for k in range(count)]
    return [x.pick(_interleaved_lanes(k, count, lanes)) for k, x in enumerate(_rotate(rotated, -1))]

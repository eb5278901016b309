"""Run a kernel. Threads that have branched apart take turns, the earliest block first."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ptxemu import ops, races
from ptxemu.contract import contract
from ptxemu.counts import Counts
from ptxemu.errors import Fault
from ptxemu.formats import Array
from ptxemu.parse import Instruction, Module, parse
from ptxemu.threads import Launch, Options, Threads

THREADS = 8192
"""How many run together."""

_JUMPS = ("bra", "bra.uni", "ret", "exit")


class Block:
    """Instructions that are entered only at the first and left only after the last."""

    def __init__(self, module: Module, start: int, stop: int, fuse: bool) -> None:
        body = module.instructions[start:stop]
        self.opcodes = Counter(instruction.opcode for instruction in body)
        self.has_barrier = any(map(ops.is_barrier, self.opcodes))
        self.has_sync = any(".sync" in opcode for opcode in self.opcodes)
        self.next = self.target = stop
        self.jump: Instruction | None = body.pop() if body[-1].opcode in _JUMPS else None
        if self.jump:
            self.target = (
                module.labels[self.jump.operands[0]] if self.jump.operands else len(module.instructions)
            )
        self.steps = [(step.guard, ops.decode(step)) for step in (contract(body) if fuse else body)]

    def ready(self, threads: Threads, here: Array) -> Array:
        """Those of the threads `here` that need not wait for others."""
        if not (self.has_barrier or self.has_sync):
            return here
        size = threads.launch.cta_size if self.has_barrier else 32
        return here & (here | ~threads.alive).reshape(-1, size).all(1).repeat(size)

    def run(self, threads: Threads, here: Array) -> Array | int:
        """Run the threads `here`, and return where each goes next."""
        partial = not np.array_equal(here, threads.alive)
        for guard, step in self.steps:
            threads.active = here & threads.read(guard, "pred") if guard else here
            threads.partial = partial or guard is not None
            if guard is None or threads.active.any():
                step(threads)
        if self.jump and self.jump.guard:
            return np.where(threads.read(self.jump.guard, "pred"), self.target, self.next)
        return self.target


class Kernel:
    """All of its instructions are decoded at once, so an unknown one raises even if it is never reached."""

    def __init__(self, text: str, fuse: bool) -> None:
        self.module = module = parse(text)
        self.end = len(module.instructions)
        jumps = {k: jump for k, jump in enumerate(module.instructions) if jump.opcode in _JUMPS}
        targets = (module.labels[jump.operands[0]] for jump in jumps.values() if jump.operands)
        edges = sorted({0, self.end, *targets, *(k + 1 for k in jumps)})
        self.blocks = {start: Block(module, start, stop, fuse) for start, stop in itertools.pairwise(edges)}

    def _run(self, threads: Threads, issued: Counter[int]) -> None:
        places = np.zeros(len(threads.ids), int)
        while threads.alive.any():
            for start in np.unique(places[threads.alive]).tolist():
                here = self.blocks[start].ready(threads, places == start)
                if here.any():
                    break
            else:
                raise Fault(
                    f"threads wait at different barriers, one after {self.module.instructions[start]}"
                )
            issued[start] += int(here.reshape(-1, 32).any(1).sum())
            places = np.where(here, self.blocks[start].run(threads, here), places)
            threads.alive = places < self.end

    def launch(
        self, grid: tuple[int, int, int], warps: int, shared: int, arguments: Sequence[int], options: Options
    ) -> Counts:
        """`arguments` are the bits of the kernel's parameters."""
        counts = Counts(self.module.name, math.prod(grid))
        params = dict(zip(self.module.params, arguments, strict=True))
        launch = Launch(self.module, grid, 32 * warps, shared, params, options, counts)
        issued: Counter[int] = Counter()
        together = THREADS // launch.cta_size
        with np.errstate(all="ignore"):
            for first in range(0, counts.ctas, together):
                self._run(Threads(launch, range(first, min(first + together, counts.ctas))), issued)
                races.check(launch.logs["shared"], "shared", launch.cta_size)
                launch.logs["shared"].clear()
        races.check(launch.logs["global"], "global", launch.cta_size)
        for start, times in issued.items():
            counts.opcodes.update({opcode: n * times for opcode, n in self.blocks[start].opcodes.items()})
        return counts


@functools.lru_cache(maxsize=32)  # all of a suite's kernels would slow every garbage collection
def load(text: str, fuse: bool = False) -> Kernel:
    return Kernel(text, fuse)

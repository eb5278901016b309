"""Barriers, and instructions that exchange values within a warp."""

import re

import numpy as np

from ptxemu.errors import Fault, Unsupported
from ptxemu.formats import Array
from ptxemu.ops.table import Step, op
from ptxemu.parse import Instruction, Operand
from ptxemu.threads import Threads

_BARRIER = r"bar(?:rier)?(?:\.cta)?\.sync(?:\.aligned)?"

REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def is_barrier(opcode: str) -> bool:
    return re.fullmatch(_BARRIER, opcode) is not None


def _all_or_none(threads: Threads, size: int) -> bool:
    groups = threads.active.reshape(-1, size)
    return np.array_equal(groups.any(1), groups.all(1))


def meet(threads: Threads, instruction: Instruction, members: Operand = -1) -> None:
    """Note that whole warps have met."""
    if (threads.read(members, "s32")[threads.active] != -1).any():
        raise Unsupported(f"a mask of only some lanes in {instruction}")
    if not _all_or_none(threads, 32):
        raise Fault(f"only part of a warp runs {instruction}")
    threads.syncs += threads.active


@op(_BARRIER)
def barrier(instruction: Instruction) -> Step:
    if instruction.operands != [0]:
        raise Unsupported(str(instruction))

    def step(threads: Threads) -> None:
        if not _all_or_none(threads, threads.launch.cta_size):
            raise Fault(f"only part of a CTA runs {instruction}")
        threads.barriers += threads.active
        threads.syncs += threads.active

    return step


@op(r"bar\.warp\.sync")
def warp_barrier(instruction: Instruction) -> Step:
    return lambda threads: meet(threads, instruction, *instruction.operands)


@op(r"shfl\.sync\.(up|down|bfly|idx)\.b32")
def shuffle(instruction: Instruction, mode: str) -> Step:
    target, source, selector, control, members = instruction.operands

    def step(threads: Threads) -> None:
        meet(threads, instruction, members)
        lane, b, c = threads.lanes, threads.read(selector, "s32") & 31, threads.read(control, "s32")
        segment = c >> 8 & 31
        limit = lane & segment | c & 31 & ~segment
        other = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": lane & segment | b & ~segment}[
            mode
        ]
        other = np.where(other >= limit if mode == "up" else other <= limit, other, lane)
        threads.write(target, threads.read(source, "b32")[np.arange(len(lane)) - lane + other])

    return step


def _reduce(function: np.ufunc, values: Array) -> Array:
    return function.reduce(values.reshape(-1, 32), 1, dtype=values.dtype).repeat(32)


@op(rf"redux\.sync\.({'|'.join(REDUCTIONS)})\.([bsu]32)")
def redux(instruction: Instruction, name: str, kind: str) -> Step:
    target, source, members = instruction.operands

    def step(threads: Threads) -> None:
        meet(threads, instruction, members)
        threads.write(target, _reduce(REDUCTIONS[name], threads.read(source, kind)))

    return step


@op(r"vote\.sync\.(all\.pred|any\.pred|ballot\.b32)")
def vote(instruction: Instruction, mode: str) -> Step:
    target, source, members = instruction.operands

    def step(threads: Threads) -> None:
        meet(threads, instruction, members)
        ballot = _reduce(np.bitwise_or, threads.read(source, "pred") << threads.lanes)
        threads.write(target, {"all.pred": ballot == 0xFFFFFFFF, "any.pred": ballot != 0}.get(mode, ballot))

    return step

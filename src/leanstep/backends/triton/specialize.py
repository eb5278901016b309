"""Turn a spec into the compile-time arguments of the kernels."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from leanstep.backends import operands
from leanstep.backends.base import KernelSpec, column_of
from leanstep.backends.triton import source, tiling
from leanstep.codecs.core_window import CORE_WINDOW
from leanstep.rule.graph import Extent

ELEMENTS = {
    torch.float32: tl.float32,
    torch.bfloat16: tl.int16,  # converted by shifts, which are the same on every GPU and in the interpreter
    torch.float16: tl.float16,
}


@functools.cache
def _record_type(fields: tuple[str, ...]) -> type:
    return dataclasses.make_dataclass("Record", fields, frozen=True, eq=False)  # each launch hashes it


@functools.cache
def record(**fields: Any) -> Any:
    """Constants that a kernel reads as attributes. Triton would take a named tuple apart."""
    values = fields.values()  # the compiler wants each one wrapped, and the interpreter does not
    return _record_type(tuple(fields))(
        *(values if triton.knobs.runtime.interpret else map(tl.constexpr, values))
    )


def _is_for_nvidia() -> bool:
    """The interpreter stands in for NVIDIA's GPUs."""
    if triton.knobs.runtime.interpret:
        return True
    return triton.runtime.driver.active.get_current_target().backend == "cuda"


def _paths(chosen: tiling.Tiling) -> dict[str, Any]:
    return {"fast": record(**chosen.fast._asdict()), "careful": record(**chosen.careful._asdict())}


@functools.cache
def for_accumulation(grads: torch.dtype) -> dict[str, Any]:
    """The compile-time arguments and launch options of `gradient.accumulate`."""
    chosen = tiling.whole_piece(grads)
    return {"KERNEL": record(grads=ELEMENTS[grads], **_paths(chosen)), **chosen.options}


class Constants(NamedTuple):
    """The compile-time arguments and launch options of each kernel."""

    advance: dict[str, Any]
    sweep: dict[str, Any]


@functools.cache
def specialize(spec: KernelSpec) -> Constants:
    pass_ = spec.pass_
    sizes = dict(
        columns=column_of(len(spec.layout)), coefficients=pass_.num_coefficients, writes=pass_.writes
    )
    advance = record(**sizes, hyperparams=pass_.num_hyperparams, scalars=len(pass_.scalars))
    chosen = tiling.choose(spec, _is_for_nvidia())
    kernel = record(
        **sizes,
        **_paths(chosen),
        results=len(pass_.elements.outputs),
        windows=sum(2 << k for k, slot in enumerate(spec.slots) if slot.codec is CORE_WINDOW),
        ratios=source.ratios(spec),
        squared=sum(1 << k for k, x in enumerate(pass_.reductions) if x.op == "sum_squares"),
        by_column=sum(1 << k for k, x in enumerate(pass_.reductions) if x.extent == Extent.COLUMN),
        copies_to=ELEMENTS[pass_.reductions[0].detail[1] if pass_.sweep == "copy" else torch.float32],
        operands=operands.count(pass_),
        first_matrix=operands.first_matrix(pass_),
        last_matrix=operands.first_result(pass_) + (pass_.sweep == "copy"),
        first_result=operands.first_result(pass_),
        reads_weights=pass_.reads_weights,
        weights=ELEMENTS[spec.weights],
        grads=ELEMENTS.get(spec.grads, tl.int8),
        packed=spec.packed,
        largest=torch.finfo(spec.weights).max,
        spreads_nan=pass_.spreads_nan,
        dithered=spec.dithered,
        compensated=spec.compensated,
    )
    write = {"WRITE": source.write_slots(spec)} if pass_.writes else {}
    return Constants(
        {"RULE": source.coefficients(spec), "KERNEL": advance, "num_warps": 1},
        {"RULE": source.elements(spec), **write, "KERNEL": kernel, **chosen.options},
    )

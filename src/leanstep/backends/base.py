"""What every back end provides."""

import functools
import itertools
from array import array
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from leanstep.codecs import BLOCK, gradient, residual
from leanstep.rule.graph import GRAD, PARAM, apply
from leanstep.rule.passes import Pass
from leanstep.state.layout import Layout, scale_key
from leanstep.state.segments import Segments

State = Mapping[str, Tensor]

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, gradient.DTYPE)
"""The weights and gradients that the Triton and Numba kernels take."""


class Unusable(Exception):
    """A back end cannot run on this machine. The message continues "The triton back end …"."""


class KernelSpec(NamedTuple):
    """All that a kernel is specialized for. Shapes, hyperparameters and step counts are not among it."""

    pass_: Pass
    layout: Layout
    """The slots that the pass reads, and then the residual of compensated weights."""
    weights: torch.dtype
    grads: torch.dtype
    dithered: bool
    """Whether the weights are half precision and rounded stochastically."""
    channels_last: bool = False
    """The weights or gradients may be channels-last. Only the Numba back end is given those as they are."""

    @property
    def compensated(self) -> bool:
        return residual.KEY in self.layout.codecs

    @property
    def packed(self) -> bool:
        """Whether the gradients are 8-bit codes."""
        return self.grads == gradient.DTYPE

    @property
    def is_sampled(self) -> bool:
        """Whether a slot holds only some of the elements."""
        return any(slot.every > 1 for slot in self.layout)

    @property
    def accumulates(self) -> bool:
        """Whether this is no step, but `accumulation`."""
        return self.weights == gradient.DTYPE

    @property
    def slots(self) -> Layout:
        return Layout(self.layout[: len(self.pass_.slots)])

    @property
    def key(self) -> str:
        """The same for all specs that one compiled kernel serves, in any process."""
        slots = [slot._replace(codec=slot.codec.name, row=0) for slot in self.layout]  # type: ignore[arg-type]
        return repr((self.pass_.digest, slots, *self[2:]))

    def why_not_fused(self) -> str | None:
        """What only the torch back end can do in this pass."""
        pass_ = self.pass_
        if any(codec.is_retired for codec in self.layout.codecs.values()):
            return 'the old format quad4 (to convert it, set group["leanstep_code"] = "nibble4")'
        has_nibbles = any(codec.codes_per_block != BLOCK for codec in self.layout.codecs.values())
        if pass_.sweep == "lines" and has_nibbles:
            return "sums of rows or columns over 4-bit state"
        if self.is_sampled and (pass_.uses_shape or pass_.accumulator):
            return "state that holds only some elements, beside rows or columns"
        if pass_.accumulator and (pass_.uses_shape or not pass_.writes):
            return "a rule that has AxisMaxima beside rows, columns or sums"
        matrices = (x for x in (*pass_.matrices, *pass_.reductions) if x.op == "matrix")
        if any(x.detail[1] not in (torch.float32, torch.bfloat16) for x in matrices):
            return "on_matrix in another dtype than float32 or bfloat16"
        return "ops.max" if any(x.op == "max" for x in pass_.reductions) else None


@functools.cache
def accumulation(grads: torch.dtype) -> KernelSpec:
    """The pass that adds a gradient to an 8-bit one, which takes the place of the weights."""
    return KernelSpec(Pass([apply("add", PARAM, GRAD)], (), {}, ()), Layout(), gradient.DTYPE, grads, True)


class Tensors(NamedTuple):
    """One step's tensors for a batch: on one device, checked, and alike in dtype and layout."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    states: Sequence[State]


class Entries(NamedTuple):
    """A sparse gradient, as the segments of its tensor that a step takes."""

    segments: Segments
    values: Tensor
    """Contiguous, with `segments.length` elements for each segment."""
    absent: int
    """How many elements of the segments the gradient does not hold. They are NaN, but no fault."""


class Inputs(NamedTuple):
    """The numbers that a pass runs with."""

    hyperparams: Sequence[float | Tensor]
    """Those of each of the batch's groups, end to end."""
    skipped: Tensor
    """The last pass adds the number of elements that it leaves out."""
    shape: tuple[int, int, int] = 1, 1, 1
    """The matrices, rows and columns of every tensor, if the rule needs them."""
    scalars: Tensor | None = None
    """The pass's scalars in float64, with a row for each tensor."""
    vectors: Sequence[Tensor] = ()
    """Each has the axes (matrices, rows, columns, tensors), of length 1 where it does not vary."""
    matrices: Sequence[Tensor] = ()
    """The results of `on_matrix`, with the axes (tensors, matrices, rows, columns)."""
    entries: Entries | None = None
    """For a runner from `prepare_sparse`. There is at least one."""
    overflow: Tensor | None = None
    """Only for Triton's plain step: a flag on the device. If it is not zero, nothing changes."""
    grad_addresses: Sequence[int] | None = None
    """If they are known already."""

    def addresses_of(self, grads: Sequence[Tensor]) -> Sequence[int]:
        return self.grad_addresses or list(map(Tensor.data_ptr, grads))


class Runner(Protocol):
    """Runs one pass over one batch of contiguous tensors.

    It may remember the addresses of the weights and state that it was built for, but no tensor. Its owner
    discards it when any of them changes. Gradients may move from step to step.
    """

    def run(self, tensors: Tensors, inputs: Inputs) -> Sequence[Tensor]:
        """Return each reduction in float64, with the tensors on the last axis. Or take the step.

        A pass that copies returns one new tensor like those in `Inputs.matrices`.
        """


class Backend(Protocol):
    """The module that implements a back end."""

    def obstacle(self, spec: KernelSpec, device: torch.device) -> str | None:
        """Why this back end is not meant for such a batch, or None if it is."""

    def load(self, spec: KernelSpec, device: torch.device) -> Any:
        """Compile the kernels, so that a failure comes before any tensor changes."""

    def prepare(self, spec: KernelSpec, tensors: Tensors, groups: Sequence[int]) -> Runner:
        """A runner for these tensors. `groups` has the row of each one's hyperparameters."""

    def prepare_sparse(self, spec: KernelSpec, tensors: Tensors) -> Runner:
        """A runner for the last pass over one tensor, which steps only `Inputs.entries`."""

    def accumulate(self, codes: Tensor, grad: Tensor, step: Tensor, writes: int) -> None:
        """Add an ordinary `grad` to 8-bit `codes` that have had so many `writes`, or replace them if none."""

    def reaches_host(self, device: torch.device) -> bool:
        """Whether it is known to step a GPU's offloaded state in place, with no copies."""


# A kernel finds its tensors in a table of int64, with one row for each. These are the columns. FIRST counts
# the pieces of work in the rows above. From SLOTS on, each slot has its codes and then its scales.
SIZE, FIRST, WEIGHTS, STEP, GROUP, SLOTS = range(6)


def column_of(slot: int) -> int:
    """The column of a slot's codes. After the last slot, it is the length of a row."""
    return SLOTS + 2 * slot


def segment_pitches(spec: KernelSpec) -> list[tuple[int, int]]:
    """For each column, the bytes by which its address moves with an element, and with a block."""
    pitches = [(spec.weights.itemsize * (column == WEIGHTS), 0) for column in range(SLOTS)]
    for _, codec, *_ in spec.layout:
        pitches += [(codec.dtype.itemsize, 0), (0, codec.scale_dtype.itemsize if codec.scale_dtype else 0)]
    return pitches


def build_table(
    layout: Layout, tensors: Tensors, groups: Sequence[int], piece: int
) -> tuple["array[int]", int]:
    """The table's rows end to end, and the number of pieces of at most `piece` elements that cover them."""
    params, _, states = tensors

    def addresses(key: str) -> Iterable[int]:
        return map(Tensor.data_ptr, map(itemgetter(key), states))

    sizes = list(map(Tensor.numel, params))
    *firsts, pieces = itertools.accumulate([-(-size // piece) for size in sizes], initial=0)
    columns = [sizes, firsts, map(Tensor.data_ptr, params), addresses("step"), groups]
    for name, codec, *_ in layout:
        columns += addresses(name), addresses(scale_key(name)) if codec.scale_dtype else [0] * len(states)
    return array("q", list(itertools.chain.from_iterable(zip(*columns, strict=True)))), pieces

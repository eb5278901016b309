"""What every back end provides."""

import itertools
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from leanstep.rules import Rule
from leanstep.state.layout import Layout, scale_key
from leanstep.state.schema import accumulator_key

State = Mapping[str, Tensor]

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
"""The weights and gradients that the Triton and Numba kernels take."""

RESIDUAL = 3
"""The slot of the weights' residual."""


class Unusable(Exception):
    """A back end cannot run on this machine. The message continues "The triton back end …"."""


class KernelSpec(NamedTuple):
    """Everything that a kernel is specialized for. Shapes, settings and step counts are not among it."""

    rule: Rule
    options: Any
    """The rule's named tuple of flags."""
    settings: int
    """How many settings the rule takes."""
    layout: Layout
    weights: torch.dtype
    grads: torch.dtype
    dithered: bool
    """Whether the weights are half precision and rounded with dither."""
    clipped: bool = False
    """Whether the gradients are multiplied by a factor."""
    maximize: bool = False
    skip_zeros: bool = False
    """An element whose gradient is zero keeps its weight and state."""
    tiny_squares: tuple[int, ...] | None = None
    """If eps is next to zero, the slots whose denormal values must survive. `tiny.py` says how."""

    @property
    def compensated(self) -> bool:
        return self.layout.codes[RESIDUAL] is not None

    def count_coefficients(self) -> int:
        """The length of the rule's `h`."""
        one = torch.ones((), device="cpu")
        return len(self.rule.coefficients(one, (one,) * (self.settings + 2 * self.rule.measured)))

    def unknown_code(self, known: Container[str]) -> str | None:
        """The obstacle for a back end that has only the `known` codes."""
        missing = [code.name for code in self.layout.codes if code and code.name not in known]
        return f"it has no kernel for the code {missing[0]}" if missing else None


class Tensors(NamedTuple):
    """One step's tensors for a batch: on one device, checked, and alike in dtype and layout."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    states: Sequence[State]


class Inputs(NamedTuple):
    """The numbers that a batch is stepped with."""

    settings: Sequence[float | Tensor]
    clip: Tensor | None = None
    """A factor for all gradients, or for each one."""
    norms: Tensor | None = None
    """For a measured rule, each tensor's two squared norms, over all of its shards."""


class Runner(Protocol):
    """Steps one batch of contiguous, non-empty tensors.

    It may remember the addresses of the weights and state that it was built for, but no tensor. Its owner
    discards it when any of them changes. Gradients may move from step to step.
    """

    def squared_norms(self, grads: Sequence[Tensor]) -> Tensor:
        """For each gradient, the sum of its finite squares, in float64."""

    def measure(self, tensors: Tensors, inputs: Inputs) -> Tensor:
        """For each tensor, such sums for its weights and for the next step's direction. Nothing changes."""

    def step(self, tensors: Tensors, inputs: Inputs, skipped: Tensor) -> None:
        """Advance the counts, update, and add to `skipped`."""


class Backend(Protocol):
    """The module that implements a back end."""

    def obstacle(self, spec: KernelSpec, device: torch.device) -> str | None:
        """Why this back end is not meant for such a batch, or None if it is."""

    def load(self, spec: KernelSpec, device: torch.device) -> Any:
        """Compile the kernels, so that a failure comes before any tensor changes."""

    def prepare(self, spec: KernelSpec, tensors: Tensors) -> Runner:
        """A runner for these tensors."""

    def reaches_host(self, device: torch.device) -> bool:
        """Whether it is known to step a GPU's offloaded state in place, with no copies."""


def accumulators(state: State) -> list[Tensor]:
    """The accumulators of a factored rule, from the first axis on."""
    return [
        state[key] for key in itertools.takewhile(state.__contains__, map(accumulator_key, itertools.count()))
    ]


# A kernel finds its tensors in a table of int64, with one row for each. These are the columns. CODES and
# SCALES are the first of four, one for each slot. FIRST counts the pieces of work in the rows above.
SIZE, FIRST, WEIGHTS, STEP, CODES, SCALES, COLUMNS = 0, 1, 2, 3, 4, 8, 12


def build_table(layout: Layout, tensors: Tensors, piece: int) -> tuple[list[list[int]], int]:
    """The table's rows, and the number of pieces of at most `piece` elements that cover the tensors."""
    codes = [name if code else None for name, code in zip(*layout, strict=True)]
    scales = [
        scale_key(name) if code and code.scale_dtype else None for name, code in zip(*layout, strict=True)
    ]
    keys = ["step", *codes, *scales]
    rows, pieces = [], 0
    for param, state in zip(tensors.params, tensors.states, strict=True):
        addresses = [state[key].data_ptr() if key else 0 for key in keys]
        rows.append([param.numel(), pieces, param.data_ptr(), *addresses])
        pieces += -(-param.numel() // piece)
    return rows, pieces

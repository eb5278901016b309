"""The addresses that a kernel gets anew at each run: gradients, and the arrays of a rule that uses shapes.

Each tensor has a row of int64. It starts with the gradient. Where the pass uses shapes, the numbers of rows
and columns follow, and then the tensor's part of each vector, matrix and result, in that order.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from leanstep.backends.base import Inputs
from leanstep.rule.graph import Extent, Node
from leanstep.rule.passes import Pass

GRAD, ROWS, COLUMNS, ARRAYS = range(4)

_MARGIN = 64
"""The CPU kernels read whole registers, which may reach past the end of a vector."""


def first_matrix(pass_: Pass) -> int:
    return ARRAYS + len(pass_.vectors)


def first_result(pass_: Pass) -> int:
    return first_matrix(pass_) + len(pass_.matrices)


def count(pass_: Pass) -> int:
    """The length of a row."""
    results = len(pass_.reductions) if pass_.sweep in ("lines", "copy") else 0
    return first_result(pass_) + results if pass_.uses_shape else 1


def _by_tensor(vector: Tensor) -> Tensor:
    memory = vector.new_empty(vector.numel() + _MARGIN, dtype=torch.float32)
    return memory[: vector.numel()].view(vector.shape[-1], *vector.shape[:-1]).copy_(vector.movedim(-1, 0))


class Arrays:
    """Holds one run's arrays. A line's sum comes in parts: a row in `row_parts`, and a column in `bands`."""

    def __init__(
        self, pass_: Pass, inputs: Inputs, grads: Sequence[Tensor], row_parts: int, bands: int
    ) -> None:
        self._reductions = pass_.reductions if pass_.sweep in ("lines", "copy") else ()
        matrices, rows, columns = inputs.shape
        device = grads[0].device

        def result(node: Node) -> Tensor:
            if node.op == "matrix":
                return torch.empty(len(grads), *inputs.shape, dtype=node.detail[1], device=device)
            parts = (bands, columns) if node.extent == Extent.COLUMN else (rows, row_parts)
            return torch.zeros(len(grads), matrices, *parts, dtype=torch.float32, device=device)

        self._results = list(map(result, self._reductions))
        self._arrays = [*map(_by_tensor, inputs.vectors), *inputs.matrices, *self._results]
        starts = [(x.data_ptr(), x.nbytes // len(grads)) for x in self._arrays]
        self.table = [
            number
            for k, grad in enumerate(grads)
            for number in (grad.data_ptr(), rows, columns, *(start + k * stride for start, stride in starts))
        ]

    def results(self) -> list[Tensor]:
        """As `Runner.run` returns them."""
        axes = {Extent.ROW: (3,), Extent.COLUMN: (2,), Extent.MATRIX: (2, 3)}
        return [
            x if node.op == "matrix" else x.sum(axes[node.extent], True, dtype=torch.float64).movedim(0, -1)
            for node, x in zip(self._reductions, self._results, strict=True)
        ]

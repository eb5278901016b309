"""How the kernels see the accumulators of an `AxisMaxima`.

A tensor of any rank is stepped as a matrix: its leading axes make the rows and the others the columns. The
rows and columns are its *edges*. Before the step, each edge gathers the least of its axes' accumulators; the
step finds each edge's largest new value; afterwards that is scattered to the accumulators as a maximum.
"""

import math
from typing import NamedTuple

from leanstep.backends.base import Tensors
from leanstep.state.schema import accumulators

# A row of the table of matrices. EDGE is the place of the first row among all edges, and the columns follow
# the rows. The tensor's axes are those from FIRST_AXIS up to LAST_AXIS.
HEIGHT, WIDTH, EDGE, FIRST_AXIS, LAST_AXIS, MATRIX_FIELDS = range(6)

# A row of the table of axes: the accumulator, and the run of edges that it indexes, at which stride.
ADDRESS, LENGTH, STRIDE, START, STOP, AXIS_FIELDS = range(6)


class Factors(NamedTuple):
    matrices: list[list[int]]
    axes: list[list[int]]
    edges: int


def factorize(tensors: Tensors, name: str) -> Factors:
    matrices: list[list[int]] = []
    axes: list[list[int]] = []
    edge = 0
    for param, state in zip(tensors.params, tensors.states, strict=True):
        shape = tuple(param.shape) or (1,)
        own = accumulators(state, name)
        if len(own) < len(shape):  # only the rows have an accumulator
            cut = 1
        else:  # the fewest edges
            cut = min(range(len(shape)), key=lambda k: math.prod(shape[:k]) + math.prod(shape[k:]))
        height, width = math.prod(shape[:cut]), math.prod(shape[cut:])
        matrices.append([height, width, edge, len(axes), len(axes) + len(own)])
        for k, accumulator in enumerate(own):
            start, count, end = (edge, height, cut) if k < cut else (edge + height, width, len(shape))
            axes.append(
                [accumulator.data_ptr(), shape[k], math.prod(shape[k + 1 : end]), start, start + count]
            )
        edge += height + width
    return Factors(matrices, axes, edge)

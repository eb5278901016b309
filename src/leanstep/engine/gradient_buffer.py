"""The memory of one 8-bit gradient, and the kernel that adds to it."""

import functools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from leanstep import backends
from leanstep._compat.torch_private import write_count
from leanstep.backends.base import accumulation
from leanstep.codecs import gradient
from leanstep.state.layout import spans
from leanstep.state.tensors import has_memory, ordinary


class GradientBuffer:
    """It starts as a copy of `grad`. `step_count(device)` gives its parameter's count, for the dither."""

    floor: float | None = None
    """The bound of a clamp from below, if that was the last write. Rounding may have crossed it."""

    def __init__(self, grad: Tensor, backend: str, step_count: Callable[[torch.device], Tensor]) -> None:
        self.backend = backend
        self.step_count = step_count
        self.dtype = grad.dtype
        with torch.inference_mode(False):
            self.memory = torch.empty(
                gradient.count_bytes(grad.numel()), dtype=torch.int8, device=grad.device
            )
            self.codes = gradient.codes_in(self.memory, grad.shape)
        self._source = None if grad.is_inference() else (weakref.ref(grad), write_count(grad))
        self.assign(grad)

    @functools.cached_property
    def headers(self) -> Tensor:
        with torch.inference_mode(False):
            return gradient.headers(self.codes)

    def to_scale(self) -> Tensor:
        """The tensor that a caller multiplies in place, to multiply the gradient."""
        self.floor = None
        return self.headers

    def add(self, grad: Tensor) -> None:
        grad = ordinary(grad)
        if not has_memory(grad):
            raise RuntimeError("This gradient has no memory behind it. Materialize it before it is added.")
        name = backends.select(self.backend, accumulation(grad.dtype), grad.device)
        backends.get(name).accumulate(self.codes, grad, self.step_count(grad.device), self._writes)
        self._writes += 1
        self.floor = None

    def assign(self, grad: Tensor) -> None:
        self._writes = 0
        self.add(grad)

    def clear(self) -> None:
        self._writes = 0
        self.floor = None
        self.memory.zero_()

    def decode(self) -> Tensor:
        values = torch.empty(self.codes.shape, dtype=self.dtype, device=self.codes.device)
        for span in spans(values):
            values.view(-1)[span] = gradient.read(self.codes, span)
        return values

    def has_missed_a_write(self) -> bool:
        """Whether a program still holds the tensor that this replaced, and has written to it since."""
        source, version = self._source or (lambda: None, 0)
        return (held := source()) is not None and write_count(held) != version

"""The torch back end: the reference for the kernels, and the path for whatever they do not take."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep._compat.torch_private import add_to_each
from leanstep.backends import joined
from leanstep.backends.base import Inputs, KernelSpec, Tensors
from leanstep.backends.sweeps import SegmentSweep, SparseSweep, Sweep, operations
from leanstep.backends.upload import hyperparam_columns, upload
from leanstep.codecs import dither, gradient
from leanstep.state.layout import spans


def obstacle(spec: KernelSpec, device: torch.device) -> None:
    return None


def load(spec: KernelSpec, device: torch.device) -> None:
    return None


def prepare(spec: KernelSpec, tensors: Tensors, groups: Sequence[int]) -> "TorchRunner":
    return TorchRunner(spec, groups)


def prepare_sparse(spec: KernelSpec, tensors: Tensors) -> "TorchRunner":
    return TorchRunner(spec, [0])


def accumulate(codes: Tensor, grad: Tensor, step: Tensor, writes: int) -> None:
    count = step + writes * gradient.COUNT_PER_WRITE
    for span in spans(grad):
        values = grad.view(-1)[span].float()
        values = values + gradient.read(codes, span) if writes else values
        gradient.write(codes, span, values, dither.noise(values, span.start, count, dither.GRADIENTS))


def reaches_host(device: torch.device) -> bool:
    return False


class TorchRunner(NamedTuple):
    """Takes small tensors together. The step of an empty tensor is counted, to keep pace with other ranks."""

    spec: KernelSpec
    groups: Sequence[int]
    is_sparse: bool = False

    def run(self, tensors: Tensors, inputs: Inputs) -> Sequence[Tensor]:
        counts = [state["step"] for state in tensors.states]
        steps = torch.stack(counts).double() + 1
        scalars = () if inputs.scalars is None else inputs.scalars.T
        given = [steps, *hyperparam_columns(inputs.hyperparams, self.groups, steps.device), *scalars]
        results = self.spec.pass_.coefficients.evaluate(given, operations(steps))
        coefficients = [x.expand_as(steps) for x in results]
        kind = SegmentSweep if inputs.entries else SparseSweep if self.is_sparse else Sweep

        def sweep_of(k: int) -> Sweep:
            own = tensors.params[k], tensors.grads[k], tensors.states[k]
            return kind(self.spec, *own, [x[k] for x in coefficients], inputs, k)

        sweeps = map(sweep_of, range(len(counts)))
        if self.spec.pass_.sweep == "copy":
            dtype = self.spec.pass_.reductions[0].detail[1]
            stack = torch.empty(len(counts), *inputs.shape, dtype=dtype, device=tensors.grads[0].device)
            for sweep, matrices in zip(sweeps, stack, strict=True):
                sweep.copy_to(matrices.view(-1))
            return [stack]
        if not self.spec.pass_.writes:
            return [torch.stack(results, -1) for results in zip(*map(Sweep.reduce, sweeps), strict=True)]
        add_to_each(counts, 1)
        if kind is not Sweep:
            for sweep in sweeps:
                sweep.write()
            return ()
        table = torch.stack(coefficients) if coefficients else steps[None][:0]
        for positions, is_joined in joined.sort_out(self.spec, tensors):
            if is_joined:
                own = Tensors._make([column[k] for k in positions] for column in tensors)
                columns = table[:, upload(positions, torch.int64, table.device)]
                joined.JoinedSweep(self.spec, own, columns, inputs).write()
            else:
                sweep_of(positions[0]).write()
        return ()

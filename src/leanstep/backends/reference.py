"""The torch back end: the reference for the kernels, and the path for whatever they do not take."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from leanstep.backends import tiny
from leanstep.backends.base import RESIDUAL, Inputs, KernelSpec, State, Tensors, accumulators
from leanstep.codecs import LIMIT, dither, residual
from leanstep.state.layout import spans, to_blocks
from leanstep.state.schema import local_real_view


def obstacle(spec: KernelSpec, device: torch.device) -> None:
    return None


def load(spec: KernelSpec, device: torch.device) -> None:
    return None


def prepare(spec: KernelSpec, tensors: Tensors) -> "TorchRunner":
    return TorchRunner(spec)


def reaches_host(device: torch.device) -> bool:
    return False


def _scalar(value: float | Tensor, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device).double().reshape(())
    return torch.full((), float(value), dtype=torch.float64, device=device)


def _finite_squares(values: Tensor) -> Tensor:
    finite = values.nan_to_num(0.0, 0.0, 0.0)
    # Apple's GPUs and some of Intel's have no float64.
    return (finite if finite.is_cuda else finite.cpu()).double().square().sum()


class TorchRunner:
    """Steps one tensor after another, a span at a time."""

    def __init__(self, spec: KernelSpec) -> None:
        self.spec = spec
        self.precision = torch.promote_types(spec.weights.to_real(), torch.float32)

    def squared_norms(self, grads: Sequence[Tensor]) -> Tensor:
        sums = []
        for grad in grads:
            flat = local_real_view(grad).view(-1)
            sums.append(torch.stack([_finite_squares(flat[span]) for span in spans(flat)]).sum())
        return torch.stack(sums)

    def _coefficients(self, states: Sequence[State], inputs: Inputs) -> Tensor:
        """For each tensor's next step, a row of the clipping factor and the rule's `h`."""
        steps = torch.stack([state["step"] for state in states]).double() + 1
        settings = [_scalar(value, steps.device) for value in inputs.settings]
        if self.spec.rule.measured:
            norms = steps.new_zeros(1, 2) if inputs.norms is None else inputs.norms.to(steps.device)
            settings += norms.sqrt().unbind(1)
        values = self.spec.rule.coefficients(steps, tuple(settings))
        factors = torch.ones_like(steps) if inputs.clip is None else inputs.clip.to(steps).expand_as(steps)
        return torch.stack(torch.broadcast_tensors(factors, *values), 1).to(self.precision)

    def measure(self, tensors: Tensors, inputs: Inputs) -> Tensor:
        sums = []
        for param, grad, state, row in zip(*tensors, self._coefficients(tensors.states, inputs), strict=True):
            weights, grads, parts = local_real_view(param).view(-1), local_real_view(grad).view(-1), []
            for span in spans(weights):
                slots = self.spec.layout.read(state, span, param.device)
                old = [slot.view(-1)[: span.stop - span.start] for slot in slots]
                p, g, (*_, direction) = self._evaluate(weights[span], grads[span], old, row.unbind())
                parts.append(torch.stack([_finite_squares(x) for x in (p, direction * g.isfinite())]))
            sums.append(torch.stack(parts).sum(0))
        return torch.stack(sums)

    def step(self, tensors: Tensors, inputs: Inputs, skipped: Tensor) -> None:
        table = self._coefficients(tensors.states, inputs)
        torch._foreach_add_([state["step"] for state in tensors.states], 1)
        for param, grad, state, row in zip(*tensors, table, strict=True):
            self._step_tensor(param, grad, state, row.unbind(), skipped)

    def _step_tensor(
        self, param: Tensor, grad: Tensor, state: State, row: Sequence[Tensor], skipped: Tensor
    ) -> None:
        layout, device = self.spec.layout, param.device
        weights, grads = local_real_view(param).view(-1), local_real_view(grad).view(-1)
        live = accumulators(state) if self.spec.rule.factored else []
        frozen = [accumulator.view(-1).clone() for accumulator in live]

        def chunks(in_earnest: bool) -> Iterator[tuple[slice, list[Tensor]]]:
            for span in spans(weights):
                index = torch.arange(span.start, span.stop, device=device)
                old = [slot.view(-1)[: len(index)] for slot in layout.read(state, span, device)]
                places = [index // math.prod(param.shape[k + 1 :]) % len(a) for k, a in enumerate(frozen)]
                if frozen:
                    old[1] = torch.stack([a[place] for a, place in zip(frozen, places, strict=True)]).amin(0)
                after, new, missed = self._apply(weights[span], grads[span], old, row, index, state["step"])
                if in_earnest:
                    weights[span] = after
                    skipped.add_(missed)
                    for accumulator, place in zip(live, places, strict=True):
                        accumulator.view(-1).scatter_reduce_(0, place, new[1], "amax")
                yield span, [to_blocks(slot) for slot in new]

        layout.write(state, chunks(True), chunks(False), state["step"])

    def _evaluate(
        self, weights: Tensor, grads: Tensor, old: list[Tensor], row: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        """The weights and gradients as the rule sees them, and what it returns."""
        spec, (clip, *h) = self.spec, row
        p = residual.join(weights, old[RESIDUAL]) if spec.compensated else weights.to(self.precision)
        g = grads.to(self.precision) * (-clip if spec.maximize else clip)
        slots = (slot.to(self.precision) for slot in old[:RESIDUAL])
        return p, g, tiny.evaluate(spec.rule.update, torch.where, spec, [p, g, *slots], h)

    def _apply(
        self,
        weights: Tensor,
        grads: Tensor,
        old: list[Tensor],
        row: Sequence[Tensor],
        index: Tensor,
        step: Tensor,
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """The new weights and slots of the elements with these indices, and how many of them were skipped."""
        spec = self.spec
        _, g, (p, *new) = self._evaluate(weights, grads, old, row)
        new, rest = new[:RESIDUAL], old[RESIDUAL]

        sound = g.isfinite() & (p.abs() <= torch.finfo(weights.dtype).max)
        narrow = any(code and code.dtype != torch.float64 for code in spec.layout.codes)
        for slot in new:
            sound &= slot.abs() <= LIMIT if narrow or self.precision == torch.float32 else slot.isfinite()
        moves = sound & (g != 0) if spec.skip_zeros else sound
        missed = ~sound & (g != 0) if spec.skip_zeros else ~sound
        if spec.dithered:
            noise = dither.noise_at(index, step, dither.WEIGHT_DITHER_PER_STEP)
            if spec.compensated:
                p, rest = residual.split(p, noise, weights.dtype)
            else:
                p = dither.round_dithered(p, noise, weights.dtype)
        kept = [torch.where(moves, *pair) for pair in zip((*new, rest), old, strict=True)]
        return torch.where(moves, p.to(weights.dtype), weights), kept, missed.sum()


class EmptyRunner(TorchRunner):
    """Counts the steps of tensors without elements. An empty shard must keep pace with the other ranks."""

    def squared_norms(self, grads: Sequence[Tensor]) -> Tensor:
        return torch.zeros(
            len(grads), dtype=torch.float64, device=grads[0].device if grads[0].is_cuda else "cpu"
        )

    def measure(self, tensors: Tensors, inputs: Inputs) -> Tensor:
        return self.squared_norms(tensors.grads)[:, None].repeat(1, 2)

    def _step_tensor(
        self, param: Tensor, grad: Tensor, state: State, row: Sequence[Tensor], skipped: Tensor
    ) -> None:
        pass


class SparseRunner(TorchRunner):
    """Steps only the stored entries of coalesced gradients, for a factored rule with row accumulators."""

    def squared_norms(self, grads: Sequence[Tensor]) -> Tensor:
        return torch.stack([_finite_squares(grad.values()) for grad in grads])

    def _step_tensor(
        self, param: Tensor, grad: Tensor, state: State, row: Sequence[Tensor], skipped: Tensor
    ) -> None:
        indices, values, (accumulator,) = grad.indices().unbind(), grad.values(), accumulators(state)
        if values.numel() == 0:
            return
        entry = indices[0]
        for index, length in zip(indices[1:], param.shape[1:], strict=False):
            entry = entry * length + index
        values = values.reshape(len(entry), -1)
        flat = entry[:, None] * values.shape[1] + torch.arange(values.shape[1], device=param.device)
        before, nothing = param[indices], accumulator.new_zeros(())
        rest = state[residual.KEY][indices].reshape(values.shape) if self.spec.compensated else nothing
        old = [nothing, accumulator[indices[0], None], nothing, rest]
        after, new, missed = self._apply(before.reshape(values.shape), values, old, row, flat, state["step"])
        param[indices] = after.view(before.shape)
        if self.spec.compensated:
            state[residual.KEY][indices] = new[RESIDUAL].view(before.shape)
        accumulator.scatter_reduce_(0, indices[0], new[1].amax(1), "amax")
        skipped.add_(missed)

"""The torch back end: the reference for the kernels, and the path for whatever they do not take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from leanstep.backends.base import Recipe, State, Tensors
from leanstep.codes import LIMIT, dither
from leanstep.codes.layout import spans, to_blocks
from leanstep.placement import as_real


def obstacle(recipe: Recipe, device: torch.device) -> None:
    return None


def load(recipe: Recipe, device: torch.device) -> None:
    return None


def prepare(recipe: Recipe, tensors: Tensors) -> "TorchRunner":
    return TorchRunner(recipe)


def _scalar(value: float | Tensor, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device).double().reshape(())
    return torch.full((), value, dtype=torch.float64, device=device)


class TorchRunner:
    """Steps one tensor after another, a span at a time."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.precision = torch.promote_types(recipe.weights.to_real(), torch.float32)

    def squared_norm(self, grads: Sequence[Tensor]) -> Tensor:
        sums = []
        for grad in grads:
            flat = as_real(grad).view(-1)
            for span in spans(flat):
                finite = flat[span].nan_to_num(0.0, 0.0, 0.0)
                sums.append((finite.cpu() if finite.is_mps else finite).double().square().sum())
        return torch.stack(sums).sum()

    def step(
        self, tensors: Tensors, settings: Sequence[float | Tensor], clip: float | Tensor, skipped: Tensor
    ) -> None:
        counters = [state["step"] for state in tensors.states]
        device = counters[0].device
        torch._foreach_add_(counters, 1)
        steps = torch.stack(counters).double()
        values = self.recipe.rule.coefficients(steps, tuple(_scalar(value, device) for value in settings))
        table = torch.stack(torch.broadcast_tensors(steps, _scalar(clip, device), *values)[1:], 1)
        for param, grad, state, row in zip(*tensors, table.to(self.precision), strict=True):
            p, g = as_real(param).view(-1), as_real(grad).view(-1)
            for span in spans(p):
                skipped += self._step_span(p[span], g[span], state, span, row.unbind())

    def _step_span(
        self, weights: Tensor, grads: Tensor, state: State, span: slice, row: Sequence[Tensor]
    ) -> Tensor:
        recipe, size = self.recipe, len(weights)
        clip, *h = row
        g = grads.to(self.precision) * clip
        stored = recipe.layout.read(state, span, weights.device)
        old = [slot.view(-1)[:size].to(self.precision) for slot in stored]
        p, *new = recipe.rule.update(weights.to(self.precision), g, *old, tuple(h), recipe.options)

        sound = g.isfinite() & (p.abs() <= torch.finfo(weights.dtype).max)
        for slot, code in zip(new, recipe.layout.codes, strict=True):
            if code:
                sound &= slot.isfinite() if code.dtype == torch.float64 else slot.abs() <= LIMIT
        if recipe.dithered:
            noise = dither.noise(p, span.start, state["step"], dither.WEIGHT_WALK)
            p = dither.round_dithered(p, noise, weights.dtype)
        weights.copy_(torch.where(sound, p.to(weights.dtype), weights))
        kept = [to_blocks(torch.where(sound, *pair)) for pair in zip(new, old, strict=True)]
        recipe.layout.write(state, span, kept)
        return size - sound.sum()

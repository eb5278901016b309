"""Move weights by a multiple of one of their slots, and back again to the last bit.

Rounding keeps the way back from finding a few of the weights. Those are remembered.
"""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from leanstep.codecs import residual
from leanstep.state import sharding, tensors
from leanstep.state.layout import Layout, spans
from leanstep.state.schema import local_real_view

Undo = dict[str, Tensor]
"""The "indices" of those weights, with their values "before" and "after" the shift, on the CPU."""


class _Weights:
    """Flat weights at their full precision."""

    def __init__(self, flat: Tensor, rest: Tensor | None) -> None:
        self.flat = flat
        self._rest = None if rest is None else rest.view(-1)
        self._half_way = torch.tensor(1 << 31, device=flat.device)

    def read(self, where: slice | Tensor) -> Tensor:
        if self._rest is None:
            return self.flat[where].to(torch.promote_types(self.flat.dtype, torch.float32), copy=True)
        return residual.join(self.flat[where], self._rest[_on(where, self._rest)].to(self.flat.device))

    def rounded(self, values: Tensor) -> Tensor:
        limit = torch.finfo(self.flat.dtype).max
        if self._rest is None:
            return values.clamp(-limit, limit).to(self.flat.dtype).to(values.dtype)
        return residual.join(*residual.split(values.clamp(-limit, limit), self._half_way, self.flat.dtype))

    def write(self, where: slice | Tensor, rounded: Tensor) -> None:
        if self._rest is None:
            self.flat[where] = rounded.to(self.flat.dtype)
        else:
            self.flat[where], rest = residual.split(rounded, self._half_way, self.flat.dtype)
            self._rest[_on(where, self._rest)] = rest.to(self._rest.device)


def _on(where: slice | Tensor, tensor: Tensor) -> slice | Tensor:
    return where.to(tensor.device) if isinstance(where, Tensor) else where


@contextlib.contextmanager
def _opened(param: Tensor, state: Mapping[str, Tensor]) -> Iterator[_Weights]:
    local = sharding.local(param)
    with torch.inference_mode() if local.is_inference() else torch.no_grad():
        plain = tensors.ordinary(local)
        yield _Weights(local_real_view(plain).view(-1), state.get(residual.KEY))
        if plain is not local:
            local.copy_(plain)


def _distances(
    weights: _Weights, state: Mapping[str, Tensor], layout: Layout, name: str, factor: float
) -> Iterator[tuple[slice, Tensor]]:
    own = Layout(slot for slot in layout if slot.name == name)
    for span in spans(weights.flat):
        yield (
            span,
            factor * own.read(state, span, weights.flat.device)[name].view(-1)[: span.stop - span.start],
        )


def shift(
    param: Tensor, state: Mapping[str, Tensor], layout: Layout, name: str, factor: float
) -> Undo | None:
    """Add `factor` times the slot `name` to the weights, and round to nearest."""
    parts = []
    with _opened(param, state) as weights:
        for span, distance in _distances(weights, state, layout, name, factor):
            before = weights.read(span)
            after = weights.rounded(before + distance)
            (lost,) = (weights.rounded(after - distance) != before).nonzero(as_tuple=True)
            parts.append([x.cpu() for x in (lost + span.start, before[lost], after[lost])])
            weights.write(span, after)
    columns = map(torch.cat, zip(*parts, strict=True))
    return dict(zip(("indices", "before", "after"), columns, strict=True)) if parts else None


def shift_back(
    param: Tensor, state: Mapping[str, Tensor], layout: Layout, name: str, factor: float, undo: Undo | None
) -> None:
    """The inverse of `shift`. A weight that was changed in between keeps that change."""
    with _opened(param, state) as weights:
        if undo:
            indices, before, after = (
                undo[key].to(weights.flat.device) for key in ("indices", "before", "after")
            )
            is_unchanged = weights.read(indices) == after
        for span, distance in _distances(weights, state, layout, name, factor):
            weights.write(span, weights.rounded(weights.read(span) - distance))
        if undo:
            weights.write(indices[is_unchanged], before[is_unchanged])

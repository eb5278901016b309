"""Each tensor's hyperparameters as a table on its device, made without a copy from the host."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Hyperparameters(NamedTuple):
    """Columns of equal length."""

    beta1: Tensor
    beta2: Tensor
    eps: Tensor
    active: Tensor
    """1 for a tensor that steps, and 0 for one that does not."""
    sign: Tensor
    """−1 under `maximize`."""
    decay: Tensor
    """The weight decay that is added to the gradient."""
    lr: Tensor


def coupled_decay(group: Mapping[str, Any]) -> float | Tensor:
    return 0 if group.get("decoupled_weight_decay") else group["weight_decay"]


def _values(group: Mapping[str, Any] | None) -> tuple[float | Tensor, ...]:
    if group is None:
        return 0, 0, 1, 0, 0, 0, 0
    sign = -1 if group.get("maximize") else 1
    return *group["betas"], group["eps"], 1, sign, coupled_decay(group), group["lr"]


class Table:
    """Puts numbers on the device with `torch.full`, which copies nothing, and caches those still in use."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._numbers: dict[float, Tensor] = {}

    def read(self, groups: Sequence[Mapping[str, Any] | None]) -> Tensor:
        """A row of `Hyperparameters` for each group. None stands for a tensor that does not step."""
        known = self._numbers
        self._numbers = {}
        rows: dict[int, Tensor] = {}
        for group in groups:
            if id(group) not in rows:
                rows[id(group)] = torch.stack([self._scalar(value, known) for value in _values(group)])
        return torch.stack([rows[id(group)] for group in groups])

    def _scalar(self, value: float | Tensor, known: dict[float, Tensor]) -> Tensor:
        if isinstance(value, Tensor) and value.device.type == self._device.type:
            return value.to(self._device, torch.float32).reshape(())
        number = float(value)
        if number not in known:
            known[number] = torch.full((), number, dtype=torch.float32, device=self._device)
        self._numbers[number] = known[number]
        return known[number]

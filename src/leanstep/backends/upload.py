"""Send short lists of numbers to a device without waiting for it."""

import math
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from leanstep._compat.torch_private import add_to_each

_FORMATS = {torch.int64: "q", torch.float64: "d"}


def by_value(numbers: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Send `numbers` as kernel arguments. With a copy, a CUDA graph would read host memory at each replay."""
    result = torch.zeros(len(numbers), dtype=dtype, device=device)
    places = [k for k, number in enumerate(numbers) if number]
    if places:
        add_to_each([result[k : k + 1] for k in places], [numbers[k] for k in places])
    return result


def _on_host(numbers: Sequence[float], dtype: torch.dtype) -> Tensor:
    """In a fraction of the time that torch.tensor takes."""
    if not numbers:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(array(_FORMATS[dtype], numbers), dtype=dtype)


def upload(numbers: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A new tensor of `numbers` on `device`."""
    if device.type != "cuda":
        return _on_host(numbers, dtype).to(device)
    if torch.cuda.is_current_stream_capturing():
        return by_value(numbers, dtype, device)
    # torch keeps pinned memory from being reused until the copy has run.
    return _on_host(numbers, dtype).pin_memory().to(device, non_blocking=True)


class Upload:
    """Numbers that are sent again only when they change."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._device = device
        self._sent: tuple[Sequence[float], Tensor] | None = None

    def of(self, numbers: Sequence[float]) -> Tensor:
        if self._sent is None or self._sent[0] != numbers:
            self._sent = numbers, upload(numbers, self._dtype, self._device)
        return self._sent[1]

    def of_mixed(self, values: Sequence[float | Tensor]) -> Tensor:
        """Also take tensors with one element. Those on an accelerator are not read on the host."""
        if isinstance(values, array) or set(map(type, values)) == {float}:
            return self.of(values)  # type: ignore[arg-type]
        remote = {k: x for k, x in enumerate(values) if isinstance(x, Tensor) and not x.is_cpu}
        # Infinity, which no hyperparameter can be, holds their places.
        table = self.of([math.inf if k in remote else float(x) for k, x in enumerate(values)])
        for k, value in remote.items():
            table[k] = value.reshape(())
        return table


def hyperparam_columns(
    values: Sequence[float | Tensor], groups: Sequence[int], device: torch.device
) -> Tensor:
    """From the hyperparameters of each group, end to end, a row for each with the value for each tensor."""
    table = Upload(torch.float64, device).of_mixed(values).view(max(groups) + 1, -1)
    return (table[upload(groups, torch.int64, device)] if len(table) > 1 else table.expand(len(groups), -1)).T

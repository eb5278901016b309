"""Where state lives, and its allocation.

Only the slots, which grow with the parameter, ever leave it. Step counts and small arrays stay.
"""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from leanstep.state import regions
from leanstep.state.layout import Descriptions
from leanstep.state.schema import WIDTH_KEY, Schema, local_real_view


def _on_gpu(param: Tensor) -> bool:
    return param.is_cuda


def _home(shape: Sequence[int], dtype: torch.dtype, param: Tensor) -> torch.device:
    # On a GPU the count must advance on the device, or a CUDA graph would freeze it. Other accelerators
    # may lack the float64 in which coefficients are computed from it, and from sums over all steps.
    is_count = not shape and dtype in (torch.int64, torch.float64) and dtype != param.dtype
    return param.device if param.is_cuda or not is_count else torch.device("cpu")


def _movable(schema: Schema, param: Tensor) -> Descriptions:
    weights = local_real_view(param)
    return schema.layout.tensors(weights.shape) if weights.numel() else {}


class Placement:
    """One optimizer's choice of place, and the memory that it holds there."""

    def __init__(self, offload: str | None = None, folder: str | None = None, budget: int = 0) -> None:
        self.offload, self.folder, self.budget = offload, folder, budget
        self._resident: set[int] = set()
        self._regions: weakref.WeakSet[regions.Region] = weakref.WeakSet()
        self._devices: set[torch.device] = set()

    def choose(self, offload: str | None, folder: str | None, budget: int) -> None:
        """Change where state belongs from now on. State that is elsewhere no longer fits."""
        if (offload == "disk") != (folder is not None):
            raise ValueError(
                'offload="disk" and offload_dir, a folder on a local disk, go together. Give both.'
            )
        if budget and offload is None:
            raise ValueError(
                'resident_bytes limits what is not offloaded. Also give offload="host" or "disk".'
            )
        if folder is not None:
            regions.on_disk(1, folder)
        self.offload, self.folder, self.budget = offload, folder, budget

    def choose_resident_params(self, states: Iterable[tuple[Schema, Tensor]]) -> None:
        """Choose which parameters keep their state on their own device.

        In order, those are each one whose state fits in what is left of `resident_bytes`. If that is 0,
        `states` is not iterated.
        """
        left, self._resident = self.budget, set()
        for schema, param in states if self.budget else ():
            size = sum(regions.padded(*spec) for spec in _movable(schema, param).values())
            if self.leaves(param) and size <= left:
                left -= size
                self._resident.add(id(param))

    def leaves(self, param: Tensor) -> bool:
        """Whether the state of `param` is offloaded."""
        if self.offload == "disk" and not param.is_cpu:
            raise ValueError(
                f'offload="disk" is for CPU parameters, not for {param.device}. Use offload="host".'
            )
        away = self.offload == "disk" or (self.offload == "host" and _on_gpu(param))
        return away and id(param) not in self._resident

    @property
    def is_in_use(self) -> bool:
        """Whether any state is, or should be, away from its parameter."""
        return bool(self.offload or self._regions)

    def _place_of(self, tensor: Tensor) -> tuple[str, str | None] | None:
        if not self._regions:
            return None
        return next(((region.place, region.folder) for region in self._regions if region.holds(tensor)), None)

    def is_placed(self, state: dict[str, Tensor], schema: Schema, param: Tensor) -> bool:
        """Whether each tensor of a well-formed state is where it belongs."""
        away = _movable(schema, param) if self.leaves(param) else {}
        return getattr(state.get(WIDTH_KEY), "is_cpu", True) and all(
            self._place_of(state[key]) == (self.offload, self.folder)
            if key in away
            else state[key].device == _home(*description, param) and self._place_of(state[key]) is None
            for key, description in schema.tensors(param).items()
        )

    def allocate(self, states: Sequence[tuple[Schema, Tensor]]) -> Iterator[dict[str, Tensor]]:
        """Zeroed state for each. Offloaded memory is all reserved first, the rest one at a time."""
        away = [_movable(schema, param) if self.leaves(param) else {} for schema, param in states]
        if size := sum(regions.padded(*spec) for specs in away for spec in specs.values()):
            self._devices.update(param.device for _, param in states if param.is_cuda)
            region = (
                regions.on_disk(size, self.folder) if self.folder else regions.on_host(size, self._devices)
            )
            self._regions.add(region)
        for (schema, param), specs in zip(states, away, strict=True):
            yield {
                key: region.cut(shape, dtype)
                if key in specs
                else torch.zeros(shape, dtype=dtype, device=_home(shape, dtype, param))
                for key, (shape, dtype) in schema.tensors(param).items()
            }

    def wait(self) -> None:
        """Let the step in flight finish. Kernels write to host memory without torch knowing."""
        for device in self._devices if self._regions else ():
            torch.cuda.synchronize(device)

    def count_bytes(self, tensors: Iterable[Tensor]) -> Counter[str]:
        """Bytes by place: all that is held offloaded, and these tensors on their devices."""
        places: Counter[str] = Counter()
        for region in self._regions:
            places[region.place] += len(region)
        for tensor in tensors:
            if self._place_of(tensor) is None:
                places[str(tensor.device)] += tensor.nbytes
        return places

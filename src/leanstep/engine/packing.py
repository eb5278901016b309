"""Replace each gradient with an 8-bit one as it arrives. Autograd's own `+=` adds the later ones to it."""

import functools
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from leanstep._compat.dispatch import is_view
from leanstep.engine.gradient_buffer import GradientBuffer
from leanstep.engine.packed_gradient import PackedGradient
from leanstep.rule import parsers
from leanstep.state import sharding
from leanstep.state.tensors import has_memory, is_plain

DTYPES = torch.float32, torch.bfloat16, torch.float16


class Packer:
    """The hooks of one optimizer. They hold no reference to it, and go when it does."""

    def __init__(self) -> None:
        self._params: dict[int, Tensor] = {}
        self._hooks: dict[int, RemovableHandle] = {}
        self.states: Mapping[Tensor, Any] = {}
        self.whole: set[Tensor] = set()
        """The parameters that a report's advice has left out."""
        self._backend = "auto"
        weakref.finalize(self, _remove, self._hooks.values()).atexit = False

    def watch(self, optimizer: torch.optim.Optimizer) -> None:
        """Follow the optimizer's present parameters, which frameworks add, unfreeze and replace."""
        if not (optimizer.defaults["grad_bits"] or self._params):
            return
        wanted: dict[int, Tensor] = {}
        for group in optimizer.param_groups if optimizer.defaults["grad_bits"] else ():
            least = max(parsers.count("min_quantized_numel", group["min_quantized_numel"]), 1)
            wanted |= {id(p): p for p in group["params"] if p.requires_grad and p.numel() >= least}
        for param in self.whole:
            wanted.pop(id(param), None)
        new = [param for key, param in wanted.items() if key not in self._params or key not in _owners]
        check(new)
        _remove([self._hooks.pop(key) for key in self._params.keys() - wanted.keys()])
        self._params = wanted
        self.states = optimizer.state
        self._backend = optimizer.defaults["backend"]
        for param in new:
            _owners[id(param)] = self
            if id(param) not in self._hooks:
                self._hooks[id(param)] = param.register_post_accumulate_grad_hook(_arrive)
            if sharding.is_sharded(
                param
            ):  # Accelerate swaps these in, and we learn of them at the first step
                self.pack(param)

    def step_count(self, key: int) -> Any:
        return self.states.get(self._params[key], {}).get("step") if key in self._params else None

    def pack(self, param: Tensor) -> None:
        grad = param.grad
        if grad is None or grad.requires_grad or id(param) not in self._params:
            return
        if sharding.is_sharded(param):
            if sharding.is_sharded(grad) and sharding.is_placed_alike(grad, param):
                shard = sharding.local(grad)
                if shard.is_cpu and torch.cuda.is_initialized():  # FSDP's offload may still be copying it
                    torch.cuda.current_stream().synchronize()
                if (packed := self._packed(shard.detach(), param)) is not None:
                    param.grad = sharding.with_shard(param, packed)
        elif sharding.count_ranks() > 1:
            if not any(map(sharding.is_sharded, self._params.values())):
                raise RuntimeError(
                    "With several ranks, grad_bits needs fully_shard (FSDP2). DDP keeps a whole copy of the "
                    "gradients, so it would save nothing: remove grad_bits, and give DDP "
                    "gradient_as_bucket_view=True."
                )
        elif is_plain(grad) and is_view(grad):
            warnings.warn(
                "grad_bits leaves p.grad whole where it is a view of another tensor, such as DDP's bucket.",
                stacklevel=1,
            )
        elif (packed := self._packed(grad, param)) is not None:
            param.grad = packed

    def _packed(self, grad: Tensor, param: Tensor) -> PackedGradient | None:
        if not (is_plain(grad) and grad.dtype in DTYPES and grad.numel() and has_memory(grad)):
            return None
        return PackedGradient.over(
            GradientBuffer(grad, self._backend, functools.partial(_step_count, id(param)))
        )


_owners: weakref.WeakValueDictionary[int, Packer] = weakref.WeakValueDictionary()
"""By the id of a parameter, the packer that took it last. An older one may be waiting for collection."""


def check(params: Iterable[Tensor]) -> None:
    if any(map(sharding.is_flat_shard, params)):
        raise ValueError(
            "FSDP1 keeps gradients in flat buffers of its own, which grad_bits cannot replace. Use "
            "fully_shard, or remove grad_bits."
        )


def _arrive(param: Tensor) -> None:
    if packer := _owners.get(id(param)):
        packer.pack(param)


def _remove(hooks: Iterable[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()


def _step_count(key: int, device: torch.device) -> Tensor:
    """The dither follows the step count, which checkpoints hold, so that a resumed run rounds alike."""
    packer = _owners.get(key)
    step: Any = packer.step_count(key) if packer else None
    if is_plain(step) and step.shape == () and has_memory(step):
        return step.to(device, torch.int64)
    return torch.zeros((), dtype=torch.int64, device=device)

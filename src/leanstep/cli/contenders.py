"""The optimizers that `leanstep compare` and the benchmarks know by name."""

import importlib
import importlib.util
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep.param_groups import parameter_groups


class Contender(NamedTuple):
    path: str
    options: Mapping[str, Any] = {}
    lr: float = 3e-3
    """The optimizer's peak learning rate in `leanstep compare`."""

    @property
    def package(self) -> str:
        return self.path.partition(".")[0]

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def parameters_of(self, model: torch.nn.Module, weight_decay: float) -> Iterable[Any]:
        """Muon needs to be told which matrices are hidden ones."""
        is_muon = self.package == "leanstep" and self.path.endswith("Muon")
        return parameter_groups(model, weight_decay, use_muon=True) if is_muon else model.parameters()

    def build(self, params: Iterable[Any], **options: Any) -> torch.optim.Optimizer:
        module, _, name = self.path.rpartition(".")
        return getattr(importlib.import_module(module), name)(params, **{**self.options, **options})


CONTENDERS = {
    "torch": Contender("torch.optim.AdamW", {"fused": True}),
    "leanstep": Contender("leanstep.AdamW"),
    "leanstep-4": Contender("leanstep.AdamW", {"state_bits": 4}),
    "leanstep-16": Contender("leanstep.AdamW", {"state_bits": 16}),
    "leanstep-32": Contender("leanstep.AdamW", {"state_bits": 32}),
    "sm3": Contender("leanstep.SM3", lr=0.03),
    "sm3-momentum": Contender("leanstep.SM3", {"momentum": 0.9, "state_bits": 8}, lr=0.03),
    "adafactor": Contender("leanstep.Adafactor", lr=0.03),
    "came": Contender("leanstep.CAME", lr=1e-3),
    "muon": Contender("leanstep.Muon", {"adjust_lr_fn": "match_rms_adamw"}),
    "normuon": Contender("leanstep.NorMuon", {"adjust_lr": "rms_norm"}),
    "prodigy": Contender("leanstep.Prodigy", {"use_bias_correction": True}, lr=1.0),
    "bitsandbytes": Contender("bitsandbytes.optim.AdamW8bit"),
    "torchao": Contender("torchao.optim.AdamW8bit"),
    "torchao-4": Contender("torchao.optim.AdamW4bit"),
    "flashoptim": Contender("flashoptim.FlashAdamW", {"master_weight_bits": None}),
}


def _tensors(value: Any, depth: int = 0) -> Iterable[Tensor]:
    """The plain tensors in `value`, also inside the wrappers that other libraries keep quantized state in."""
    if type(value) is Tensor:
        yield value
    elif depth < 4:
        inner = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for item in inner.values():
            yield from _tensors(item, depth + 1)


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """The bytes that any optimizer's state really holds."""
    storages = (tensor.untyped_storage() for tensor in _tensors(optimizer.state))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def backend(optimizer: torch.optim.Optimizer) -> str:
    """The back end that ran the latest step, where that is known."""
    if hasattr(optimizer, "memory"):
        return str(optimizer.memory()["backend"])
    return "fused" if optimizer.defaults.get("fused") else "-"

"""Watch a running Adam, and measure the error that low-bit state would build up."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from leanstep import sharding
from leanstep.analysis import bitsandbytes, codings, files, folders
from leanstep.analysis.sample import Sample, choose_blocks
from leanstep.optimizers import options
from leanstep.optimizers.base import FusedOptimizer
from leanstep.optimizers.config import HALVES
from leanstep.rules.adam import ADAM

EIGHT, SIXTEEN = "leanstep-8", "leanstep-16"
_MOST_RECORDS = 400


class Observer:
    """What `observe` returns. As a context manager, it detaches on exit."""

    def __init__(
        self,
        optimizer: Any,
        names: Mapping[Tensor, str],
        folder: str | os.PathLike[str],
        candidates: Mapping[str, codings.Coding],
        every: int,
        blocks: int | None,
    ) -> None:
        self._optimizer, self._names, self._candidates = optimizer, names, candidates
        self._folder = folders.Folder("folder", folder, folders.DRIFT)
        self._every = every
        self._blocks = blocks
        self._samples: list[tuple[list[Tensor], Sample]] = []
        self._records: list[dict[str, Tensor]] = []
        self._step = self._recorded = 0
        self._hooks = (
            optimizer.register_step_pre_hook(self._begin),
            optimizer.register_step_post_hook(self._follow),
        )

    def __enter__(self) -> "Observer":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    @property
    def nbytes(self) -> int:
        """The memory that the sample takes."""
        values = (value for _, sample in self._samples for value in vars(sample).values())
        return sum(value.nbytes for value in values if isinstance(value, Tensor))

    def _groups(self) -> dict[Tensor, Mapping[str, Any]]:
        return {param: group for group in self._optimizer.param_groups for param in group["params"]}

    def _moment(self, param: Tensor, name: str) -> Tensor | None:
        if not self._optimizer.state.get(param):
            return None
        ours = isinstance(self._optimizer, FusedOptimizer)
        return sharding.local(
            (self._optimizer.moments(param) if ours else self._optimizer.state[param])[name]
        )

    @torch.no_grad()
    def _begin(self, *_: Any) -> None:
        """Take the sample just before the first step, by when the model has been moved and resumed."""
        if (handle := getattr(self._optimizer, "_backward", None)) and handle.active:
            raise RuntimeError(
                "observe needs the gradients that step_in_backward() frees. Use one at a time."
            )
        if self._samples:
            return
        by_device: dict[torch.device, list[Tensor]] = {}
        for param in self._groups():
            if param.requires_grad and not param.is_complex() and sharding.local(param).numel():
                by_device.setdefault(param.device, []).append(param)
        for device, params in by_device.items():
            sizes = [sharding.local(param).numel() for param in params]
            indices = [choose_blocks(size, self._blocks, seed) for seed, size in enumerate(sizes)]
            sample = Sample(indices, sizes, self._candidates, device)
            steps = [int(self._optimizer.state.get(param, {}).get("step", 0)) for param in params]
            m, v = (sample.take(self._moment(p, name) for p in params) for name in ("exp_avg", "exp_avg_sq"))
            sample.start_from(m, v, torch.tensor(steps, device=device))
            self._samples.append((params, sample))
            self._step = self._recorded = max(self._step, *steps)

    @torch.no_grad()
    def _follow(self, *_: Any) -> None:
        groups = self._groups()
        for params, sample in self._samples:
            rows = [self._settings(param, groups.get(param)) for param in params]
            table = torch.tensor(rows, dtype=torch.float32, device="cpu").to(
                sample.m.device, non_blocking=True
            )
            # GradScaler calls torch's fused step even after an overflow, and tells it to do nothing.
            table[:, 3] *= 1 - torch.as_tensor(getattr(self._optimizer, "found_inf", 0)).clamp(max=1).to(
                table
            )
            sign, decay, lr = table[sample.owner, 4:, None].unbind(1)
            weights = sample.take(map(sharding.local, params))
            g = sample.take(
                None if p.grad is None else sharding.local_grad(p, p.grad).to_dense() for p in params
            )
            if isinstance(self._optimizer, FusedOptimizer) and self._optimizer._stepper.clip is not None:
                g = g * self._optimizer._stepper.clip.to(g)
            update = sample.step(sign * g + decay * weights, table[:, :4])
            if any(param.dtype in HALVES for param in params):
                sample.count_lost(weights, lr * update, [param.dtype for param in params])
        self._step += 1
        if self._step - self._recorded >= self._every:
            self.save()

    @staticmethod
    def _settings(param: Tensor, group: Mapping[str, Any] | None) -> list[float]:
        """β₁, β₂, eps, whether it steps, the gradient's sign, the decay that joins the gradient, and lr."""
        if group is None or param.grad is None:
            return [0, 0, 1, 0, 0, 0, 0]
        decay = 0 if group.get("decoupled_weight_decay") else group["weight_decay"]
        lr = group["lr"] if param.dtype in HALVES else 0
        return list(
            map(float, (*group["betas"], group["eps"], 1, -1 if group.get("maximize") else 1, decay, lr))
        )

    def save(self) -> None:
        """Record the steps since the last record, and write the file. It happens by itself `every` steps."""
        if self._step == self._recorded or not self._samples:
            return
        parts = [sample.record() for _, sample in self._samples]
        record = {name: torch.cat([part[name] for part in parts], -1).float() for name in parts[0]}
        self._records.append({**record, "step": torch.tensor(self._step, device="cpu")})
        self._recorded = self._step
        if len(self._records) > _MOST_RECORDS:  # a long run keeps a file of bounded size
            self._records, self._every = self._records[::2], 2 * self._every
        params = [param for own, _ in self._samples for param in own]
        saved = {
            "format": files.DRIFT_FORMAT,
            "names": [self._names.get(param, f"unnamed {k}") for k, param in enumerate(params)],
            "sizes": [param.numel() for param in params],
            "halves": [param.dtype in HALVES for param in params],
            "codes": list(self._candidates),
            **{name: torch.stack([entry[name] for entry in self._records]) for name in self._records[0]},
        }
        self._folder.save({files.DRIFT: saved})

    def remove(self) -> None:
        """Save, detach from the optimizer, and free the sample."""
        for hook in self._hooks:
            hook.remove()
        self.save()
        self._folder.release()
        self._samples = []


def observe(
    optimizer: torch.optim.Optimizer,
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    codes: Mapping[str, Any] | None = None,
    every: int = 20,
    blocks: int | None = None,
) -> Observer:
    """Follow a running Adam or AdamW, torch's or ours, and write what `report` reads. Training is unchanged.

    Args:
        optimizer: It may be in the middle of a run. Parameters added after its next step are not followed.
        model: Gives the parameters their names.
        folder: Rank 0 writes drift.pt there.
        codes: Your own candidates by name, each a `Code` or a pair for the two moments. They join leanstep's
            8 and 16 bits and bitsandbytes' 8.
        every: Steps between records.
        blocks: How many blocks of 256 to sample from each tensor. By default 32 to 256, by its size.
    """
    inner = getattr(optimizer, "optimizer", optimizer)  # Accelerate and Lightning wrap it
    ours = isinstance(inner, FusedOptimizer) and inner._rule.update is ADAM.update
    if not (ours or isinstance(inner, torch.optim.Adam)):
        raise TypeError(f"observe follows torch's or leanstep's Adam and AdamW, not {type(inner).__name__}.")
    if any(group.get("amsgrad") for group in inner.param_groups):
        raise ValueError(
            "observe does not follow amsgrad, whose second moments always keep 16 bits. Turn it off."
        )
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    if not any(param in names for group in inner.param_groups for param in group["params"]):
        raise ValueError("The model has none of the optimizer's parameters. Pass the model that it trains.")
    candidates = {
        EIGHT: codings.EIGHT_BIT,
        SIXTEEN: codings.SIXTEEN_BIT,
        bitsandbytes.NAME: bitsandbytes.CODING,
    }
    for name, code in (codes or {}).items():
        if not isinstance(name, str) or name in candidates:
            raise ValueError(
                f"{name!r} cannot name a code. Choose a string other than {', '.join(candidates)}."
            )
        candidates[name] = codings.from_user(f"codes[{name!r}]", code)
    every, blocks = options.count("every", every), options.optional(options.count)("blocks", blocks)
    if 0 in (every, blocks):
        raise ValueError("every and blocks must be at least 1.")
    return Observer(inner, names, folder, candidates, every, blocks)

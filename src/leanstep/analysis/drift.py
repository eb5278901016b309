"""Watch a running Adam, and measure the error that low-bit state would build up."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from leanstep._compat.torch_private import scaler_overflow
from leanstep.analysis import bitsandbytes, codings, files, folders
from leanstep.analysis.history import History
from leanstep.analysis.hyperparameters import coupled_decay
from leanstep.analysis.roster import Followed, Roster
from leanstep.analysis.sample import Sample
from leanstep.engine.hyperparams import max_norm
from leanstep.engine.optimizer import Optimizer
from leanstep.rule import parsers
from leanstep.rule.wrappers import CLIP_EPS
from leanstep.state import sharding

EIGHT, SIXTEEN, FOUR, GRADIENTS = "leanstep-8", "leanstep-16", "leanstep-4", "leanstep-grad8"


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
        model: nn.Module | None = None,
    ) -> None:
        self._folder = folders.Folder("folder", folder, folders.DRIFT)
        self._optimizer = optimizer
        self._candidates = candidates
        self._blocks = blocks
        self._roster = Roster(model, names)
        self._history = History(every)
        self._samples: list[Sample] = []
        self._kernels: set[str] = set()
        self._with_state: set[Tensor] = set()
        self._loaded = False
        self._step = 0
        self._recorded = 0
        self._hooks = (
            optimizer.register_step_pre_hook(self._begin),
            optimizer.register_step_post_hook(self._follow),
            optimizer.register_load_state_dict_post_hook(self._note_load),
        )

    def __enter__(self) -> "Observer":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    @property
    def nbytes(self) -> int:
        """The memory that the sample takes."""
        values = (value for sample in self._samples for value in vars(sample).values())
        return sum(value.nbytes for value in values if isinstance(value, Tensor))

    def _groups(self) -> dict[Tensor, Mapping[str, Any]]:
        return {param: group for group in self._optimizer.param_groups for param in group["params"]}

    def _step_count(self, param: Tensor) -> int:
        return int(self._optimizer.state.get(param, {}).get("step", 0))

    def _moment(self, param: Tensor, name: str) -> Tensor | None:
        if not self._optimizer.state.get(param):
            return None
        ours = isinstance(self._optimizer, Optimizer)
        moment = (self._optimizer.moments(param) if ours else self._optimizer.state[param])[name]
        # State that a resized parameter has outgrown is for the optimizer to refuse, or its user to replace.
        return moment if sharding.local(moment).shape == sharding.local(param).shape else None

    def _note_load(self, _: Any) -> None:
        self._loaded = True

    def _restarted(self) -> set[Tensor]:
        """The parameters whose state was deleted since the last step, or loaded from another step."""
        found = {param for param in self._with_state if not self._optimizer.state.get(param)}
        for sample in self._samples if self._loaded else ():
            pairs = zip(sample.params, sample.rows, strict=True)
            found |= {
                param for param, number in pairs if sample.step_count(number) != self._step_count(param)
            }
        self._with_state -= found
        self._loaded = False
        return found

    def _resample(self, restarted: set[Tensor]) -> set[Tensor]:
        """Sample what is followed now. Return the parameters that begin at the optimizer's own moments."""
        old = {number: sample for sample in self._samples for number in sample.rows}
        by_device: dict[torch.device, dict[Tensor, Followed]] = {}
        for param, entry in self._roster.followed.items():
            by_device.setdefault(entry.device, {})[param] = entry
        fresh = restarted | {p for p, entry in self._roster.followed.items() if entry.number not in old}
        readable = fresh & self._groups().keys()
        samples = [Sample(own, self._candidates.values(), self._blocks) for own in by_device.values()]
        for sample in samples:
            steps = [self._step_count(param) if param in readable else 0 for param in sample.params]
            m, v = (
                sample.take(
                    self._moment(param, name) if param in readable else None for param in sample.params
                )
                for name in ("exp_avg", "exp_avg_sq")
            )
            sample.start_from(m, v, steps)
            for param, number in zip(sample.params, sample.rows, strict=True):
                if number in old:
                    sample.take_over(old[number], number, moments=param not in fresh)
        positions = {number: position for position, number in enumerate(old)}
        self._history.rearrange([positions.get(number, -1) for sample in samples for number in sample.rows])
        self._samples = samples
        self._kernels.update(map(bitsandbytes.kernel, by_device))
        return fresh

    @torch.no_grad()
    def _begin(self, *_: Any) -> None:
        """Sample just before a step, by when the model has been moved, resumed, unfrozen or changed."""
        if isinstance(self._optimizer, Optimizer) and self._optimizer._steps_in_backward():
            raise RuntimeError(
                "observe needs the gradients that step_in_backward() frees. Use one at a time."
            )
        groups = self._groups()
        if not self._step:
            self._step = self._recorded = max(map(self._step_count, groups), default=0)
        restarted = self._restarted()
        if self._roster.update(groups, read_names=not self._samples) or restarted:
            self._resample(restarted)

    @torch.no_grad()
    def _follow(self, *_: Any) -> None:
        self._step += 1
        due = self._step - self._recorded >= self._history.every
        groups = self._groups()
        # A closure may have changed the model. What joins only now has this step in its moments already.
        joined = self._resample(set()) if self._roster.update(groups, read_names=due) else set()
        stepped = {param: group for param, group in groups.items() if param.grad is not None}
        self._with_state = {param for param in self._roster.followed if self._optimizer.state.get(param)}
        for sample in self._samples:
            self._advance(
                sample, [None if param in joined else stepped.get(param) for param in sample.params]
            )
        if due:
            self.save()

    def _advance(self, sample: Sample, groups: list[Mapping[str, Any] | None]) -> None:
        """Step the sample. Each of its parameters has a group here, or None if it has not stepped."""
        settings = sample.hyperparameters(groups)
        # GradScaler calls torch's fused step even after an overflow, and tells it to do nothing.
        if (overflow := scaler_overflow(self._optimizer)) is not None:
            settings = settings._replace(active=settings.active * (overflow.to(settings.active) == 0))
        g = settings.sign * sample.take(
            None if group is None else sharding.local_grad(param, param.grad).to_dense()
            for param, group in zip(sample.params, groups, strict=True)
        )
        if isinstance(self._optimizer, Optimizer) and (limit := max_norm(self._optimizer.param_groups)):
            for square in self._optimizer._stepper.totals:  # there is none if nothing had a gradient
                g = g * (limit / (square.sqrt() + CLIP_EPS)).clamp(max=1).to(g)
        decays = (coupled_decay(group) for group in groups if group is not None)
        if sample.halves or any(isinstance(decay, Tensor) or decay for decay in decays):
            weights = sample.take(sample.params)
            sample.count_lost(weights, settings.lr * sample.step(g + settings.decay * weights, settings))
        else:
            sample.step(g, settings)

    def save(self) -> None:
        """Record the steps since the last record, and write the file. It happens by itself `every` steps."""
        if self._step == self._recorded or not self._samples:
            return
        parts = [sample.record() for sample in self._samples]
        record = {name: torch.cat([part[name] for part in parts], -1).float() for name in parts[0]}
        self._history.append(self._step, record)
        self._recorded = self._step
        saved = {
            "format": files.DRIFT_FORMAT,
            "codes": list(self._candidates),
            "kernels": sorted(self._kernels),
            **self._roster.describe([param for sample in self._samples for param in sample.params]),
            **self._history.stacked(),
        }
        self._folder.save({files.DRIFT: saved})

    def remove(self) -> None:
        """Save, detach from the optimizer, and free the sample and the folder."""
        for hook in self._hooks:
            hook.remove()
        self.save()
        self._folder.release()
        self._samples = []
        self._roster = Roster(None, {})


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
        optimizer: It may be in the middle of a run. Parameters that it gains later are followed too.
        model: Gives the parameters their names. It may be compiled or wrapped.
        folder: Rank 0 writes drift.pt there. What an earlier run left moves to a subfolder.
        codes: Your own candidates by name, each a `Code` or a pair for the two moments. They join leanstep's
            4, 8 and 16 bits, its 8-bit gradients, and bitsandbytes' 8 bits.
        every: Steps between records.
        blocks: How many blocks of 256 to sample from each tensor. By default 32 to 256, by its size.
    """
    inner = getattr(optimizer, "optimizer", optimizer)  # Accelerate and Lightning wrap it
    ours = isinstance(inner, Optimizer) and inner._spec.rule.name == "adam"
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
        FOUR: codings.FOUR_BIT,
        GRADIENTS: codings.PACKED_GRADIENTS,
    }
    for name, code in (codes or {}).items():
        if not isinstance(name, str) or name in candidates:
            raise ValueError(
                f"{name!r} cannot name a code. Choose a string other than {', '.join(candidates)}."
            )
        candidates[name] = codings.from_user(f"codes[{name!r}]", code)
    every, blocks = parsers.count("every", every), parsers.optional(parsers.count)("blocks", blocks)
    if 0 in (every, blocks):
        raise ValueError("every and blocks must be at least 1.")
    return Observer(inner, names, folder, candidates, every, blocks, model)

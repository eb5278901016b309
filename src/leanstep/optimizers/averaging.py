"""The two modes of a schedule-free optimizer, and the checkpoints of the package schedulefree.

That package saves z, where we keep z − y. The weights may be loaded after the optimizer, so z waits in the
state until it is first needed.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from leanstep._compat.torch_private import StateDict
from leanstep.checkpoint import FORMAT_KEY, sharded
from leanstep.checkpoint.dialect import Dialect, Entries
from leanstep.engine import interrupts
from leanstep.engine.group_list import Groups
from leanstep.engine.groups import Group
from leanstep.engine.optimizer import Optimizer
from leanstep.optimizers.averaging_hooks import evaluate_before_checkpoints
from leanstep.rule import parsers
from leanstep.state import shifts
from leanstep.state.stored import StateError
from leanstep.state.tensors import outside_inference_mode

_OFFSET = "z_offset"
_UNDO = "rounded_in_eval"
_SUMS = "weight_sum", "lr_max"


class _Dialect(Dialect):
    """The package counts steps, and sums their weights, in the group."""

    def read_group(self, group: Entries) -> Entries:
        if FORMAT_KEY not in group:
            for key in ("k", *_SUMS):
                parsers.finite(key, group.get(key))
        return {key: x for key, x in group.items() if key not in ("k", "scheduled_lr", *_SUMS)}

    def read_state(self, state: Entries, group: Entries) -> Entries:
        z: Any = state.get("z")
        if not (isinstance(z, Tensor) and z.shape == getattr(state.get("exp_avg_sq"), "shape", None)):
            raise StateError("has no 'z' of the shape of 'exp_avg_sq'")
        sums = {
            key: torch.tensor(max(float(group[key]), 0), dtype=torch.float64, device="cpu") for key in _SUMS
        }
        return {**state, **sums, "step": float(group["k"]), _OFFSET: z}  # there, its numbers get checked

    def write_state(self, state: Entries, group: Entries) -> Entries:
        return {key: x for key, x in state.items() if key != _UNDO}


def _is_training(group: Entries) -> bool:
    return parsers.flag("train_mode", group["train_mode"])


def _z_per_offset(group: Group) -> float:
    """z is the weights plus the offset times this."""
    return 1 if _is_training(group.source) else 1 / _beta1(group)


def _beta1(group: Group) -> float:
    return float(group.hyperparams[1])


class AveragingOptimizer(Optimizer):
    """For a rule that keeps `z_offset`, and whose first hyperparameter is `betas`."""

    _dialect = _Dialect()
    _exports_weights = True

    def __init__(self, *values: Any, _model: torch.nn.Module | None = None, **options: Any) -> None:
        """Our integrations with trainers give `_model`."""
        super().__init__(*values, **options)
        if _model is not None:
            evaluate_before_checkpoints(self, _model)

    def train(self) -> None:
        """Make the weights y again, exactly as they were before `eval()`. In training, it does nothing."""
        self._set_mode(True)

    def eval(self) -> None:
        """Make the weights their average x, to evaluate or to save them. If they are, it does nothing."""
        self._set_mode(False)

    @torch.compiler.disable
    def _set_mode(self, is_training: bool) -> None:
        if all(_is_training(group) == is_training for group in self.param_groups):
            return
        with self._stepper.lock, interrupts.deferred(), outside_inference_mode():
            self._convert_z(self._params())
            self._sync_state_with_options()
            for group in self._groups():
                if _is_training(group.source) != is_training:
                    self._shift(group, is_training)
                    group.source["train_mode"] = is_training

    def _shift(self, group: Group, is_training: bool) -> None:
        factor = 1 - 1 / _beta1(group)
        for param in dict.fromkeys(p for p in group.params if group.has_state(p, self.state)):
            state = self.state[param]
            layout = group.config.schema(param, state).layout
            if is_training:
                shifts.shift_back(param, state, layout, _OFFSET, factor, state.pop(_UNDO, None))
            else:
                state[_UNDO] = shifts.shift(param, state, layout, _OFFSET, factor)

    def _convert_z(self, params: Iterable[Tensor]) -> None:
        for param in (param for param in params if "z" in self.state.get(param, ())):
            z = sharded.split_like(self.state[param].pop("z"), param)
            offset = (z - self.full_weights(param)) / _z_per_offset(self._group_of(param))
            self.set_moments(param, z_offset=offset)

    def _update(self, groups: Groups, bucket: tuple[int, Groups] | None = None) -> None:
        for group in bucket[1] if bucket else groups:
            if not _is_training(group.source):
                raise RuntimeError("The weights are averaged for evaluation. Call optimizer.train() first.")
        self._convert_z(param for group in (bucket[1] if bucket else groups) for param in group.params)
        super()._update(groups, bucket)

    def moments(self, param: Tensor) -> dict[str, Tensor]:
        with self._stepper.lock:
            self._convert_z([param])
            return super().moments(param)

    def _finish_saving(self, packed: StateDict, kind: str) -> None:
        super()._finish_saving(packed, kind)
        for state in packed["state"].values() if kind == "decoded" else ():
            if isinstance(state, dict):  # its indices are those of one shard
                state.pop(_UNDO, None)

    def export_state_dict(self, format: str) -> StateDict:
        with self._stepper.lock:
            self._convert_z(self._params())
            exported = super().export_state_dict(format)
            for group, saved in zip(self._groups(), exported["param_groups"], strict=True):
                saved.update(k=0, weight_sum=0.0, lr_max=0.0, scheduled_lr=0.0)
                for key, param in dict(zip(saved["params"], group.params, strict=True)).items():
                    if _OFFSET in (state := exported["state"].get(key, {})):
                        offset = state.pop(_OFFSET)
                        state["z"] = (
                            self.full_weights(param).to(offset.device) + _z_per_offset(group) * offset
                        )
                        own = {
                            "k": int(state.pop("step")),
                            **{name: float(state.pop(name)) for name in _SUMS},
                        }
                        saved.update(own if own["k"] > saved["k"] else {})
            return exported

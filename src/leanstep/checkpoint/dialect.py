"""Translate between our checkpoints and those of the class that an optimizer replaces."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

Entries = Mapping[str, Any]

_DROPPED_AXES = {
    f"{name}_{line}": axis
    for name in ("exp_avg_sq", "exp_avg_res")
    for line, axis in (("row", -1), ("col", -2))
}


class Dialect:
    """For a class whose groups and state are like ours. Others override what differs."""

    def read_group(self, group: Entries) -> Entries:
        """A saved group in our terms. It may be ours already. ValueError continues "In group 0 …,"."""
        return group

    def read_state(self, state: Entries, group: Entries) -> Entries:
        """One parameter's state from the other library, in our terms. `group` is as it was saved."""
        return state

    def write_group(self, group: Entries, step: int) -> Entries:
        """`step` is the largest count among the group's parameters."""
        return group

    def write_state(self, state: Entries, group: Entries) -> Entries:
        return state


class FactoredDialect(Dialect):
    """transformers and came-pytorch drop the axis that was averaged over, and save an unused RMS."""

    def read_state(self, state: Entries, group: Entries) -> Entries:
        return {
            key: x.unsqueeze(_DROPPED_AXES[key])
            if key in _DROPPED_AXES and isinstance(x, Tensor) and x.dim()
            else x
            for key, x in state.items()
            if key != "RMS"
        }

    def write_state(self, state: Entries, group: Entries) -> Entries:
        dropped = {key: state[key].squeeze(axis) for key, axis in _DROPPED_AXES.items() if key in state}
        return {**state, **dropped, "step": int(state["step"]), "RMS": 0}

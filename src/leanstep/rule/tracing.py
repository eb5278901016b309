"""The `state` and `hp` that a rule is called with, and the trace that the call leaves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from leanstep.rule import graph, ops
from leanstep.rule.graph import Extent, Node
from leanstep.rule.kinds import Array, AxisMaxima, Kind, Slot, Square, Statistic
from leanstep.rule.ops import Operand, Value


class Hyperparams:
    """A rule's hyperparameters and flags as attributes, and the flags `is_matrix` and `is_sparse`."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The rule reads hp.{name}. Declare it with rule(hyperparams=...).")


def read(name: str, kind: Kind) -> Node:
    """This state as it is before the step."""
    if isinstance(kind, Slot | AxisMaxima):
        return graph.leaf("state", Extent.ELEMENT, name, isinstance(kind, Square | AxisMaxima))
    extent = Extent.TENSOR if isinstance(kind, Array) else ops.extent_of(kind.per)
    return graph.leaf("state", extent, name)


class State:
    """A rule's state as attributes to read and assign, and `step`, the tensor's count from 1."""

    _kinds: Mapping[str, Kind]
    _touched: dict[str, Node]

    def __init__(self, kinds: Mapping[str, Kind]) -> None:
        vars(self).update(_kinds=kinds, _touched={}, step=Value(graph.STEP))

    def __getattr__(self, name: str) -> Value:
        if name not in self._kinds:
            raise AttributeError(f"The rule uses state.{name}. Declare it with rule(state=...).")
        return Value(self._touched.setdefault(name, read(name, self._kinds[name])))

    def __setattr__(self, name: str, value: Operand) -> None:
        extent = self.__getattr__(name).node.extent
        new = graph.as_number(ops.to_node(value))
        if new.extent not in extent:
            per = str(extent.name).lower()
            raise ValueError(f'state.{name} holds one number for each {per}. Reduce it with per="{per}".')
        if isinstance(self._kinds[name], Square | AxisMaxima) and graph.carries_sign(new):
            raise ValueError(
                f"state.{name} cannot hold a negative value. Declare it as Momentum(), or take abs()."
            )
        self._touched[name] = graph.for_each_element(new) if extent == Extent.ELEMENT else new


def keep_state_where(condition: Value, state: State) -> None:
    """Undo what has been assigned to the elements for which `condition` holds."""
    for name, new in state._touched.items():
        if new.extent == Extent.ELEMENT:
            setattr(state, name, ops.where(condition, Value(read(name, state._kinds[name])), Value(new)))


@dataclass(frozen=True)
class Trace:
    """What a rule does under one choice of its flags."""

    kinds: tuple[tuple[str, Kind], ...]
    """All declared state, in order."""
    param: Node
    state: tuple[tuple[str, Node], ...]
    """The new value of each state that the rule touches. No other is allocated."""
    totals: tuple[Node, ...]
    hyperparams: tuple[Node, ...]


def _check_state(kinds: Mapping[str, Kind], touched: Mapping[str, Node]) -> None:
    for name, kind in kinds.items():
        if isinstance(kind, Slot) and not kind.init and touched.get(name) is read(name, kind):
            raise ValueError(f"The rule reads state.{name}, but never assigns it. Write state.{name} = ...")
        if name in ("step", "state_bits", "weight_residual") or name.endswith("_scale"):
            raise ValueError(f"The name {name!r} is kept for the optimizer's own state. Choose another.")
        if isinstance(kind, Slot) and (other := kind.relative_to) is not None:
            if not (kind.signed and isinstance(kinds.get(other), Square)):
                raise ValueError(f"{name} is relative to {other!r}. Name a Square, and only in a Momentum.")
            if name in touched and other not in touched:
                raise ValueError(f"{name} is relative to {other}, which is not used. Remove relative_to.")
        if isinstance(kind, Statistic) and kind.per != "optimizer" and kind.init is not Statistic.init:
            raise ValueError(f"{name} starts at zero. Remove init, and use ops.where(state.step == 1, ...).")
    if sum(isinstance(kind, AxisMaxima) for kind in kinds.values()) > 1:
        raise ValueError("A rule can have one AxisMaxima. Keep the others as Square().")


def trace(
    update: Callable[..., Operand], kinds: Mapping[str, Kind], hp: Hyperparams, numbers: tuple[Node, ...]
) -> Trace:
    """Call `update` on traced values. `numbers` are those in `hp`, in the order that kernels get them."""
    for name, kind in kinds.items():
        if not isinstance(kind, Kind):
            raise TypeError(
                f"State {name!r} is {kind!r}. Declare it as Momentum(), Square() or another kind."
            )
    state = State(kinds)
    totals: list[Node] = []
    ops.totals.set(totals)
    if (result := update(Value(graph.PARAM), Value(graph.GRAD), state, hp)) is None:
        raise TypeError("The rule returned None. Make it return the new weights.")
    param = ops.to_node(result)
    _check_state(kinds, state._touched)
    touched = tuple((name, state._touched[name]) for name in kinds if name in state._touched)
    param = graph.for_each_element(graph.as_number(param))
    return Trace(tuple(kinds.items()), param, touched, tuple(totals), numbers)

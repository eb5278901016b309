"""A rule: an optimizer's arithmetic, with the state and the hyperparameters that it declares."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from leanstep.rule import graph, tracing
from leanstep.rule.hyperparams import Flag, Hyperparam, NonNegative, Real
from leanstep.rule.kinds import AxisMaxima, Kind, Slot, Statistic
from leanstep.rule.ops import Value
from leanstep.rule.tracing import Hyperparams, State, Trace

Options = Mapping[str, Any]
Update = Callable[[Value, Value, State, Hyperparams], Value]
Flags = tuple[tuple[str, Any], ...]
"""All that a trace depends on: the value of each flag, and whether each number is given, and not None."""


@dataclass(eq=False)
class Rule:
    """`update(p, g, state, hp)` assigns the new state, and returns the new weights."""

    name: str
    update: Update
    state: Mapping[str, Kind] | Callable[[Hyperparams], Mapping[str, Kind]] = field(default_factory=dict)
    """The state by its key, or a function that chooses it by the flags in `hp`."""
    hyperparams: Mapping[str, Hyperparam] = field(default_factory=dict)
    """Every rule has `lr`. Declare that only to give it a default."""
    flags: Mapping[str, Callable[[Options], Hashable]] = field(default_factory=dict)
    """Flags that are derived from a group's options. One may also be the function for `on_matrix`."""
    check: Callable[[Options], None] = lambda options: None
    """Raises ValueError for options that do not go together."""
    min_bits: int = 8
    """The least `state_bits` that the rule has been found to train with."""
    sparse: bool = False
    """It takes sparse gradients. Unless its only state is an `AxisMaxima`, they are made dense."""
    tiny_eps: float = 1e-16
    """Below this, a hyperparameter named eps does not hide a second moment that was flushed to zero."""
    flattens: Callable[[Options], bool] = lambda flags: False
    """Given the flags, whether a tensor is one matrix, with a row for each index of its first axis.

    Otherwise its last two axes are the rows and columns, and earlier ones make a stack of matrices.
    """
    refuses: Callable[[Options, Sequence[int]], str | None] = lambda flags, shape: None
    """Given the flags and a parameter's shape, why it cannot be stepped, and the cure."""

    def __post_init__(self) -> None:
        """Trace the rule with all flags off and with all on, so that a mistake shows where it is defined."""
        self.hyperparams = {"lr": Real(), **self.hyperparams}
        for name, kind in self.hyperparams.items():
            if not isinstance(kind, Hyperparam):
                raise TypeError(f"Hyperparameter {name!r} is {kind!r}. Declare it as NonNegative({kind!r}).")
        if not callable(self.flattens):
            raise TypeError("flattens is a function of the flags. Write flattens=lambda flags: True.")
        self.slots: dict[str, Slot] = {}
        self.accumulator: str | None = None
        self.optimizer_state: dict[str, Statistic] = {}
        self.optional: set[str] = set()
        """The state that a flag switches on. It may be missing, and then starts afresh."""
        for is_on, is_matrix in itertools.product((False, True), repeat=2):
            flags = {name: is_on or _is_required(kind) for name, kind in self.hyperparams.items()}
            flags |= dict.fromkeys(self.flags, is_on)
            trace = self.trace(tuple(flags.items()), is_matrix, False)
            self.slots |= {name: kind for name, kind in trace.kinds if isinstance(kind, Slot)}
            self.accumulator = next((x for x, kind in trace.kinds if isinstance(kind, AxisMaxima)), None)
            statistics = {name: kind for name, kind in trace.kinds if isinstance(kind, Statistic)}
            self.optimizer_state |= {
                name: kind for name, kind in statistics.items() if kind.per == "optimizer"
            }
            self.optional |= dict(trace.kinds).keys() - dict(trace.state).keys()

    def bind(self, options: Options) -> tuple[Flags, tuple[float, ...]]:
        """From a group's parsed options, the flags, and the numbers that follow the learning rate."""
        self.check(options)
        flags = {name: derive(options) for name, derive in self.flags.items()}
        numbers: list[float] = []
        for name, kind in self.hyperparams.items():
            value = options.get(name, kind.default)
            flags[name] = bool(value) if isinstance(kind, Flag) else value is not None
            if isinstance(kind, Real) and flags[name] and name != "lr":
                numbers += map(float, value if kind.size else [value])
        return tuple(flags.items()), tuple(numbers)

    @functools.cache  # noqa: B019 (rules live as long as their modules)
    def trace(self, flags: Flags, is_matrix: bool, is_sparse: bool) -> Trace:
        values: dict[str, Any] = dict(flags, is_matrix=is_matrix, is_sparse=is_sparse)
        numbers: list[graph.Node] = []

        def next_number(non_negative: bool) -> Value:
            numbers.append(graph.leaf("hyperparam", graph.Extent.OPTIMIZER, len(numbers), non_negative))
            return Value(numbers[-1])

        for name, kind in self.hyperparams.items():
            if isinstance(kind, Real):
                non_negative = isinstance(kind, NonNegative) and name != "lr"  # a schedule may end below zero
                items = tuple(next_number(non_negative) for _ in range((kind.size or 1) * values[name]))
                values[name] = (items if kind.size else items[0]) if items else None
        hp = Hyperparams(values)
        return tracing.trace(self.update, self._kinds(hp), hp, tuple(numbers))

    def _kinds(self, hp: Hyperparams) -> Mapping[str, Kind]:
        return self.state(hp) if callable(self.state) else self.state

    def extend(
        self, update: Update, state: Mapping[str, Any] = {}, hyperparams: Mapping[str, Any] = {}, **flags: Any
    ) -> Rule:
        """This rule with another `update`, which may call ours, and with more state, options and flags."""
        return dataclasses.replace(
            self,
            update=update,
            state=lambda hp: {**self._kinds(hp), **state},
            hyperparams={**self.hyperparams, **hyperparams},
            flags={**self.flags, **flags},
        )


def _is_required(kind: Hyperparam) -> bool:
    return isinstance(kind, Real) and not kind.optional and kind.default is not None


def rule(**declarations: Any) -> Callable[[Update], Rule]:
    """Make a function into a rule. The keywords are the fields of `Rule`."""
    return lambda update: Rule(update.__name__, update, **declarations)

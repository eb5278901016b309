"""A rule: an optimizer's arithmetic, with the state and the hyperparameters that it declares."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from leanstep.rule import declarations, graph, tracing
from leanstep.rule.constants import Constants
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
    """What `rule` returns. Its attributes are internal."""

    name: str
    update: Update
    state: Mapping[str, Kind] | Callable[[Hyperparams], Mapping[str, Kind]] = field(default_factory=dict)
    hyperparams: Mapping[str, Hyperparam] = field(default_factory=dict)
    flags: Mapping[str, Callable[[Options], Hashable]] = field(default_factory=dict)
    """Flags that are derived from a group's options. One may also be the function for `on_matrix`."""
    check: Callable[[Options], None] = lambda options: None
    min_bits: int = 8
    """The least `state_bits` that the rule has been found to train with."""
    sparse: bool = False
    """It takes sparse gradients. They are made dense, unless its only state is an `AxisMaxima`, or it has a
    flag `is_lazy` that is on. That says that absent elements keep their weights and state."""
    needs_sparse: bool = False
    """It takes no dense gradients, and its blocks of state end with each row."""
    tiny_eps: float = 1e-16
    """Below this, a hyperparameter named eps does not hide a second moment that was flushed to zero."""
    flattens: Callable[[Options], bool] = lambda flags: False
    refuses: Callable[[Options, Sequence[int]], str | None] = lambda flags, shape: None
    """Given the flags and a parameter's shape, why it cannot be stepped, and the cure."""
    source: Update | None = None
    """A user's function, which `update` is or wraps. Edits of the constants that it reads are followed."""

    def __post_init__(self) -> None:
        """Trace the rule with all flags off and with all on, so that a mistake shows where it is defined."""
        self.hyperparams = {"lr": Real(), **self.hyperparams}
        self._traces: dict[tuple[Flags, bool, bool], Trace] = {}
        self._constants = Constants(self.source) if self.source else None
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

    def trace_all(self) -> None:
        """Show the mistakes that only some combination of the first six flags reaches."""
        free = [name for name, kind in self.hyperparams.items() if not _is_required(kind)] + list(self.flags)
        for is_matrix, *values in itertools.product((False, True), repeat=1 + min(len(free), 6)):
            flags = dict.fromkeys((*self.hyperparams, *self.flags), True) | dict(
                zip(free, values, strict=False)
            )
            self._trace(tuple(flags.items()), is_matrix, False)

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

    def trace(self, flags: Flags, is_matrix: bool, is_sparse: bool) -> Trace:
        key = flags, is_matrix, is_sparse
        if key not in self._traces:
            self._traces[key] = self._trace(*key)
        return self._traces[key]

    def may_be_edited(self) -> bool:
        """A quick test, for every step."""
        return self._constants is not None and not self._constants.are_unchanged()

    def up_to_date(self) -> Rule:
        """This rule or, if tracing it again gives other arithmetic, a new one."""
        if self.source is None:
            return self
        if any(self._trace(*key) != trace for key, trace in list(self._traces.items())):
            return dataclasses.replace(self)
        self._constants = Constants(self.source)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """cloudpickle copies a notebook's class whole. Nodes must not be copied, since each exists once."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        self.__post_init__()

    def _trace(self, flags: Flags, is_matrix: bool, is_sparse: bool) -> Trace:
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


def built_in_rule(**fields: Any) -> Callable[[Update], Rule]:
    """As `rule`, with any field of `Rule`, and without the watch for edits."""
    return lambda update: Rule(update.__name__, update, **fields)


def rule(
    *function: Any,
    state: Mapping[str, Kind] | Callable[[Hyperparams], Mapping[str, Kind]] = lambda hp: {},
    hyperparams: Mapping[str, Hyperparam] = {},
    flags: Mapping[str, Callable[[Options], Hashable]] = {},
    check: Callable[[Options], None] = lambda options: None,
    flattens: Callable[[Options], bool] = lambda flags: False,
) -> Callable[[Update], Rule]:
    """Make `update(p, g, state, hp)`, which assigns the new state and returns the new weights, into a rule.

    Args:
        state: The kind of each state by its key, or a function that chooses them by the flags in `hp`.
        hyperparams: The kind of each option. Every rule has `lr`: declare that only to give it a default.
        flags: Functions from a group's options to Python values, which the rule can test with `if`.
        check: Takes a group's options, and raises ValueError for those that do not go together.
        flattens: Given the flags, whether a tensor is one matrix, with a row for each index of its first
            axis. Otherwise its last two axes are the rows and columns.

    Example:
        >>> import torch, leanstep
        >>> from leanstep.rule import ops, rule
        >>> @rule()
        ... def sign_descent(p, g, state, hp):
        ...     return p - hp.lr * ops.sign(g)
        >>> class SignSGD(leanstep.Optimizer, rule=sign_descent):
        ...     pass
        >>> weight = torch.nn.Parameter(torch.zeros(2))
        >>> weight.grad = torch.tensor([-7.0, 1e-9])
        >>> SignSGD([weight], lr=0.5).step()
        >>> weight.tolist()
        [0.5, -0.5]
    """
    if function:
        raise TypeError("rule takes its declarations by keyword, and then the function. Write @rule(...).")
    declarations.check(state, hyperparams, flags, check, flattens)

    def define(update: Update) -> Rule:
        try:
            inspect.signature(update).bind("p", "g", "state", "hp")
        except TypeError:
            raise TypeError("A rule takes four arguments. Define it as update(p, g, state, hp).") from None
        name = re.sub(r"\W", "", getattr(update, "__name__", "")) or "rule"  # checkpoints hold it as one word
        defined = Rule(name, update, state, hyperparams, flags, check, flattens=flattens, source=update)
        defined.trace_all()
        return defined

    return define

"""A saved optimizer, and the class of ours that can read it without its model."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

import leanstep
from leanstep import bnb
from leanstep.checkpoint import load, survey
from leanstep.checkpoint.form import read_form
from leanstep.cli.errors import UsageError
from leanstep.engine.hyperparams import COMMON, HyperparamSpec
from leanstep.integrations.choice import optimizer_classes
from leanstep.rule import Flag
from leanstep.state.stored import StateError, StoredState

_BITSANDBYTES_CLASSES = "AdamW", "LAMB", "AdEMAMix", "Lion", "SGD", "RMSprop", "Adagrad"
_MAY_LACK = {*COMMON, "weight_decay"}


@contextlib.contextmanager
def as_usage_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        name = error.filename or "the output"
        raise UsageError(
            f"cannot use {name}: {error.strerror or error}. Check the path and its disk."
        ) from None


class Saved:
    """An optimizer's state dict, with a stand-in for each parameter."""

    def __init__(self, state_dict: dict[str, Any], file: Path, place: str) -> None:
        self.name = f"{file}{place}"
        self.state_dict = state_dict
        with self.naming():
            survey.check_outline(state_dict)
            self.groups: list[dict[str, Any]] = state_dict["param_groups"]
            self.forms = list(map(read_form, self.groups))
            self.states = list(survey.states(state_dict))
        self.library = survey.library(state_dict)
        keys = (key for group in self.groups for key in group["params"])
        self.params: dict[Any, Tensor] = {
            key: survey.parameter_for(state_dict["state"].get(key, {})) for key in keys
        }

    @contextlib.contextmanager
    def naming(self) -> Iterator[None]:
        """Say which checkpoint an error is about. The cure for a load into a model does not apply."""
        try:
            yield
        except ValueError as error:
            message = str(error).replace(load.CURE, "Use an earlier checkpoint.")
            raise ValueError(f"{self.name}: {message}") from None

    def build(self, cls: Any, **options: Any) -> Any:
        """An optimizer with the same groups, and no state yet."""
        groups = [{"params": [self.params[key] for key in group["params"]]} for group in self.groups]
        if inspect.signature(cls).parameters["lr"].default is inspect.Parameter.empty:
            options["lr"] = 1e-3
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they would be about options that a load replaces
            return cls(groups, **options)

    def parse(self, optimizer: Any, states: list[tuple[int, Any, survey.State]]) -> Iterator[Any]:
        """For each of these states, a StoredState, or the StateError that says why it is none."""
        _, parts = optimizer._read_groups(self.state_dict)
        reader = load.Reader(optimizer._bnb_format, keeps_width=False, dialect=optimizer._dialect)
        configs = {part.number: part.config for part in parts}
        for number, key, state in states:
            try:
                parsed = load.parse_saved(
                    state, self.groups[number], self.params[key], configs[number], reader
                )
            except StateError as error:
                yield error
            else:
                yield parsed and parsed[0]


def find_reader(saved: Saved) -> Any:
    """The class whose state and options are most like the saved ones, or None if none has that state."""
    if saved.library == "bitsandbytes":
        return getattr(leanstep, _bitsandbytes_algorithm(saved))
    classes: list[Any] = [leanstep.AdamW, leanstep.Adam]  # many libraries do not say which of them it was
    classes += sorted(optimizer_classes(leanstep).values(), key=lambda cls: len(cls.__mro__))
    if saved.library == "leanstep":
        classes += [getattr(bnb.optim, name) for name in _BITSANDBYTES_CLASSES]
    scores = {cls: score for cls in dict.fromkeys(classes) if (score := _likeness(saved, cls))}
    return max(scores, key=scores.__getitem__, default=None)


def _bitsandbytes_algorithm(saved: Saved) -> str:
    """Its groups name no algorithm, but the unused ones of `betas` and `eps` are zero."""
    number, key, state = saved.states[0]
    tensors = dict(survey.tensors(state))
    if "state2" in tensors:
        is_stacked = tensors.get("state1", tensors["state2"]).dim() > saved.params[key].dim()
        return "AdEMAMix" if is_stacked else "AdamW"
    group = saved.groups[number]
    betas = group["betas"] if isinstance(group.get("betas"), list | tuple) else ()
    if isinstance(eps := group.get("eps"), float) and eps > 0:
        return "RMSprop" if any(betas) else "Adagrad"
    return "Lion" if any(betas[1:]) else "SGD"


def _has_options_of(saved: Saved, spec: HyperparamSpec) -> bool:
    """Other libraries lack some of our flags, but not the numbers in the formulas."""
    group = saved.groups[0]
    numbers = {name for name, kind in spec.rule.hyperparams.items() if not isinstance(kind, Flag)}
    return (
        saved.forms[0].rule in ("", spec.rule.name)
        and numbers & spec.parsers.keys() <= group.keys() | _MAY_LACK
        and all(repr(group.get(name, value)) == repr(value) for name, value in spec.fixed.items())
    )


def _likeness(saved: Saved, cls: Any) -> tuple[int, ...] | None:
    """A score to compare classes by, or None if the state is not this class's."""
    last_of_each_group = {entry[0]: entry for entry in saved.states}
    try:
        optimizer = saved.build(cls)
        if not _has_options_of(saved, optimizer._spec):
            return None
        parsed = list(saved.parse(optimizer, [*saved.states[:1], *last_of_each_group.values()]))
    except ValueError:
        return None
    readable = [x for x in parsed if isinstance(x, StoredState)]
    unknown = [key for x in readable for key, _ in survey.tensors(x.extras)]
    is_ours = saved.library == "leanstep"
    # In our own checkpoints an unknown tensor is a wrapper's. In others it shows another algorithm.
    if (any(parsed) and not readable) or (unknown and not is_ours):
        return None
    options = optimizer._spec.parsers.keys() - set(optimizer._spec.if_on)
    present = options & saved.groups[0].keys()
    lacks_decay = "weight_decay" in options - present
    return len(readable), -len(unknown), is_ours and present == options, len(present), not lacks_decay

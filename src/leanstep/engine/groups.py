"""Parameters that share their options, and the upkeep of their state."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep.engine import capture
from leanstep.state import edits, stored, values, watch
from leanstep.state.config import GroupConfig
from leanstep.state.placement import Placement
from leanstep.state.schema import WIDTH_KEY, Schema
from leanstep.state.tensors import outside_inference_mode
from leanstep.state.watchlists import Slots

States = MutableMapping[Tensor, Any]
PendingConversions = dict[Tensor, tuple[stored.StoredState | None, Schema]]
"""State that must be converted, or created if it is None, before a kernel may take it."""


class Group(NamedTuple):
    """A parameter group as it stands now, or those of its parameters that share an override."""

    source: dict[str, Any]
    number: int
    params: Sequence[Tensor]
    config: GroupConfig
    hyperparams: list[float | Tensor]

    def label(self, position: int) -> str:
        """How a message names the parameter at this position in the source."""
        names = self.source.get("param_names", ())
        return (
            f"parameter {repr(names[position]) if position < len(names) else position} of group {self.number}"
        )

    def position_of(self, param: Tensor) -> int:
        return next(k for k, listed in enumerate(self.source["params"]) if listed is param)

    def label_of(self, param: Tensor) -> str:
        return self.label(self.position_of(param))

    @contextlib.contextmanager
    def naming(self, param: Tensor) -> Iterator[None]:
        try:
            yield
        except stored.StateError as error:
            raise ValueError(
                f"The state of {self.label_of(param)} {error}. Edit state through moments() and "
                "set_moments(), restore it with load_state_dict(), or delete it from optimizer.state to "
                "start it afresh."
            ) from None

    def inspect(self, param: Tensor, state: Mapping[str, Any]) -> stored.StoredState:
        """Check live state, which frameworks and users write to directly."""
        with self.naming(param):
            schema = self.config.schema(param, state)
            return _parse(edits.follow(state, param, schema, self.config.rule.slots), param, schema)

    def has_state(self, param: Tensor, states: Mapping[Tensor, Any]) -> bool:
        """Whether `param` has state beyond what a wrapper has put there."""
        state = states.get(param, {})
        if isinstance(state.get("step"), Tensor):
            return True
        return bool(state) and not stored.is_blank(state, self.config.schema(param, {}))

    def schemas(self, states: Mapping[Tensor, Any]) -> Iterator[tuple[Schema, Tensor]]:
        """The schema of each parameter that has state, or may get some."""
        for param in self.params:
            if param.requires_grad or states.get(param):
                with self.naming(param):
                    schema = self.config.schema(param, states.get(param, {}))
                yield schema, param

    def record_width(self, params: Iterable[Tensor], states: States) -> None:
        """A width that was chosen for these parameters alone is saved with their state."""
        for param in params if self.config.bits_overridden else ():
            states[param][WIDTH_KEY] = torch.tensor(self.config.width(param, {}), device="cpu")


def _parse(state: Mapping[str, Any], param: Tensor, schema: Schema) -> stored.StoredState:
    if stored.is_blank(state, schema):
        return stored.blank(state)
    return stored.parse_state(state, param, schema)


def find_outdated_state(
    members: Mapping[Tensor, tuple[Group, Tensor | None]],
    states: States,
    placement: Placement,
    unchanged: Mapping[Tensor, Sequence[int]] = {},
    capturing: bool = False,
) -> PendingConversions:
    """The state that does not fit, among these parameters with their groups and gradients.

    The state of those in `unchanged` did fit, at the addresses given, so it must only stay unshared.
    """
    found: PendingConversions = {}
    owners: dict[int, Tensor] = {}
    taken: set[int] = set()
    for param, (group, grad) in members.items():
        state = states.get(param, {})
        is_own = param not in states or owners.setdefault(id(state), param) is param
        if param in unchanged and is_own and _claim(taken, unchanged[param]):
            continue
        slots = group.config.rule.slots
        with group.naming(param):
            if not is_own:
                raise stored.StateError("is the same dict as another parameter's")
            schema = group.config.schema(param, state, grad)
            fits = stored.fits(state, schema, param) and placement.is_placed(state, schema, param)
            fits = fits and _claim(taken, addresses(state, schema.tensors(param)))
            if fits and not watch.is_edited(state, slots):
                if not watch.is_known(state, slots):
                    watch.trust(state, slots, param)
                continue
            if capturing:
                raise capture.unprepared()
            if not state:
                found[param] = None, schema
                continue
            placement.wait()
            followed = edits.follow(state, param, schema, slots)
            if fits and followed is state:
                watch.trust(state, slots, param)
                continue
            present = _parse(followed, param, schema)
            if present.tensors and not stored.is_stored_as(present, schema.layout):
                values.check(present, param, schema)
            found[param] = present, schema
    return found


def addresses(state: Mapping[str, Tensor], keys: Iterable[str]) -> list[int]:
    return [state[key].data_ptr() for key in keys if state[key].numel()]


def _claim(taken: set[int], wanted: Sequence[int]) -> bool:
    """Take these addresses, unless one is taken. A program may assign one tensor to several keys."""
    before = len(taken)
    taken.update(wanted)
    return len(taken) - before == len(wanted)


def allocate_and_convert(
    pending: PendingConversions, states: States, placement: Placement, slots: Slots
) -> None:
    """Convert or create each state, letting go of each old one in turn. Its dict stays: wrappers hold it."""
    wanted = [(schema, param) for param, (_, schema) in pending.items()]
    with outside_inference_mode():
        for (schema, param), fresh in zip(wanted, placement.allocate(wanted), strict=True):
            found, _ = pending.pop(param)
            converted = stored.convert(found or stored.blank({}), schema, param, fresh)
            only_moves = found and not found.extras and stored.is_stored_as(found, schema.layout)
            if only_moves and placement.leaves(param):
                states[param] = {}  # a reference to the old dict must not keep a whole region alive
            state = states.setdefault(param, {})
            state.clear()
            state.update(converted)
            watch.trust(state, slots, param)


def choose_resident_params(
    groups: Iterable[Group], states: Mapping[Tensor, Any], placement: Placement
) -> None:
    """Decide whose state stays resident."""
    placement.choose_resident_params(pair for group in groups for pair in group.schemas(states))

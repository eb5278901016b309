"""Parameters that share their options, and the upkeep of their state."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep.engine import capture
from leanstep.engine.config import GroupConfig
from leanstep.state import edits, stored, values, watch
from leanstep.state.placement import Placement
from leanstep.state.schema import WIDTH_KEY, Schema
from leanstep.state.tensors import outside_inference_mode

States = MutableMapping[Tensor, Any]
PendingConversions = dict[Tensor, tuple[stored.StoredState | None, Schema]]
"""State that must be converted, or created if it is None, before a kernel may take it."""


class Group(NamedTuple):
    """A parameter group as it stands now, or those of its parameters that share an override."""

    source: Mapping[str, Any]
    number: int
    params: Sequence[Tensor]
    config: GroupConfig
    settings: Sequence[float | Tensor]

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
    def _naming(self, param: Tensor) -> Iterator[None]:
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
        with self._naming(param):
            schema = self.config.schema(param, state)
            return _parse(edits.follow(state, param, schema), param, schema)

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
                with self._naming(param):
                    schema = self.config.schema(param, states.get(param, {}))
                yield schema, param

    def misfits(
        self,
        pairs: Iterable[tuple[Tensor, Tensor | None]],
        states: States,
        placement: Placement,
        capturing: bool = False,
    ) -> PendingConversions:
        """The state that does not fit, among these parameters with their gradients."""
        found: PendingConversions = {}
        owners: dict[int, Tensor] = {}
        addresses: set[int] = set()
        names = self.config.names
        for param, grad in dict(pairs).items():  # a parameter may be listed twice
            state = states.get(param, {})
            with self._naming(param):
                if param in states and owners.setdefault(id(state), param) is not param:
                    raise stored.StateError("is the same dict as another parameter's")
                schema = self.config.schema(param, state, grad)
                fits = stored.fits(state, schema, param) and placement.is_placed(state, schema, param)
                fits = fits and _claim(addresses, [state[key] for key in schema.tensors(param)])
                if fits and not watch.is_edited(state, names):
                    if not watch.is_known(state, names):
                        watch.trust(state, names, param)
                    continue
                if capturing:
                    raise capture.unprepared()
                if not state:
                    found[param] = None, schema
                    continue
                placement.wait()
                followed = edits.follow(state, param, schema)
                if fits and followed is state:
                    watch.trust(state, names, param)
                    continue
                present = _parse(followed, param, schema)
                if present.tensors and not stored.is_stored_as(present, schema.layout):
                    values.check(present, param, schema.slots)
                found[param] = present, schema
        return found

    def record_width(self, params: Iterable[Tensor], states: States) -> None:
        """A width that was chosen for these parameters alone is saved with their state."""
        for param in params if self.config.pinned else ():
            states[param][WIDTH_KEY] = torch.tensor(self.config.width(param, {}), device="cpu")


def _parse(state: Mapping[str, Any], param: Tensor, schema: Schema) -> stored.StoredState:
    if stored.is_blank(state, schema):
        return stored.blank(state, schema)
    return stored.parse_state(state, param, schema, lenient=True)


def _claim(taken: set[int], tensors: Sequence[Tensor]) -> bool:
    """Take these tensors' addresses, unless one is taken. A program may assign one tensor to several keys."""
    addresses = [tensor.data_ptr() for tensor in tensors if tensor.numel()]
    before = len(taken)
    taken.update(addresses)
    return len(taken) - before == len(addresses)


def allocate_and_convert(misfits: PendingConversions, states: States, placement: Placement) -> None:
    """Convert or create each state, letting go of each old one in turn. Its dict stays: wrappers hold it."""
    wanted = [(schema, param) for param, (_, schema) in misfits.items()]
    with outside_inference_mode():
        for (schema, param), fresh in zip(wanted, placement.allocate(wanted), strict=True):
            found, _ = misfits.pop(param)
            converted = stored.convert(found, schema.layout, param, fresh) if found else fresh
            only_moves = found and not found.extras and stored.is_stored_as(found, schema.layout)
            if only_moves and placement.leaves(param):
                states[param] = {}  # a reference to the old dict must not keep a whole region alive
            state = states.setdefault(param, {})
            state.clear()
            state.update(converted)
            watch.trust(state, schema.layout.names, param)


def choose_resident_params(
    groups: Iterable[Group], states: Mapping[Tensor, Any], placement: Placement
) -> None:
    """Decide whose state stays resident."""
    placement.choose_resident_params(pair for group in groups for pair in group.schemas(states))

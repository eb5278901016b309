"""Parameters that share their options, and the upkeep of their state."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep.checkpoint import entry
from leanstep.optimizers.config import Config
from leanstep.placement import Placement
from leanstep.schema import WIDTH_KEY, Schema

States = MutableMapping[Tensor, Any]
Misfits = dict[Tensor, tuple[entry.Entry | None, Schema]]
"""State that must be converted, or created if it is None, before a kernel may take it."""


class Group(NamedTuple):
    """A parameter group as it stands now, or those of its parameters that share an override."""

    source: Mapping[str, Any]
    number: int
    params: Sequence[Tensor]
    config: Config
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
        except entry.StateError as error:
            raise ValueError(
                f"The state of {self.label_of(param)} {error}. Restore it with load_state_dict(), or delete "
                "it from optimizer.state to start it afresh."
            ) from None

    def inspect(self, param: Tensor, state: Mapping[str, Any]) -> entry.Entry:
        """Check the structure of live state, which frameworks and users write to directly."""
        with self._naming(param):
            return entry.identify(state, param, self.config.schema(param, state), lenient=True)

    def schemas(self, states: Mapping[Tensor, Any]) -> Iterator[tuple[Schema, Tensor]]:
        """The schema of each parameter that has state, or may get some."""
        for param in self.params:
            if param.requires_grad or states.get(param):
                with self._naming(param):
                    schema = self.config.schema(param, states.get(param, {}))
                yield schema, param

    def misfits(
        self, pairs: Iterable[tuple[Tensor, Tensor | None]], states: States, placement: Placement
    ) -> Misfits:
        """The state that does not fit, among these parameters with their gradients."""
        found: Misfits = {}
        for param, grad in pairs:
            state = states.get(param, {})
            with self._naming(param):
                schema = self.config.schema(param, state, grad)
                if not (entry.fits(state, schema, param) and placement.is_placed(state, schema, param)):
                    found[param] = (
                        entry.identify(state, param, schema, lenient=True) if state else None,
                        schema,
                    )
        return found

    def refit(self, misfits: Misfits, states: States, placement: Placement) -> None:
        """Mend the misfits, and record a width that was chosen for these parameters alone."""
        install(misfits, states, placement)
        if self.config.pinned:
            for param in filter(states.get, self.params):
                states[param][WIDTH_KEY] = torch.tensor(self.config.width(param, {}), device="cpu")


def install(misfits: Misfits, states: States, placement: Placement) -> None:
    """Convert or create each state, letting go of each old one in turn."""
    if any(found for found, _ in misfits.values()):
        placement.wait()
    wanted = [(schema, param) for param, (_, schema) in misfits.items()]
    for (schema, param), fresh in zip(wanted, placement.allocate(wanted), strict=True):
        found, _ = misfits.pop(param)
        states[param] = entry.convert(found, schema.layout, param, fresh) if found else fresh


def apportion(groups: Iterable[Group], states: Mapping[Tensor, Any], placement: Placement) -> None:
    """Decide whose state stays resident."""
    placement.apportion(pair for group in groups for pair in group.schemas(states))

"""Parameters that share their options, and the upkeep of their state."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep import placement
from leanstep.checkpoint import entry
from leanstep.optimizers.config import Config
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

    def label_of(self, param: Tensor) -> str:
        return self.label(next(k for k, listed in enumerate(self.source["params"]) if listed is param))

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

    def misfits(self, pairs: Iterable[tuple[Tensor, Tensor | None]], states: States) -> Misfits:
        """The state that does not fit, among these parameters with their gradients."""
        found: Misfits = {}
        for param, grad in pairs:
            state = states.get(param, {})
            with self._naming(param):
                schema = self.config.schema(param, state, grad)
                if not entry.fits(state, schema, param):
                    found[param] = (
                        entry.identify(state, param, schema, lenient=True) if state else None,
                        schema,
                    )
        return found

    def refit(self, misfits: Misfits, states: States) -> None:
        """Convert or create that state, letting go of each old one in turn."""
        for param in list(misfits):
            found, schema = misfits.pop(param)
            states[param] = (
                entry.convert(found, schema, param) if found else placement.allocate(schema, param)
            )
        if self.config.pinned:
            for param in filter(states.get, self.params):
                states[param][WIDTH_KEY] = torch.tensor(self.config.width(param, {}), device="cpu")

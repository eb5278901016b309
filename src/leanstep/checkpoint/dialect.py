"""Translate between our checkpoints and those of the class that an optimizer replaces."""

from collections.abc import Mapping
from typing import Any

Entries = Mapping[str, Any]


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

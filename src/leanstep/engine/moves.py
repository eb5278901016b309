"""Keep a plan when its tensors have only moved, as when an RL trainer offloads them between steps."""

import contextlib
import gc
import itertools
from collections.abc import Iterator
from operator import contains
from typing import Any, NamedTuple

from leanstep.backends import load_tensor_digest
from leanstep.engine import batches
from leanstep.engine.plan import Plan, Work
from leanstep.state import watch
from leanstep.state.schema import WIDTH_KEY
from leanstep.state.watchlists import Watched, watchlist_of


def form_of(work: Work) -> Any:
    """All that the checks of a plan rely on, except for addresses. None if unknown, or if state is shared."""
    if any(map(contains, work.tensors.states, itertools.repeat(WIDTH_KEY))):  # its value counts too
        return None
    digest = load_tensor_digest()(work.tensors, anywhere=True)
    return digest and (digest.facts, list(map(id, work.params)), work.outline)


def _have_only_moved(plan: Plan, work: Work) -> bool:
    """Whether the tensors are like those that were checked, and share no memory."""
    if plan.form is None or plan.form != form_of(work):
        return False
    return not batches.may_overlap(work.tensors.params)


class Move(NamedTuple):
    watched: Watched
    moved: Watched
    """Those of them that have new tensors."""


def find_move(plan: Plan, work: Work) -> Move | None:
    """None if anything was edited, or has changed beyond a move."""
    if not _have_only_moved(plan, work):
        return None
    slots = work.groups[0].config.rule.slots
    pairs = zip(work.tensors.states, work.params, strict=True)
    plan.watchlists = plan.watchlists or [watchlist_of(state, slots, param) for state, param in pairs]
    listed = zip(work.tensors.states, plan.watchlists, strict=True)
    watched = [(state, watchlist) for state, watchlist in listed if watchlist]
    moved = watch.find_moved(watched, slots)
    return None if moved is None else Move(watched, moved)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Objects that survive many young collections bring on a full one, which takes as long as many steps."""
    if not gc.isenabled():  # by the program, or by another thread that is about to enable it
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()


@_collector_paused()
def follow(plan: Plan, work: Work, move: Move) -> Plan:
    """The plan for tensors that have only moved. The old one is spent."""
    watch.remember(move.moved)
    for batch in plan.batches:
        batch.prepare(work.tensors)
    digest = load_tensor_digest()(work.tensors)
    versions = watch.Versions(move.watched)
    return Plan(plan.outline, plan.keys, [], plan.batches, versions, digest, plan.form, plan.watchlists)

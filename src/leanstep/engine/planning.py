"""Make a step's plan: check the tensors that are new or have changed, and bring their state into shape."""

from typing import Any

from leanstep.backends import Tensors
from leanstep.engine import batches, capture, validate
from leanstep.engine.batches import BatchKind
from leanstep.engine.groups import States, addresses, allocate_and_convert, find_outdated_state
from leanstep.engine.plan import Plan, Record, Work, fingerprints
from leanstep.state import watch
from leanstep.state.placement import Placement


class Planner:
    """Making one checks everything and changes nothing. `records` are by the id of the parameter."""

    def __init__(
        self, work: Work, records: dict[int, Record], states: States, placement: Placement, capturing: bool
    ) -> None:
        self._work = work
        self._records = records
        self._states = states
        self._placement = placement
        numbers = work.group_numbers()
        self._groups = [work.groups[number] for number in numbers]
        self._slots = work.groups[0].config.rule.slots if work.groups else {}
        self._keys = frozenset[str]().union(*(config.keys() for config in set(work.outline[0])))
        self._fingerprints = fingerprints(self._keys, work.tensors)
        self._known = [self._record_of(position) for position in range(len(numbers))]

        self._kinds = [
            record.kind if record else self._checked_kind(k) for k, record in enumerate(self._known)
        ]
        if capturing:
            capture.check_tensors(work.tensors, [x for group in work.groups for x in group.hyperparams])
        members = dict(zip(work.params, zip(self._groups, work.tensors.grads, strict=True), strict=True))
        unchanged = {param: x.addresses for param, x in zip(work.params, self._known, strict=True) if x}
        self.pending = find_outdated_state(members, states, placement, unchanged, capturing)
        self.batches = batches.make_batches(work.tensors.params, self._kinds, numbers, capturing)
        validate.check_totals(batch.kind.program for batch in self.batches)
        for batch in self.batches if capturing else ():
            if batch.elements and any(placement.leaves(work.params[k]) for k in batch.positions):
                capture.check_backend(batch.backends[-1], batch.kind.device)

    def _facts(self, position: int) -> Any:
        is_offloaded = self._placement.leaves(self._work.params[position])
        return self._fingerprints[position], self._groups[position].config, is_offloaded

    def _record_of(self, position: int) -> Record | None:
        record = self._records.get(id(self._work.params[position]))
        if record is None or self._fingerprints[position] is None or record.facts != self._facts(position):
            return None
        return record if record.versions.are_unchanged() else None

    def _checked_kind(self, position: int) -> BatchKind:
        group = self._groups[position]
        param = self._work.params[position]
        grad = self._work.tensors.grads[position]
        state = self._work.tensors.states[position]
        if problem := validate.problem(param, grad, state, group.config):
            raise RuntimeError(f"Cannot step {group.label_of(param)}: {problem}.")
        with group.naming(param):
            return batches.kind_of(group.config, param, grad, state)

    def set_up(self) -> tuple[Work, Plan]:
        """Create and convert state, and build the batches' tables. Return the work with that state."""
        params = self._work.params
        changed = [k for k, param in enumerate(params) if self._known[k] is None or param in self.pending]
        allocate_and_convert(self.pending, self._states, self._placement, self._slots)
        for k in changed:
            self._groups[k].record_width([params[k]], self._states)
        tensors = self._work.tensors._replace(states=[self._states[param] for param in params])
        for batch in self.batches:
            batch.prepare(tensors)
        fresh = fingerprints(self._keys, Tensors._make([column[k] for k in changed] for column in tensors))
        for k, fingerprint in zip(changed, fresh, strict=True):
            self._fingerprints[k] = fingerprint
            state = tensors.states[k]
            own = addresses(state, state.keys() & self._keys)
            versions = watch.Versions(watch.remembered([state], self._slots))
            self._records[id(params[k])] = Record(self._facts(k), self._kinds[k], own, versions)
        described = None if None in self._fingerprints else self._fingerprints
        versions = watch.Versions(watch.remembered(tensors.states, self._slots))
        plan = Plan(self._work.outline, self._keys, described, self.batches, versions)
        return self._work._replace(tensors=tensors), plan

"""One step, from gathered tensors to updated weights."""

import threading
import warnings
from collections.abc import Iterable
from operator import attrgetter

import torch
from torch import Tensor

from leanstep._compat.tensor_memory import Digest
from leanstep._compat.torch_private import Partition
from leanstep.backends import Inputs, load_tensor_digest
from leanstep.engine import capture, interrupts, moves, reduce
from leanstep.engine.backward import BackwardHandle
from leanstep.engine.batches import Batch
from leanstep.engine.group_list import Groups
from leanstep.engine.group_reader import GroupReader
from leanstep.engine.groups import States, choose_resident_params
from leanstep.engine.packing import Packer
from leanstep.engine.plan import Plan, Record, Work, fingerprints, gather
from leanstep.engine.planning import Planner
from leanstep.engine.single_steps import SingleSteps
from leanstep.llvm import forks
from leanstep.state.placement import Placement
from leanstep.state.tensors import outside_inference_mode

_MANY = 32
_IS_ONE_PASS = attrgetter("kind.program.is_one_pass")


class Stepper:
    """What an optimizer remembers between steps apart from its state.

    Lightning's and Fabric's wrappers run our methods on themselves, and share this object with the optimizer.
    """

    def __init__(self, partition: Partition | None = None, skipped_before: int = 0) -> None:
        self._plans: dict[int, Plan] = {}
        """By the number of the bucket, which is 0 outside backward, or by the id of a single parameter."""
        self._records: dict[int, Record] = {}
        """By the id of the parameter."""
        self._captured = False
        self._skipped_before = skipped_before
        self._skipped: dict[torch.device, Tensor] = {}
        self.reader = GroupReader()
        self.packer = Packer()
        self.singles = SingleSteps()
        self.partition = partition
        self.lock = threading.RLock()
        """Held by whatever reads or writes the state as a whole."""
        self.thread = threading.current_thread()
        """The one that called step() last."""
        self.backward: BackwardHandle | None = None
        self.expects_overflow = False
        """GradScaler is about to call step(), whether or not the gradients have overflowed."""
        self.totals: list[Tensor] = []
        """The latest step's totals over all tensors. With max_grad_norm, the first is the squared norm."""

    def skipped(self) -> int:
        return self._skipped_before + sum(map(int, self._skipped.values()))

    def runs_elsewhere(self) -> bool:
        """Whether another thread may step while this one goes on."""
        return self.thread is not threading.current_thread() and self.thread.is_alive()

    def state_will_move(self) -> None:
        """A CUDA graph holds the addresses of the state that it was captured with."""
        if self._captured:
            self._captured = False
            warnings.warn(capture.OUTDATED, RuntimeWarning, stacklevel=2)

    def backends(self) -> set[str]:
        """The back ends of the latest step."""
        return {
            name for plan in self._plans.values() for x in plan.batches if x.elements for name in x.backends
        }

    def can_drop_step(
        self, placement: Placement, number: int = 0, device: torch.device | None = None
    ) -> bool:
        """Whether the latest plan can follow a flag on its device, which the host does not read."""
        batches = self._plans[number].batches if number in self._plans else []
        if not batches or placement.is_in_use or self.partition:
            return False
        return all(batch.can_drop_step(device or batches[0].kind.device) for batch in batches)

    def step(
        self,
        groups: Groups,
        states: States,
        placement: Placement,
        bucket: tuple[int, Groups] | None = None,
        overflow: Tensor | None = None,
    ) -> None:
        """Check every tensor, and only then change anything. A `bucket` is a number and parts of groups.

        If `overflow`, GradScaler's flag, is not zero, the step is dropped.
        """
        number, parts = bucket or (0, groups)
        capturing = capture.is_capturing()
        with self.lock, outside_inference_mode():
            work = gather(parts, states)
            if capturing:
                # A graph must own the tables that it reads, so a capture neither uses nor leaves a plan.
                # The ordinary step that a refusal asks for then checks everything.
                self._records.clear()
                for old in self._plans.values():
                    old.fingerprints = None
                    old.form = None
            is_first = number not in self._plans
            plan = self._reusable_plan(number, work, placement)
            if overflow is not None and not (plan and self.can_drop_step(placement, number, overflow.device)):
                if overflow.item():
                    return
                overflow = None
            if plan:
                with interrupts.deferred():
                    self._run(work, plan.batches, groups, overflow, plan.digest)
                return
            if len(self._records) > 2 * sum(len(group.params) for group in groups):  # they were replaced
                self._records.clear()
            choose_resident_params(groups, states, placement)
            planner = Planner(work, {} if capturing else self._records, states, placement, capturing)
            if capturing and any(batch.kind.device not in self._skipped for batch in planner.batches):
                raise capture.unprepared()
            if any(found and found.tensors for found, _ in planner.pending.values()):
                self.state_will_move()
            with interrupts.deferred():
                with forks.avoiding_lost_threads():
                    work, plan = planner.set_up()
                    for device in {batch.kind.device for batch in planner.batches} - self._skipped.keys():
                        self._skipped[device] = torch.zeros((), dtype=torch.int64, device=device)
                if not capturing:
                    plan.form = moves.form_of(work) if not is_first and _takes_digests(plan, work) else None
                    self._plans[number] = plan
                self._run(work, planner.batches, groups)
            self._captured |= capturing

    def _reusable_plan(self, number: int, work: Work, placement: Placement) -> Plan | None:
        plan = self._plans.get(number)
        if plan is None or _still_holds(plan, work):
            return plan
        if placement.is_in_use or (move := moves.find_move(plan, work)) is None:
            return None
        del self._plans[number]
        for param in work.params:
            self._records.pop(id(param), None)
        self._plans[number] = moves.follow(plan, work, move)
        return self._plans[number]

    def _run(
        self,
        work: Work,
        planned: list[Batch],
        groups: Groups,
        overflow: Tensor | None = None,
        digest: Digest | None = None,
    ) -> None:
        inputs = {
            x: x.inputs(work.groups, work.tensors, self._skipped[x.kind.device], digest) for x in planned
        }
        self.totals = []
        ready: Iterable[tuple[Batch, Inputs]] = inputs.items()
        if self.partition or not all(map(_IS_ONE_PASS, planned)):
            ready = reduce.run_reading_passes(
                work,
                planned,
                list(inputs.values()),
                groups,
                self.partition,
                self.totals,
                self._captured or capture.is_capturing(),
            )
        # Kernels write behind autograd's back, and it must still refuse a graph built on old weights.
        # This comes first, since the kernels push these objects out of the cache.
        torch.autograd.graph.increment_version(work.params)
        if work.is_sharded:
            torch.autograd.graph.increment_version(work.tensors.params)
        for batch, own in ready:
            batch.step(work.tensors, own if overflow is None else own._replace(overflow=overflow))
            del own  # it may hold a stack of matrices
        if work.is_sharded:
            reduce.share_accumulators(work)


def _takes_digests(plan: Plan, work: Work) -> bool:
    """A native digest repays loading Numba only with many tensors."""
    if plan.digest or len(work.params) >= _MANY:
        return True
    return any("numba" in batch.backends for batch in plan.batches)


def _still_holds(plan: Plan, work: Work) -> bool:
    """If it does, the plan has the digest of these tensors afterwards, or none."""
    if plan.fingerprints is None or plan.outline != work.outline or plan.versions.freed:
        return False
    old = plan.digest
    new = load_tensor_digest()(work.tensors) if _takes_digests(plan, work) else None
    if old and new and old.facts == new.facts:
        if old.writes != new.writes and not plan.versions.are_unchanged():
            return False
    else:
        if not plan.versions.are_unchanged() or plan.fingerprints != fingerprints(plan.keys, work.tensors):
            return False
        if new:  # asking for an address ends copy-on-write, and may move a gradient
            new = load_tensor_digest()(work.tensors)
    plan.digest = new
    return True

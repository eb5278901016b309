"""Run the passes before the last, and compute all that is smaller than a tensor between them.

Such values are float64, with a batch's tensors on the last axis. They stay on the device: nothing here waits.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._compat.torch_private import Partition
from leanstep.backends import Inputs
from leanstep.backends.sweeps import operations, widened
from leanstep.backends.upload import hyperparam_columns, upload
from leanstep.engine import collectives, matrices
from leanstep.engine.batches import Batch
from leanstep.engine.groups import Group
from leanstep.engine.plan import Work
from leanstep.rule import passes
from leanstep.rule.graph import Extent, Graph, Node, leaf
from leanstep.rule.passes import Program
from leanstep.state.schema import accumulators


def _fold(values: Tensor, op: str, dims: Sequence[int]) -> Tensor:
    terms = widened(values, op)
    if op == "max" and not terms.numel():
        return terms.sum(list(dims), keepdim=True) - math.inf
    if op != "max" and terms.is_cpu:  # torch would divide a long sum among its threads
        return torch.from_numpy(terms.numpy().sum(tuple(dims), keepdims=True))
    return (terms.amax if op == "max" else terms.sum)(list(dims), keepdim=True)


def _removed_axes(dims: int, source: Extent, target: Extent, flattens: bool) -> set[int]:
    return {*source.axes(dims, flattens)} - {*target.axes(dims, flattens)}


@functools.lru_cache(4096)
def _count(shape: torch.Size, is_complex: bool, source: Extent, target: Extent, flattens: bool) -> int:
    """The terms in each result of a reduction."""
    lengths = [shape[axis] for axis in _removed_axes(len(shape), source, target, flattens)]
    return math.prod(lengths) * (2 if is_complex else 1)


class _BatchValues(dict[Node, Any]):
    """One batch's value of each node. It computes those that need no other batch when they are asked for."""

    def __init__(self, batch: Batch, inputs: Inputs, work: Work, first: Group, totals: list[Tensor]) -> None:
        self.batch = batch
        self.inputs = inputs
        self.tensors = batch.pick(work.tensors)
        self.wholes = work.params
        self.first = first
        self.totals = totals
        self.device = self.tensors.states[0]["step"].device
        self.size = len(batch.positions)

    def __missing__(self, node: Node) -> Any:
        self[node] = self._compute(node)
        return self[node]

    @functools.cached_property
    def _hyperparams(self) -> Tensor:
        return hyperparam_columns(self.inputs.hyperparams, self.batch.rows, self.device)

    def _compute(self, node: Node) -> Any:
        if node.op == "hyperparam":
            return self._hyperparams[node.detail]
        if node.op == "step":
            return torch.stack([state["step"] for state in self.tensors.states]).double() + 1
        if node.op == "state":
            return self._read(node)
        if node.op == "total":
            return self.totals[node.detail[1]].to(self.device)
        if node.op == "count":
            source, target = node.detail
            wholes = [self.wholes[k] for k in self.batch.positions]
            counts = [
                _count(x.shape, x.is_complex(), source, target, self.batch.kind.flattens) for x in wholes
            ]
            return upload(counts, torch.float64, self.device)
        args = [self[arg] for arg in node.args]
        if node.op == "call":
            return [x.movedim(0, -1) for x in node.detail(*(self.for_each(x).movedim(-1, 0) for x in args))]
        if node.op == "item":
            return args[0][node.detail]
        like = torch.empty((), dtype=torch.float64, device=self.device)
        return operations(like)[node.op](*args or [float(node.detail)])

    def for_each(self, value: Tensor) -> Tensor:
        return value if value.shape[-1:] == (self.size,) else value.expand(*value.shape[:-1], self.size)

    def _read(self, node: Node) -> Tensor:
        if node.extent == Extent.OPTIMIZER:
            return _optimizer_value(self.first, node.detail).to(self.device)
        stacked = torch.stack([self._shaped(state[node.detail], node) for state in self.tensors.states], -1)
        is_array = node.extent == Extent.TENSOR and stacked.dim() > 1
        return stacked.to(self.device, stacked.dtype if is_array else torch.float64)

    def _shaped(self, value: Tensor, node: Node) -> Tensor:
        return value if node.extent == Extent.TENSOR else value.view(node.extent.shape(self.inputs.shape))

    def inputs_of(self, number: int) -> Inputs:
        pass_ = self.batch.kind.specs[number].pass_
        scalars = [self.for_each(self[node]) for node in pass_.scalars]
        vectors = [
            self[node].expand(*node.extent.shape(self.inputs.shape), self.size) for node in pass_.vectors
        ]
        table = torch.stack(scalars, 1).double() if scalars else None
        return self.inputs._replace(
            scalars=table, vectors=vectors, matrices=[self[x] for x in pass_.matrices]
        )

    def reduce(self, node: Node) -> dict[Node, Tensor]:
        """This rank's part of a reduction, and of all that share its pass."""
        program = self.batch.kind.program
        if (number := program.pass_of.get(node)) is not None:
            results = self.batch.run(number, self.tensors, self.inputs_of(number))
            if node.op == "matrix":
                params = [self.wholes[k] for k in self.batch.positions]
                results = [matrices.apply(node.detail[0], results[0], params, self.batch.kind.flattens)]
            return dict(zip(program.passes[number].reductions, results, strict=True))
        terms = self[node.args[0]].expand(*node.args[0].extent.shape(self.inputs.shape), self.size)
        roles = Extent.MATRIX, Extent.ROW, Extent.COLUMN
        result = _fold(terms, node.op, [k for k, role in enumerate(roles) if role not in node.extent])
        return {node: result.view(self.size) if node.extent == Extent.TENSOR else result}

    def write(self, old: Node, new: Node) -> None:
        """Store small state. What is not finite stays as it was."""
        stored = (state[old.detail] for state in self.tensors.states)
        own = [x if x.dim() == 1 else x.view(-1) for x in stored]
        values = self[new].to(own[0].dtype)
        values = torch.where(values.abs() < math.inf, values, self[old].to(values.dtype)).movedim(-1, 0)
        torch.split_with_sizes_copy(
            values.reshape(-1).to(own[0].device), list(map(Tensor.numel, own)), out=own
        )


def _finish_over_shards(members: list[_BatchValues], results: list[dict[Node, Tensor]]) -> None:
    """Ranks batch differently, but sort the tensors alike."""
    for is_max in (False, True):
        parts = []
        for member, found in zip(members, results, strict=True):
            for k, node in enumerate(node for node in found if (node.op == "max") == is_max):
                by_tensor = found[node].movedim(-1, 0).clone(memory_format=torch.contiguous_format)
                found[node] = by_tensor.movedim(0, -1)
                for position, values in zip(member.batch.positions, by_tensor, strict=True):
                    param = member.wholes[position]
                    axes = _removed_axes(
                        param.dim(), node.args[0].extent, node.extent, member.batch.kind.flattens
                    )
                    parts.append(((position, k), param, axes, values))
        parts.sort(key=lambda part: part[0])
        collectives.reduce_over_shards((part[1:] for part in parts), "max" if is_max else "sum")


def _reduce_all(roots: Sequence[Node], members: list[_BatchValues], is_sharded: bool) -> None:
    """Give all batches of one program the reductions that `roots` need."""
    program = members[0].batch.kind.program
    for node in program.reductions_under(tuple(roots)):
        if node in members[0]:
            continue
        if node in program.pass_of:
            pass_ = program.passes[program.pass_of[node]]
            _reduce_all([*pass_.scalars, *pass_.vectors, *pass_.matrices], members, is_sharded)
        results = [member.reduce(node) for member in members]
        if is_sharded and node.op != "matrix":
            _finish_over_shards(members, results)
        for member, found in zip(members, results, strict=True):
            member.update(found)


def _optimizer_value(first: Group, name: str) -> Tensor:
    source = first.source
    value = source[name] if name in source else first.config.rule.optimizer_state[name].init(source)
    return torch.as_tensor(value, dtype=torch.float64)


@functools.cache
def _optimizer_graph(program: Program, names: tuple[str, ...], outputs: tuple[Node, ...]) -> Graph:
    leaves = [leaf("state", Extent.OPTIMIZER, name, False) for name in names]
    return Graph([*program.hyperparams, *program.totals, *leaves], outputs)


def _write_optimizer_state(
    program: Program, groups: Sequence[Group], totals: list[Tensor], in_place: bool
) -> None:
    """It follows the first group's hyperparameters.

    Only a CUDA graph needs it written in place. That would change a value that the program has logged.
    """
    changes = {old: new for old, new in program.small_state.items() if old.extent == Extent.OPTIMIZER}
    if not changes:
        return
    names = groups[0].config.rule.optimizer_state
    device = totals[0].device if totals else torch.device("cpu")
    stored = {name: _optimizer_value(groups[0], name).to(device) for name in names}
    values = [*hyperparam_columns(groups[0].hyperparams, [0], device)[:, 0], *totals, *stored.values()]
    results = _optimizer_graph(program, tuple(names), tuple(changes.values())).evaluate(
        values, operations(values[0])
    )
    kept = [
        torch.where(new.isfinite(), new, stored[old.detail])
        for old, new in zip(changes, results, strict=True)
    ]
    for old, new in zip(changes, kept, strict=True):
        stored[old.detail] = stored[old.detail].copy_(new) if in_place else new
    for group in groups:
        group.source.update(stored)


def _finish(members: list[_BatchValues], is_sharded: bool) -> Iterator[tuple[Batch, Inputs]]:
    program = members[0].batch.kind.program
    last = program.passes[-1]
    _reduce_all(
        [*last.scalars, *last.vectors, *last.matrices, *program.small_state.values()], members, is_sharded
    )
    changes = [(old, new) for old, new in program.small_state.items() if old.extent != Extent.OPTIMIZER]
    for member in members:
        inputs = member.inputs_of(-1)
        for _, new in changes:  # a new value may depend on any old one
            member[new]
        for old, new in changes:
            member.write(old, new)
        member.clear()
        yield member.batch, inputs


def run_reading_passes(
    work: Work,
    batches: list[Batch],
    inputs: list[Inputs],
    groups: Sequence[Group],
    partition: Partition | None,
    totals: list[Tensor],
    has_graph: bool,
) -> Iterator[tuple[Batch, Inputs]]:
    """Fill `totals`, store the new small state, and yield each batch with the inputs of its last pass.

    The caller runs that pass before it asks for the next, so only one stack of matrices exists at a time.
    """
    members = [_BatchValues(*pair, work, groups[0], totals) for pair in zip(batches, inputs, strict=True)]
    programs: dict[Program, list[_BatchValues]] = defaultdict(list)
    for member in sorted(members, key=lambda member: member.batch.positions[0]):
        programs[member.batch.kind.program].append(member)
    # A rank without gradients still takes part in the totals of a partition.
    config = groups[0].config
    first = next(iter(programs), None) or passes.cut(config.rule.trace(config.flags, True, False))

    for number, total in enumerate(first.totals):
        op = total.detail[0]
        terms = []
        for program, own in programs.items():
            (term,) = program.totals[number].args
            _reduce_all([term], own, work.is_sharded)
            terms += [member.for_each(member[term]).to(members[0].device) for member in own]
        value = _fold(torch.cat(terms) if terms else torch.zeros(0, device="cpu"), op, [0])[0]
        totals.append(collectives.reduce_over_partition(value, partition, op) if partition else value)

    ready: list[tuple[Batch, Inputs]] = []
    for program, own in programs.items():
        if not program.calls_on_matrix:
            ready += _finish(own, work.is_sharded)
    yield from sorted(ready, key=lambda pair: batches.index(pair[0]))  # tensors that overlap step in turn
    for member in (x for program, own in programs.items() if program.calls_on_matrix for x in own):
        yield from _finish([member], work.is_sharded)
    _write_optimizer_state(first, groups, totals, has_graph)


def share_accumulators(work: Work) -> None:
    """Raise each accumulator of an `AxisMaxima` to its maximum over the shards that cut across its axis."""
    name = work.groups[0].config.rule.accumulator
    parts = (
        (param, {*range(param.dim())} - {axis}, accumulator)
        for param, state in zip(work.params, work.tensors.states, strict=True)
        for axis, accumulator in enumerate(accumulators(state, name) if name else ())
    )
    collectives.reduce_over_shards(parts, "max")

"""Remember a step's batches, and notice when they must be made again.

Frameworks swap weights, gradients and state between steps, so every step takes a fingerprint of each tensor.
Only those whose fingerprint is new are checked again. A plan holds no tensor, so it keeps no memory alive.
"""

import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter, is_
from typing import Any, NamedTuple

from torch import Tensor

from leanstep._compat.tensor_memory import Digest
from leanstep._compat.torch_private import sparse_values
from leanstep.backends import Tensors
from leanstep.engine.batches import Batch, BatchKind
from leanstep.engine.group_list import Groups
from leanstep.engine.packed_gradient import PackedGradient, codes_of
from leanstep.state import sharding, watch
from leanstep.state.config import GroupConfig
from leanstep.state.tensors import has_memory
from leanstep.state.watchlists import Watchlist

Fingerprint = tuple[Any, ...] | None
"""All that a plan relies on in one parameter, or None if something is too odd to describe."""

_FACTS: list[Callable[[Tensor], Any]] = [
    type,
    attrgetter("dtype"),
    attrgetter("shape"),
    Tensor.is_neg,
    has_memory,
]


_IS_SPARSE = attrgetter("is_sparse")
_PLAIN = frozenset({Tensor, type(None)})


class Work(NamedTuple):
    """The parameters that have gradients in this step."""

    groups: Groups
    params: Sequence[Tensor]
    tensors: Tensors
    """Their weights, gradients and state on this rank."""
    outline: tuple[list[GroupConfig], list[int], list[bool] | None]
    """The config and the size of each group, and which parameters have gradients unless all have."""

    @property
    def is_sharded(self) -> bool:
        return self.params is not self.tensors.params

    def group_numbers(self) -> list[int]:
        """For each of `params`, the place of its group in `groups`."""
        _, sizes, present = self.outline
        numbers = [k for k, size in enumerate(sizes) for _ in range(size)]
        return numbers if present is None else list(itertools.compress(numbers, present))


def gather(groups: Groups, state: Mapping[Tensor, Any]) -> Work:
    """With many small tensors or groups this is much of a step, hence `map` in place of loops."""
    params = list(itertools.chain.from_iterable(groups.members))
    grads: list[Any] = [param.grad for param in params]
    kinds = set(map(type, grads))
    present = [grad is not None for grad in grads] if type(None) in kinds else None
    if present is not None:
        params = list(itertools.compress(params, present))
        grads = list(itertools.compress(grads, present))
    outline = groups.configs, list(map(len, groups.members)), present
    if len(state) == len(params) and all(map(is_, state, params)):  # hashing a tensor calls Python code
        states = list(state.values())
    else:
        states = list(map(state.get, params, itertools.repeat({})))
    if kinds <= _PLAIN:
        return Work(groups, params, Tensors(params, grads, states), outline)
    if kinds <= {*_PLAIN, PackedGradient} and not any(map(sharding.is_sharded, params)):
        return Work(groups, params, Tensors(params, list(map(codes_of, grads)), states), outline)
    grads = list(map(codes_of, map(sharding.local_grad, params, grads)))
    return Work(groups, params, Tensors(list(map(sharding.local, params)), grads, states), outline)


def fingerprints(ours: Container[str], tensors: Tensors) -> list[Fingerprint]:
    """One for each parameter. `ours` has the keys of the state that kernels may read."""
    params, grads, states = tensors
    try:
        if any(map(_IS_SPARSE, grads)):  # a slice of no entries has their dtype, shape and device
            grads = [sparse_values(grad)[:0] if grad.is_sparse else grad for grad in grads]
        facts = [map(fact, both) for both in (params, grads) for fact in _FACTS]
        places = map(Tensor.data_ptr, params), map(Tensor.get_device, grads)
        strides = [[None if x.is_contiguous() else x.stride() for x in both] for both in (params, grads)]
        stored = [
            [(key, id(x), x.data_ptr(), x.nbytes) if key in ours else key for key, x in state.items()]
            for state in states
        ]
        return list(zip(*facts, *places, *strides, stored, strict=True))
    except (RuntimeError, TypeError, AttributeError):
        if len(params) == 1:
            return [None]
        return [
            fingerprints(ours, Tensors([p], [g], [state]))[0] for p, g, state in zip(*tensors, strict=True)
        ]


class Record(NamedTuple):
    """What was found when a parameter was last checked."""

    facts: tuple[Fingerprint, GroupConfig, bool]
    """The last is whether its state belongs in another place than it."""
    kind: BatchKind
    addresses: list[int]
    versions: watch.Versions


@dataclass(slots=True)
class Plan:
    outline: Any
    keys: frozenset[str]
    fingerprints: list[Fingerprint] | None
    """None if the plan cannot be used again, and empty once it has followed its tensors."""
    batches: list[Batch]
    versions: watch.Versions
    digest: Digest | None = None
    """Of the latest step's tensors, which had these fingerprints and versions."""
    form: Any = None
    """All but the addresses, if the plan may follow its tensors to others."""
    watchlists: list[Watchlist | None] | None = None
    """For each state, once the plan has looked for moves."""

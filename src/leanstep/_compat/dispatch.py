"""What a tensor subclass without memory of its own needs from torch's dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
"""GradScaler's operation. It multiplies a list of tensors, and notes whether one was not finite."""

_FOREACH = "_foreach_"


class Call(NamedTuple):
    """One operation with its arguments. Those that have their defaults may be missing."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        """The same for all overloads, and for a foreach operation on lists."""
        return self.op.overloadpacket.__name__.removeprefix(_FOREACH)

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def replacing(self, function: Callable[[Any], Any]) -> Call:
        """The call with `function` applied to each argument, and to each item of a list."""
        return Call(self.op, *tree_map(function, (self.args, self.kwargs)))

    def decomposed(self) -> Any:
        """Run it as simpler operations, or return NotImplemented. Inference mode leaves that to us."""
        return self.op.decompose(*self.args, **self.kwargs)

    @property
    def is_foreach(self) -> bool:
        return self.op.overloadpacket.__name__.startswith(_FOREACH)

    def one_by_one(self) -> Iterator[Call]:
        """A foreach operation as calls on lists of one tensor."""
        for k in range(len(self.args[0])):
            yield self._replace(args=tuple(x[k : k + 1] if isinstance(x, list) else x for x in self.args))

    @property
    def is_view(self) -> bool:
        return self.op.is_view

    def written(self) -> list[Any]:
        """The arguments that it writes to."""
        names = [x.name for x in self.op._schema.arguments]
        given = {**dict(zip(names, self.args, strict=False)), **self.kwargs}
        written = [x.name for x in self.op._schema.arguments if x.alias_info and x.alias_info.is_write]
        return tree_leaves([given.get(name) for name in written])

    @property
    def is_opaque(self) -> bool:
        """Whether it may change a shape, or write later or in a way that `written` does not tell."""
        is_undeclared = self.name.endswith("_") and not self.op._schema.is_mutable
        return is_undeclared or self.op.namespace == "c10d" or torch.Tag.inplace_view in self.op.tags


class Virtual(Tensor):
    """A tensor with a shape, a dtype and a device. Its class handles every operation on it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def shaped_like(cls, like: Tensor, device: torch.device) -> Any:
        with torch.inference_mode(False):  # it may become a view, which shares a version with its base
            tensor = Tensor._make_wrapper_subclass(
                cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
            )
        torch._C._set_throw_on_mutable_data_ptr(tensor)  # other libraries' kernels would write to address 0
        return tensor

    @classmethod
    def handle(cls, call: Call) -> Any:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.handle(Call(op, tuple(args), kwargs or {}))


def is_view(tensor: Tensor) -> bool:
    """Whether a program made it as a view of another. A gradient that autograd has stored is none."""
    return tensor._base is not None

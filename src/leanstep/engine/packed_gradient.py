"""The tensor that `p.grad` is under `grad_bits=8`.

Adding, scaling, zeroing and taking the norm work on the codes. Any other operation gets decoded values, and
what it writes to them is encoded again.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from leanstep._compat.dispatch import UNSCALE, Call, Virtual
from leanstep.engine.gradient_buffer import GradientBuffer
from leanstep.state.tensors import is_plain

_SAME_TENSOR = "detach", "alias", "view"


class PackedGradient(Virtual):
    """An 8-bit gradient, or a view of one."""

    buffer: GradientBuffer
    pick: Callable[[Tensor], Tensor] | None
    """From the whole decoded gradient to this view of it."""

    @classmethod
    def over(
        cls,
        buffer: GradientBuffer,
        like: Tensor | None = None,
        pick: Callable[[Tensor], Tensor] | None = None,
    ) -> PackedGradient:
        like = torch.empty(buffer.codes.shape, dtype=buffer.dtype, device="meta") if like is None else like
        tensor = cls.shaped_like(like, buffer.codes.device)
        tensor.buffer = buffer
        tensor.pick = pick
        return tensor

    def decode(self, whole: Tensor | None = None) -> Tensor:
        """A plain copy, or else this view of the `whole` decoded gradient."""
        whole = self.buffer.decode() if whole is None else whole
        return self.pick(whole) if self.pick else whole

    @classmethod
    def handle(cls, call: Call) -> Any:
        if call.name == UNSCALE and all(_is_whole(x) or not isinstance(x, cls) for x in call.args[0]):
            return call.replacing(lambda x: x.buffer.to_scale() if isinstance(x, cls) else x).run()
        if call.is_foreach and len(call.args[0]) > 1:
            results = [part.run() for part in call.one_by_one()]
            return None if results[0] is None else [x for result in results for x in result]
        first, *rest = (x[0] if call.is_foreach and isinstance(x, list) else x for x in call.args)
        if _is_whole(first) and (result := _on_codes(call.name, first, rest, call.kwargs)) is not None:
            return (None if result is first else [result]) if call.is_foreach else result
        if (result := call.decomposed()) is not NotImplemented:
            return result
        if call.is_opaque:
            raise RuntimeError(
                f"{call.op} cannot work on an 8-bit gradient. Use it on p.grad.clone() and write the result "
                "back with p.grad.copy_(), or remove grad_bits."
            )
        return _view(call) if call.is_view else _on_values(call)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """`model.to()` assigns to this, as do loops that write `p.grad.data = ...`."""
        if not _is_whole(value):
            values = value.decode() if isinstance(value, PackedGradient) else value.detach()
            value = self.over(GradientBuffer(values, "torch", self.buffer.step_count))
            value.buffer.backend = self.buffer.backend
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        vars(self).update(vars(value))

    # torch does these without the dispatcher.

    def numpy(self, *, force: bool = False) -> Any:
        array = self.decode().numpy(force=force)
        array.flags.writeable = False
        return array

    def share_memory_(self) -> PackedGradient:
        self.buffer.memory.share_memory_()
        return self

    def tolist(self) -> Any:
        return self.decode().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decode().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.decode()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedGradient({self.decode()!r})"


def _is_whole(value: Any) -> bool:
    return isinstance(value, PackedGradient) and value.pick is None


def _is_scalar(value: Any) -> bool:
    if is_plain(value):
        return value.numel() == 1 and value.dim() <= 1 and not value.is_complex()
    return isinstance(value, numbers.Real)


def _on_codes(name: str, grad: PackedGradient, args: list[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """Do one of the operations that training loops repeat, or return None."""
    buffer = grad.buffer
    if name in ("linalg_vector_norm", "norm") and args in ([], [2]) and kwargs.keys() <= {"dtype"}:
        norm = torch.linalg.vector_norm(buffer.headers[:, 1])
        return norm.to(kwargs.get("dtype") or grad.dtype)
    if kwargs:
        return None
    if name == "zero_":
        buffer.clear()
    elif name in ("mul_", "div_") and _is_scalar(args[0]):
        getattr(buffer.to_scale(), name)(args[0])
    elif name == "clamp_min_" and isinstance(args[0], int | float):
        buffer.assign(buffer.decode().clamp_(min=args[0]))
        buffer.floor = args[0]
    elif name == "clamp_max_" and isinstance(args[0], int | float):  # the second half of clip_grad_value_
        buffer.assign(buffer.decode().clamp_(buffer.floor, args[0]))
    elif name == "add_" and len(args) == 1 and is_plain(args[0]) and _facts(args[0]) == _facts(grad):
        buffer.add(args[0])
    else:
        return None
    return grad


def _facts(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _view(call: Call) -> Any:
    """Views remember how they were made, so they see later changes, and a write to one reaches the codes."""
    base: PackedGradient = call.args[0]

    def view_of(values: Tensor) -> Any:
        return call._replace(args=(values, *call.args[1:])).run()

    outline = view_of(
        base.decode(torch.empty(base.buffer.codes.shape, dtype=base.buffer.dtype, device="meta"))
    )
    if isinstance(outline, Tensor):
        if call.name in _SAME_TENSOR and (outline.shape, outline.dtype) == (base.shape, base.dtype):
            return base.over(base.buffer, outline, base.pick)
        return base.over(base.buffer, outline, lambda whole: view_of(base.decode(whole)))

    def part(k: int) -> Callable[[Tensor], Tensor]:
        return lambda whole: view_of(base.decode(whole))[k]

    return [base.over(base.buffer, like, part(k)) for k, like in enumerate(outline)]


def _on_values(call: Call) -> Any:
    wholes: dict[GradientBuffer, Tensor] = {}
    decoded: list[tuple[Tensor, PackedGradient]] = []

    def decode(value: Any) -> Any:
        if not isinstance(value, PackedGradient):
            return value
        if value.buffer not in wholes:
            wholes[value.buffer] = value.buffer.decode()
        decoded.append((value.decode(wholes[value.buffer]), value))
        return decoded[-1][0]

    result = call.replacing(decode).run()
    if any(values.shape != packed.shape for values, packed in decoded):
        raise RuntimeError(f"{call.op} would resize an 8-bit gradient. Assign the result to p.grad instead.")
    written = {x.buffer for x in call.written() if isinstance(x, PackedGradient)}
    for buffer in written:
        buffer.assign(wholes[buffer])
    return next((packed for values, packed in decoded if written and values is result), result)


def codes_of(grad: Tensor) -> Tensor:
    """What a step reads of a gradient."""
    if not (isinstance(grad, PackedGradient) and grad.pick is None):
        return grad
    if grad.buffer.has_missed_a_write():
        raise RuntimeError(
            "A tensor that was p.grad has been written to since grad_bits replaced it, so the step would "
            "miss that change. Write to p.grad itself, or remove grad_bits."
        )
    return grad.buffer.codes

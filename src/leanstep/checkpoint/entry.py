"""One parameter's state: find out how it is stored, check it, and convert it."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep import placement
from leanstep.codes import BLOCK, Code, Layout
from leanstep.codes.floats import FLOAT32, FLOAT64
from leanstep.codes.layout import CODES_BY_DTYPE, scale_key, spans
from leanstep.codes.relative import RELATIVE
from leanstep.rules import Slot


class StateError(ValueError):
    """State that cannot be used. The message continues "The state of parameter 3 …"."""


class Entry(NamedTuple):
    """State whose structure has been checked against its parameter."""

    layout: Layout
    tensors: dict[str, Tensor]
    step: Tensor
    extras: dict[str, Any]
    """What wrappers such as Lookahead keep beside our state. It is carried along."""

    def read(self, param: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
        """Each span of the parameter, with the decoded blocks of each slot on its device."""
        for span in spans(placement.as_real(param)):
            yield span, self.layout.read(self.tensors, span, param.device)


def is_plain(value: Any) -> bool:
    """Whether this is an ordinary dense tensor."""
    return (
        type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_nested
    )


def has_memory(tensor: Tensor) -> bool:
    """Whether the storage holds every element. Sharding tools shrink storage under a live tensor."""
    if tensor.numel() == 0:
        return True
    last = tensor.storage_offset() + sum(
        (n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return not tensor.is_meta and (last + 1) * tensor.element_size() <= tensor.untyped_storage().nbytes()


def take_tensor(state: Mapping[str, Any], key: str, shape: Sequence[int], why: str = "") -> Tensor:
    """The contiguous tensor under `key`, which must have this shape."""
    if key not in state:
        raise StateError(f"lacks {key!r}; it holds {', '.join(map(repr, state))}")
    value = state[key]
    if not is_plain(value) or not has_memory(value):
        raise StateError(f"has a {type(value).__name__} for {key!r}, not a plain tensor with data")
    if value.shape != tuple(shape):
        raise StateError(f"has shape {tuple(value.shape)} for {key!r}, where {tuple(shape)} is needed{why}")
    return value.detach().resolve_conj().resolve_neg().contiguous()


def take_step(state: Mapping[str, Any]) -> Tensor:
    """The step count, as a 0-dim tensor."""
    step = state.get("step")
    if isinstance(step, int | float) and abs(step) < 2**53:
        return torch.tensor(step, dtype=torch.float64, device="cpu")
    if isinstance(step, Tensor) and is_plain(step) and step.numel() == 1 and not step.is_complex():
        return take_tensor(state, "step", step.shape).reshape(())
    raise StateError(f"needs one number for 'step', not {step!r:.60}")


def _take_slot(state: Mapping[str, Any], name: str, param: Tensor) -> tuple[Code, dict[str, Tensor]]:
    real = placement.as_real(param)
    complex_state = isinstance(state.get(name), Tensor) and state[name].is_complex() and param.is_complex()
    values = placement.as_real(take_tensor(state, name, param.shape if complex_state else real.shape))
    code = FLOAT32 if values.dtype == torch.float16 else CODES_BY_DTYPE.get(values.dtype)
    if code is None:
        raise StateError(f"has the unknown dtype {values.dtype} for {name!r}")
    key = scale_key(name)
    if code.scale_dtype is None:
        if key in state:
            raise StateError(f"has block scales beside a {values.dtype} {name!r}, so its codes were cast")
        return code, {name: values}
    scales = take_tensor(state, key, (-(-real.numel() // BLOCK),), f" (one scale for each {BLOCK} elements)")
    if scales.dtype != code.scale_dtype:
        raise StateError(f"has {scales.dtype} for {key!r}, where {code.scale_dtype} is needed")
    return code, {name: values, key: scales}


def identify(state: Mapping[str, Any], param: Tensor, slots: Sequence[Slot], lenient: bool = False) -> Entry:
    """Check the structure of `state`. With `lenient`, an optional slot may be missing."""
    codes: list[Code | None] = []
    tensors: dict[str, Tensor] = {}
    for slot in slots:
        if slot.kind == "unused" or (lenient and slot.optional and slot.name not in state):
            codes.append(None)
            continue
        code, found = _take_slot(state, slot.name, param)
        codes.append(code)
        tensors.update(found)
    names = tuple(slot.name for slot in slots)
    ours = {"step", *names, *map(scale_key, names)}
    extras = {key: value for key, value in state.items() if key not in ours}
    return Entry(Layout(names, tuple(codes)), tensors, take_step(state), extras)


def check_values(entry: Entry, param: Tensor, slots: Sequence[Slot]) -> None:
    """Refuse numbers that no step could have made. This reads all of the state."""
    step = float(entry.step)
    if not (0 <= step < 2**53 and step.is_integer()):
        raise StateError(f"has the step count {step}, which is not a whole number from 0 up")
    for _, values in entry.read(param):
        for slot, blocks in zip(slots, values, strict=True):
            low, high = (float(extreme) for extreme in blocks.aminmax())
            if not -float("inf") < low <= high < float("inf"):
                raise StateError(
                    f"has NaN or infinity in {slot.name!r}: it is damaged, or its run had diverged"
                )
            if low < 0 and not slot.signed:
                raise StateError(f"has negative values in {slot.name!r}")


def fits(state: Mapping[str, Any], layout: Layout, param: Tensor) -> bool:
    """Whether a kernel may take `state` as it stands."""
    wanted = placement.describe(layout, param)
    for key, description in wanted.items():
        value = state.get(key)
        if not (
            isinstance(value, Tensor) and is_plain(value) and value.is_contiguous() and has_memory(value)
        ):
            return False
        if (value.shape, value.dtype, value.device) != description:
            return False
    return not any(
        key in state and key not in wanted for name in layout.names for key in (name, scale_key(name))
    )


def convert(entry: Entry, layout: Layout, param: Tensor) -> dict[str, Any]:
    """A copy of `entry` in `layout`, placed for `param`. Only a span at a time is ever decoded."""
    state = placement.allocate(layout, param)
    state["step"].copy_(entry.step)
    if entry.layout == layout and all(
        value.dtype == state[key].dtype for key, value in entry.tensors.items()
    ):
        for key, value in entry.tensors.items():
            state[key].copy_(value)
    else:
        for span, values in entry.read(param):
            if layout.codes[0] is RELATIVE:
                # float16 state can hold v = 0 beside m ≠ 0, and that ratio would erase the block's
                # momentum. Our own steps flush v only beside a far smaller m.
                m, v = values[:2]
                values[1] = torch.where((v == 0) & (m.abs() > 2**-32), m * m, v)
            layout.write(state, span, values)
    return {**state, **entry.extras}


def copy_extras(entry: Entry, param: Tensor) -> Entry:
    """`entry` with extras of its own, on the parameter's device."""
    extras = {
        key: value.to(param.device, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
        for key, value in entry.extras.items()
    }
    return entry._replace(extras=extras)


def decode(entry: Entry, param: Tensor, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    """Each stored slot as floats of the parameter's shape: in `dtype`, or else float32 or wider."""
    real = placement.as_real(param)
    dtype = dtype or (torch.float64 if FLOAT64 in entry.layout.codes else torch.float32)
    slots = {
        index: torch.empty(real.shape, dtype=dtype, device=param.device)
        for index, code in enumerate(entry.layout.codes)
        if code
    }
    for span, values in entry.read(param):
        for index, whole in slots.items():
            whole.view(-1)[span] = values[index].view(-1)[: span.stop - span.start]
    return {
        entry.layout.names[index]: torch.view_as_complex(whole) if param.is_complex() else whole
        for index, whole in slots.items()
    }

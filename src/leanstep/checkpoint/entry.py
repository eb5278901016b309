"""One parameter's state: find out how it is stored, check it, and convert it."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep.codes import BLOCK, Code, Layout, choice
from leanstep.codes.floats import FLOAT64
from leanstep.codes.layout import code_shape, count_scales, scale_key, spans
from leanstep.codes.nibble import NibbleRelative
from leanstep.codes.relative import Relative
from leanstep.rules import Slot
from leanstep.schema import WIDTH_KEY, Array, Schema, as_stepped

_MOMENTS = {"exp_avg", "exp_avg_sq", "exp_avg_slow", "momentum_buffer", "velocity", "sum", "accumulator_0"}
_MOMENTS |= {"square_avg", "variance"}
"""Where an optimizer has no such key, it shows that the state is another algorithm's."""


class StateError(ValueError):
    """State that cannot be used. The message continues "The state of parameter 3 …"."""


class Entry(NamedTuple):
    """State whose structure has been checked against its parameter."""

    layout: Layout
    tensors: dict[str, Tensor]
    step: Tensor
    arrays: dict[str, Tensor]
    extras: dict[str, Any]
    """What wrappers such as Lookahead keep beside our state. It is carried along."""

    def read(self, param: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
        """Each span of the parameter, with the decoded blocks of each slot on its device."""
        for span in spans(as_stepped(param)) if self.tensors else ():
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


def take_tensor(state: Mapping[str, Any], key: str, shape: Sequence[int] | None, why: str = "") -> Tensor:
    """The contiguous tensor under `key`, which must have this shape if one is given."""
    if key not in state:
        raise StateError(f"lacks {key!r}; it holds {', '.join(map(repr, state))}")
    value = state[key]
    if not is_plain(value) or not has_memory(value):
        raise StateError(f"has a {type(value).__name__} for {key!r}, not a plain tensor with data")
    if shape is not None and value.shape != tuple(shape):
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


def _take_slot(state: Mapping[str, Any], slot: Slot, param: Tensor) -> tuple[Code, dict[str, Tensor]]:
    name, key, real = slot.name, scale_key(slot.name), as_stepped(param)
    found = take_tensor(state, name, None)
    values = as_stepped(found) if param.is_complex() else found
    dtype = torch.float32 if values.dtype == torch.float16 else values.dtype
    codes = [code for code in choice.candidates(slot.kind, slot.signed) if code.dtype == dtype]
    if not codes:
        raise StateError(f"has the unknown dtype {values.dtype} for {name!r}")
    scale_dtype = getattr(state.get(key), "dtype", None)
    code = max(codes, key=lambda x: (code_shape(x, real.shape) == values.shape, x.scale_dtype == scale_dtype))
    take_tensor({name: values}, name, code_shape(code, real.shape))
    if code.scale_dtype is None:
        if key in state:
            raise StateError(f"has block scales beside a {values.dtype} {name!r}, so its codes were cast")
        return code, {name: values}
    why = f" ({code.name} has {code.scale_dtype} scales, and blocks have {BLOCK} elements)"
    scales = take_tensor(state, key, (count_scales(code, real.numel()),), why)
    if scales.dtype != code.scale_dtype:
        raise StateError(f"has {scales.dtype} for {key!r}, where {code.scale_dtype} is needed")
    return code, {name: values, key: scales}


def take_arrays(state: Mapping[str, Any], arrays: Sequence[Array]) -> dict[str, Tensor]:
    """Those of `arrays` that are required or present."""
    found = {a.name: take_tensor(state, a.name, a.shape) for a in arrays if a.name in state or not a.optional}
    for name, value in found.items():
        if not value.is_floating_point() or value.itemsize == 1:
            raise StateError(f"has {value.dtype} for {name!r}, where 16-bit or wider floats are needed")
    return found


def identify(state: Mapping[str, Any], param: Tensor, schema: Schema, lenient: bool = False) -> Entry:
    """Check the structure of `state`. With `lenient`, an optional slot may be missing."""
    codes: list[Code | None] = []
    tensors: dict[str, Tensor] = {}
    for slot in schema.slots:
        # The original SM3 has the number 0.0 for a buffer that it has not needed yet.
        absent = slot.name not in state or (isinstance(state[slot.name], float) and state[slot.name] == 0)
        if slot.kind == "unused" or (lenient and slot.optional and absent):
            codes.append(None)
            continue
        code, found = _take_slot(state, slot, param)
        codes.append(code)
        tensors.update(found)
    if surplus := schema.surplus(state):
        raise StateError(f"has {surplus!r}, which is one accumulator too many")
    names, arrays = schema.layout.names, take_arrays(state, schema.arrays)
    ours = {"step", *names, *map(scale_key, names), *arrays}
    extras = {key: value for key, value in state.items() if key not in ours}
    if foreign := sorted(_MOMENTS & extras.keys()):
        raise StateError(f"has {foreign[0]!r}, which this optimizer, with these options, does not keep")
    return Entry(Layout(names, tuple(codes)), tensors, take_step(state), arrays, extras)


def check_values(entry: Entry, param: Tensor, slots: Sequence[Slot]) -> None:
    """Refuse numbers that no step could have made. This reads all of the state."""
    step = float(entry.step)
    if not (0 <= step < 2**53 and step.is_integer()):
        raise StateError(f"has the step count {step}, which is not a whole number from 0 up")
    for name, value in entry.arrays.items():
        _check_range(name, value, signed=False)
    for _, values in entry.read(param):
        for slot, blocks in zip(slots, values, strict=True):
            _check_range(slot.name, blocks, slot.signed)


def _check_range(name: str, values: Tensor, signed: bool) -> None:
    low, high = map(float, values.aminmax()) if values.numel() else (0.0, 0.0)
    if not -float("inf") < low <= high < float("inf"):
        raise StateError(f"has NaN or infinity in {name!r}: it is damaged, or its run had diverged")
    if low < 0 and not signed:
        raise StateError(f"has negative values in {name!r}")


def fits(state: Mapping[str, Any], schema: Schema, param: Tensor) -> bool:
    """Whether `state` has just the tensors that a kernel expects, wherever they are."""
    wanted = schema.tensors(param)
    for key, description in wanted.items():
        value = state.get(key)
        if not (
            isinstance(value, Tensor) and is_plain(value) and value.is_contiguous() and has_memory(value)
        ):
            return False
        if (value.shape, value.dtype) != description:
            return False
    keys = (key for name in schema.layout.names for key in (name, scale_key(name)))
    return not schema.surplus(state) and not any(key in state and key not in wanted for key in keys)


def _consistent(entry: Entry, layout: Layout, param: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
    for span, values in entry.read(param):
        if isinstance(layout.codes[0], Relative | NibbleRelative):
            # float16 state and code books can hold v = 0 beside m ≠ 0, and that ratio would erase the
            # block's momentum. Our own steps flush v only beside a far smaller m.
            m, v = values[:2]
            values[1] = torch.where((v == 0) & (m.abs() > 2**-32), m * m, v)
        yield span, values


def convert(entry: Entry, layout: Layout, param: Tensor, state: dict[str, Tensor]) -> dict[str, Any]:
    """Fill the new `state`, which is in `layout`, from `entry`. Only a span at a time is ever decoded."""
    same = entry.layout == layout and all(x.dtype == state[key].dtype for key, x in entry.tensors.items())
    for key, value in {"step": entry.step, **entry.arrays, **(entry.tensors if same else {})}.items():
        state[key].copy_(value)
    if not same:
        chunks, rehearsal = (_consistent(entry, layout, param) for _ in range(2))
        layout.write(state, chunks, rehearsal, state["step"], loading=True)
    if WIDTH_KEY in entry.extras:  # it is read on the host
        return {**state, **entry.extras, WIDTH_KEY: entry.extras[WIDTH_KEY].cpu()}
    return {**state, **entry.extras}


def copy_extras(entry: Entry, param: Tensor) -> Entry:
    """`entry` with extras of its own, on the parameter's device."""
    extras = {
        key: value.to(param.device, copy=True)
        if isinstance(value, Tensor) and key != WIDTH_KEY
        else copy.deepcopy(value)
        for key, value in entry.extras.items()
    }
    return entry._replace(extras=extras)


def decode(
    entry: Entry, param: Tensor, device: torch.device, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """Copies on `device` of the arrays, and of each slot as floats of the parameter's shape."""
    real = as_stepped(param)
    dtype = dtype or (torch.float64 if FLOAT64 in entry.layout.codes else torch.float32)
    slots = {
        index: torch.empty(real.shape, dtype=dtype, device=device)
        for index, code in enumerate(entry.layout.codes)
        if code
    }
    for span, values in entry.read(param):
        for index, whole in slots.items():
            whole.view(-1)[span] = values[index].view(-1)[: span.stop - span.start]
    decoded = {name: array.to(device, copy=True) for name, array in entry.arrays.items()}
    for index, whole in slots.items():
        decoded[entry.layout.names[index]] = torch.view_as_complex(whole) if param.is_complex() else whole
    return decoded

"""One parameter's state: find out how it is stored, check it, and convert it."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep.codecs import BLOCK, Codec, choice
from leanstep.codecs.floats import FLOAT64
from leanstep.rules import Slot
from leanstep.state import extras, tensors
from leanstep.state.layout import Layout, code_shape, count_scales, scale_key, spans
from leanstep.state.schema import SHAPE_ATTRIBUTE, WIDTH_KEY, AuxTensor, Schema, local_real_view


class StateError(ValueError):
    """State that cannot be used. The message continues "The state of parameter 3 …"."""


class StoredState(NamedTuple):
    """State whose structure has been checked against its parameter."""

    layout: Layout
    tensors: dict[str, Tensor]
    step: Tensor
    arrays: dict[str, Tensor]
    extras: dict[str, Any]
    """What wrappers keep beside our state."""
    other_forms: tuple[tuple[int, Slot], ...] = ()
    """The slots that were found in their other form, with their places."""

    def read(self, param: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
        """Each span of the parameter, with the decoded blocks of each slot on its device."""
        for span in spans(local_real_view(param)) if self.tensors else ():
            values = self.layout.read(self.tensors, span, param.device)
            for index, slot in self.other_forms:
                assert slot.other_form
                values[index] = slot.other_form.convert(*values[:-1])
            yield span, values


def check_tensor(state: Mapping[str, Any], key: str) -> Tensor:
    """The tensor under `key`, as it is."""
    if key not in state:
        raise StateError(f"lacks {key!r}; it holds {', '.join(map(repr, state))}")
    value = state[key]
    if not tensors.is_plain(value) or not (tensors.has_memory(value) or tensors.is_zero_tensor(value)):
        raise StateError(f"has a {type(value).__name__} for {key!r}, not a plain tensor with data")
    return value


def take_tensor(state: Mapping[str, Any], key: str, shape: Sequence[int], why: str = "") -> Tensor:
    """The tensor under `key`, as ordinary memory. The shape comes first: an expanded view may be huge."""
    value = check_tensor(state, key)
    if value.shape != tuple(shape):
        raise StateError(f"has shape {tuple(value.shape)} for {key!r}, where {tuple(shape)} is needed{why}")
    return tensors.ordinary(value.detach())


def take_floats(state: Mapping[str, Any], key: str, param: Tensor) -> Tensor:
    """A slot that is not quantized, with complex numbers as pairs of reals."""
    shape = local_real_view(param).shape
    if param.is_complex() and check_tensor(state, key).is_complex():
        return local_real_view(take_tensor(state, key, shape[:-1]))
    return take_tensor(state, key, shape)


def take_step(state: Mapping[str, Any]) -> Tensor:
    """The step count, as a 0-dim tensor."""
    step = state.get("step")
    if isinstance(step, int | float) and abs(step) < 2**53:
        return torch.tensor(step, dtype=torch.float64, device="cpu")
    if isinstance(step, Tensor) and tensors.is_plain(step) and step.numel() == 1 and not step.is_complex():
        return take_tensor(state, "step", step.shape).reshape(())
    raise StateError(f"needs one number for 'step', not {step!r:.60}")


def source_of(slot: Slot, state: Mapping[str, Any]) -> str:
    """The key under which `state` has this slot."""
    other = slot.other_form
    return (
        other.name if other and other.name in state and (other.wins or slot.name not in state) else slot.name
    )


def _take_slot(state: Mapping[str, Any], slot: Slot, param: Tensor) -> tuple[Codec, dict[str, Tensor]]:
    name = source_of(slot, state)
    key = scale_key(name)
    real = local_real_view(param)
    found = check_tensor(state, name)
    dtype = found.dtype.to_real() if param.is_complex() else found.dtype
    dtype = torch.float32 if dtype == torch.float16 else dtype
    codes = [code for code in choice.candidates(slot.kind, slot.signed) if code.dtype == dtype]
    if not codes:
        raise StateError(f"has the unknown dtype {found.dtype} for {name!r}")
    scale_dtype = getattr(state.get(key), "dtype", None)
    code = max(codes, key=lambda x: (code_shape(x, real.shape) == found.shape, x.scale_dtype == scale_dtype))
    if code.scale_dtype is None:
        values = take_floats(state, name, param)
        if key in state:
            raise StateError(f"has block scales beside a {values.dtype} {name!r}, so its codes were cast")
        return code, {slot.name: values}
    values = take_tensor(state, name, code_shape(code, real.shape))
    why = f" ({code.name} has {code.scale_dtype} scales, and blocks have {BLOCK} elements)"
    scales = take_tensor(state, key, (count_scales(code, real.numel()),), why)
    if scales.dtype != code.scale_dtype:
        raise StateError(f"has {scales.dtype} for {key!r}, where {code.scale_dtype} is needed")
    if not _made_for(state[key], real):
        shape = getattr(state[key], SHAPE_ATTRIBUTE)
        raise StateError(f"has {key!r} for the shape {shape!r:.60}, where {tuple(real.shape)} is needed")
    return code, {slot.name: values, scale_key(slot.name): scales}


def _made_for(scales: Tensor, weights: Tensor) -> bool:
    shape = getattr(scales, SHAPE_ATTRIBUTE, weights.shape)
    return isinstance(shape, tuple) and shape == weights.shape


def take_arrays(state: Mapping[str, Any], arrays: Sequence[AuxTensor]) -> dict[str, Tensor]:
    """Those of `arrays` that are required or present."""
    found = {a.name: take_tensor(state, a.name, a.shape) for a in arrays if a.name in state or not a.optional}
    dtypes = {array.name: array.dtype for array in arrays}
    for name, value in found.items():
        if value.dtype != dtypes[name] and (not value.is_floating_point() or value.itemsize == 1):
            raise StateError(f"has {value.dtype} for {name!r}, where 16-bit or wider floats are needed")
    return found


def own_keys(schema: Schema) -> set[str]:
    """The keys of the slots, their scales and the arrays. A slot counts whether it is in use or not."""
    return {*_slot_keys(schema.layout.names), *(array.name for array in schema.arrays)}


@functools.cache
def _slot_keys(names: tuple[str, ...]) -> list[str]:
    return [key for name in names if name for key in (name, scale_key(name))]


def _is_absent(value: Any) -> bool:
    """torch has None for a buffer that it has not needed yet, and the original SM3 has 0.0."""
    return value is None or (isinstance(value, float) and value == 0)


def is_blank(state: Mapping[str, Any], schema: Schema) -> bool:
    """Whether `state` holds only what a wrapper has put there before the first step."""
    step = state.get("step", 0)
    return own_keys(schema).isdisjoint(state) and isinstance(step, int | float) and step == 0


def blank(state: Mapping[str, Any], schema: Schema) -> StoredState:
    layout = schema.layout._replace(codes=(None,) * len(schema.slots))
    others = {key: value for key, value in state.items() if key != "step"}
    return StoredState(layout, {}, torch.zeros((), dtype=torch.int64, device="cpu"), {}, others)


def parse_state(
    state: Mapping[str, Any], param: Tensor, schema: Schema, lenient: bool = False
) -> StoredState:
    """Check the structure of `state`. With `lenient`, an optional slot may be missing."""
    codes: list[Codec | None] = []
    found: dict[str, Tensor] = {}
    ours = {"step", *own_keys(schema)}
    other_forms = []
    for index, slot in enumerate(schema.slots):
        if slot.kind == "unused" or (lenient and slot.optional and _is_absent(state.get(slot.name))):
            codes.append(None)
            continue
        code, stored = _take_slot(state, slot, param)
        codes.append(code)
        found.update(stored)
        if (source := source_of(slot, state)) != slot.name:
            other_forms.append((index, slot))
            ours |= {source, scale_key(source)}
    if surplus := schema.surplus(state):
        raise StateError(f"has {surplus!r}, which is one accumulator too many")
    for slot in (slot for slot in schema.slots if slot.starts_count and lenient):
        if slot.name not in found and not slot.idle:
            state = {**state, "step": 0}
        elif "step" not in state:
            state = {**state, "step": int(slot.name in found)}
    arrays = take_arrays(state, schema.arrays)
    others = {key: value for key, value in state.items() if key not in ours}
    layout = Layout(schema.layout.names, tuple(codes))
    return StoredState(layout, found, take_step(state), arrays, others, tuple(other_forms))


def fits(state: Mapping[str, Any], schema: Schema, param: Tensor) -> bool:
    """Whether `state` has just the tensors that a kernel expects, wherever they are."""
    wanted = schema.tensors(param)
    weights = local_real_view(param)
    for key, description in wanted.items():
        value: Any = state.get(key)
        if not (tensors.is_plain(value) and tensors.is_ordinary(value) and tensors.has_memory(value)):
            return False
        if (value.shape, value.dtype) != description or value.is_inference() or not _made_for(value, weights):
            return False
    if any(slot.other_form and source_of(slot, state) != slot.name for slot in schema.slots):
        return False
    return not schema.surplus(state) and (own_keys(schema) - wanted.keys()).isdisjoint(state)


def _consistent(found: StoredState, layout: Layout, param: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
    for span, values in found.read(param):
        if choice.is_relative(layout.codes[0]):
            # float16 state and code books can hold v = 0 beside m ≠ 0, and that ratio would erase the
            # block's momentum. Our own steps flush v only beside a far smaller m.
            m, v = values[:2]
            values[1] = torch.where((v == 0) & (m.abs() > 2**-32), m * m, v)
        yield span, values


def is_stored_as(found: StoredState, layout: Layout) -> bool:
    """Whether its tensors can be copied as they are."""
    if found.layout != layout or found.other_forms:
        return False
    return all(found.tensors[name].dtype == code.dtype for name, code in zip(*layout, strict=True) if code)


def convert(found: StoredState, layout: Layout, param: Tensor, state: dict[str, Tensor]) -> dict[str, Any]:
    """Fill the new `state`, which is in `layout`, from `found`. Only a span at a time is ever decoded."""
    same = is_stored_as(found, layout)
    for key, value in {"step": found.step, **found.arrays, **(found.tensors if same else {})}.items():
        state[key].copy_(value)
    if not same:
        chunks, rehearsal = (_consistent(found, layout, param) for _ in range(2))
        layout.write(state, chunks, rehearsal, state["step"], loading=True)
    if WIDTH_KEY in found.extras:  # it is read on the host
        return {**state, **found.extras, WIDTH_KEY: found.extras[WIDTH_KEY].cpu()}
    return {**state, **found.extras}


def copy_extras(found: StoredState, param: Tensor) -> StoredState:
    """`found` with extras of its own, on the parameter's device."""
    copies = {
        key: extras.copied(x, None if key == WIDTH_KEY else param.device) for key, x in found.extras.items()
    }
    return found._replace(extras=copies)


def decode(
    found: StoredState, param: Tensor, device: torch.device, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """Copies on `device` of the arrays, and of each slot as floats of the parameter's shape."""
    real = local_real_view(param)
    dtype = dtype or (torch.float64 if FLOAT64 in found.layout.codes else torch.float32)
    slots = {
        index: torch.empty(real.shape, dtype=dtype, device=device)
        for index, code in enumerate(found.layout.codes)
        if code
    }
    for span, values in found.read(param):
        for index, whole in slots.items():
            whole.view(-1)[span] = values[index].view(-1)[: span.stop - span.start]
    decoded = {name: array.to(device, copy=True) for name, array in found.arrays.items()}
    for index, whole in slots.items():
        decoded[found.layout.names[index]] = torch.view_as_complex(whole) if param.is_complex() else whole
    return decoded

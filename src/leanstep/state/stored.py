"""One parameter's state: find out how it is stored, check it, and convert it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep.codecs import BLOCK, Codec, registry, residual
from leanstep.codecs.floats import FLOAT64
from leanstep.state import extras, tensors
from leanstep.state.layout import Chunks, Layout, code_shape, scale_key, spans, to_blocks
from leanstep.state.schema import SHAPE_ATTRIBUTE, WIDTH_KEY, AuxTensor, Schema, SlotInfo, local_real_view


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
    other_forms: tuple[SlotInfo, ...] = ()
    """The slots that were found in their other form."""

    def read(self, param: Tensor) -> Iterator[tuple[slice, dict[str, Tensor]]]:
        """Each span of the parameter, with the decoded blocks of each slot on its device."""
        for span in spans(local_real_view(param)):
            values = self.layout.read(self.tensors, span, param.device)
            for slot in self.other_forms:
                assert slot.kind.other_form
                values[slot.name] = slot.kind.other_form.convert(values[slot.name], values)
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


def source_of(slot: SlotInfo, state: Mapping[str, Any]) -> str:
    """The key under which `state` has this slot."""
    other = slot.kind.other_form
    if other and other.name in state and (other.wins or slot.name not in state):
        return other.name
    return slot.name


def candidates(slot: SlotInfo) -> list[Codec]:
    """Every codec that the slot may be found in."""
    if slot.name == residual.KEY:
        return [*registry.FLOATS, residual.RESIDUAL]
    return registry.candidates(slot.kind.signed, bool(slot.kind.relative_to))


def _take_slot(state: Mapping[str, Any], slot: SlotInfo, param: Tensor) -> tuple[Codec, dict[str, Tensor]]:
    name = source_of(slot, state)
    key = scale_key(name)
    real = local_real_view(param)
    found = check_tensor(state, name)
    dtype = found.dtype.to_real() if param.is_complex() else found.dtype
    dtype = torch.float32 if dtype == torch.float16 else dtype
    codecs = [codec for codec in candidates(slot) if codec.dtype == dtype]
    if not codecs:
        raise StateError(f"has the unknown dtype {found.dtype} for {name!r}")
    scale_dtype = getattr(state.get(key), "dtype", None)
    codec = max(
        codecs, key=lambda x: (code_shape(x, real.shape) == found.shape, x.scale_dtype == scale_dtype)
    )
    if codec.scale_dtype is None:
        if slot.kind.every > 1:
            values = take_tensor(state, name, slot.stored_in(codec).shape(real.shape))
        else:
            values = take_floats(state, name, param)
        if key in state:
            raise StateError(f"has block scales beside a {values.dtype} {name!r}, so its codes were cast")
        return codec, {slot.name: values}
    values = take_tensor(state, name, code_shape(codec, real.shape))
    why = f" ({codec.name} has {codec.scale_dtype} scales, and blocks have {BLOCK} elements)"
    scales = take_tensor(state, key, slot.stored_in(codec).scale_shape(real.shape), why)
    if scales.dtype != codec.scale_dtype:
        raise StateError(f"has {scales.dtype} for {key!r}, where {codec.scale_dtype} is needed")
    if not _made_for(state[key], real):
        shape = getattr(state[key], SHAPE_ATTRIBUTE)
        raise StateError(f"has {key!r} for the shape {shape!r:.60}, where {tuple(real.shape)} is needed")
    return codec, {slot.name: values, scale_key(slot.name): scales}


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


def _is_absent(value: Any) -> bool:
    """torch has None for a buffer that it has not needed yet, and the original SM3 has 0.0."""
    return value is None or (isinstance(value, float) and value == 0)


def is_blank(state: Mapping[str, Any], schema: Schema) -> bool:
    """Whether `state` holds only what a wrapper has put there before the first step."""
    step = state.get("step", 0)
    return schema.keys.isdisjoint(state) and isinstance(step, int | float) and step == 0


def blank(state: Mapping[str, Any]) -> StoredState:
    others = {key: value for key, value in state.items() if key != "step"}
    return StoredState(Layout(), {}, torch.zeros((), dtype=torch.int64, device="cpu"), {}, others)


def parse_state(state: Mapping[str, Any], param: Tensor, schema: Schema, lenient: bool = True) -> StoredState:
    """Check the structure of `state`. With `lenient`, an optional slot may be missing."""
    codecs: dict[str, Codec] = {}
    found: dict[str, Tensor] = {}
    ours = {"step", *schema.keys}
    other_forms = []
    for slot in schema.slots:
        if lenient and slot.optional and _is_absent(state.get(source_of(slot, state))):
            continue
        codecs[slot.name], stored = _take_slot(state, slot, param)
        found.update(stored)
        if (source := source_of(slot, state)) != slot.name:
            other_forms.append(slot)
            ours |= {source, scale_key(source)}
    if schema.surplus_key in state:
        raise StateError(f"has {schema.surplus_key!r}, which is one accumulator too many")
    if lenient and schema.count_starts_with:
        is_started = schema.count_starts_with in found
        if not is_started and any(slot.name == schema.count_starts_with for slot in schema.slots):
            state = {**state, "step": 0}
        state = {"step": int(is_started), **state}
    arrays = take_arrays(state, schema.arrays)
    others = {key: value for key, value in state.items() if key not in ours}
    return StoredState(schema.layout_in(codecs), found, take_step(state), arrays, others, tuple(other_forms))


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
    if any(source_of(slot, state) != slot.name for slot in schema.slots):
        return False
    return schema.surplus_key not in state and (schema.keys - wanted.keys()).isdisjoint(state)


def _converted_values(found: StoredState, schema: Schema, param: Tensor) -> Chunks:
    inits = {x.name: x.kind.init for x in schema.slots if x.kind.init and x.name not in found.tensors}
    weights = local_real_view(param).reshape(-1) if inits else param
    for span, values in found.read(param) if inits or found.tensors else ():
        for name, init in inits.items():
            values[name] = to_blocks(
                init(weights[span].to(torch.promote_types(weights.dtype, torch.float32)))
            )
        for slot in schema.layout:
            if slot.reference:
                # float16 state and code books can hold v = 0 beside m ≠ 0, and that ratio would erase the
                # block's momentum. Our own steps flush v only beside a far smaller m.
                m = values[slot.name]
                v = values[slot.reference]
                values[slot.reference] = torch.where((v == 0) & (m.abs() > 2**-32), m * m, v)
        yield span, values


def is_stored_as(found: StoredState, layout: Layout) -> bool:
    """Whether its tensors can be copied as they are."""
    if found.layout != layout or found.other_forms:
        return False
    return all(found.tensors[slot.name].dtype == slot.codec.dtype for slot in layout)


def convert(found: StoredState, schema: Schema, param: Tensor, state: dict[str, Tensor]) -> dict[str, Any]:
    """Fill the new `state`, which is all zeros, from `found`. Only a span at a time is ever decoded."""
    same = is_stored_as(found, schema.layout)
    for key, value in {"step": found.step, **found.arrays, **(found.tensors if same else {})}.items():
        state[key].copy_(value)
    if not same:
        peaks = schema.layout.find_peaks(_converted_values(found, schema, param))
        schema.layout.write(
            state, _converted_values(found, schema, param), state["step"], peaks, loading=True
        )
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
    dtype = dtype or (torch.float64 if FLOAT64 in found.layout.codecs.values() else torch.float32)
    slots = {
        slot.name: torch.empty(real.shape, dtype=dtype, device=device)
        for slot in found.layout
        if slot.every == 1
    }
    for span, values in found.read(param):
        for name, whole in slots.items():
            whole.view(-1)[span] = values[name].view(-1)[: span.stop - span.start]
    decoded = {name: array.to(device, copy=True) for name, array in found.arrays.items()}
    decoded |= {
        x.name: found.tensors[x.name].to(device, dtype, copy=True) for x in found.layout if x.every > 1
    }
    return decoded | {
        name: torch.view_as_complex(x) if param.is_complex() else x for name, x in slots.items()
    }

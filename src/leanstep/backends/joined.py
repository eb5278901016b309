"""In the torch back end, step many small tensors as one, since each operation has a fixed cost."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from leanstep.backends.base import Inputs, KernelSpec, Tensors
from leanstep.backends.sweeps import Part, Sweep
from leanstep.backends.upload import upload
from leanstep.codecs import BLOCK, dither
from leanstep.state.layout import scale_key, span_length
from leanstep.state.schema import local_real_view
from leanstep.state.segments import count_blocks

MOST_JOINED = 6 << 18
"""With so many elements, the temporaries of AdamW's step stay under 64 MB."""


def sort_out(spec: KernelSpec, tensors: Tensors) -> Iterator[tuple[list[int], bool]]:
    """The positions of the tensors, in lists, and whether each list is to be joined."""
    codecs = spec.layout.codecs.values()
    is_elementwise = not (spec.pass_.uses_shape or spec.pass_.accumulator or spec.is_sampled)
    may_join = is_elementwise and not (spec.packed or any(codec.per_tensor for codec in codecs))
    may_pad = all(codec.codes_per_block == BLOCK for codec in codecs)  # a zero code then decodes to zero
    waiting: list[int] = []
    blocks = 0
    for k, (param, state) in enumerate(zip(tensors.params, tensors.states, strict=True)):
        size = local_real_view(param).numel()
        is_beside = all(state[slot.name].device == param.device for slot in spec.layout)
        if not (may_join and is_beside and 0 < size <= span_length(param) and (may_pad or size % BLOCK == 0)):
            yield [k], False
            continue
        if (blocks + count_blocks(size)) * BLOCK > MOST_JOINED:
            yield waiting, True
            waiting = []
            blocks = 0
        waiting.append(k)
        blocks += count_blocks(size)
    if waiting:
        yield waiting, True


def _padded(tensors: Sequence[Tensor], length: int, fill: float) -> list[Tensor]:
    """Flat views, each followed by what makes it a multiple of `length`."""
    flats = [local_real_view(tensor.data).view(-1) for tensor in tensors]
    shorts = [-flat.numel() % length for flat in flats]
    if not any(shorts):
        return flats
    pads = flats[0].new_full((sum(shorts),), fill).split(shorts)
    return [part for pair in zip(flats, pads, strict=True) for part in pair]


def _scatter(values: Tensor, parts: list[Tensor]) -> None:
    torch.split_with_sizes_copy(values.view(-1), [part.numel() for part in parts], out=parts)


class JoinedSweep(Sweep):
    """The last pass over tensors laid end to end, in whole blocks. `coefficients` has a column for each."""

    def __init__(self, spec: KernelSpec, tensors: Tensors, coefficients: Tensor, inputs: Inputs) -> None:
        super().__init__(spec, tensors.params[0], tensors.grads[0], tensors.states[0], [], inputs, 0)
        self.tensors = tensors
        device = self.param.device
        sizes = [local_real_view(param).numel() for param in tensors.params]
        counts = list(map(count_blocks, sizes))
        self.padding = sum(counts) * BLOCK - sum(sizes)
        repeats = upload(counts, torch.int64, device)
        owners = torch.repeat_interleave(repeats, output_size=sum(counts))[:, None]
        firsts = (repeats.cumsum(0) - repeats)[owners]
        self.numbers = torch.arange(len(owners), device=device)[:, None] - firsts
        self.offsets = torch.arange(BLOCK, device=device)
        self.steps = torch.stack([state["step"] for state in tensors.states]).to(device)[owners]
        self.coefficients = list(coefficients.to(self.precision).to(device)[:, owners])

    def noise(self, stream: dither.Stream) -> Tensor:
        return dither.block_noise(self.numbers, self.steps, stream)

    def weight_noise(self, part: Part) -> Tensor:
        return self.noise(dither.WEIGHTS)

    def write(self) -> None:
        params, grads, states = self.tensors
        layout = self.spec.layout
        codes = {x.name: _padded([own[x.name] for own in states], x.codec.codes_per_block, 0) for x in layout}
        scaled = (slot.name for slot in layout if slot.codec.scale_dtype)
        scales = {name: [own[scale_key(name)].data for own in states] for name in scaled}
        weights = _padded(params, BLOCK, 0)

        def join(parts: list[Tensor]) -> Tensor:
            return torch.cat(parts).view(len(self.numbers), -1)

        old = layout.decode(lambda x: (join(codes[x.name]), join(scales.get(x.name, codes[x.name]))))
        part = Part(None, self.offsets, join(weights), join(_padded(grads, BLOCK, math.nan)), old, [])
        moved, new, _, missed = self.stepped(part)
        _scatter(moved, weights)
        del part, old, moved, _
        self.inputs.skipped.add_(missed - self.padding)
        for (name, *_), new_codes, new_scales in layout.encode(new, self.noise):
            _scatter(new_codes, codes[name])
            if new_scales is not None:
                _scatter(new_scales, scales[name])

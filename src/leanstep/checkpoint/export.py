"""One parameter's state in the forms that leave the optimizer."""

from typing import Any

import torch
from torch import Tensor

from leanstep.checkpoint import bitsandbytes, sharded
from leanstep.checkpoint.bnb_formats import BnbFormat
from leanstep.codecs import residual
from leanstep.codecs.books import Book
from leanstep.state import sharding, stored
from leanstep.state.schema import WIDTH_KEY, Schema

CPU = torch.device("cpu")


def decoded(found: stored.StoredState, param: Tensor, schema: Schema) -> dict[str, Any]:
    """Floats of the parameter's shape, which any tool can cut up. bfloat16 holds our narrow codes exactly."""
    narrow = all(
        code.dtype.itemsize < 4 and not isinstance(code, Book) for code in found.layout.codecs.values()
    )
    # Offloaded state stays off the GPU, unless it has to join a device mesh there.
    device = next((x.device for x in found.tensors.values() if not sharding.is_sharded(param)), param.device)
    tensors = stored.decode(
        found, param, device, torch.bfloat16 if narrow and not param.is_complex() else None
    )
    return {"step": found.step.clone(), **sharded.join(tensors, param, schema), **found.extras}


def foreign(
    found: stored.StoredState, param: Tensor, schema: Schema, bnb_format: BnbFormat | None
) -> dict[str, Any]:
    """For bitsandbytes in this format, or else for torch."""
    extras = {key: value for key, value in found.extras.items() if key != WIDTH_KEY}
    if bnb_format:
        return bitsandbytes.write(found, param, schema, bnb_format) | extras
    tensors = stored.decode(found, param, param.device if sharding.is_sharded(param) else CPU)
    tensors.pop(residual.KEY, None)
    return {"step": found.step.float().cpu(), **sharded.join(tensors, param, schema), **extras}

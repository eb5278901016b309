"""Say how much memory training will take, before any of it is allocated."""

from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from leanstep.codecs import gradient
from leanstep.engine import packing
from leanstep.engine.backward import BUCKET_BYTES
from leanstep.optimizers.adafactor import Adafactor
from leanstep.optimizers.adam import AdamW
from leanstep.optimizers.came import CAME
from leanstep.optimizers.muon import Muon
from leanstep.param_groups import parameter_groups


class Bytes(TypedDict):
    weights: int
    gradients: int
    state: int
    total: int


class _Recipe(NamedTuple):
    optimizer: Any
    options: dict[str, Any]
    in_backward: bool = False


TORCH = "torch.optim.AdamW"

_RECIPES = {
    "AdamW": _Recipe(AdamW, {}),
    "AdamW, grad_bits=8": _Recipe(AdamW, {"grad_bits": 8}),
    "AdamW, grad_bits=8, state_bits=4": _Recipe(AdamW, {"grad_bits": 8, "state_bits": 4}),
    "AdamW, step_in_backward": _Recipe(AdamW, {}, in_backward=True),
    "Muon, grad_bits=8": _Recipe(Muon, {"grad_bits": 8}),
    "CAME, grad_bits=8": _Recipe(CAME, {"lr": 0, "grad_bits": 8}),
    "Adafactor, grad_bits=8": _Recipe(Adafactor, {"grad_bits": 8}),
    "Adafactor, step_in_backward": _Recipe(Adafactor, {}, in_backward=True),
}


class Estimate(dict[str, Bytes]):
    """The bytes of each recipe, by its name. It prints as a table."""

    def __init__(self, recipes: dict[str, Bytes], parameters: int, trainable: int) -> None:
        super().__init__(recipes)
        self.parameters = parameters
        self.trainable = trainable

    def __repr__(self) -> str:
        largest = max(row["total"] for row in self.values())
        size, unit = (1e9, "GB") if largest >= 1e10 else (1e6, "MB") if largest >= 1e6 else (1e3, "kB")
        width = max(map(len, self))
        lines = [f"{self.parameters:,} parameters, of which {self.trainable:,} are trained", ""]
        lines.append(f"{unit:{width}}" + "".join(f"{column:>11}" for column in self[TORCH]))
        for name, row in self.items():
            lines.append(
                f"{name:{width}}" + "".join(f"{x / size:>11,.1f}" for x in dict[str, Any](row).values())
            )
        return "\n".join([*lines, "", "Activations come on top of this, as do the temporaries of backward."])


def _gradient_bytes(param: Tensor, defaults: dict[str, Any]) -> int:
    is_large = param.numel() >= defaults["min_quantized_numel"]
    is_packed = defaults["grad_bits"] and is_large and param.dtype in packing.DTYPES
    return gradient.count_bytes(param.numel()) if is_packed else param.nbytes


def _gradients_and_state(recipe: _Recipe, model: torch.nn.Module) -> tuple[int, int]:
    groups = parameter_groups(model, 0, use_muon=recipe.optimizer is Muon)
    for group in groups:  # an optimizer would put hooks on the real ones
        group["params"] = [
            torch.empty(p.shape, dtype=p.dtype, device="meta", requires_grad=True) for p in group["params"]
        ]
    optimizer = recipe.optimizer(groups or [{"params": []}], **recipe.options)
    params = optimizer._params()
    schemas = (pair for group in optimizer._groups() for pair in group.schemas({}))
    tensors = (description for schema, param in schemas for description in schema.tensors(param).values())
    state = sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in tensors)
    sizes = [_gradient_bytes(param, optimizer.defaults) for param in params]
    most = BUCKET_BYTES + max(sizes, default=0) if recipe.in_backward else sum(sizes)
    return min(sum(sizes), most), state


def estimate(model: torch.nn.Module) -> Estimate:
    """The bytes of weights, gradients and optimizer state, under torch's AdamW and under leanstep's recipes.

    The model may be on the meta device, and is not changed. A tied parameter counts once. Frozen parameters
    and buffers count only as weights. Sharded parameters count in full. Activations come on top.

    Example:
        >>> import torch, leanstep
        >>> layer = torch.nn.Linear(1000, 1000, bias=False, device="meta", dtype=torch.bfloat16)
        >>> round(leanstep.estimate(layer)["AdamW, grad_bits=8"]["total"] / 1e6, 2)
        5.06
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"estimate() takes a torch.nn.Module, not a {type(model).__name__}. Pass the model.")
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(torch.nn.parameter.is_lazy, tensors)):
        raise ValueError(
            "The model has lazy layers, whose sizes are not yet known. Run one forward pass first."
        )
    weights = sum(tensor.numel() * tensor.itemsize for tensor in tensors)
    trained = [param for param in model.parameters() if param.requires_grad]
    whole = sum(param.numel() * param.itemsize for param in trained)
    parts = {TORCH: (whole, 2 * whole + 4 * len(trained))}  # two moments like the weights, and a step count
    parts |= {name: _gradients_and_state(recipe, model) for name, recipe in _RECIPES.items()}
    rows = {
        name: Bytes(weights=weights, gradients=gradients, state=state, total=weights + gradients + state)
        for name, (gradients, state) in parts.items()
    }
    return Estimate(rows, sum(map(Tensor.numel, model.parameters())), sum(map(Tensor.numel, trained)))

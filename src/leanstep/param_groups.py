"""The usual parameter groups of a model."""

import fnmatch
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from leanstep.engine.hyperparams import DEFAULT_GROUP_DECAY
from leanstep.rule import parsers


def _matches(selector: type | str, module: nn.Module, name: str) -> bool:
    if isinstance(selector, type):
        return isinstance(module, selector)
    return fnmatch.fnmatchcase(name, selector) or selector in (cls.__name__ for cls in type(module).__mro__)


def owners_by_parameter(model: nn.Module) -> dict[nn.Parameter, list[tuple[nn.Module, str]]]:
    """Each parameter's modules and full names. A wrapper's own `named_parameters` may differ."""
    owners: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, param in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
            owners.setdefault(param, []).append((module, name))
    return owners


_HEAD = re.compile(r"(^|\.)(lm_head|head|heads|classifier|score)\.|^fc\.")
_EMBEDDING = re.compile(r"(^|\.)(pos|cls_token|[^.]*(embed|_token))[^.]*$|lora_embedding")
"""A parameter's own name, and not its module's: a patch embedding is a convolution like any other."""


def _muon_options(
    param: nn.Parameter, owners: list[tuple[nn.Module, str]], heads: set[nn.Parameter]
) -> dict[str, bool]:
    """Muon is for hidden matrices. Any one owner of a tied parameter can rule it out."""
    for module, name in owners:
        is_embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag) or _EMBEDDING.search(name)
        if is_embedding or param in heads or _HEAD.search(name):
            return {"use_muon": False}
    is_convolution = any("Conv" in type(module).__name__ for module, _ in owners)
    return {"use_muon": True, **({"flatten": is_convolution} if param.dim() > 2 else {})}


def _output_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Those of the head that a transformers model names, also inside a wrapper."""
    modules: Any = model.modules()
    heads = (x.get_output_embeddings() for x in modules if hasattr(type(x), "get_output_embeddings"))
    return {param for head in heads if isinstance(head, nn.Module) for param in head.parameters()}


def parameter_groups(
    model: nn.Module,
    weight_decay: float = DEFAULT_GROUP_DECAY,
    state_bits: Mapping[Any, int] | None = None,
    *,
    use_muon: bool = False,
) -> list[dict[str, Any]]:
    """Group the trainable parameters: no weight decay on norms and biases, and a chosen `state_bits`.

    Args:
        model: A tied parameter appears once, and any of its names can select it.
        weight_decay: Applies to all parameters except biases, those of modules with "Norm" in their class's
            name, and those with fewer than two axes. It overrides the optimizer's, even at its default, 0.01.
        state_bits: Maps selectors to bits. A module class or its name selects the parameters that such a
            module holds itself, and a pattern such as "*.lm_head.*" matches a parameter's whole name. The
            first matching selector wins, and each must match. Other parameters get the optimizer's bits.
        use_muon: Set `use_muon` and `flatten` for `Muon` and `NorMuon`. AdamW gets what has no decay,
            embeddings, the model's `get_output_embeddings()`, modules named head, heads, lm_head, classifier
            or score, an outermost fc, and whatever is tied to those.

    Example:
        >>> import torch, leanstep
        >>> model = torch.nn.Sequential(torch.nn.Embedding(100, 64), torch.nn.Linear(64, 64))
        >>> groups = leanstep.parameter_groups(model, 0.1, {torch.nn.Embedding: 32})
        >>> [(group["weight_decay"], group["state_bits"]) for group in leanstep.AdamW(groups).param_groups]
        [(0.1, 32), (0.1, 8), (0.0, 8)]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"parameter_groups takes the model itself, not a {type(model).__name__}.")
    decay = parsers.non_negative("weight_decay", weight_decay)
    selectors = {} if state_bits is None else state_bits
    if not isinstance(selectors, Mapping) or not all(isinstance(key, type | str) for key in selectors):
        example = "{nn.Embedding: 32}"
        raise TypeError(f"state_bits maps module classes or name patterns to widths, as in {example}.")
    bits_of = {key: parsers.any_bits("state_bits", bits) for key, bits in selectors.items()}
    all_owners = owners_by_parameter(model)
    use_muon = parsers.flag("use_muon", use_muon)
    heads = _output_parameters(model) if use_muon else set()
    groups: dict[tuple[Any, ...], dict[str, Any]] = {}
    unused = list(bits_of)
    for param, owners in all_owners.items():
        matching = [selector for selector in bits_of if any(_matches(selector, *owner) for owner in owners)]
        unused = [selector for selector in unused if selector not in matching]
        no_decay = param.dim() < 2 or any("Norm" in type(m).__name__ or n.endswith("bias") for m, n in owners)
        options: dict[str, Any] = {"weight_decay": 0.0 if no_decay else decay}
        if matching:
            options["state_bits"] = bits_of[matching[0]]
        if use_muon:
            options |= {"use_muon": False} if no_decay else _muon_options(param, owners, heads)
        if param.requires_grad:
            groups.setdefault(tuple(options.items()), {"params": [], **options})["params"].append(param)
    if unused:
        examples = ", ".join(owners[0][1] for owners in list(all_owners.values())[:3])
        raise ValueError(f"{unused[0]!r} in state_bits matches no parameter. Their names begin: {examples}.")
    return list(groups.values())

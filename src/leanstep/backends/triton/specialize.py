"""Turn a recipe into the compile-time arguments of the kernels."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from leanstep.backends.base import Recipe
from leanstep.rules.vocabulary import rebind

ELEMENTS = {
    torch.float32: tl.float32,
    torch.bfloat16: tl.int16,  # converted by shifts, which are the same on every GPU and in the interpreter
    torch.float16: tl.float16,
    torch.int8: tl.int8,
    torch.uint8: tl.uint8,
}


# Even the plain ones need wrappers: the interpreter replaces the functions of `tl` only during a launch.
@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.exp(exponent * tl.log(base))


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))


@triton.jit
def where(condition: tl.tensor, yes: tl.tensor, no: tl.tensor) -> tl.tensor:
    return tl.where(condition, yes, no)


@functools.cache
def _jit(function: Callable[..., Any]) -> Any:
    vocabulary = {"sqrt": sqrt, "power": power, "maximum": maximum, "sign": sign, "where": where}
    return triton.jit(rebind(function, {**vocabulary, "tl": tl}))


class Kernel(NamedTuple):
    """A recipe, in Triton's terms. `codes`, `elements` and `scaled` have one entry for each slot."""

    options: tuple[bool, ...]
    width: int
    weights: Any
    largest: float
    dithered: bool
    grads: Any
    codes: tuple[str, ...]
    elements: tuple[Any, ...]
    scaled: tuple[bool, ...]


class Constants(NamedTuple):
    """The compile-time arguments and launch options of each kernel."""

    advance: dict[str, Any]
    step: dict[str, Any]
    sum_squares: dict[str, Any]


@functools.cache
def specialize(recipe: Recipe) -> Constants:
    codes, width = recipe.layout.codes, 1 + recipe.count_coefficients()
    kernel = Kernel(
        recipe.options,
        width,
        ELEMENTS[recipe.weights],
        torch.finfo(recipe.weights).max,
        recipe.dithered,
        ELEMENTS[recipe.grads],
        tuple(code.name if code else "" for code in codes),
        tuple(ELEMENTS[code.dtype if code else torch.float32] for code in codes),
        tuple(bool(code and code.scale_dtype) for code in codes),
    )
    return Constants(
        {"RULE": _jit(recipe.rule.coefficients), "SETTINGS": recipe.settings, "WIDTH": width, "num_warps": 1},
        {"RULE": _jit(recipe.rule.update), "KERNEL": kernel, "num_warps": 4},
        {"ELEMENT": kernel.grads, "num_warps": 4},
    )

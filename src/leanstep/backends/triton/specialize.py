"""Turn a spec into the compile-time arguments of the kernels."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from leanstep.backends import tiny
from leanstep.backends.base import RESIDUAL, KernelSpec
from leanstep.backends.triton.codes import TINY
from leanstep.codecs.dither import DITHER_PER_STEP
from leanstep.codecs.nibble import Nibbles
from leanstep.rules.vocabulary import rebind
from leanstep.state.layout import pitch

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
def exact_sqrt(x: tl.tensor) -> tl.tensor:
    """The quick one reads a denormal as zero."""
    return tl.where(x < TINY, tl.sqrt(x * 2.0**48) * 2.0**-24, tl.sqrt(x))


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.exp(exponent * tl.log(base))


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return tl.log(x)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))


@triton.jit
def where(condition: tl.tensor, yes: tl.tensor, no: tl.tensor) -> tl.tensor:
    return tl.where(condition, yes, no)


@triton.jit
def divide(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(denominator)
    return numerator * root * root


@functools.cache
def _jit(function: Callable[..., Any], denormals: bool = False) -> Any:
    vocabulary = {f.fn.__name__: f for f in (power, exp, log, minimum, maximum, sign, where, divide)}
    vocabulary["sqrt"] = exact_sqrt if denormals else sqrt
    # Triton looks up the names in annotations, and allows only its own kinds of global.
    annotations = dict.fromkeys(("Real", "Reals"), tl.constexpr(0))
    return triton.jit(rebind(function, {**vocabulary, **annotations, "tl": tl}))


@functools.cache
def _record_type(fields: tuple[str, ...]) -> type:
    return dataclasses.make_dataclass("Record", fields, frozen=True, eq=False)  # each launch hashes it


def record(**fields: Any) -> Any:
    """Constants that a kernel reads as attributes. Triton would take a named tuple apart."""
    values = fields.values()  # the compiler wants each one wrapped, and the interpreter does not
    return _record_type(tuple(fields))(
        *(values if triton.knobs.runtime.interpret else map(tl.constexpr, values))
    )


def slot(spec: KernelSpec, index: int) -> Any:
    """What the kernel knows of a slot."""
    code = spec.layout.codes[index]
    return record(
        index=index,
        used=code is not None,
        code=code.name if code else "",
        element=ELEMENTS[code.dtype if code else torch.float32],
        scaled=bool(code and code.scale_dtype),
        nibbles=isinstance(code, Nibbles),
        pitch=pitch(code) if code else 0,
        walk=DITHER_PER_STEP[index],
        lifted=index in (spec.tiny_squares or ()),
        floor=tiny.floor(code),
    )


class Constants(NamedTuple):
    """The compile-time arguments and launch options of each kernel."""

    advance: dict[str, Any]
    step: dict[str, Any]
    sum_squares: dict[str, Any]


@functools.cache
def specialize(spec: KernelSpec) -> Constants:
    width = 1 + spec.count_coefficients()
    kernel = record(
        options=record(**spec.options._asdict()),
        factored=spec.rule.factored,
        width=width,
        weights=ELEMENTS[spec.weights],
        largest=torch.finfo(spec.weights).max,
        alarm_gain=2.0**49 if spec.weights == torch.float16 else 1.0,
        dithered=spec.dithered,
        compensated=spec.compensated,
        clipped=spec.clipped,
        maximize=spec.maximize,
        skip_zeros=spec.skip_zeros,
        grads=ELEMENTS[spec.grads],
        **{f"slot{index}": slot(spec, index) for index in range(RESIDUAL)},
    )
    counts = {"SETTINGS": spec.settings, "NORMS": 2 * spec.rule.measured}
    return Constants(
        {"RULE": _jit(spec.rule.coefficients), **counts, "WIDTH": width, "num_warps": 1},
        {"RULE": _jit(spec.rule.update, spec.tiny_squares is not None), "KERNEL": kernel, "num_warps": 4},
        {"ELEMENT": ELEMENTS[spec.grads], "num_warps": 4},
    )

"""Print a pass's graphs as the source of Triton functions. Triton's cache is keyed by that text."""

import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from leanstep.backends import operands
from leanstep.backends.base import KernelSpec, column_of
from leanstep.backends.triton import codecs, dither, floats, ptx, tiles, vectors
from leanstep.codecs.relative import RELATIVE
from leanstep.rule.graph import Extent, Graph
from leanstep.state.layout import StoredSlot

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_EXPRESSIONS = {
    **{op: f"{{}} {symbol} {{}}" for op, symbol in (_SYMBOLS | {"and": "&", "or": "|"}).items()},
    **{op: f"tl.{op}({{}})" for op in ("sqrt", "exp", "log", "abs")},
    **{op: f"tl.{op}({{}}, {{}})" for op in ("minimum", "maximum")},
    "clamp_size": "clamp_size({}, {})",
    "not": "~{}",
    "neg": "{} * -1.0",
    "where": "tl.where({}, {}, {})",
    "broadcast": "tl.zeros_like(g) + {}",
    "sign": "tl.where({0} > 0, 1.0, tl.where({0} < 0, -1.0, 0.0)).to({0}.dtype)",
    "div_positive": "{0} * tl.rsqrt({1}) * tl.rsqrt({1})",
    # The quick root reads a denormal as zero.
    "exact_sqrt": "tl.where({0} < TINY, tl.sqrt({0} * 2.0**48) * 2.0**-24, tl.sqrt({0}))",
    "pow": "power({}, {})",
}


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    size = tl.where((exponent == 0) | (tl.abs(base) == 1), 1.0, tl.exp(exponent * tl.log(tl.abs(base))))
    # A negative base needs a whole exponent. The logarithm gives NaN for any other.
    signed = tl.where(tl.floor(exponent * 0.5) * 2 == exponent, size, -size)
    return tl.where(base < 0, tl.where(tl.floor(exponent) == exponent, signed, tl.log(base)), size)


_NAMES = {
    "tl": tl,
    "TINY": floats.TINY,
    "power": power,
    "clamp_size": ptx.clamp_size,
    "reciprocal": ptx.reciprocal,
    "open_stream": dither.open_stream,
    "__name__": __name__,
}
_NAMES |= {"places": vectors.places, "read_vector": vectors.read, "load": tiles.load, "widen": floats.widen}
for _codec, (_read, _write) in codecs.FUNCTIONS.items():
    _NAMES |= {f"read_{_codec}": _read, f"write_{_codec}": _write}


@functools.cache
def _function(arguments: str, *lines: str) -> Any:
    name = f"traced_{hashlib.sha256(repr((arguments, lines)).encode()).hexdigest()[:16]}"
    text = "\n    ".join([f"def {name}({arguments}):", *lines]) + "\n"
    file = f"<{name}>"
    linecache.cache[file] = len(text), None, text.splitlines(True), file  # Triton reads the source there
    names = dict(_NAMES)
    exec(compile(text, file, "exec"), names)
    return triton.jit(names[name])


def _print(graph: Graph, inputs: Sequence[str], dtype: str, lines: list[str]) -> list[str]:
    """Append the graph's instructions to `lines`, and return the names of its outputs."""

    roots: set[str] = set()  # square roots, also with a tensor's factor or term

    def assign(expression: str, *operands: str) -> str:
        lines.append(f"x{len(lines)} = {expression.format(*operands)}")
        return f"x{len(lines) - 1}"

    def apply(op: str, *operands: str) -> str:
        is_by_root = op == "div_positive" and operands[1] in roots
        name = assign("{} * reciprocal({})" if is_by_root else _EXPRESSIONS[op], *operands)
        is_scaled = op in ("add", "mul") and all(x in roots or x.startswith("coefficient") for x in operands)
        if op.endswith("sqrt") or (is_scaled and sum(x in roots for x in operands) == 1):
            roots.add(name)
        return name

    operations: dict[str, Any] = {op: functools.partial(apply, op) for op in _EXPRESSIONS}
    operations["constant"] = lambda number: assign(f"tl.full((), float('{number}'), {dtype})")
    return graph.evaluate(inputs, operations)


def coefficients(spec: KernelSpec) -> Any:
    """A function that stores the coefficients of some tensors, given pointers to their rows."""
    pass_ = spec.pass_
    sizes = {"hyperparams": pass_.num_hyperparams, "scalars": len(pass_.scalars)}
    used = sizes if pass_.num_coefficients else {}
    given = {f"{name}{k}": f"{name} + {k}" for name, size in used.items() for k in range(size)}
    lines = [f"{name} = tl.load({pointer}, mask=live, other=0)" for name, pointer in given.items()]
    results = _print(pass_.coefficients, ["step", *given], "tl.float64", lines)
    lines += [f"tl.store(coefficients + {k}, {x}.to(tl.float32), mask=live)" for k, x in enumerate(results)]
    return _function("step, hyperparams, scalars, coefficients, live", *lines, "return")


def _read_arrays(spec: KernelSpec, lines: list[str]) -> list[str]:
    """Append the loads of the vectors and matrices to `lines`, and return their names."""
    names = []
    if spec.pass_.vectors:
        lines.append("live, each_matrix, each_row, each_column = places(own, span, PATH)")
    for k, node in enumerate([*spec.pass_.vectors, *spec.pass_.matrices], operands.ARRAYS):
        names.append(f"array{k}")
        if node.extent == Extent.ELEMENT:
            element = "tl.int16" if node.detail[1] == torch.bfloat16 else "tl.float32"
            lines.append(f"array{k} = widen(load(tl.load(own + {k}), span, {element}, PATH))")
        else:
            lines.append(
                f"array{k} = read_vector(tl.load(own + {k}), each_{str(node.extent.name).lower()}, live)"
            )
    return names


def _codec_call(slot: StoredSlot, reference: str) -> tuple[str, str]:
    """The name of the functions that read and write a slot, and the arguments in which those differ."""
    if slot.every == 1:
        return slot.codec.name, reference
    return "sampled", f"{'tl.int16' if slot.codec.dtype == torch.bfloat16 else 'tl.float32'}, {slot.every}"


def elements(spec: KernelSpec) -> Any:
    """A function that reads a tile's state. It returns the old weights and state, and the results."""
    own = [f"coefficient{k}" for k in range(spec.pass_.num_coefficients)]
    lines = [f"{name} = tl.load(coefficients + {k})" for k, name in enumerate(own)]
    names = {slot.name: f"slot{k}" for k, slot in enumerate(spec.slots)}
    for slot in spec.slots.references_first():
        codec, last = _codec_call(slot, names.get(slot.reference or "", "g"))
        arguments = f"row + {column_of(spec.slots.index(slot))}, span, {last}"
        lines.append(f"{names[slot.name]} = read_{codec}({arguments}, PATH)")
    state = [*names.values(), *(["bound"] if spec.pass_.accumulator else [])]
    arrays = _read_arrays(spec, lines)
    results = _print(spec.pass_.elements, ["p", "g", *state, *own, *arrays], "tl.float32", lines)
    lines.append(f"return ({', '.join(['p', *state])},), ({', '.join(results)},)")
    return _function("row, span, p, g, bound, coefficients, own, PATH: tl.constexpr", *lines)


def ratios(spec: KernelSpec) -> tuple[int, ...]:
    """For each result of a step, the place of the one that it keeps its ratio to, or else 0."""
    places = {slot.name: k for k, slot in enumerate(spec.slots, 1)}
    found = {places[x.name]: places[str(x.reference)] for x in spec.slots if spec.slots.keeps_ratio(x)}
    return tuple(found.get(k, 0) for k in range(len(spec.slots) + 2))  # an accumulator may follow the slots


def write_slots(spec: KernelSpec) -> Any:
    """A function that encodes and stores a tile's slots. `new` has the weights, and then the slots."""
    names = {slot.name: f"stored{k}" for k, slot in enumerate(spec.slots)}
    lines = []
    # A ratio need not wait for its reference, whose encoding can use the registers that it frees.
    for slot in sorted(spec.slots.references_first(), key=spec.slots.keeps_ratio, reverse=True):
        k = spec.slots.index(slot)
        stream = f"open_stream(rates, count, {dither.constants(slot.stream)})"
        codec, last = _codec_call(slot, names.get(slot.reference or "", "new[0]"))
        if reference := ratios(spec)[k + 1]:
            codec = "ratio"
            last = f"new[{reference}]"
        if slot.codec is RELATIVE:
            last += f", {tuple(slot.rounding)}"
        arguments = f"row + {column_of(k)}, span, new[{k + 1}], {stream}, {last}"
        lines.append(f"{names[slot.name]} = write_{codec}({arguments}, PATH)")
    return _function("row, span, new, rates, count, PATH: tl.constexpr", *lines, "return")

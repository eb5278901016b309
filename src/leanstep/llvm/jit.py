"""Compile a kernel for this CPU with Numba, and keep it in Numba's disk cache."""

import functools
import hashlib
import platform
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from leanstep.llvm.vectors import I64, Pointer, Value, builder

_FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))

HAS_AVX512 = {"+avx512bw", "+avx512dq"} <= _FEATURES

LANES = 32 if HAS_AVX512 else 16
"""Elements per turn of the rule's loop: two registers."""

WIDE = 2 * LANES
"""Elements per turn of the codes' loops, which need fewer registers for each."""

HAS_AVX2 = "+avx2" in _FEATURES

CONVERTS_FLOAT16 = "+f16c" in _FEATURES or platform.machine().lower() in ("arm64", "aarch64")
"""Without the instructions, LLVM would call a runtime library that Numba does not link."""

_body: Any = None  # each kernel's copy of `_entry` has its own


def _entry(job: int) -> None:
    _body(job)


@functools.cache
def _sources() -> bytes:
    """All of ours that may emit code. A rule enters a kernel only through the digest of its graph."""
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))


def compile_function(emit: Callable[[Pointer], None], name: str, facts: Any = None) -> Any:
    """A C function `void(int64 *job)` whose body is what `emit` emits.

    Numba's cache tells functions apart by name, so `facts` must hold all that shapes the code.
    """

    def generate(context: Any, ir_builder: Any, signature: Any, arguments: Any) -> Any:
        # LLVM splits 512-bit vectors unless asked not to, and llvmlite has no name for these attributes.
        for attribute in ("prefer-vector-width", "min-legal-vector-width"):
            set.add(ir_builder.function.attributes, f'"{attribute}"="512"')
        builder.set(ir_builder)
        emit(Pointer(Value(arguments[0]), I64))
        return context.get_dummy_value()

    signature = numba.void(numba.int64)
    body = intrinsic(lambda typing, job: (signature, generate))
    entry = FunctionType(_entry.__code__, {**globals(), "_body": body})
    entry.__qualname__ = (
        f"{name}_{hashlib.sha256(_sources() + repr((facts, LANES)).encode()).hexdigest()[:24]}"
    )
    try:
        return numba.cfunc(signature, cache=True)(entry)
    except Exception:  # there is no folder for the cache, or a file in it is damaged in any way
        return numba.cfunc(signature)(entry)

"""The CPU kernels for AVX2, for AVX-512 and for others, such as ARM, all give the torch back end's bits."""

import platform

import pytest
import torch
from helpers import run_python

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="needs AVX2",
)

AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c,+bmi,+bmi2,+64bit,+cmov"}
PORTABLE = {"NUMBA_CPU_NAME": "ivybridge", "NUMBA_CPU_FEATURES": "+avx,+f16c,+64bit,+cmov"}

STEPS = """
import re, llvmlite.binding as llvm, torch, leanstep
from leanstep.backends import cpu
from leanstep.llvm.jit import LANES
from leanstep.rule import Momentum, Square, ops
from leanstep.rule.define import built_in_rule
from leanstep.rule.kinds import FadingMomentum

slots = dict(m=Momentum(relative_to="v"), n=FadingMomentum(relative_to="v"), v=Square())

# No product feeds a sum, so no back end can round otherwise.
@built_in_rule(state=slots, min_bits=4)
def store(p, g, state, hp):
    state.v += abs(g)
    state.m += ops.clamp_size(g, 1)
    state.n -= ops.clamp_size(g, 0.5)
    return p - g

class Store(leanstep.Optimizer, rule=store): pass

for dtype, bits in (torch.bfloat16, 4), (torch.bfloat16, 8), (torch.float16, 8), (torch.float32, 4):
    runs = []
    for backend in ("numba", "torch"):
        torch.manual_seed(0)
        param = torch.randn(19, 45, 3, 3).to(dtype, memory_format=torch.channels_last)
        optimizer = Store([param], 1, state_bits=bits, backend=backend)
        for _ in range(3):
            param.grad = (torch.randn(param.shape) ** 3 / 100).to(param)
            param.grad[2:4] = 0
            optimizer.step()
        runs.append([param, *optimizer.state[param].values()])
    assert all(map(torch.equal, *runs)), (dtype, bits)
print(LANES)
"""

AS_FOR_AVX512 = """
from leanstep.llvm import jit, sizes, x86  # `sizes` and `x86` keep to this CPU's own instructions
vars(jit).update(LANES=32, WIDE=64, HAS_AVX512=True)
vars(x86).update(_SECTIONS=4)
"""

COMPILE_FOR = """
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple("{}-unknown-linux-gnu").create_target_machine(cpu="{}")
for kernel in cpu._compiled.values():
    module = llvm.parse_assembly(kernel.inspect_llvm())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    assembly = machine.emit_assembly(module)
    assert "ret" in assembly
    # LLVM quietly takes a vector apart where it knows no instruction for it, which can double a step's time.
    assert len(re.findall(r"\\b(vpextrb|umov)\\b", assembly)) < 16
print(len(cpu._compiled))
"""


def test_the_kernels_for_avx2_match_the_torch_back_end(tmp_path):
    assert run_python("-c", STEPS, **AVX2, NUMBA_CACHE_DIR=str(tmp_path)).stdout.split() == ["16"]


def test_the_portable_kernels_match_it_too_and_compile_for_arm(tmp_path):
    program = STEPS + COMPILE_FOR.format("aarch64", "neoverse-n1")
    assert run_python("-c", program, **PORTABLE, NUMBA_CACHE_DIR=str(tmp_path)).stdout.split() == ["16", "5"]


def test_the_kernels_for_avx512_match_it_on_narrower_registers_and_compile_for_wide_ones(tmp_path):
    program = AS_FOR_AVX512 + STEPS + COMPILE_FOR.format("x86_64", "skylake-avx512")
    assert run_python("-c", program, **AVX2, NUMBA_CACHE_DIR=str(tmp_path)).stdout.split() == ["32", "5"]

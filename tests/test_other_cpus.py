"""The CPU kernels have code for AVX2, and portable code, as for ARM. Both give the torch back end's bits."""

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
import llvmlite.binding as llvm, torch, leanstep
from leanstep.backends import cpu
from leanstep.llvm.jit import LANES
from leanstep.rule import Momentum, Square, ops
from leanstep.rule.define import built_in_rule

# No product feeds a sum, so no back end can round otherwise.
@built_in_rule(state=dict(m=Momentum(relative_to="v", min_bits=4), v=Square(min_bits=4)), min_bits=4)
def store(p, g, state, hp):
    state.v += abs(g)
    state.m += ops.clamp_size(g, 1)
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

COMPILE_FOR_ARM = """
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
arm = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(cpu="neoverse-n1")
for kernel in cpu._compiled.values():
    module = llvm.parse_assembly(kernel.inspect_llvm())
    module.triple = arm.triple
    module.data_layout = str(arm.target_data)
    assert "ret" in arm.emit_assembly(module)
print(len(cpu._compiled))
"""


def test_the_kernels_for_avx2_match_the_torch_back_end(tmp_path):
    assert run_python("-c", STEPS, **AVX2, NUMBA_CACHE_DIR=str(tmp_path)).stdout.split() == ["16"]


def test_the_portable_kernels_match_it_too_and_compile_for_arm(tmp_path):
    result = run_python("-c", STEPS + COMPILE_FOR_ARM, **PORTABLE, NUMBA_CACHE_DIR=str(tmp_path))
    assert result.stdout.split() == ["16", "5"]

"""Step optimizers through Triton's real compiler and launch path, with a driver that only records.

Usage: compile_for_gpu.py BACKEND ARCH WARP_SIZE SHARE, where SHARE is the third of the variants to take.
This is for the GPUs that the emulator does not run.
Prints what each step compiled and launched, as JSON.
"""

import json
import os
import sys
from types import SimpleNamespace

import torch
import triton
from catalog import ENTRIES
from helpers import make_params, train
from triton.backends.compiler import GPUTarget

import leanstep
import leanstep.backends.triton
import leanstep.bnb

backend, arch, warp_size, share = *sys.argv[1:4], int(sys.argv[4])
os.environ["LEANSTEP_SELF_CHECK"] = "0"  # nothing runs here
log = {"compiled": [], "launched": []}


def load_binary(name, binary, shared, device):
    assert binary.startswith(b"\x7fELF")
    log["compiled"].append(name)
    return object(), name, 0, 0, 1024


def launcher(source, metadata):
    return lambda programs, *_: programs and log["launched"].append(metadata.name)


triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget(backend, int(arch) if arch.isdigit() else arch, int(warp_size)),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=launcher,
        utils=SimpleNamespace(
            load_binary=load_binary, get_device_properties=lambda _: {"max_shared_mem": 1 << 16}
        ),
    )
)
leanstep.backends.triton.obstacle = lambda spec, device: None


def record(cls, dtype, shapes=((4096,),), **options):
    for names in log.values():
        names.clear()
    train(cls(make_params(shapes, dtype), backend="triton", **options), 1)
    return {key: list(names) for key, names in log.items()}


VARIANTS = [
    (leanstep.AdamW, torch.float32, dict(state_bits=32)),
    (leanstep.AdamW, torch.bfloat16, dict(state_bits=16, weight_rounding="nearest")),
    (leanstep.Adam, torch.float16, dict(amsgrad=True, maximize=True, weight_rounding="compensated")),
    (leanstep.bnb.optim.LAMB8bit, torch.float32, dict(skip_zeros=True, percentile_clipping=5)),
    (leanstep.Adam, torch.float32, dict(state_bits=4)),
    (leanstep.FairseqAdam, torch.float16, {}),
    (leanstep.SM3, torch.float32, dict(momentum=0.9, state_bits=8)),
    *((entry.build, torch.bfloat16, dict(weight_rounding="compensated")) for entry in ENTRIES.values()),
]

report = {
    "first": record(leanstep.AdamW, torch.bfloat16, max_grad_norm=1),
    "many": record(leanstep.AdamW, torch.bfloat16, [(n, 4099) for n in range(1, 81)], lr=0, max_grad_norm=2),
    "variants": [record(cls, dtype, **options) for cls, dtype, options in VARIANTS[share::3]],
    "sm3": record(
        leanstep.SM3, torch.bfloat16, [(), (9,), (300, 512), (8, 4, 3, 3)] * 20, min_quantized_numel=0
    ),
}
leanstep.backends.triton.streaming._probe(torch.zeros(4), torch.device("cpu"))
report["probe"] = log["launched"][-1]
print(json.dumps(report))

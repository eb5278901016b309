"""Launch every Triton kernel on tails, unaligned views and NaNs, for compute-sanitizer to watch."""

import argparse
import math

import torch

import leanstep
from leanstep.cli.training import best_device

CASES = [
    (leanstep.AdamW, torch.bfloat16, {"max_grad_norm": 1.0}),
    (leanstep.AdamW, torch.float32, {"state_bits": 4}),
    (leanstep.AdamW, torch.float32, {"offload": "host"}),
    (leanstep.LAMB, torch.float16, {"state_bits": 16, "weight_rounding": "compensated"}),
    (leanstep.SM3, torch.float32, {"momentum": 0.9, "state_bits": 8}),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=best_device())
    device = parser.parse_args().device
    for cls, dtype, options in CASES:
        params = [torch.randn(shape, dtype=dtype, device=device) for shape in [(70, 256), (4099,), (3, 5, 7)]]
        params.append(torch.randn(5001, dtype=dtype, device=device)[1:])
        optimizer = cls(params, min_quantized_numel=0, **options)
        for _ in range(2):
            for param in params:
                param.grad = torch.randn_like(param)
                param.grad.view(-1)[9] = math.nan
            optimizer.step()
        print(cls.__name__, dtype, options, optimizer.memory()["backend"], flush=True)
        if optimizer.skipped() != 2 * len(params) or optimizer.memory()["backend"] == "torch":
            raise SystemExit("The fused kernels did not run as they should.")


if __name__ == "__main__":
    main()

"""Train with FSDP2, save, and resume on another number of processes.

    torchrun --master-addr 127.0.0.1 --nproc-per-node 2 examples/fsdp2.py checkpoint
    torchrun --master-addr 127.0.0.1 --nproc-per-node 3 examples/fsdp2.py checkpoint

Each run goes on from the folder, if there is one. It uses GPUs if there is one for each process.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import leanstep


def main(folder: str) -> None:
    size = int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= size else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (size,))

    torch.manual_seed(0)
    model, teacher = nn.Sequential(nn.Linear(64, 500), nn.GELU(), nn.Linear(500, 64)), torch.randn(64, 64) / 8
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    optimizer = leanstep.AdamW(leanstep.parameter_groups(model), lr=1e-3, max_grad_norm=1.0)

    def snapshot(step: int) -> dict:
        weights, state = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": state, "step": step}

    first = 0
    if os.path.exists(folder):
        dcp.load(saved := snapshot(0), checkpoint_id=folder)
        # The snapshot is a decoded copy of the state, so loading into it is not enough.
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        first = saved["step"]

    for step in range(first, first + 30):
        torch.manual_seed(step * size + dist.get_rank())
        inputs = torch.randn(32, 64)
        loss = nn.functional.mse_loss(model(inputs.to(device)), (inputs @ teacher).to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    dcp.save(snapshot(first + 30), checkpoint_id=folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "checkpoint")

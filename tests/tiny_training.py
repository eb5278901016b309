"""A tiny model under transformers' Trainer. As a script, it is the command that `leanstep run` starts."""

import sys

import torch
import transformers
from safetensors.torch import load_file

STEPS = 4
MIDDLE = "checkpoint-2"
END = "checkpoint-4"
RATE = 3e-4


def tiny_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=100, hidden_size=64, intermediate_size=96, num_hidden_layers=1, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config)


def tiny_arguments(folder, **changes):
    values = {
        "max_steps": STEPS,
        "save_steps": 2,
        "per_device_train_batch_size": 2,
        "learning_rate": RATE,
        "adam_beta1": 0.8,
        "adam_beta2": 0.95,
        "adam_epsilon": 1e-6,
        "weight_decay": 0.05,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
    }
    return transformers.TrainingArguments(str(folder), **{**values, **changes})


def tiny_trainer(arguments, model=None, **choice):
    rows = torch.randint(100, (32, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in rows]
    return transformers.Trainer(model or tiny_model(), arguments, train_dataset=data, **choice)


def train(folder, optim, resume=None, model=None):
    trainer = tiny_trainer(tiny_arguments(folder, optim=optim), model)
    with torch.compiler.set_stance("force_eager"):  # torchao would compile its step for each shape
        trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer.optimizer.optimizer


def saved_optimizer(checkpoint):
    return torch.load(checkpoint / "optimizer.pt", weights_only=True)


def weights(checkpoint):
    tensors = load_file(checkpoint / "model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def deviation(resumed, original):
    """The distance between two runs at their ends, as a part of the original's way since the middle."""
    end = weights(original / END)
    return float((weights(resumed / END) - end).norm() / (end - weights(original / MIDDLE)).norm())


if __name__ == "__main__":
    train(*sys.argv[1:])
    if torch.distributed.is_initialized():  # or gloo's threads can abort the process as it exits
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()

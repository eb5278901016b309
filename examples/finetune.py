"""Fine-tune distilgpt2 with Transformers' Trainer, and print held-out loss, peak memory and time.

    python examples/finetune.py leanstep

The text is Python's language reference, which ships with Python. It needs transformers and accelerate.
"""

import argparse
import resource
import sys
import tempfile
from pydoc_data.topics import topics

import torch
import transformers

import leanstep


def load(name: str = "distilbert/distilgpt2", length: int = 64) -> tuple[torch.nn.Module, torch.Tensor]:
    """The model, and the text as rows of tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False)["input_ids"])
    return transformers.AutoModelForCausalLM.from_pretrained(name), tokens.unfold(0, length, length)


def make_optimizer(name: str, model: torch.nn.Module) -> torch.optim.Optimizer:
    groups = leanstep.parameter_groups(model, weight_decay=0.01)
    if name == "bitsandbytes":
        import bitsandbytes

        return bitsandbytes.optim.AdamW8bit(groups, lr=1e-4)
    return (leanstep.AdamW if name == "leanstep" else torch.optim.AdamW)(groups, lr=1e-4, fused=True)


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "optimizer", choices=["leanstep", "torch", "bitsandbytes"], nargs="?", default="leanstep"
    )
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    model, rows = load()
    data = [{"input_ids": row, "labels": row} for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=arguments.steps,
            warmup_steps=5,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            save_strategy="no",
            prediction_loss_only=True,
        )
        optimizers = make_optimizer(arguments.optimizer, model), None
        trainer = transformers.Trainer(
            model, settings, train_dataset=data[:-32], eval_dataset=data[-32:], optimizers=optimizers
        )
        before = trainer.evaluate()["eval_loss"]
        seconds = trainer.train().metrics["train_runtime"]
        after = trainer.evaluate()["eval_loss"]
    print(f"{arguments.optimizer}: held-out loss {before:.4f} -> {after:.4f}")
    print(f"peak memory {peak_bytes() / 1e6:.0f} MB, training {seconds:.0f} s")


if __name__ == "__main__":
    main()

"""8-bit gradients on real models: memory under Trainer, time, the error of a sum, and held-out loss.

It needs transformers and accelerate, and downloads SmolLM2-135M and distilgpt2. On the CPU, memory is the
resident size of a new process, which needs Linux and glibc. The text is Python's language reference.
"""

import functools
import gc
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from common import OPTIMIZERS, make_parser, print_header, print_machine, print_row
from startup import in_new_process, status

import leanstep
from leanstep.cli.training import timed

SMOL = "HuggingFaceTB/SmolLM2-135M"
MICRO_BATCHES = 4


def load(name: str, dtype: torch.dtype, device: torch.device, length: int) -> tuple[Any, torch.Tensor]:
    """A model, and the text as shuffled rows of tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False)["input_ids"]).unfold(
        0, length, length
    )
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device), rows[order]


def trainer_for(
    model: Any, optimizer: Any, rows: torch.Tensor, steps: int, *callbacks: Any, **settings: Any
) -> Any:
    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(),
        max_steps=steps,
        per_device_train_batch_size=1,
        save_strategy="no",
        prediction_loss_only=True,
        disable_tqdm=True,
        use_cpu=model.device.type == "cpu",
        **{"gradient_accumulation_steps": MICRO_BATCHES, "max_grad_norm": 1, **settings},
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, optimizers=(optimizer, None), callbacks=list(callbacks)
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def measure_memory(name: str, device: torch.device, tokens: int, in_backward: bool) -> list[float]:
    """Bytes per parameter: at the second step, at the peak, of activations, and of the largest gradient."""
    on_gpu = device.type == "cuda"
    config = transformers.AutoConfig.from_pretrained(SMOL, use_cache=False)
    rows = torch.randint(config.vocab_size, (2 * MICRO_BATCHES, tokens))
    held: list[int] = []

    def now() -> int:
        return torch.cuda.memory_allocated(device) if on_gpu else status("VmRSS")

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            held.append(now())

    def train(layers: int) -> Any:
        config.num_hidden_layers = layers
        with device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        optimizer = OPTIMIZERS[name].build(model.parameters(), lr=1e-4)
        settings = {"gradient_accumulation_steps": 1, "max_grad_norm": 0} if in_backward else {}
        if in_backward:
            optimizer.step_in_backward()
        trainer_for(model, optimizer, rows, 2, Watch(), **settings).train()
        return model

    layers = config.num_hidden_layers
    train(4)  # this loads every library and kernel, which are not counted
    gc.collect()
    before = now()
    torch.cuda.reset_peak_memory_stats(device) if on_gpu else Path("/proc/self/clear_refs").write_text("5")
    model = train(layers)
    peak = torch.cuda.max_memory_allocated(device) if on_gpu else status("VmHWM")
    idle = now()
    output = model.train()(rows[:1].to(device), labels=rows[:1].to(device))
    activations = now() - idle
    del output
    sizes = held[-1] - before, peak - before, activations, max(p.nbytes for p in model.parameters())
    return [size / model.num_parameters() for size in sizes]


def memory(arguments: Any) -> None:
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "16384"  # or freed tensors would stay resident
    title = f"SmolLM2-135M in bf16, micro-batches of {arguments.tokens} tokens, bytes per parameter"
    print_header(
        title, "optimizer", "weights, gradients and state", "peak", "activations", "largest gradient"
    )
    for name in arguments.optimizers:
        sizes = in_new_process(
            measure_memory, name, arguments.device, arguments.tokens, arguments.in_backward
        )
        print_row([name + " in backward" * arguments.in_backward, *(f"{size:.3f}" for size in sizes)])


def _iteration(device: torch.device, bits: int | None) -> Callable[[], None]:
    model, rows = load(SMOL, torch.bfloat16, device, 2048 // MICRO_BATCHES)
    optimizer = leanstep.AdamW(model.parameters(), lr=1e-5, grad_bits=bits)

    def iteration() -> None:
        for row in rows[:MICRO_BATCHES, None].to(device):
            model(row, labels=row).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    iteration()
    return iteration


def time(arguments: Any) -> None:
    print_header("An iteration of 2,048 tokens", "round", "whole gradients, s", "grad_bits=8, s", "ratio")
    loops = {bits: _iteration(arguments.device, bits) for bits in (None, 8)}
    ratios = []
    for turn in range(arguments.rounds):
        seconds = {bits: timed(loops[bits], arguments.device) for bits in ((None, 8), (8, None))[turn % 2]}
        ratios.append(seconds[8] / seconds[None])
        print_row([turn + 1, f"{seconds[None]:.2f}", f"{seconds[8]:.2f}", f"{ratios[-1]:.3f}"])
    print_row(["median", "", "", f"{statistics.median(ratios):.3f}"])


def _norm(tensors: Any) -> float:
    return sum(float(tensor.double().square().sum()) for tensor in tensors) ** 0.5


def _add_to(sums: tuple[torch.Tensor, ...], grad: torch.Tensor) -> None:
    for total in sums:
        total += grad


def error(arguments: Any) -> None:
    model, rows = load(SMOL, torch.bfloat16, arguments.device, 64)
    _optimizer = leanstep.AdamW(params := list(model.parameters()), grad_bits=8)
    exact = [torch.zeros_like(param, dtype=torch.float32) for param in params]
    plain = list(map(torch.zeros_like, params))
    for param, wide, narrow in zip(params, exact, plain, strict=True):
        param.register_hook(functools.partial(_add_to, (wide, narrow)))
    print_header(
        "SmolLM2-135M against a sum in fp32", "micro-batches", "8 bits", "its norm", "bf16", "its norm"
    )
    for count, row in enumerate(rows[:64, None].to(arguments.device), 1):
        model(row, labels=row).loss.backward()
        if count in (1, 4, 16, 64):
            cells = []
            for sums in ([param.grad for param in params], plain):
                cells.append(f"{_norm(a - b for a, b in zip(sums, exact, strict=True)) / _norm(exact):.2%}")
                cells.append(f"{_norm(x.norm(dtype=torch.float64) for x in sums) / _norm(exact) - 1:+.3%}")
            print_row([count, *cells])


def loss(arguments: Any) -> None:
    print_header(
        f"distilgpt2, 200 steps of {MICRO_BATCHES} micro-batches",
        "grad_bits",
        "held-out loss before",
        "after",
    )
    for bits in (8, None):
        model, rows = load("distilbert/distilgpt2", torch.float32, arguments.device, 32)
        optimizer = leanstep.AdamW(leanstep.parameter_groups(model), lr=1e-4, grad_bits=bits)
        trainer = trainer_for(model, optimizer, rows[256:], 200, warmup_steps=10)
        held_out = [{"input_ids": row, "labels": row} for row in rows[:256]]
        before = trainer.evaluate(held_out)["eval_loss"]
        trainer.train()
        print_row([bits, f"{before:.4f}", f"{trainer.evaluate(held_out)['eval_loss']:.4f}"])


def main() -> None:
    studies = {study.__name__: study for study in (memory, time, error, loss)}
    parser = make_parser(__doc__, ["torch", "bitsandbytes", "leanstep", "leanstep-grad8", "leanstep-4-grad8"])
    parser.add_argument("study", choices=studies)
    parser.add_argument("--tokens", type=int, default=128, help="in a micro-batch of the memory study")
    parser.add_argument("--in-backward", action="store_true", help="with no accumulation and no clipping")
    parser.add_argument("--rounds", type=int, default=8, help="of the time study")
    arguments = parser.parse_args()
    print_machine(arguments.device)
    studies[arguments.study](arguments)


if __name__ == "__main__":
    main()

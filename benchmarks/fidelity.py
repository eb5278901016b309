"""How far each optimizer strays from fp32 AdamW, on a GPT that learns Python's standard library.

Update error is ‖u − u₃₂‖ / ‖u₃₂‖ when every optimizer is fed the gradients of one fp32 run, averaged over the
second half of that run. Loss is the held-out loss after training with the optimizer itself, less that of
fp32 AdamW with the same seed. The bf16 rows keep the weights in bfloat16 and compute gradients in float32.
"""

import argparse
import statistics
from collections import defaultdict

import torch
from common import OPTIMIZERS, make_parser, print_header, print_machine, print_row

from leanstep.cli import corpus, training
from leanstep.cli.gpt import GPT


def make_model(arguments: argparse.Namespace, seed: int) -> GPT:
    torch.manual_seed(seed)
    return GPT(arguments.width, arguments.layers, arguments.context).to(arguments.device)


def update_errors(arguments: argparse.Namespace, text: corpus.Corpus) -> dict[str, float]:
    model, steps = make_model(arguments, 0), arguments.error_steps
    driver = OPTIMIZERS["torch"].build(model.parameters(), lr=arguments.lr)
    scheduler = training.schedule(driver, steps)
    # Each follower steps weights that start from zero every time, so that they then hold its update.
    names = ["torch", *arguments.optimizers]
    updates = {name: [torch.nn.Parameter(torch.zeros_like(p)) for p in model.parameters()] for name in names}
    followers = {name: OPTIMIZERS[name].build(updates[name], lr=1.0, weight_decay=0.0) for name in names}
    batches, errors = text.batches(arguments.batch, model.context, 0), defaultdict(list)
    for step in range(steps):
        model(next(batches)).backward()
        flat = {}
        for name, follower in followers.items():
            for update, param in zip(updates[name], model.parameters(), strict=True):
                update.detach().zero_()
                update.grad = param.grad
            follower.step()
            flat[name] = torch.cat([update.detach().flatten() for update in updates[name]])
            if step >= steps // 2:
                errors[name].append(float((flat[name] - flat["torch"]).norm() / flat["torch"].norm()))
        driver.step()
        driver.zero_grad()
        scheduler.step()
    return {name: statistics.mean(errors[name]) for name in arguments.optimizers}


def final_loss(
    arguments: argparse.Namespace, text: corpus.Corpus, name: str, seed: int, rounding: str | None = None
) -> float:
    model = make_model(arguments, seed)
    dtype, options = (torch.bfloat16, {"weight_rounding": rounding}) if rounding else (torch.float32, {})
    pairs = [(torch.nn.Parameter(param.detach().to(dtype, copy=True)), param) for param in model.parameters()]
    optimizer = OPTIMIZERS[name].build(
        [kept for kept, _ in pairs], lr=arguments.lr, weight_decay=0.01, **options
    )
    scheduler = training.schedule(optimizer, arguments.loss_steps)
    batches = text.batches(arguments.batch, model.context, seed)
    for _ in range(arguments.loss_steps):
        model(next(batches)).backward()
        for kept, param in pairs:
            kept.grad, param.grad = param.grad.to(dtype), None
        optimizer.step()
        scheduler.step()
        for kept, param in pairs:
            param.detach().copy_(kept.detach())
    with torch.no_grad():
        return statistics.mean(model(part).item() for part in text.held_out(2048, model.context).split(128))


def main() -> None:
    parser = make_parser(__doc__, ["leanstep", "bitsandbytes"])
    sizes = dict(
        width=128, layers=4, context=64, batch=16, error_steps=2000, loss_steps=1200, seeds=2, lr=2e-3
    )
    for name, default in sizes.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    parser.add_argument("--bf16", action="store_true", help="add leanstep with bfloat16 weights")
    arguments = parser.parse_args()
    print_machine(arguments.device)
    print(", ".join(f"{name} {getattr(arguments, name)}" for name in sizes))
    text = corpus.Corpus(corpus.python_source(), arguments.device)
    if arguments.error_steps:
        print_header("Update error", "optimizer", "error")
        for name, error in update_errors(arguments, text).items():
            print_row([name, f"{error:.1%}"])
    if seeds := range(arguments.seeds):
        print_header("Held-out loss, above fp32's", "optimizer", *(f"seed {seed}" for seed in seeds))
        exact = [final_loss(arguments, text, "torch", seed) for seed in seeds]
        print_row(["fp32 itself", *(f"{loss:.4f}" for loss in exact)])
        rows = [(name, None) for name in arguments.optimizers]
        for name, rounding in rows + [("leanstep", "stochastic"), ("leanstep", "nearest")] * arguments.bf16:
            gaps = (final_loss(arguments, text, name, seed, rounding) - exact[seed] for seed in seeds)
            print_row([f"{name}, bf16 {rounding}" if rounding else name, *(f"{gap:+.4f}" for gap in gaps)])


if __name__ == "__main__":
    main()

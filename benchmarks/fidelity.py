"""How far each optimizer strays from its fp32 form, on a GPT that learns Python's standard library.

Update error is ‖u − u₃₂‖ / ‖u₃₂‖ over the tensors with low-bit state, when every optimizer is fed the
gradients of one fp32 AdamW run, averaged over the second half of that run. Loss is the held-out loss after
training with the optimizer itself, less that of fp32 AdamW with the same seed, at the best of fp32's --lrs.
The bf16 rows keep the weights in bfloat16. On a GPU the matrix products are in bfloat16.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable

import torch
from common import EXACT, OPTIMIZERS, make_parser, print_header, print_machine, print_row

from leanstep.cli import corpus, training
from leanstep.cli.gpt import GPT


def make_model(
    arguments: argparse.Namespace, text: corpus.Corpus, seed: int
) -> tuple[GPT, Callable[[], None]]:
    """A model, and a function that gives it the clipped gradients of the next batch."""
    torch.manual_seed(seed)
    model = GPT(arguments.width, arguments.layers, arguments.context).to(arguments.device)
    batches, on_gpu = text.batches(arguments.batch, model.context, seed), arguments.device.type == "cuda"
    batch = next(batches)

    def backward() -> None:
        model.zero_grad()
        with torch.autocast(
            arguments.device.type, torch.bfloat16, on_gpu or arguments.autocast, cache_enabled=False
        ):
            loss = model(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    if on_gpu:  # so small a model would wait for Python
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            backward()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            backward()

    def next_gradients() -> None:
        batch.copy_(next(batches))
        graph.replay() if on_gpu else backward()

    return model, next_gradients


def update_errors(arguments: argparse.Namespace, text: corpus.Corpus, lr: float) -> dict[str, float]:
    (model, next_gradients), steps = make_model(arguments, text, 0), arguments.error_steps
    driver = OPTIMIZERS["torch"].build(model.parameters(), lr=lr)
    scheduler = training.schedule(driver, steps)
    params = [param for param in model.parameters() if param.numel() >= 4096]
    exact = {name: EXACT.get(name, "torch") for name in arguments.optimizers}
    # Each follower steps weights that start from zero every time, so that they then hold its update.
    sizes = [param.numel() for param in params]
    updates = {name: torch.zeros(sum(sizes), device=arguments.device) for name in {*exact, *exact.values()}}
    followers, errors = {}, defaultdict(list)
    for name, update in updates.items():
        own = [torch.nn.Parameter(x.view_as(p)) for x, p in zip(update.split(sizes), params, strict=True)]
        followers[name] = OPTIMIZERS[name].build(own, lr=1.0, weight_decay=0.0)
    for step in range(steps):
        next_gradients()
        for name, follower in followers.items():
            updates[name].zero_()
            for own, param in zip(follower.param_groups[0]["params"], params, strict=True):
                own.grad = param.grad
            follower.step()
        for name, twin in exact.items() if step >= steps // 2 else ():
            errors[name].append((updates[name] - updates[twin]).norm() / updates[twin].norm())
        driver.step()
        scheduler.step()
    return {name: torch.stack(values).mean().item() for name, values in errors.items()}


def final_loss(
    arguments: argparse.Namespace, text: corpus.Corpus, name: str, lr: float, seed: int, rounding: str = ""
) -> float:
    model, next_gradients = make_model(arguments, text, seed)
    dtype, options = (torch.bfloat16, {"weight_rounding": rounding}) if rounding else (torch.float32, {})
    params = list(model.parameters())
    kept = [torch.nn.Parameter(param.detach().to(dtype)) for param in params] if rounding else params
    groups = kept if rounding else OPTIMIZERS[name].parameters_of(model, 0.01)
    optimizer = OPTIMIZERS[name].build(groups, lr=lr, weight_decay=0.01, **options)
    averages = hasattr(optimizer, "eval")  # a schedule-free optimizer warms itself up, and needs no decay
    constant = torch.optim.lr_scheduler.ConstantLR
    scheduler = constant(optimizer, 1) if averages else training.schedule(optimizer, arguments.loss_steps)
    for _ in range(arguments.loss_steps):
        next_gradients()
        for own, param in zip(kept, params, strict=True):
            own.grad = param.grad.to(dtype)
        optimizer.step()
        scheduler.step()
        for own, param in zip(kept, params, strict=True) if rounding else ():
            param.detach().copy_(own.detach())
    if averages:
        optimizer.eval()
    with torch.no_grad():
        return statistics.mean(model(part).item() for part in text.held_out(2048, model.context).split(128))


def print_losses(label: str, losses: list[float], sign: str = "") -> None:
    print_row([label, *(f"{loss:{sign}.4f}" for loss in (*losses, statistics.mean(losses)))])


def main() -> None:
    parser = make_parser(__doc__, ["leanstep", "leanstep-4", "bitsandbytes", "torchao-4"])
    sizes = dict(width=128, layers=4, context=64, batch=16, error_steps=2000, loss_steps=1200, seeds=3)
    for name, default in sizes.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    parser.add_argument("--lrs", type=float, nargs="+", default=[2e-3])
    parser.add_argument("--autocast", action="store_true", help="bfloat16 products on the CPU too")
    parser.add_argument("--bf16", action="store_true", help="add leanstep with bfloat16 weights")
    arguments = parser.parse_args()
    print_machine(arguments.device)
    print(", ".join(f"{name} {getattr(arguments, name)}" for name in [*sizes, "lrs"]))
    text, lr = corpus.Corpus(corpus.python_source(), arguments.device), arguments.lrs[0]
    if seeds := range(arguments.seeds):
        print_header(
            "Held-out loss, and then above fp32's", "optimizer", *(f"seed {k}" for k in seeds), "mean"
        )
        exact = {}
        for lr in arguments.lrs:
            exact[lr] = [final_loss(arguments, text, "torch", lr, seed) for seed in seeds]
            print_losses(f"fp32 at lr {lr:g}", exact[lr])
        lr = min(exact, key=lambda lr: sum(exact[lr]))
        rows = [(name, "") for name in arguments.optimizers if name not in EXACT]
        rows += [("leanstep", kind) for kind in ("compensated", "stochastic", "nearest") if arguments.bf16]
        for name, rounding in rows:
            gaps = [final_loss(arguments, text, name, lr, seed, rounding) - exact[lr][seed] for seed in seeds]
            print_losses(f"{name}, bf16 {rounding}" if rounding else name, gaps, "+")
    if arguments.error_steps:
        print_header(f"Update error, at lr {lr:g}", "optimizer", "error")
        for name, error in update_errors(arguments, text, lr).items():
            print_row([name, f"{error:.1%}"])


if __name__ == "__main__":
    main()

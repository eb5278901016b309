"""The trials of `leanstep check`. Each raises Mismatch if leanstep's result is wrong."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import leanstep
from leanstep.backends.self_check import Mismatch, differs
from leanstep.cli.training import timed
from leanstep.engine.optimizer import FusedOptimizer

Build = Callable[..., Any]

CPU = torch.device("cpu")
SHAPES = (40, 256), (9, 5, 47), (301,)
STEPS = 3

DECAYED: dict[str, Any] = {"lr": 0.25, "weight_decay": 0.125}
"""Steps as large as the weights, so that a small fault in one shows."""

WIDTHS = 32, 16, 8
OPTIMIZERS: dict[str, tuple[Build, tuple[int, ...]]] = {
    "AdamW": (partial(leanstep.AdamW, **DECAYED), (*WIDTHS, 4)),
    "Adam": (partial(leanstep.Adam, **DECAYED), (*WIDTHS, 4)),
    "FairseqAdam": (partial(leanstep.FairseqAdam, **DECAYED), (*WIDTHS, 4)),
    "AnalysisAdam": (partial(leanstep.AnalysisAdam, **DECAYED), (*WIDTHS, 4)),
    "AdEMAMix": (partial(leanstep.AdEMAMix, **DECAYED, t_alpha=8, t_beta3=5), WIDTHS),
    "Lion": (partial(leanstep.Lion, **DECAYED, betas=(0.9123, 0.99)), WIDTHS),
    "SGD": (partial(leanstep.SGD, **DECAYED, momentum=0.9), WIDTHS),
    "RMSprop": (partial(leanstep.RMSprop, **DECAYED), WIDTHS),
    "Adagrad": (partial(leanstep.Adagrad, **DECAYED), WIDTHS),
    "LAMB": (partial(leanstep.LAMB, **DECAYED), WIDTHS),
    "LARS": (partial(leanstep.LARS, lr=200.0), WIDTHS),
    "SM3": (partial(leanstep.SM3, **DECAYED, momentum=0.9), WIDTHS),
}


class Trial(NamedTuple):
    name: str
    run: Callable[[], str]
    """Returns the back end that ran."""


class Timing(NamedTuple):
    parameters: int
    leanstep_ms: float
    torch_ms: float
    ratio: float
    """The median of each round's ratio."""


def _params(device: torch.device, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in SHAPES]


def _give_grads(params: Sequence[Tensor], step: int, spoiled: bool = False) -> None:
    """Write into the gradients that are there, so that a CUDA graph finds them."""
    generator = torch.Generator().manual_seed(1 + step)
    for param in params:
        values = torch.randn(param.shape, generator=generator)
        if spoiled:
            values.view(-1)[-9] = math.nan
        if param.grad is None:
            param.grad = torch.empty_like(param)
        param.grad.copy_(values)


def _params_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return optimizer.param_groups[0]["params"]


def _compare(ours: FusedOptimizer, reference: FusedOptimizer) -> str:
    for param, twin in zip(_params_of(ours), _params_of(reference), strict=True):
        if differs(param.detach().cpu(), twin.detach().cpu(), param.dtype):
            raise Mismatch("the weights differ")
        moments = ours.moments(param)
        for name, expected in reference.moments(twin).items():
            if differs(moments[name].cpu(), expected.cpu(), reference.state[twin][name].dtype):
                raise Mismatch(f"the values of {name} differ")
    if ours.skipped() != reference.skipped():
        raise Mismatch("the count of skipped elements differs")
    return str(ours.memory()["backend"])


def _against_reference(build: Build, device: torch.device, dtype: torch.dtype, **options: Any) -> str:
    """Each step starts from the reference's weights and state, so that rounding cannot add up."""
    ours = build(_params(device, dtype), min_quantized_numel=0, **options)
    reference = build(_params(CPU, dtype), min_quantized_numel=0, **options, backend="torch")
    for step in range(STEPS):
        ours.load_state_dict(reference.state_dict())
        for param, twin in zip(_params_of(ours), _params_of(reference), strict=True):
            param.detach().copy_(twin)
        for optimizer in (ours, reference):
            _give_grads(_params_of(optimizer), step, spoiled=step == 1)
            optimizer.step()
        backend = _compare(ours, reference)
    return backend


def _against_torch(device: torch.device) -> str:
    ours = leanstep.AdamW(_params(device), 0.01, state_bits=32)
    theirs = torch.optim.AdamW(_params(CPU), 0.01)
    for step, optimizer in itertools.product(range(10), (ours, theirs)):
        _give_grads(_params_of(optimizer), step)
        optimizer.step()
    for param, twin in zip(_params_of(ours), _params_of(theirs), strict=True):
        if differs(param.detach().cpu(), twin.detach(), param.dtype):
            raise Mismatch("the weights differ")
    return str(ours.memory()["backend"])


def _graph_replay(device: torch.device) -> str:
    captured, eager = (leanstep.AdamW(_params(device), torch.tensor(0.01, device=device)) for _ in range(2))
    for optimizer in (captured, eager):
        _give_grads(_params_of(optimizer), 0)
        optimizer.step()
    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured.step()
        for step in range(1, 1 + STEPS):
            for optimizer in (captured, eager):
                optimizer.param_groups[0]["lr"].fill_(0.01 * step)
                _give_grads(_params_of(optimizer), step)
            graph.replay()
            eager.step()
    return _compare(captured, eager)


def _host_offload(device: torch.device) -> str:
    offloaded, resident = (leanstep.AdamW(_params(device), offload=place) for place in ("host", None))
    for step, optimizer in itertools.product(range(STEPS), (offloaded, resident)):
        _give_grads(_params_of(optimizer), step)
        optimizer.step()
    if not offloaded.memory()["places"].get("host"):
        raise Mismatch("the state has not left the GPU")
    return _compare(offloaded, resident)


def trials(device: torch.device) -> Iterator[Trial]:
    yield Trial("AdamW, 32 bits, beside torch.optim.AdamW", partial(_against_torch, device))
    for name, (build, widths) in OPTIMIZERS.items():
        for bits in widths:
            run = partial(_against_reference, build, device, torch.float32, state_bits=bits)
            yield Trial(f"{name}, {bits} bits", run)
    adamw = partial(_against_reference, OPTIMIZERS["AdamW"][0], device)
    yield Trial("AdamW, 8 bits, bfloat16 weights", partial(adamw, torch.bfloat16))
    yield Trial("AdamW, 8 bits, float16 weights", partial(adamw, torch.float16))
    yield Trial("AdamW, 8 bits, compensated", partial(adamw, torch.bfloat16, weight_rounding="compensated"))
    yield Trial("AdamW, 8 bits, max_grad_norm", partial(adamw, torch.float32, max_grad_norm=20))
    if device.type == "cuda":
        yield Trial("Host offload", partial(_host_offload, device))
        yield Trial("CUDA graph replay", partial(_graph_replay, device))  # last: a failure spoils the stream


def time_adamw(device: torch.device, rounds: int = 15) -> Timing:
    """8-bit AdamW and torch's fused one take turns on fp32 matrices. Together they need 18 bytes a weight."""
    count = 16
    if device.type == "cuda":
        count = max(1, min(128, torch.cuda.mem_get_info(device)[0] // (36 << 20)))
    params = [torch.randn(1024, 1024, device=device, requires_grad=True) for _ in range(count)]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizers = leanstep.AdamW(params), torch.optim.AdamW(params, fused=True)
    seconds = [[timed(optimizer.step, device) for optimizer in optimizers] for _ in range(2 + rounds)][2:]
    ours, theirs = (1e3 * statistics.median(column) for column in zip(*seconds, strict=True))
    return Timing(count << 20, ours, theirs, statistics.median(a / b for a, b in seconds))

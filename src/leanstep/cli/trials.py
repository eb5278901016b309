"""The trials of `leanstep check`. Each raises Mismatch if leanstep's result is wrong."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import leanstep
from leanstep.backends.self_check import Mismatch, differs
from leanstep.cli.training import timed
from leanstep.engine.optimizer import Optimizer

CPU = torch.device("cpu")
SHAPES = (40, 256), (9, 5, 47), (301,)
STEPS = 3
WITH_FOUR_BITS = "AdamW", "Adam", "FairseqAdam", "AnalysisAdam"

LARGE_STEPS = {"lr": 0.25, "weight_decay": 0.125}
"""Steps as large as the weights, so that a small fault in a step shows."""

OPTIMIZERS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(WITH_FOUR_BITS, LARGE_STEPS),
    "AdEMAMix": {**LARGE_STEPS, "t_alpha": 8, "t_beta3": 5},
    "Lion": {**LARGE_STEPS, "betas": (0.9123, 0.99)},
    "SGD": {**LARGE_STEPS, "momentum": 0.9},
    **dict.fromkeys(("RMSprop", "Adagrad", "LAMB"), LARGE_STEPS),
    "LARS": {"lr": 200.0},
    "Adafactor": LARGE_STEPS,
    "FairseqAdafactor": {**LARGE_STEPS, "relative_step": False, "beta1": 0.5},
    "CAME": {**LARGE_STEPS, "lr": 0.025},
    "Prodigy": {**LARGE_STEPS, "d0": 1.0},
    "AdamWScheduleFree": LARGE_STEPS,
    "SparseAdam": {"lr": 0.25},
    "SM3": {**LARGE_STEPS, "momentum": 0.9},
}
"""The hyperparameters of each class."""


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


def _params_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return optimizer.param_groups[0]["params"]


def _set_grads(optimizer: torch.optim.Optimizer, step: int, with_nan: bool = False) -> None:
    """Write into the existing gradients, because a CUDA graph holds their addresses."""
    generator = torch.Generator().manual_seed(1 + step)
    for param in _params_of(optimizer):
        values = torch.randn(param.shape, generator=generator)
        if with_nan:
            values.view(-1)[-9] = math.nan
        if isinstance(optimizer, leanstep.SparseAdam):
            values[step] = 0
            param.grad = values.to(param).to_sparse(1)
            continue
        if param.grad is None:
            param.grad = torch.empty_like(param)
        param.grad.copy_(values)


def _train(steps: int, *optimizers: torch.optim.Optimizer) -> None:
    for step, optimizer in itertools.product(range(steps), optimizers):
        _set_grads(optimizer, step)
        optimizer.step()


def _compare(ours: Optimizer, reference: torch.optim.Optimizer) -> str:
    """Compare the weights, and the state if both optimizers are leanstep's. Return our back end."""
    pairs = list(zip(_params_of(ours), _params_of(reference), strict=True))
    if any(differs(param.detach().cpu(), twin.detach().cpu(), param.dtype) for param, twin in pairs):
        raise Mismatch("the weights differ")
    if isinstance(reference, Optimizer):
        for param, twin in pairs:
            moments = ours.moments(param)
            for name, expected in reference.moments(twin).items():
                if differs(moments[name].cpu(), expected.cpu(), reference.state[twin][name].dtype):
                    raise Mismatch(f"the values of {name} differ")
        if ours.skipped() != reference.skipped():
            raise Mismatch("the count of skipped elements differs")
    return str(ours.memory()["backend"])


def _against_reference(name: str, device: torch.device, dtype: torch.dtype, **options: Any) -> str:
    """Each step starts from the reference's weights and state, so that rounding errors cannot add up."""
    build = partial(getattr(leanstep, name), min_quantized_numel=0, **OPTIMIZERS[name], **options)
    ours = build(_params(device, dtype))
    reference = build(_params(CPU, dtype), backend="torch")
    for step in range(STEPS):
        ours.load_state_dict(reference.state_dict())
        for param, twin in zip(_params_of(ours), _params_of(reference), strict=True):
            param.detach().copy_(twin)
        for optimizer in (ours, reference):
            _set_grads(optimizer, step, with_nan=step == 1)
            optimizer.step()
        backend = _compare(ours, reference)
    return backend


def _against_muon(name: str, device: torch.device, bits: int) -> str:
    """The iteration runs in bfloat16, so two devices agree only to a few percent of the distance moved."""
    start = _params(CPU)
    build = partial(getattr(leanstep, name), lr=0.25, flatten=False, state_bits=bits)
    ours = build(_params(device))
    reference = build(_params(CPU), backend="torch")
    _train(STEPS, ours, reference)
    for param, twin, before in zip(_params_of(ours), _params_of(reference), start, strict=True):
        if not (param.cpu() - twin).norm() <= 0.05 * (twin - before).norm():
            raise Mismatch("the weights differ")
    return str(ours.memory()["backend"])


def _packed_gradients(device: torch.device) -> str:
    runs = [leanstep.SGD(_params(device), 1, grad_bits=8, min_quantized_numel=0)]
    runs.append(leanstep.SGD(_params(CPU), 1, grad_bits=8, min_quantized_numel=0, backend="torch"))
    for optimizer in runs:
        params = _params_of(optimizer)
        for _ in range(2):
            torch.autograd.backward(params, [param.detach() / 4 for param in params])
        torch.nn.utils.clip_grad_norm_(params, 20)
        optimizer.step()
    for param, twin in zip(*map(_params_of, runs), strict=True):
        if not (param.cpu() - twin).norm() <= 1e-3 * twin.norm():
            raise Mismatch("the weights differ")
    return str(runs[0].memory()["backend"])


def _against_torch(device: torch.device) -> str:
    ours = leanstep.AdamW(_params(device), 0.01, state_bits=32)
    theirs = torch.optim.AdamW(_params(CPU), 0.01)
    _train(10, ours, theirs)
    return _compare(ours, theirs)


def _graph_replay(device: torch.device) -> str:
    captured, eager = (leanstep.AdamW(_params(device), torch.tensor(0.01, device=device)) for _ in range(2))
    _train(1, captured, eager)
    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured.step()
        for step in range(1, 1 + STEPS):
            for optimizer in (captured, eager):
                optimizer.param_groups[0]["lr"].fill_(0.01 * step)
                _set_grads(optimizer, step)
            graph.replay()
            eager.step()
    return _compare(captured, eager)


def _host_offload(device: torch.device) -> str:
    offloaded, resident = (leanstep.AdamW(_params(device), offload=place) for place in ("host", None))
    _train(STEPS, offloaded, resident)
    if not offloaded.memory()["places"].get("host"):
        raise Mismatch("the state has not left the GPU")
    return _compare(offloaded, resident)


def trials(device: torch.device) -> Iterator[Trial]:
    yield Trial("AdamW, 32 bits, beside torch.optim.AdamW", partial(_against_torch, device))
    for name in OPTIMIZERS:
        for bits in (32, 16, 8, 4) if name in WITH_FOUR_BITS else (32, 16, 8):
            run = partial(_against_reference, name, device, torch.float32, state_bits=bits)
            yield Trial(f"{name}, {bits} bits", run)
    for name, bits in itertools.product(("Muon", "NorMuon"), (32, 16, 8)):
        yield Trial(f"{name}, {bits} bits", partial(_against_muon, name, device, bits))
    yield Trial("SGD, 8-bit gradients", partial(_packed_gradients, device))
    adamw = partial(_against_reference, "AdamW", device)
    yield Trial("AdamW, 8 bits, bfloat16 weights", partial(adamw, torch.bfloat16))
    yield Trial("AdamW, 8 bits, float16 weights", partial(adamw, torch.float16))
    yield Trial("AdamW, 8 bits, compensated", partial(adamw, torch.bfloat16, weight_rounding="compensated"))
    yield Trial("AdamW, 8 bits, max_grad_norm", partial(adamw, torch.float32, max_grad_norm=20))
    if device.type == "cuda":
        yield Trial("Host offload", partial(_host_offload, device))
        yield Trial("CUDA graph replay", partial(_graph_replay, device))  # last: a failure spoils the stream


def time_adamw(device: torch.device, rounds: int = 15) -> Timing:
    """Time 8-bit AdamW and torch's fused AdamW in turns. Together they need 18 bytes per fp32 weight."""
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

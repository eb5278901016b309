"""Every optimizer, for the suites that all of them must pass. A new one joins with a line in ENTRIES."""

import math
from typing import NamedTuple

import prodigyopt
import torch

import leanstep


class Paper(torch.optim.Optimizer):
    """A paper's algorithm in plain torch. `update(p, g, state, t, **options)` returns the new weights."""

    def __init__(self, update, params, **options):
        super().__init__(params, options)
        self.update = update

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state["t"] = state.get("t", 0) + 1
            options = {**self.defaults}
            g = -p.grad if options.pop("maximize", False) else p.grad
            p.copy_(self.update(p, g, state, state["t"], **options))


def average(state, key, value, beta):
    state[key] = beta * state.get(key, 0) + (1 - beta) * value
    return state[key]


def lion(p, g, state, t, lr, weight_decay):
    c = 0.9 * state.get("m", 0) + 0.1 * g
    average(state, "m", g, 0.99)
    return p - lr * (c.sign() + weight_decay * p)


def ademamix(p, g, state, t, lr, weight_decay, t_alpha=1, t_beta3=1):
    first, last, share = math.log(0.9), math.log(0.9999), min(t / t_beta3, 1)
    slow = average(state, "s", g, math.exp(first * last / ((1 - share) * last + share * first)))
    m, v = average(state, "m", g, 0.9) / (1 - 0.9**t), average(state, "v", g * g, 0.999) / (1 - 0.999**t)
    return p - lr * ((m + min(5 * t / t_alpha, 5) * slow) / (v.sqrt() + 1e-8) + weight_decay * p)


def lamb(p, g, state, t, lr, weight_decay):
    m, v = average(state, "m", g, 0.9) / (1 - 0.9**t), average(state, "v", g * g, 0.999) / (1 - 0.999**t)
    u = m / (v.sqrt() + 1e-6) + weight_decay * p
    return p - lr * (p.norm() / u.norm() if p.any() and u.any() else 1) * u


def lars(p, g, state, t, lr, weight_decay):
    local = 0.001 * p.norm() / (g.norm() + weight_decay * p.norm()) if p.any() and g.any() else 1
    state["v"] = 0.9 * state.get("v", 0) + lr * local * (g + weight_decay * p)
    return p - state["v"]


def orthogonal(u):
    x = (u.mT if u.shape[-2] > u.shape[-1] else u) / u.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.mT if u.shape[-2] > u.shape[-1] else x


def adamw_direction(g, state, t, eps):
    m, v = average(state, "m", g, 0.9) / (1 - 0.9**t), average(state, "v", g * g, 0.95) / (1 - 0.95**t)
    return m / (v.sqrt() + eps)


def muon(p, g, state, t, lr, weight_decay):
    if p.dim() < 2:
        return p - lr * (adamw_direction(g, state, t, 1e-7) + weight_decay * p)
    o = orthogonal(0.05 * g + 0.95 * average(state, "m", g, 0.95))
    return p - lr * (max(1, p.shape[-2] / p.shape[-1]) ** 0.5 * o + weight_decay * p)


def normuon(p, g, state, t, lr, weight_decay, cautious_wd=False):
    if p.dim() < 2:
        u = adamw_direction(g, state, t, 1e-8)
    else:
        o = orthogonal(average(state, "m", g, 0.95))
        n = o / (average(state, "v", o.square().mean(-1, keepdim=True), 0.95).sqrt() + 1e-8)
        before, after = (x.norm(dim=(-2, -1), keepdim=True) for x in (o, n))
        u = (p.shape[-2] / p.shape[-1]) ** 0.5 * n * before / after.clamp(min=1e-8)
    return p - lr * (u + weight_decay * p * (u * p >= 0 if cautious_wd else 1))


def factored(state, key, x, beta):
    if x.dim() < 2:
        return average(state, key, x, beta)
    rows, columns = (average(state, (key, axis), x.mean(axis, keepdim=True), beta) for axis in (-1, -2))
    return rows / rows.mean(-2, keepdim=True) * columns


def clipped(u):
    return u / max(1, u.square().mean().sqrt())


def fairseq_adafactor(p, g, state, t, lr, weight_decay, beta1, relative_step):
    size = lr * max(1e-3, p.square().mean().sqrt())
    u = clipped(g / factored(state, "v", g * g + 1e-30, 1 - t**-0.8).sqrt())
    return p * (1 - size * weight_decay) - average(state, "m", size * u, beta1)


def came(p, g, state, t, lr, weight_decay):
    u = clipped(g / factored(state, "v", g * g + 1e-30, 0.999).sqrt())
    m = average(state, "m", u, 0.9)
    spread = factored(state, "s", (u - m) ** 2 + 1e-16, 0.9999).sqrt() if p.dim() > 1 else 1
    return p - lr * (m / spread + weight_decay * p)


def schedule_free(p, g, state, t, lr, weight_decay):
    """The paper's three points, from y and the distance between x and z."""
    gap = state.get("gap", 0)
    x, z = p - 0.1 * gap, p + 0.9 * gap
    v = average(state, "v", g * g, 0.999) / (1 - 0.999**t)
    z = z - lr * (g / (v.sqrt() + 1e-8) + weight_decay * p)
    x = x + (z - x) / t
    state["gap"] = z - x
    return 0.9 * x + 0.1 * z


class Prodigy(prodigyopt.Prodigy):
    def __init__(self, params, maximize=False, **options):
        super().__init__(params, **options)
        self.maximize = maximize

    def step(self):
        for p in self.param_groups[0]["params"] if self.maximize else ():
            p.grad = -p.grad
        super().step()


class SparseAdam(leanstep.SparseAdam):
    """Takes each dense gradient as a sparse one with every row."""

    def __init__(self, params, weight_decay=0, **options):
        assert weight_decay == 0
        super().__init__(params, **options)

    def _update(self, groups, bucket=None):
        dense = {p: p.grad for group in (bucket[1] if bucket else groups) for p in group.params}
        for p, grad in dense.items():
            if grad is not None:
                p.grad = all_rows(torch.empty(p.shape, dtype=p.dtype, device=p.device).copy_(grad))
        try:
            super()._update(groups, bucket)
        finally:
            for p, grad in dense.items():
                p.grad = grad


def all_rows(grad):
    rows = torch.arange(len(grad), device=grad.device)[None] if grad.dim() else torch.zeros(0, 1)
    return torch.sparse_coo_tensor(
        rows, grad if grad.dim() else grad[None], grad.shape, check_invariants=True
    )


def sparse_adam(p, g, state, t, lr, weight_decay=0):
    m, v = average(state, "m", g, 0.9), average(state, "v", g * g, 0.999)
    return p - lr * (1 - 0.999**t) ** 0.5 / (1 - 0.9**t) * m / (v.sqrt() + 1e-8)


class Entry(NamedTuple):
    cls: type
    options: dict
    reference: object
    """A torch class, or a paper's update."""
    size: float
    """Bytes of state per parameter."""
    error: float
    """The most update error that the default width may have, on gradients of many sizes."""
    ours: dict = {}  # noqa: RUF012
    """Options that the reference does not take."""
    tolerance: float = 1e-4
    """How far 32-bit state may be from the reference, over the distance moved. Muon iterates in bfloat16."""

    def build(self, params, **options):
        return self.cls(params, **{**self.options, **self.ours, **options})

    def build_reference(self, params, **options):
        options = {**self.options, **options}
        is_class = isinstance(self.reference, type)
        return self.reference(params, **options) if is_class else Paper(self.reference, params, **options)


DECAYED = {"lr": 0.01, "weight_decay": 0.1}
ENTRIES = {
    "AdamW": Entry(leanstep.AdamW, DECAYED, torch.optim.AdamW, 2.04, 0.07),
    "AdamW 4-bit": Entry(leanstep.AdamW, DECAYED, torch.optim.AdamW, 1.07, 0.4, {"state_bits": 4}),
    "Lion": Entry(leanstep.Lion, DECAYED, lion, 1.02, 0.22),
    "AdEMAMix": Entry(leanstep.AdEMAMix, {**DECAYED, "t_alpha": 8, "t_beta3": 5}, ademamix, 4.04, 0.07),
    "SGD": Entry(leanstep.SGD, {**DECAYED, "momentum": 0.9, "dampening": 0.3}, torch.optim.SGD, 1.02, 0.04),
    "RMSprop": Entry(leanstep.RMSprop, DECAYED, torch.optim.RMSprop, 1.02, 0.04),
    "RMSprop centered": Entry(
        leanstep.RMSprop, {**DECAYED, "momentum": 0.8, "centered": True}, torch.optim.RMSprop, 3.05, 0.05
    ),
    "Adagrad": Entry(
        leanstep.Adagrad,
        {**DECAYED, "lr_decay": 0.001, "initial_accumulator_value": 1e-4},
        torch.optim.Adagrad,
        1.02,
        0.08,
    ),
    "LAMB": Entry(leanstep.LAMB, DECAYED, lamb, 2.04, 0.07),
    "LARS": Entry(leanstep.LARS, {"lr": 2.0, "weight_decay": 0.1}, lars, 1.02, 0.04),
    "Adafactor": Entry(leanstep.Adafactor, DECAYED, torch.optim.Adafactor, 0.15, 1e-3),
    "FairseqAdafactor": Entry(
        leanstep.FairseqAdafactor,
        {**DECAYED, "beta1": 0.9, "relative_step": False},
        fairseq_adafactor,
        1.16,
        0.04,
    ),
    "CAME": Entry(leanstep.CAME, {**DECAYED, "lr": 0.003}, came, 1.3, 0.04),
    "Muon": Entry(leanstep.Muon, {**DECAYED, "lr": 0.05}, muon, 1.02, 0.15, tolerance=0.02),
    "NorMuon": Entry(leanstep.NorMuon, {**DECAYED, "lr": 0.05}, normuon, 1.04, 0.15, tolerance=0.02),
    "Prodigy": Entry(leanstep.Prodigy, {"lr": 1.0, "weight_decay": 0.1, "d0": 0.01}, Prodigy, 8.04, 0.07),
    "AdamWScheduleFree": Entry(leanstep.AdamWScheduleFree, {**DECAYED, "lr": 0.1}, schedule_free, 2.04, 0.07),
    "SparseAdam": Entry(SparseAdam, {"lr": 0.01}, sparse_adam, 2.04, 0.07),
}
RULES = [name for name, entry in ENTRIES.items() if not entry.ours]
"""Those that differ in their rule, and not only in how they are stored."""
IN_TORCH = [name for name in RULES if ENTRIES[name].reference.__module__.startswith("torch.")]
BY_TENSOR = [name for name in ENTRIES if name != "Prodigy"]
"""Those in which a tensor's step does not depend on the other tensors."""

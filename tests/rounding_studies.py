"""Measurements of resonance and bias in the rounding. benchmarks/rounding.py takes them at full size."""

import math
from functools import partial

import torch

import leanstep
from leanstep.codecs.residual import join

SGD = partial(leanstep.SGD, lr=0.1 / 128)
ADAM = partial(leanstep.Adam, lr=1e-2)

ROUNDED = {
    "bf16 weights": (SGD, torch.bfloat16, {}),
    "fp16 weights": (partial(SGD, lr=0.3 / 1024), torch.float16, {}),
    "compensated weights": (partial(SGD, lr=1e-5), torch.bfloat16, {"weight_rounding": "compensated"}),
    "8-bit gradients": (SGD, torch.float32, {"grad_bits": 8}),
    "minifloat, 0.99": (partial(SGD, momentum=0.99), torch.float32, {"state_bits": 8}),
    "minifloat, 0.9": (partial(SGD, momentum=0.9), torch.float32, {"state_bits": 8}),
    "bf16 momentum, 0.99": (partial(SGD, momentum=0.99), torch.float32, {"state_bits": 16}),
    "bf16 momentum, 0.9": (partial(SGD, momentum=0.9), torch.float32, {"state_bits": 16}),
    "Lion": (partial(leanstep.Lion, lr=1e-3), torch.float32, {"state_bits": 8}),
    "schedule-free": (partial(leanstep.AdamWScheduleFree, lr=1e-3), torch.float32, {"state_bits": 8}),
    "window": (partial(leanstep.RMSprop, lr=1e-2, alpha=0.999), torch.float32, {"state_bits": 8}),
    "Adam, 16 bits": (ADAM, torch.float32, {"state_bits": 16}),
    "Adam, 8 bits": (ADAM, torch.float32, {"state_bits": 8}),
    "Adam, 8 bits, β₁ 0.99": (partial(ADAM, betas=(0.99, 0.999)), torch.float32, {"state_bits": 8}),
    "Adam, 4 bits": (ADAM, torch.float32, {"state_bits": 4}),
}


def _weights(optimizer):
    (param,) = optimizer.param_groups[0]["params"]
    residual = optimizer.state[param].get("weight_residual")
    return param.detach().float() if residual is None else join(param.detach(), residual)


def resonance(name, periods, width, steps):
    """For each period of the gradients, the dither's error over that of random rounding.

    The first row is for one step's update, and the second for the weights. Each error is the distance from an
    exact run, as a root mean square over the second half. With a random step count the noise is random too.
    All counts are so large that they change no formula.
    """
    build, dtype, options = ROUNDED[name]
    generator = torch.Generator().manual_seed(0)
    periods = torch.tensor(periods)
    table = torch.randn(int(periods.max()), width, generator=generator)
    # Without a mean the weights stay in one binade. A constant gradient keeps a hundredth of its own.
    means = 0.99 * table.cumsum(0)[periods - 1] / periods[:, None]
    start = (1.25 + torch.rand(len(periods), width, generator=generator) / 2).to(dtype)
    params = [torch.nn.Parameter(start.to(own, copy=True)) for own in (dtype, dtype, torch.float32)]
    optimizers = [
        build([x], **own) for x, own in zip(params, (options, options, {"state_bits": 32}), strict=True)
    ]
    squares = torch.zeros(2, 2, len(periods))
    for step in range(steps):
        grad = table[step % periods].sub_(means).to(dtype)
        counts = 10**6 + step, int(torch.randint(10**6, 2**32, (), generator=generator)), 10**6 + step
        is_measured = step >= steps // 2 and step % 37 == 0
        before = torch.stack(list(map(_weights, optimizers))) if is_measured else None
        for param, optimizer, count in zip(params, optimizers, counts, strict=True):
            if step:
                optimizer.state[param]["step"].fill_(count)
            if "grad_bits" in options:
                optimizer.zero_grad()
                param.backward(grad)
            else:
                param.grad = grad.to(param.dtype)
            optimizer.step()
        if is_measured:
            after = torch.stack(list(map(_weights, optimizers)))
            both = torch.stack([after - before, after], 1)
            squares += (both[:2] - both[2]).square().sum(3)
    dithered, random = squares
    return torch.where(dithered == random, 1, dithered / random).sqrt()  # Lion's signs may all be right


GRADIENTS = {
    "constant": lambda t, noise, uniform: 1 + 0 * noise,
    "steady noise": lambda t, noise, uniform: noise,
    "slowly decaying": lambda t, noise, uniform: noise * 0.1 ** (t / 10_000),
    "quickly decaying": lambda t, noise, uniform: noise * 0.001 ** (t / 10_000),
    "smoothly decaying": lambda t, noise, uniform: (1 + 0 * noise) * 0.01 ** (t / 10_000),
    "shrunk tenfold": lambda t, noise, uniform: noise * (1 if t < 500 else 0.1),
    "growing": lambda t, noise, uniform: noise * 1000 ** (t / 10_000),
    "sparse": lambda t, noise, uniform: noise * (uniform < 0.01),
    "spiking": lambda t, noise, uniform: noise * (1 + 99 * (uniform < 2e-4)),
}
"""From the step, normal numbers of mean 0.2, and uniform ones."""


def bias(name, beta2, spread, size, steps=10_000, **options):
    """For each tenth of the run, how much longer Adam's update is along the exact one. Then the last error.

    The logarithms of the elements' gradient sizes have the standard deviation `spread`.
    """
    generator = torch.Generator().manual_seed(0)
    sizes = (spread * torch.randn(size, generator=generator)).exp()
    ours, exact = (torch.nn.Parameter(torch.zeros(size)) for _ in range(2))
    settings = dict(lr=1, betas=(0.9, beta2), eps=1e-12)
    optimizers = (
        leanstep.Adam([ours], **settings, **options),
        torch.optim.Adam([exact], **settings, fused=True),
    )
    sums = torch.zeros(3, 10, dtype=torch.float64)
    for step in range(steps):
        noise = torch.randn(size, generator=generator) + 0.2
        ours.grad = exact.grad = GRADIENTS[name](step, noise, torch.rand(size, generator=generator)) * sizes
        for param, optimizer in zip((ours, exact), optimizers, strict=True):
            param.data.zero_()
            optimizer.step()
        if step % 5 == 0:
            u, wanted = ours.data, exact.data
            terms = u.dot(wanted), wanted.dot(wanted), (u - wanted).square().sum()
            sums[:, 10 * step // steps] += torch.stack(terms)
    return sums[0] / sums[1] - 1, math.sqrt(sums[2, 5:].sum() / sums[1, 5:].sum())


def weak_elements(beta1, size, steps=3000):
    """How much too far noisy elements travel, beside steady ones whose steps are 30 times as long.

    Their momentum has the smallest codes.
    """
    generator = torch.Generator().manual_seed(0)
    sizes = (0.5 * torch.randn(size, generator=generator)).exp()
    is_weak = torch.arange(size) % 4 == 0
    ours, exact = (torch.nn.Parameter(torch.zeros(size)) for _ in range(2))
    settings = dict(lr=1, betas=(beta1, 0.999))
    optimizers = leanstep.Adam([ours], **settings), torch.optim.Adam([exact], **settings, fused=True)
    for _ in range(steps):
        noise = torch.randn(size, generator=generator)
        ours.grad = exact.grad = torch.where(is_weak, noise + 1 / 30, 0.1 * noise + 1) * sizes
        for optimizer in optimizers:
            optimizer.step()
    moved, wanted = ours.data[is_weak], exact.data[is_weak]
    return float(moved.dot(wanted) / wanted.dot(wanted) - 1)

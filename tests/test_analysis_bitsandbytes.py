"""The report's row for bitsandbytes, against the library itself."""

import pytest
import torch
from helpers import clone, flat
from torch import nn

from leanstep.analysis import bitsandbytes as simulation
from leanstep.analysis import observe, report

real = pytest.importorskip("bitsandbytes", minversion="0.50")


def spread(signed):
    values = torch.randn(200, 256) * (4 * torch.randn(200, 256)).exp() * (torch.rand(200, 256) < 0.9)
    return values if signed else values.abs()


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("scale", [1, 1e-30])
def test_the_cpu_codes_are_the_librarys(signed, scale):
    values = spread(signed) * scale
    book = real.functional.create_dynamic_map(signed)
    codes, scales = torch.ops.bitsandbytes.quantize_blockwise(values, book, 256)
    assert torch.equal(simulation.encode_as_cpu(values, scales[:, None], signed), codes)


@pytest.mark.parametrize("signed", [True, False])
def test_the_cuda_codes_are_the_nearest_that_keep_a_negative_sign(signed):
    values = spread(signed)[:20]
    scales = values.abs().amax(1, keepdim=True)
    book = real.functional.create_dynamic_map(signed)
    distances = ((values / scales)[..., None] - book).abs()
    distances[(values < 0)[..., None] & (book >= 0)] = torch.inf
    assert torch.equal(simulation.encode_as_cuda(values, scales, signed).long(), distances.argmin(2))


def behind_a_sparse_relu(step):
    back = torch.randn(8, 128) * (torch.rand(8, 128) < 0.05)
    return back.T @ (torch.randn(8, 64) * torch.logspace(-3, 0, 64)) * 1e-2


GRADIENTS = {
    "normal": lambda step: torch.randn(128, 64),
    "sparse relu": behind_a_sparse_relu,
    "heavy tails": lambda step: torch.randn(128, 64) * (3 * torch.randn(128, 64)).exp(),
    "rare rows": lambda step: torch.randn(128, 64) * (torch.rand(128, 1) < 0.05),
    "dead columns": lambda step: torch.randn(128, 64) * (torch.arange(64) % 2),
    "shrinking": lambda step: torch.randn(128, 64) * 0.8**step,
    "all negative": lambda step: -torch.rand(128, 64),
    "one step in four": lambda step: None if step % 4 else -torch.rand(128, 64),
}


def compare(folder, shape, gradient, **options):
    """The report's error in the later half of 40 steps, and the library's."""
    model = nn.ParameterList([torch.zeros(shape)])
    copies = clone(model)
    exact = torch.optim.AdamW(model.parameters(), lr=1, weight_decay=0, **options)
    library = real.optim.AdamW8bit(copies, lr=1, weight_decay=0, **options)
    updates = []
    with observe(exact, model, folder):
        for step in range(40):
            grad = gradient(step)
            for optimizer, param in ((exact, model[0]), (library, copies[0])):
                param.detach().zero_()
                param.grad = grad
                optimizer.step()
            updates.append(torch.stack([flat(model), flat(copies)]))
    expected, actual = torch.cat(updates[20:], 1)
    (row,) = (line for line in str(report(folder)).splitlines() if line.startswith("bitsandbytes"))
    return float(row.split()[1].rstrip("%")) / 100, float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("kind", GRADIENTS)
def test_the_reported_error_is_the_librarys(kind, tmp_path):
    claimed, measured = compare(tmp_path, (128, 64), GRADIENTS[kind])
    assert claimed == pytest.approx(measured, rel=0.005, abs=0.0006)  # it is printed to a tenth of a percent


@pytest.mark.parametrize("size", [4095, 4096, 4100])
def test_small_tensors_and_partial_blocks_are_the_librarys(size, tmp_path):
    sizes = (2 * torch.randn(size)).exp()
    options = {"betas": (0.8, 0.95), "eps": 1e-3}
    claimed, measured = compare(tmp_path, size, lambda step: torch.randn(size) * sizes, **options)
    assert claimed == pytest.approx(measured, rel=0.005, abs=0.0006)
    assert (claimed == 0) == (size < 4096)

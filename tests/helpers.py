import copy
import io
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch

import leanstep

DATA = Path(__file__).parent / "data"
SMALL_MODEL = [(128, 64), (67, 131), (64,)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def make_params(shapes=SMALL_MODEL, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype)) for shape in shapes]


def clone(params, dtype=None):
    return [torch.nn.Parameter(p.detach().to(dtype or p.dtype, copy=True).contiguous()) for p in params]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_grads(params, step, scale=1.0):
    """Gradients that depend only on the step and the shapes, and that every float dtype holds exactly."""
    generator = torch.Generator().manual_seed(1000 + step)
    for param in params:
        grad = (torch.randn(param.shape, generator=generator) * 32).round() / 32
        param.grad = (grad * scale).to(param.device, param.dtype)


def train(optimizer, steps, first=0, scale=1.0):
    for step in range(first, first + steps):
        give_grads(params_of(optimizer), step, scale)
        optimizer.step()
    return optimizer


def through_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


def assert_identical(actual, expected):
    """Equal in every bit, dtype and key."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def assert_same_run(a, b):
    assert_identical(params_of(a), params_of(b))
    assert_identical(*([optimizer.state.get(p, {}) for p in params_of(optimizer)] for optimizer in (a, b)))


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten().cpu() for tensor in tensors])


def travel_error(actual, expected, start):
    """The distance between two runs, over the distance that the second has moved."""
    return float((flat(actual) - flat(expected)).norm() / (flat(expected) - flat(start)).norm())


@contextmanager
def thread_count(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def unchanged(optimizer, only_on=None):
    """Nothing changes in this context, or with `only_on`, nothing if it raises that."""

    def snapshot():
        options = [
            {k: repr(v) for k, v in group.items() if k != "params"} for group in optimizer.param_groups
        ]
        params = params_of(optimizer)
        return options, clone(params), copy.deepcopy([optimizer.state.get(p, {}) for p in params])

    def check():
        after = snapshot()
        assert after[0] == before[0]
        assert_identical(after[1:], before[1:])

    before = snapshot()
    try:
        yield
    except Exception as error:
        if isinstance(error, only_on or ()):
            check()
        raise
    if only_on is None:
        check()


def guarded(tensor, offset, guards):
    """A copy of `tensor` inside a larger buffer, whose margins go into `guards`."""
    buffer = torch.full((tensor.numel() + offset + 300,), 77, dtype=tensor.dtype, device=tensor.device)
    guards += [buffer[:offset], buffer[offset + tensor.numel() :]]
    return buffer[offset : offset + tensor.numel()].view(tensor.shape).copy_(tensor)


def run_python(*arguments, **environment):
    """Run a new Python, which must succeed, and return its result."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def plant(folder, file, right, wrong):
    """Copy the package into `folder`, with a fault in one file of its Triton back end."""
    package = folder / "leanstep"
    shutil.copytree(Path(leanstep.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    path = package / "backends" / "triton" / file
    text = path.read_text(encoding="utf-8")
    assert text.count(right) == 1
    path.write_text(text.replace(right, wrong), encoding="utf-8")


def oracle(name):
    return torch.load(DATA / f"{name}.pt", weights_only=True)


def start_of(case, device="cpu", step=0):
    """The parameters of a recorded run after so many steps."""
    tensors = [history[step - 1] for history in case["params"]] if step else case["init"]
    return [torch.nn.Parameter(tensor.to(device, copy=True)) for tensor in tensors]


def replay(optimizer, case, steps):
    """Take these steps of a recorded run. Return the parameters, and what the peer had."""
    params = params_of(optimizer)
    for step in steps:
        for param, grads in zip(params, case["grads"], strict=True):
            if isinstance(grads, dict):
                grad = torch.sparse_coo_tensor(
                    grads["indices"][step], grads["values"][step], param.shape, check_invariants=True
                )
            else:
                grad = grads[step].clone()
            param.grad = grad.to(param.device)
        optimizer.step()
    return [param.detach().cpu() for param in params], [history[steps[-1]] for history in case["params"]]


def assert_matches_oracle(actual, expected):
    """Within 2e-6, or one unit in the last place for half precision."""
    for a, b in zip(actual, expected, strict=True):
        if b.dtype == torch.float32:
            torch.testing.assert_close(a, b, rtol=0, atol=2e-6)
        else:
            assert (a.view(torch.int16).int() - b.view(torch.int16).int()).abs().max() <= 1

"""Importing the package, choosing a back end, and the kernel cache."""

import os

import pytest
import torch
from helpers import make_params, run_python, train, unchanged

import leanstep

STEP = """
import torch, leanstep
def step(cls=leanstep.AdamW, **options):
    param = torch.nn.Parameter(torch.ones(100_000))
    param.grad = torch.ones(100_000)
    optimizer = cls([param], lr=0.1, weight_decay=0.5, **options)
    optimizer.step()
    print(optimizer.memory()["backend"], round(param[-1].item(), 4), flush=True)
"""


def test_importing_is_silent_and_loads_no_back_end():
    code = """
import sys, torch, leanstep
assert not torch.cuda.is_initialized()
assert not {"numba", "leanstep.backends.triton", "matplotlib"} & set(sys.modules)
"""
    result = run_python("-c", code)
    assert (result.stdout, result.stderr) == ("", "")


def test_a_back_end_that_fails_to_load_gives_one_warning_and_the_same_result():
    block = (
        "import sys, warnings; sys.modules.update(numba=None, triton=None); warnings.simplefilter('always')"
    )
    result = run_python("-c", f"{block}\n{STEP}\nstep(); step(state_bits=32)")
    assert result.stdout.split() == ["torch", "0.85"] * 2
    assert result.stderr.count("numba back end failed to load (ModuleNotFoundError") == 1


def test_naming_a_back_end_that_cannot_run_is_an_error(monkeypatch):
    optimizer = leanstep.AdamW(make_params(dtype=torch.float64), backend="numba")
    with unchanged(optimizer), pytest.raises(RuntimeError, match=r"numba.*float64.*auto"):
        train(optimizer, 1)
    monkeypatch.setattr("leanstep.backends.cpu.load", lambda *_: 1 / 0)
    optimizer = leanstep.AdamW(make_params(), backend="numba")
    with unchanged(optimizer), pytest.raises(RuntimeError, match=r"failed to load \(ZeroDivisionError"):
        train(optimizer, 1)


def test_the_disk_cache_is_used_and_tells_kernels_apart(tmp_path):
    code = f"{STEP}\nstep(); step(leanstep.Adam); step(maximize=True)"
    cold, warm = (
        run_python("-c", code, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1") for _ in range(2)
    )
    for result in (cold, warm):
        results = [line for line in result.stdout.splitlines() if not line.startswith("[cache]")]
        assert results == ["numba 0.85", "numba 0.9", "numba 1.05"]
    assert "data saved" in cold.stdout and "data saved" not in warm.stdout and "data loaded" in warm.stdout


def test_new_shapes_and_rates_compile_nothing(monkeypatch):
    train(leanstep.AdamW(make_params(), max_grad_norm=1), 1)
    monkeypatch.setattr("numba.cfunc", None)
    params = make_params([(n, 200) for n in range(5, 35)])
    optimizer = leanstep.AdamW(params, max_grad_norm=1, backend="numba")
    for step in range(50):
        optimizer.param_groups[0]["lr"] = 1e-3 / (1 + step)
        train(optimizer, 1, step)
    assert optimizer.state[params[0]]["step"] == 50


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("before", "form"), [(0, "contiguous_format"), (1, "contiguous_format"), (0, "channels_last")]
)
def test_stepping_in_a_forked_child(before, form):
    code = f"""{STEP}
import os, signal
torch.set_num_threads(2)
param = torch.nn.Parameter(torch.ones(100, 100, 3, 3).to(memory_format=torch.{form}))
param.grad = torch.ones_like(param)
optimizer = leanstep.AdamW([param])
for _ in range({before}):
    optimizer.step()
if os.fork() == 0:
    signal.alarm(60)
    optimizer.step()
    os._exit(int(optimizer.state[param]["step"]))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_python("-c", code).stdout.strip() == str(before + 1)

"""Long runs, threads, Ctrl-C, and installs that several processes share."""

import gc
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, give_grads, make_params, run_python, train

import leanstep
from leanstep.engine.batches import Batch

STEP = """
import torch, leanstep
param = torch.nn.Parameter(torch.ones(5000))
param.grad = torch.ones(5000)
leanstep.AdamW([param], 0.1, weight_decay=0.5, backend="numba").step()
print(leanstep.__file__, round(param.mean().item(), 4))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_20000_steps_take_no_more_memory(kernel):
    if kernel.emulated:
        pytest.skip("too slow")
    params = make_params([(4096,)] + [(3,)] * 32, device=kernel.device)
    optimizer, sizes = train(leanstep.AdamW(params), 1), []
    for steps in (1000, 19_000):
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 1e-3 / (1 + step)
            params[0].grad = None if step % 100 == 50 else torch.ones_like(params[0])
            optimizer.step()
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        sizes.append(
            (resident, sys.getallocatedblocks(), params[0].is_cuda and torch.cuda.memory_allocated())
        )
    resident, objects, on_gpu = (after - before for before, after in zip(*sizes, strict=True))
    assert resident < 1 << 20 and objects < 500 and on_gpu == 0


def test_two_threads_step_their_own_optimizers_or_a_shared_one(compiled):
    def build():
        params = make_params([(300, 301), (5,)], device=compiled.device)
        give_grads(params, 0)
        return leanstep.LAMB(params, max_grad_norm=1, backend=compiled.backend)

    def run(optimizer, steps=20):
        for _ in range(steps):
            optimizer.step()
        return optimizer

    with ThreadPoolExecutor(2) as pool:
        for optimizer in pool.map(run, [build(), build()]):
            assert_same_run(optimizer, run(build()))
        shared, _ = pool.map(run, [build()] * 2)
    assert_same_run(shared, run(build(), 40))


def test_ctrl_c_waits_until_every_tensor_has_stepped(monkeypatch):
    expected, optimizer = (train(leanstep.AdamW(make_params()), steps) for steps in (2, 1))
    step, handler = Batch.step, signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(Batch, "step", lambda *x: (signal.raise_signal(signal.SIGINT), step(*x)))
    try:
        with pytest.raises(KeyboardInterrupt):
            train(optimizer, 1, 1)
    finally:
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert_same_run(optimizer, expected)


def test_a_read_only_install_with_no_home(tmp_path):
    """Files in the place of the caches' folders stop root too, whom permissions would not."""
    package = tmp_path / "leanstep"
    shutil.copytree(Path(leanstep.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    for source in package.rglob("__init__.py"):
        source.with_name("__pycache__").touch()
    (home := tmp_path / "home").touch()
    before = set(tmp_path.rglob("*"))
    places = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(home))
    result = run_python("-W", "error::RuntimeWarning", "-c", STEP, PYTHONPATH=str(tmp_path), **places)
    assert result.stdout.split() == [str(package / "__init__.py"), "0.85"]
    assert set(tmp_path.rglob("*")) == before


def test_processes_share_one_kernel_cache_and_survive_its_damage(tmp_path):
    def run(_):
        return run_python("-c", STEP, NUMBA_CACHE_DIR=str(tmp_path)).stdout.split()[-1]

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(run, range(2))) == {"0.85"}
    files = list(tmp_path.rglob("*.nb[ci]"))
    assert files
    for file in files:
        file.write_bytes(file.read_bytes()[:40])
    assert run(None) == "0.85"

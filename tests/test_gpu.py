"""What only a GPU shows, and as much of it as a compiler alone can."""

import json
from pathlib import Path

import pytest
import torch
from helpers import (
    assert_identical,
    assert_same_run,
    clone,
    give_grads,
    make_params,
    run_python,
    through_file,
    train,
    unchanged,
)

import leanstep
from leanstep.backends.upload import by_value


@pytest.mark.parametrize("gpu", ["cuda 75 32 0", "hip gfx942 64 2"])
def test_kernels_compile_once_and_launch_once_for_a_batch(gpu):
    pytest.importorskip("triton")
    report = json.loads(run_python(Path(__file__).with_name("compile_for_gpu.py"), *gpu.split()).stdout)
    assert sorted(report["first"]["compiled"]) == ["add_up", "advance", "step", "sums"]
    assert report["many"] == {"compiled": [], "launched": ["sums", "add_up", "advance", "step"]}
    assert all("step" in variant["launched"] for variant in report["variants"])
    assert report["sm3"]["launched"] == ["advance", "link", "step", "link"]
    assert report["probe"] == "_address_of"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_numbers_sent_by_value_arrive_exactly(device):
    for numbers, dtype in (([0, 2**47 + 1, 5] * 99, torch.int64), ([0.999, 0.0, 1e-300], torch.float64)):
        assert by_value(numbers, dtype, torch.device(device)).tolist() == numbers


@pytest.mark.emulated(capability=60)
def test_a_gpu_that_is_too_old_gets_a_short_message(first_use, capfd):
    with pytest.raises(RuntimeError, match=r"needs compute capability 7.0 or more, and this GPU has 6.0"):
        train(leanstep.Lion(make_params(), weight_rounding="nearest", maximize=True, backend="triton"), 1)
    assert capfd.readouterr() == ("", "")


@pytest.mark.emulated
def test_a_missing_compiler_is_named_with_its_cure(first_use, monkeypatch):
    def load(*_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr("leanstep.backends.triton.load", load)
    monkeypatch.setattr("leanstep.backends._NATIVE", {"cpu": "triton"})
    with pytest.warns(RuntimeWarning, match="Failed to find C compiler.*gcc python3-dev.*Windows"):
        assert train(leanstep.AdamW(make_params()), 1).memory()["backend"] == "torch"


@pytest.mark.emulated
@pytest.mark.parametrize("name", ["sums", "add_up"])
def test_the_kernels_for_norms_load_before_a_step_and_have_a_fallback(name, first_use, monkeypatch):
    from leanstep.backends import triton

    monkeypatch.setenv("LEANSTEP_SELF_CHECK", "0")
    monkeypatch.setattr(triton, "load", triton.load.__wrapped__)
    monkeypatch.setattr(getattr(triton.kernels, name), "run", None)
    monkeypatch.setattr("leanstep.backends._NATIVE", {"cpu": "triton"})
    with pytest.warns(RuntimeWarning, match="failed to load"):
        optimizer = train(leanstep.AdamW(make_params(), max_grad_norm=1), 1)
    assert_same_run(optimizer, train(leanstep.AdamW(make_params(), max_grad_norm=1, backend="torch"), 1))


def test_running_out_of_memory_for_a_table_leaves_every_batch_unstepped(target, monkeypatch):
    optimizer = train(leanstep.AdamW(params := make_params(device=target.device), backend=target.backend), 1)
    backend = leanstep.backends.get(target.backend)
    calls = []

    def prepare(*arguments, original=backend.prepare):
        calls.append(arguments)
        if len(calls) == 2:
            raise torch.OutOfMemoryError
        return original(*arguments)

    monkeypatch.setattr(backend, "prepare", prepare)
    params[0].data = params[0].data.clone()
    with unchanged(optimizer), pytest.raises(torch.OutOfMemoryError):
        train(optimizer, 1, 1)
    expected = train(leanstep.AdamW(make_params(device=target.device), backend=target.backend), 2)
    assert_same_run(train(optimizer, 1, 1), expected)


def test_norms_need_no_float64_on_other_accelerators(monkeypatch):
    """The meta device stands for one, such as an XPU. Only a copy to the CPU may come before float64."""
    from leanstep.backends.sweeps import widened

    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.ones(tensor.shape, dtype=tensor.dtype))
    assert_identical(
        widened(torch.ones(5, device="meta"), "sum_squares").sum(), torch.tensor(5.0, dtype=torch.float64)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_graph_replays_with_a_changing_rate(backend):
    def build():
        params = make_params(dtype=torch.bfloat16, device="cuda")
        return params, leanstep.AdamW(
            params, torch.tensor(0.01, device="cuda"), max_grad_norm=5, backend=backend
        )

    (params, captured), (copies, eager) = build(), build()
    train(captured, 1), train(eager, 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for step in range(1, 11):
        for optimizer in (captured, eager):
            optimizer.param_groups[0]["lr"].fill_(0.01 * step)
        train(eager, 1, step)
        for param, twin in zip(params, copies, strict=True):
            param.grad.copy_(twin.grad)
        graph.replay()
    assert_same_run(captured, eager)


@pytest.mark.gpu
def test_a_capture_before_the_first_step_is_refused():
    optimizer = leanstep.AdamW(params := make_params(device="cuda"))
    give_grads(params, 0)
    with pytest.raises(RuntimeError, match="one ordinary step"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu():
    params = make_params([(16, 512)] * 300, device="cuda")
    optimizer = train(leanstep.AdamW(params, torch.tensor(0.01, device="cuda"), max_grad_norm=1), 1)
    give_grads(params[1:], 1)
    params[0].grad = None
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step(), optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[params[1]]["step"] == 3


@pytest.mark.gpu
def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 18e9:
        pytest.skip("needs 18 GB")
    param = torch.nn.Parameter(torch.zeros(2**31 + 4096, dtype=torch.bfloat16, device="cuda"))
    param.grad = torch.ones_like(param)
    leanstep.Adam([param], lr=0.5, weight_rounding="nearest").step()
    assert [extreme.item() for extreme in param.detach().aminmax()] == [-0.5, -0.5]


@pytest.mark.gpu
def test_one_optimizer_spans_every_device():
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    params = [make_params([(5000,)], device=device)[0] for device in devices]
    expected = [make_params([(5000,)])[0] for _ in devices]
    train(leanstep.AdamW(expected, eps=1, max_grad_norm=1), 1)
    assert train(leanstep.AdamW(params, eps=1, max_grad_norm=1), 1).memory()["backend"] == "numba+triton"
    torch.testing.assert_close(params, expected, check_device=False)
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_a_resume_from_the_cpu_takes_no_more_memory_than_its_state():
    source = train(leanstep.AdamW(params := make_params([(16384, 8192)], device="cuda")), 1)
    saved, resumed = through_file(source.state_dict(), map_location="cpu"), leanstep.AdamW(clone(params))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    resumed.load_state_dict(saved)
    assert torch.cuda.max_memory_allocated() - before < 1.05 * source.memory()["total"]
    assert_identical(*(list(optimizer.state.values()) for optimizer in (resumed, source)))

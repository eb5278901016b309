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
)

import leanstep


@pytest.mark.parametrize("gpu", ["cuda 80 32 0", "cuda 90 32 1", "hip gfx942 64 2"])
def test_kernels_compile_once_and_launch_once_for_a_batch(gpu):
    pytest.importorskip("triton")
    report = json.loads(run_python(Path(__file__).with_name("compile_for_gpu.py"), *gpu.split()).stdout)
    assert sorted(report["first"]["compiled"]) == ["add_up", "advance", "step", "sum_squares"]
    assert report["many"] == {"compiled": [], "launched": ["sum_squares", "add_up", "advance", "step"]}
    assert all("step" in variant["launched"] for variant in report["variants"])
    assert report["sm3"]["launched"] == ["advance", "link", "step", "link"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_numbers_sent_by_value_arrive_exactly(device):
    pytest.importorskip("triton")
    from leanstep.backends.triton.upload import by_value

    for numbers, dtype in (([0, 2**47 + 1, 5] * 99, torch.int64), ([0.999, 0.0, 1e-300], torch.float64)):
        assert by_value(numbers, dtype, torch.device(device)).tolist() == numbers


def test_a_capture_is_refused_where_a_replay_would_be_wrong(monkeypatch):
    optimizer = train(leanstep.AdamW(make_params()), 1)
    monkeypatch.setattr("leanstep.optimizers.stepper._capturing", lambda: True)
    with pytest.raises(RuntimeError, match="would not replay work on the CPU"):
        optimizer.step()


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

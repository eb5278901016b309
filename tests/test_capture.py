"""What a CUDA graph may capture. The capture and the GPUs are simulated, over CPU tensors."""

import contextlib
import warnings
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same_run, make_params, oracle, params_of, start_of, train, unchanged

import leanstep
import leanstep.bnb as bnb
from leanstep.engine import capture


@pytest.fixture
def gpus(monkeypatch):
    """`capturing()` is a capture on GPU 0, where all tensors are but those that `place` puts elsewhere."""
    places = {}
    check_tensors = capture.check_tensors

    def check_as_if_on_gpus(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "get_device", lambda tensor: places.get(id(tensor), 0))
            patch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: tensor.get_device() >= 0))
            patch.setattr(torch.cuda, "current_device", lambda: 0)
            check_tensors(*arguments)

    @contextlib.contextmanager
    def capturing():
        with monkeypatch.context() as patch:
            patch.setattr(capture, "is_capturing", lambda: True)
            patch.setattr("leanstep.state.watch.is_capturing", lambda: True)
            patch.setattr(capture, "check_tensors", check_as_if_on_gpus)
            yield

    return SimpleNamespace(
        capturing=capturing, place=lambda tensor, index: places.update({id(tensor): index})
    )


def assert_refused(optimizer, gpus, message):
    with unchanged(optimizer), gpus.capturing(), pytest.raises(RuntimeError, match=message):
        optimizer.step()


def test_an_ordinary_capture_steps(gpus):
    optimizer = train(leanstep.AdamW(make_params(), torch.tensor(0.1)), 1)
    torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)  # it adds a tensor to the groups
    with gpus.capturing():
        train(optimizer, 1, 1)
    assert_same_run(optimizer, train(leanstep.AdamW(make_params(), torch.tensor(0.1)), 2))


@pytest.mark.parametrize(("index", "message"), [(-1, "would not replay work on the CPU"), (1, "one GPU")])
@pytest.mark.parametrize("moved", ["parameter", "lr"])
def test_work_outside_the_captured_gpu_is_refused(gpus, moved, index, message):
    params, lr = make_params(), torch.tensor(0.1)
    optimizer = train(leanstep.AdamW([{"params": params[:1]}, {"params": params[1:]}], lr), 1)
    gpus.place(lr if moved == "lr" else params[2], index)
    assert_refused(optimizer, gpus, message)


@pytest.mark.parametrize(
    "device", ["cpu", "meta"]
)  # reading a meta tensor raises, as a wait in a capture does
@pytest.mark.parametrize("name", ["betas", "weight_decay", "max_grad_norm"])
def test_a_tensor_that_the_host_would_read_is_refused_unread(gpus, name, device):
    optimizer = train(leanstep.AdamW(make_params()), 1)
    value = torch.tensor(0.5, device=device)
    optimizer.param_groups[0][name] = (0.1, value) if name == "betas" else value
    assert_refused(optimizer, gpus, f"would freeze {name}")


def test_state_or_kernels_that_are_not_ready_are_refused(gpus, first_use, monkeypatch):
    optimizer = train(leanstep.AdamW(make_params()), 1)
    monkeypatch.setattr("leanstep.backends.select", None)
    for name, value in {"max_grad_norm": 1, "state_bits": 16}.items():
        with monkeypatch.context() as patch:
            patch.setitem(optimizer.param_groups[0], name, value)
            assert_refused(optimizer, gpus, "one ordinary step")
    optimizer.state.clear()
    assert_refused(optimizer, gpus, "one ordinary step")


def test_a_saved_width_stays_on_the_cpu_and_is_not_read_from_a_gpu(gpus):
    case = oracle("bnb_family")["cases"]["Adam_bits8"]
    optimizer = bnb.optim.Adam(start_of(case))
    optimizer.load_state_dict(case["state_dict"])
    (width, *_) = (
        state["state_bits"] for state in train(optimizer, 1).state.values() if "state_bits" in state
    )
    assert_refused(optimizer, gpus, "one ordinary step")  # as if a framework had moved it

    from leanstep.state import stored

    saved = stored.StoredState(None, {}, width, {}, {"state_bits": width, "slow": width})
    extras = stored.copy_extras(saved, torch.ones(1, device="meta")).extras
    assert extras["state_bits"].is_cpu and extras["slow"].is_meta


def test_offloaded_state_that_must_be_copied_is_refused(gpus, tmp_path):
    optimizer = train(leanstep.AdamW(make_params(), offload="disk", offload_dir=tmp_path, backend="torch"), 1)
    assert_refused(optimizer, gpus, "copies that offload")


@pytest.mark.emulated
@pytest.mark.parametrize("access", ["direct", "translated", "none", "unknown"])
def test_triton_is_captured_with_offloaded_state_only_if_it_steps_in_place(
    gpus, access, tmp_path, monkeypatch
):
    optimizer = train(
        leanstep.AdamW(make_params(), offload="disk", offload_dir=tmp_path, backend="triton"), 1
    )
    known = {} if access == "unknown" else {torch.device("cpu"): access}
    monkeypatch.setattr("leanstep.backends.triton.streaming.known_access", known)
    if access in ("none", "unknown"):
        assert_refused(optimizer, gpus, "copies that offload")
    else:
        with gpus.capturing():
            assert train(optimizer, 1).state[params_of(optimizer)[0]]["step"] == 2


def widen(optimizer, folder):
    optimizer.param_groups[0]["state_bits"] = 32
    optimizer.step()


@pytest.mark.parametrize(
    "move",
    [
        widen,
        lambda optimizer, folder: optimizer.set_offload("disk", offload_dir=folder),
        lambda optimizer, folder: optimizer.load_state_dict(optimizer.state_dict()),
    ],
)
def test_moving_the_state_of_a_captured_step_warns(gpus, move, tmp_path):
    optimizer = train(leanstep.AdamW(make_params()), 1)
    with gpus.capturing():
        optimizer.step()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(optimizer, 1).state_dict()
    with pytest.warns(RuntimeWarning, match="Capture it again"):
        move(optimizer, tmp_path)

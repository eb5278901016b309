"""State on disk and in host memory."""

import contextlib
import copy
import errno
import gc
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from catalog import ENTRIES
from conftest import HAS_GPU
from helpers import (
    SMALL_MODEL,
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
import leanstep.bnb as bnb
from leanstep._compat import torch_private
from leanstep.state import regions

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
OPTIMIZERS = {
    **{name: entry.build for name, entry in ENTRIES.items()},
    "compensated": lambda params, **options: leanstep.AdamW(params, weight_rounding="compensated", **options),
    "amsgrad": lambda params, **options: leanstep.Adam(params, amsgrad=True, max_grad_norm=1, **options),
    "FairseqAdam": leanstep.FairseqAdam,
    "SM3": lambda params, **options: leanstep.SM3(params, momentum=0.9, state_bits=8, **options),
    "clipped": lambda params, **options: bnb.optim.Adam8bit(params, percentile_clipping=5, **options),
    "code book": lambda params, **options: bnb.optim.Adam8bit(params, block_wise=False, **options),
}


def is_mapped(address):
    ranges = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
    return any(int(start, 16) <= address < int(stop, 16) for start, stop in ranges)


class FakeRuntime:
    """Stands in for the CUDA runtime, so that CPU parameters can take the host path."""

    def __init__(self):
        self.pinned, self.limit, self.log = {}, float("inf"), []
        self.current = 0
        self.unregister_status = 0

    def cudaHostRegister(self, address, size, flags):
        if size > self.limit:
            return 2
        self.pinned[address] = size
        self.log.append(("register", self.current))
        return 0

    def cudaHostUnregister(self, address):
        del self.pinned[address]
        self.log.append(("unregister", self.current, sys.platform != "linux" or is_mapped(address)))
        return self.unregister_status

    def cudaGetErrorString(self, status):
        return "out of memory"

    def synchronize(self, device):
        self.log.append(("wait", device.index, sys.platform != "linux" or all(map(is_mapped, self.pinned))))

    @contextlib.contextmanager
    def device(self, index):
        before, self.current = self.current, index
        yield
        self.current = before


@pytest.fixture
def runtime(monkeypatch):
    fake = FakeRuntime()
    monkeypatch.setattr("leanstep.state.placement._on_gpu", lambda param: True)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: fake)
    monkeypatch.setattr(torch_private, "_clear_cuda_error", lambda: fake.log.append(("forget", fake.current)))
    regions._can_pin.cache_clear()
    yield fake
    gc.collect()
    regions._can_pin.cache_clear()
    assert all(event[2] for event in fake.log if event[0] == "unregister")


@pytest.fixture
def second_gpu(runtime, monkeypatch):
    """A tensor of pinned state, for a model on GPU 1."""
    monkeypatch.setattr(torch.cuda, "device", runtime.device)
    monkeypatch.setattr(torch.cuda, "synchronize", runtime.synchronize)
    return lambda: regions.on_host(1 << 20, {torch.device("cuda:1")}).cut((100,), torch.int8)


def test_pages_are_still_mapped_while_their_gpu_is_waited_for_and_unpins_them(runtime, second_gpu):
    tensor = second_gpu()
    assert len(runtime.pinned) == 1
    del tensor
    assert runtime.log == 2 * [("register", 1), ("wait", 1, True), ("unregister", 1, True)]


def test_a_failure_to_unpin_is_reported_and_kept_from_the_next_launch(runtime, second_gpu):
    tensor = second_gpu()
    runtime.unregister_status = 1
    with pytest.warns(RuntimeWarning, match="Could not unpin"):
        del tensor
    assert runtime.log[-1] == ("forget", 1)


def test_a_forked_child_leaves_its_parents_pages_pinned(runtime, second_gpu, monkeypatch):
    tensor = second_gpu()
    with monkeypatch.context() as child:
        child.setattr(os, "getpid", lambda: 0)
        del tensor
    assert len(runtime.pinned) == 1


@pytest.fixture(params=["disk", "host-simulated", pytest.param("host", marks=pytest.mark.gpu)])
def place(request, tmp_path):
    name = request.param.partition("-")[0]
    if request.param == "host-simulated":
        request.getfixturevalue("runtime")
    options = {"offload": name, "offload_dir": tmp_path / "state" if name == "disk" else None}
    return SimpleNamespace(name=name, options=options, device="cuda:0" if request.param == "host" else "cpu")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_results_are_identical_and_checkpoints_pass_between_placements(place, name):
    def build(**options):
        return OPTIMIZERS[name](
            make_params([(128, 64), (67, 131), (64,), (0,)], torch.bfloat16, place.device), **options
        )

    resident, away = train(build(), 10), train(build(**place.options), 10)
    saved = [through_file(optimizer.state_dict()) for optimizer in (away, resident)]
    assert_same_run(away, resident)
    resident.load_state_dict(saved[0]), away.load_state_dict(saved[1])
    places, total = away.memory()["places"], resident.memory()["total"]
    small_state = 3500 if name == "CAME" else 2500  # it has two statistics for each row and column
    assert places[place.device] < small_state and total <= sum(places.values()) < 1.03 * total
    assert list(resident.memory()["places"]) == [place.device]
    train(resident, 3, 10), train(away, 3, 10).state_dict()
    assert_same_run(away, resident)


def test_resident_bytes_keeps_the_first_states_that_fit(place):
    params = make_params([(100_000,), (300_000,), (100_000,), (100_000,)], device=place.device)
    optimizer = leanstep.AdamW(
        [{"params": params[:2]}, {"params": params[2:]}], resident_bytes="4.1e5", **place.options
    )
    train(optimizer, 2)
    for _ in ("stepped", "loaded"):
        places = optimizer.memory()["places"]
        assert 406_000 < places[place.device] <= 410_000 and 812_000 < places[place.name] < 814_000
        optimizer.load_state_dict(through_file(optimizer.state_dict()))


def test_state_moves_out_and_back_on_demand(place):
    expected = train(leanstep.AdamW(make_params(device=place.device)), 6)
    optimizer = train(leanstep.AdamW(make_params(device=place.device)), 2)
    optimizer.set_offload(**place.options)
    assert optimizer.memory()["places"][place.device] == 24 and optimizer.defaults["offload"] == place.name
    train(optimizer, 2, 2).set_offload(None)
    assert optimizer.memory() == expected.memory()
    assert_same_run(train(optimizer, 2, 4), expected)


def test_state_that_a_framework_moved_goes_back(place):
    optimizer = train(leanstep.AdamW(make_params(device=place.device), **place.options), 2)
    before = optimizer.memory()
    for state in optimizer.state.values():  # as Lightning does
        state.update({key: value.to(place.device, copy=True) for key, value in state.items()})
    assert train(optimizer, 1, 2).memory() == before
    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator(cpu=not HAS_GPU)
    accelerate.optimizer.AcceleratedOptimizer(optimizer)
    gc.collect()
    assert optimizer.memory() == before
    assert_same_run(optimizer, train(leanstep.AdamW(make_params(device=place.device)), 3))


def test_a_copy_gets_memory_of_its_own(place):
    original = train(leanstep.AdamW(make_params(device=place.device), **place.options), 2)
    twin = copy.deepcopy(original)
    with unchanged(original):
        assert train(twin, 1).memory() == original.memory()


def test_frozen_parameters_take_no_room(place):
    params = make_params([(100_000,)] * 2, device=place.device)
    optimizer = leanstep.AdamW([params[0].requires_grad_(False), params[1]], **place.options)
    give_grads(params[1:], 0), optimizer.step()
    assert optimizer.memory()["total"] < 204_000


def test_host_offload_changes_nothing_for_cpu_parameters(recwarn):
    optimizer = train(bnb.optim.PagedAdamW8bit(make_params()), 2)
    assert optimizer.defaults["offload"] == "host" and list(optimizer.memory()["places"]) == ["cpu"]
    assert not recwarn.list


def test_pinned_memory_is_exact_and_is_given_back(runtime):
    for _ in range(20):
        optimizer = train(bnb.optim.Adam8bit(make_params([(600_000,)]), is_paged=True), 1)
        assert 1_218_000 < sum(runtime.pinned.values()) == optimizer.memory()["places"]["host"] < 1_220_000
        del optimizer
        gc.collect()
        assert not runtime.pinned


def test_a_failed_pin_names_the_cause_and_loses_nothing(runtime):
    runtime.limit = 20_000
    optimizer = train(leanstep.AdamW(make_params()), 2)
    with unchanged(optimizer), pytest.raises(MemoryError, match=r"Cannot pin .*out of memory"):
        optimizer.set_offload("host")
    assert_same_run(train(optimizer, 1, 2), train(leanstep.AdamW(make_params()), 3))


def test_a_platform_that_cannot_pin_still_trains(runtime):
    runtime.limit = 0
    assert train(leanstep.AdamW(make_params(), offload="host"), 2).memory()["places"]["host"] > 30_000


@pytest.mark.parametrize("name", ["LAMB", "AdamW 4-bit", "compensated"])
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.emulated), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_streaming_gives_the_same_bits_and_one_warning(device, name, monkeypatch):
    streaming = pytest.importorskip("leanstep.backends.triton.streaming")

    def run(**options):
        return train(
            OPTIMIZERS[name](make_params(dtype=torch.bfloat16, device=device), backend="triton", **options), 2
        )

    expected = run()
    assert device == "cuda" or streaming._probe(torch.zeros(4), torch.device(device)) == "direct"
    for key, value in dict(
        CHUNK=4096, known_access={}, _probe=lambda *_: "none", is_remote=lambda *_: True
    ).items():
        monkeypatch.setattr(streaming, key, value)
    with pytest.warns(RuntimeWarning, match="cannot address pinned") as caught:
        streamed = run(offload="host")
    streamed.state_dict()
    assert_same_run(streamed, expected)
    assert sum("cannot address" in str(warning.message) for warning in caught) == 1


@pytest.mark.emulated
@pytest.mark.parametrize("name", ["LAMB", "SM3"])
def test_a_gpu_with_its_own_addresses_for_host_memory_steps_a_batch_in_one_launch(
    name, emulator, monkeypatch
):
    from leanstep.backends.triton import streaming

    expected, optimizer = (
        train(OPTIMIZERS[name](make_params(SMALL_MODEL[:2], torch.bfloat16), backend="triton"), steps)
        for steps in (3, 1)
    )
    slots = [
        x for state in optimizer.state.values() for key, x in state.items() if key.startswith(("exp", "mom"))
    ]
    mirrors = {id(tensor): tensor.clone() for tensor in slots}
    emulator.mapping = lambda tensor: mirrors.get(id(tensor), tensor)
    monkeypatch.setattr(streaming, "known_access", {})
    monkeypatch.setattr(streaming, "is_remote", lambda tensor, _: id(tensor) in mirrors)
    for param in optimizer.state:
        param.data = param.data.clone()
    train(optimizer, 1, 1)
    emulator.launches.clear()
    train(optimizer, 1, 2)
    assert [launch.name for launch in emulator.launches].count("step") == 1 and len(emulator.launches) <= 5
    for tensor in slots:
        tensor.copy_(mirrors[id(tensor)])
    assert_same_run(optimizer, expected)


@pytest.mark.gpu
def test_host_state_takes_no_gpu_memory_and_saving_waits():
    params = make_params([(8192, 8192)], device="cuda")
    expected = through_file(train(leanstep.AdamW(clone(params)), 2).state_dict(), map_location="cpu")
    give_grads(params, 0)
    before = torch.cuda.memory_allocated()
    optimizer = train(leanstep.AdamW(params, offload="host"), 2)
    torch.testing.assert_close(
        through_file(optimizer.state_dict(), map_location="cpu")["state"], expected["state"], rtol=0, atol=0
    )
    assert torch.cuda.memory_allocated() - before < 0.01 * optimizer.memory()["total"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offload": "disk"}, "go together"),
        ({"offload_dir": "."}, "go together"),
        ({"resident_bytes": 5}, "Also give offload"),
        ({"offload": "cloud"}, "offload must be one of"),
        ({"offload": "host", "resident_bytes": -1}, "resident_bytes must be"),
    ],
)
def test_options_that_cannot_act_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        leanstep.AdamW(make_params(), **options)


def test_an_unusable_folder_is_refused_at_construction(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"Cannot put .* in .*file.*offload_dir"):
        leanstep.AdamW(make_params(), offload="Disk", offload_dir=tmp_path / "file" / "below")


@linux
def test_a_full_disk_is_an_error_before_anything_changes(tmp_path, monkeypatch):
    resident, away = (
        train(leanstep.AdamW(make_params()), 2),
        leanstep.AdamW(make_params(), offload="disk", offload_dir=tmp_path),
    )

    def full(descriptor, start, size, reserve=os.posix_fallocate):
        if size > 1000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        reserve(descriptor, start, size)

    monkeypatch.setattr(os, "posix_fallocate", full)
    for optimizer, action in (
        (away, lambda: train(away, 1)),
        (away, lambda: away.load_state_dict(resident.state_dict())),
        (resident, lambda: resident.set_offload("disk", offload_dir=tmp_path)),
    ):
        with unchanged(optimizer), pytest.raises(OSError, match="No space left"):
            action()
    monkeypatch.delattr(os, "posix_fallocate")  # as on macOS and Windows
    monkeypatch.setattr(torch, "from_file", mock.Mock(side_effect=RuntimeError("unable to open file")))
    assert_same_run(train(away, 3), train(resident, 1, 2))


@linux
def test_files_are_reserved_nameless_closed_and_go_with_the_optimizer(tmp_path, monkeypatch):
    statuses = []

    def reserve(descriptor, start, size, original=os.posix_fallocate):
        original(descriptor, start, size)
        statuses.append(os.fstat(descriptor))

    monkeypatch.setattr(os, "posix_fallocate", reserve)
    optimizer = train(leanstep.AdamW(make_params([(10_000,)] * 50), offload="disk", offload_dir=tmp_path), 1)
    status = statuses[-1]
    assert status.st_blocks * 512 >= status.st_size == optimizer.memory()["places"]["disk"]
    assert status.st_nlink == 0 and status.st_mode & 0o077 == 0
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) == 1
    assert not any(str(tmp_path) in os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    del optimizer
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@linux
@pytest.mark.parametrize("at_once", [True, False])
def test_more_groups_than_open_files(at_once, tmp_path):
    import resource

    params, limits = make_params([(4096,)] * 60), resource.getrlimit(resource.RLIMIT_NOFILE)
    optimizer = leanstep.AdamW([{"params": [p]} for p in params], offload="disk", offload_dir=tmp_path)
    expected = train(leanstep.AdamW(clone(params)), 1)
    give_grads(params, 0)
    grads = [param.grad for param in params]
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 30, limits[1]))
    try:
        for chosen in [range(60)] if at_once else [[k] for k in range(60)]:
            for k, param in enumerate(params):
                param.grad = grads[k] if k in chosen else None
            optimizer.step()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_same_run(optimizer, expected)


TRAIN = """
import os, resource, sys, torch, leanstep
torch.set_num_threads(1)
def step(size, **options):
    param = torch.nn.Parameter(torch.zeros(size))
    param.grad = torch.ones(size)
    optimizer = leanstep.Adam([param], lr=1, state_bits=32, **options)
    optimizer.step()
    return optimizer, round(param[-1].item())
"""


@linux
def test_a_kill_leaves_no_file(tmp_path):
    code = TRAIN + "kept = step(9999, offload='disk', offload_dir=sys.argv[1]); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code, tmp_path], timeout=300).returncode == -signal.SIGKILL
    assert not list(tmp_path.iterdir())


@linux
def test_disk_state_trains_under_a_cap_that_resident_state_exceeds(tmp_path):
    code = """
step(9999)
used = int(open("/proc/self/status").read().partition("VmData:")[2].split()[0]) * 1024
size = 30_000_000
resource.setrlimit(resource.RLIMIT_DATA, (used + 10 * size,) * 2)  # weights and gradients take 8 bytes each
print(step(size, offload="disk", offload_dir=sys.argv[1])[1])
try:
    step(size)
except RuntimeError as error:
    print("can't allocate memory" in str(error))
"""
    assert run_python("-c", TRAIN + code, tmp_path).stdout.split() == ["-1", "True"]

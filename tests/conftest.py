import gc
import importlib.util
import os
import sys
from typing import NamedTuple

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
os.environ.pop("TRITON_INTERPRET", None)  # the emulator needs compiled kernels
if not HAS_GPU:  # ptxas still assembles every kernel, but the emulator runs the PTX
    os.environ["DISABLE_PTXAS_OPT"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # idle threads of child processes would spin on shared cores


class Target(NamedTuple):
    """A back end, and the device on which it is tested."""

    backend: str
    device: str

    @property
    def emulated(self):
        return self == ("triton", "cpu")


COMPILED = [
    pytest.param(Target("torch", "cpu"), id="torch"),
    pytest.param(Target("numba", "cpu"), id="numba"),
    pytest.param(Target("triton", "cuda"), id="triton-gpu", marks=pytest.mark.gpu),
]
EMULATED = pytest.param(Target("triton", "cpu"), id="triton-emulated", marks=pytest.mark.emulated)


def pytest_addoption(parser):
    group = parser.getgroup("PTX emulator")
    group.addoption("--ptx-capability", type=int, default=90, help="the GPU to compile for")
    group.addoption("--ptx-perturb", type=int, metavar="SEED", help="let approximate instructions err")
    group.addoption("--ptx-contract", action="store_true", help="fuse all that ptxas may fuse")


@pytest.fixture(autouse=True, scope="module")
def freeze_survivors():
    """Libraries and compiled kernels are millions of objects, which every garbage collection would walk."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def emulator(request):
    """In a test marked `emulated`, backend="triton" runs the compiled kernels on CPU tensors."""
    marker = request.node.get_closest_marker("emulated")
    if marker is None:
        yield None
        return
    from ptxemu import emulated_gpu

    options = {
        name: request.config.getoption(f"ptx_{name}") for name in ("capability", "perturb", "contract")
    }
    with emulated_gpu(**options | marker.kwargs) as gpu:
        yield gpu


@pytest.fixture(params=["fingerprint", "digest"])
def either_check(request, monkeypatch):
    """Both ways in which a step notices a change."""
    monkeypatch.setattr("leanstep.engine.step._takes_digests", lambda *_: request.param == "digest")


@pytest.fixture
def first_use(monkeypatch):
    """leanstep has not yet checked a kernel, fallen back from one, or warned of it."""
    for name, empty in {"_selected": {}, "_trusted": set(), "failures": {}}.items():
        monkeypatch.setattr(f"leanstep.backends.{name}", empty)


@pytest.fixture(params=[*COMPILED, EMULATED])
def target(request):
    """Every back end."""
    return request.param


@pytest.fixture(params=[*COMPILED[1:], EMULATED])
def kernel(request):
    """Every back end but the reference."""
    return request.param


@pytest.fixture(params=COMPILED)
def compiled(request):
    """Every back end that is quick enough for long runs."""
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("emulated") and not (HAS_TRITON and sys.platform == "linux"):
        pytest.skip("needs Triton on Linux")

import importlib.util
import os
from typing import NamedTuple

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # idle threads of child processes would spin on shared cores


class Target(NamedTuple):
    """A back end, and the device on which it is tested."""

    backend: str
    device: str

    @property
    def interpreted(self):
        return self == ("triton", "cpu")


COMPILED = [
    pytest.param(Target("torch", "cpu"), id="torch"),
    pytest.param(Target("numba", "cpu"), id="numba"),
    pytest.param(Target("triton", "cuda"), id="triton-gpu", marks=pytest.mark.gpu),
]
INTERPRETED = pytest.param(
    Target("triton", "cpu"),
    id="triton-interpreted",
    marks=pytest.mark.skipif(HAS_GPU or not HAS_TRITON, reason="needs Triton, and runs only without a GPU"),
)


@pytest.fixture(params=[*COMPILED, INTERPRETED])
def target(request):
    """Every back end."""
    return request.param


@pytest.fixture(params=[*COMPILED[1:], INTERPRETED])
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


@pytest.fixture(autouse=True, scope="session")
def quick_interpreter():
    """The interpreter patches all of triton.language again at each nested call, which is most of its time."""
    if HAS_GPU or not HAS_TRITON:
        yield
        return
    from triton.runtime.interpreter import InterpretedFunction

    original = InterpretedFunction.__call__

    def call(self, *args, **kwargs):
        ours = not self.fn.__module__.startswith("triton")
        return self.rewrite()(*args, **kwargs) if ours else original(self, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpretedFunction, "__call__", call)
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")

"""Random tensors, options and sequences of operations. Every step must equal the torch back end's."""

import copy
import random
from functools import partial

import pytest
import torch
from catalog import ENTRIES
from helpers import DTYPES, assert_identical, clone, guarded, params_of, through_file

import leanstep

BUILDERS = [
    partial(entry.build, flatten=False) if "Muon" in name else entry.build
    for name, entry in ENTRIES.items()
    if name != "SparseAdam"  # its blocks are rows, and test_sparse.py has its random runs
]
BUILDERS += [lambda params, **options: leanstep.SM3(params, momentum=0.5, state_bits=8, **options)]


class Run:
    """An optimizer whose every tensor lies between guard bytes, and what a program may do to it."""

    def __init__(self, seed, target):
        self.chooser, self.target, self.guards = random.Random(seed), target, []
        self.dtype = self.chooser.choice(DTYPES)
        self.optimizer = BUILDERS[seed % len(BUILDERS)](
            [self.new_param() for _ in range(2 if target.emulated else 4)],
            min_quantized_numel=0,
            weight_rounding=self.chooser.choice(["stochastic", "nearest", "compensated"]),
            max_grad_norm=self.chooser.choice([None, 5.0]),
            backend=target.backend,
        )

    def place(self, tensor, strided=True):
        """A copy at a random offset, with its axes in a random order or with gaps."""
        order = self.chooser.sample(range(tensor.dim()), tensor.dim())
        offset, way = self.chooser.choice([16, 16, 16, 1, 3]), self.chooser.random()
        if strided and way < 0.15:
            return guarded(tensor.permute(order), offset, self.guards).permute(
                [*map(order.index, sorted(order))]
            )
        if strided and way < 0.25:
            spaced = guarded(torch.stack([tensor, torch.full_like(tensor, 77)], -1), offset, self.guards)
            self.guards.append(spaced[..., 1])
            return spaced[..., 0]
        return guarded(tensor, offset, self.guards)

    def new_param(self):
        shapes = [(), (0, 3), (1,), (255,), (257,), (8, 256), (3, 1, 683), (17, 5, 3, 3), (4099,)]
        shape = self.chooser.choice(shapes + [(130, 515), (40, 1024)] * 2 * (not self.target.emulated))
        return torch.nn.Parameter(self.place(torch.randn(shape).to(self.target.device, self.dtype)))

    def add_group(self):
        self.optimizer.add_param_group({"params": [self.new_param()], "lr": 0.003})

    def save_and_load(self):
        self.optimizer.defaults["checkpoint_form"] = self.chooser.choice(["packed", "decoded"])
        self.optimizer.load_state_dict(through_file(self.optimizer.state_dict(), map_location="cpu"))

    def move_weights(self):
        param = self.chooser.choice(params_of(self.optimizer))
        param.data = self.place(param.data)

    def cast_model(self):
        self.dtype = torch.float32
        for param in params_of(self.optimizer):
            param.grad, param.data = None, self.place(param.data.float())

    def move_state(self):
        for state in self.optimizer.state.values():
            for value in state.values():
                value.data = self.place(value, strided=False)

    def forget_state(self):
        self.optimizer.state.pop(self.chooser.choice(params_of(self.optimizer)), None)

    def duplicate(self):
        self.optimizer = copy.deepcopy(self.optimizer)

    def change_rate(self):
        self.optimizer.param_groups[0]["lr"] *= 0.5

    def step(self):
        ours, twin = self.optimizer, copy.deepcopy(self.optimizer)
        twin.defaults["backend"] = "torch"
        pairs = list(zip(params_of(ours), params_of(twin), strict=True))
        for a, b in pairs:
            b.grad = None if self.chooser.random() < 0.1 else torch.randn_like(b)
            if b.grad is not None and self.chooser.random() < 0.2:
                b.grad[torch.rand_like(b) < 0.01] = torch.nan
            a.grad = b.grad if b.grad is None else self.place(b.grad)
        start = clone(params_of(ours))
        ours.step(), twin.step()
        assert ours.memory()["backend"] in (self.target.backend, None)
        assert ours.skipped() == twin.skipped()
        assert all((guard == 77).all() for guard in self.guards)
        # Muon's iteration is in bfloat16, and spreads one tipped element over the whole matrix.
        iterates = "Muon" in type(ours).__name__
        for (a, b), before in zip(pairs, start, strict=True):
            moved = (b - before).abs().float()
            allowed = 0.1 * moved.mean() if iterates and a.dim() > 1 else 1e-4 * moved
            assert_identical(a.grad, b.grad)
            # Rounding in the last place may tip an element over to the next code, or Lion's sign.
            close = (a - b).abs() <= 2 * torch.finfo(a.dtype).eps * b.abs() + allowed + 1e-7
            assert (~close).sum() <= a.numel() // 5000
            # It may also decide whether a sum cancels to exactly zero, and with that a block's scale.
            rescaled = torch.zeros(-(-a.numel() // 256), dtype=torch.bool, device=a.device)
            for key in (key for key in twin.state.get(b, {}) if key.endswith("_scale")):
                rescaled |= ours.state[a][key] != twin.state[b][key]
            assert rescaled.sum() <= 1 + len(rescaled) // 20
            for key, expected in twin.moments(b).items():
                rtol = 0.02 if iterates and expected.shape != a.shape else 1e-5
                wrong = ~ours.moments(a)[key].isclose(expected, rtol=rtol, atol=1e-7).flatten()
                if expected.shape == a.shape and not key.startswith("accumulator"):
                    wrong &= ~rescaled.repeat_interleave(256)[: a.numel()]
                assert wrong.sum() <= 4 + a.numel() // 500


OPERATIONS = [Run.add_group, Run.save_and_load, Run.move_weights, Run.move_state, Run.move_state]
OPERATIONS += [Run.cast_model, Run.forget_state, Run.duplicate, Run.change_rate]


@pytest.mark.parametrize("seed", range(2 * len(BUILDERS)))
def test_any_sequence_equals_the_reference_and_stays_in_bounds(kernel, seed, monkeypatch):
    if kernel.emulated and seed % 3:
        pytest.skip("too slow")
    monkeypatch.setattr("leanstep.engine.step._takes_digests", lambda *_: seed % 2 == 0)
    torch.manual_seed(seed)
    run = Run(seed, kernel)
    for _ in range(3 if kernel.emulated else 14):
        run.step()
        if run.chooser.random() < 0.6:
            run.chooser.choice(OPERATIONS)(run)

"""Random edits, saves, loads, moves and steps, applied to leanstep and to torch.optim.

One rule: the same result within the quantization error, or an error with nothing changed.
"""

import copy
import random

import pytest
import torch
from helpers import clone, params_of, through_file, travel_error, unchanged

import leanstep

CLASSES = [
    ("AdamW", {}, {"weight_decay": [0, 0.1], "betas": [(0.9, 0.999), (0.5, 0.9), (0.9, 0.7)]}),
    ("Adam", {"amsgrad": True}, {"amsgrad": [False, True], "maximize": [False, True]}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3}, {"momentum": [0, 0.5, 0.9], "dampening": [0, 0.3]}),
    ("SGD", {"dampening": 0.5}, {"momentum": [0, 0.9]}),
    ("RMSprop", {"momentum": 0.5, "centered": True}, {"momentum": [0, 0.5], "centered": [False, True]}),
    ("Adagrad", {}, {"lr_decay": [0, 0.1]}),
]


def is_moment(key):
    return key not in ("step", "mine") and not key.endswith("_scale")


class Pair:
    def __init__(self, seed):
        self.chooser = random.Random(seed)
        name, options, self.choices = CLASSES[seed % len(CLASSES)]
        self.bits = self.chooser.choice([8, 8, 16, 32])
        # Rows of very different sizes, so that codes under the wrong scale show.
        shapes = [(self.chooser.choice([96, 700, 1365]), self.chooser.choice([3, 7, 64])) for _ in range(2)]
        params = [torch.nn.Parameter(torch.zeros(shape)) for shape in shapes]
        self.ours = getattr(leanstep, name)(
            params, 0.01, **options, state_bits=self.bits, min_quantized_numel=0
        )
        self.theirs = getattr(torch.optim, name)(clone(params), 0.01, **options)
        self.sizes = [torch.linspace(-9, -3, shape[0]).exp()[:, None] for shape in shapes]

    def pick(self):
        """A position, and both states there."""
        k = self.chooser.randrange(2)
        return k, [optimizer.state[params_of(optimizer)[k]] for optimizer in (self.ours, self.theirs)]

    def edit(self, change, resizes=False, keys=None):
        """Apply to each moment what a program written for torch would."""
        k, states = self.pick()
        rows = torch.randperm(len(self.sizes[k]))
        for optimizer, state in zip((self.ours, self.theirs), states, strict=True):
            for key in [key for key in keys or state if key in state and is_moment(key)]:
                state[key] = change(state[key], rows)
            if resizes:
                old = params_of(optimizer)[k]
                new = optimizer.param_groups[0]["params"][k] = torch.nn.Parameter(change(old.detach(), rows))
                optimizer.state[new] = optimizer.state.pop(old)
        if resizes:
            self.sizes[k] = change(self.sizes[k], rows).clamp(min=1e-4)

    def reorder(self):
        self.edit(lambda x, rows: x[rows], resizes=True)

    def prune(self):
        self.edit(lambda x, rows: x[rows[:-2].sort().values], resizes=True)

    def grow(self):
        self.edit(lambda x, _: torch.cat([x, torch.zeros(2, x.shape[1])]), resizes=True)

    def damp(self):
        if "centered" not in self.choices:  # its variance is not torch's square_avg
            self.edit(lambda x, _: x * 0.3)

    def reset(self):
        self.edit(lambda x, _: torch.zeros(x.shape))

    def reset_momentum(self):
        self.edit(lambda x, _: torch.zeros_like(x), keys=["exp_avg", "momentum_buffer"])

    def zero_rows(self):
        self.edit(lambda x, rows: x.index_fill_(0, rows[:30], 0))

    def move_moments(self):
        self.edit(lambda x, _: x.clone())

    def move_all(self):
        for state in self.ours.state.values():
            state.update({key: x.clone() for key, x in state.items()})

    def assign_torchs(self):
        _, (ours, theirs) = self.pick()
        ours.update({key: x.clone() for key, x in theirs.items() if is_moment(key)})

    def set_moments(self):
        k, (_, theirs) = self.pick()
        moments = {key: x.mul_(0.5) for key, x in theirs.items() if is_moment(key)}
        self.ours.set_moments(params_of(self.ours)[k], **moments)

    def add_key(self):
        for state in self.pick()[1]:
            state["mine"] = torch.ones(2)

    def change_option(self):
        name = self.chooser.choice(list(self.choices))
        value = self.chooser.choice(self.choices[name])
        self.ours.param_groups[0][name] = self.theirs.param_groups[0][name] = value

    def change_width(self):
        self.ours.param_groups[0]["state_bits"] = self.chooser.choice([self.bits, 32])

    def save_and_load(self):
        self.ours.defaults["checkpoint_form"] = self.chooser.choice(["packed", "decoded"])
        self.ours.load_state_dict(through_file(self.ours.state_dict()))

    def export_and_load(self):
        self.ours.load_state_dict(through_file(self.ours.export_state_dict("torch")))

    def duplicate(self):
        self.ours = copy.deepcopy(self.ours)

    def step(self):
        for a, b, size in zip(params_of(self.ours), params_of(self.theirs), self.sizes, strict=True):
            a.grad = b.grad = size * torch.randn(b.shape)
            a.data.zero_(), b.data.zero_()
        self.theirs.step()
        with unchanged(self.ours, only_on=ValueError):
            self.ours.step()
        for a, b in zip(params_of(self.ours), params_of(self.theirs), strict=True):
            assert travel_error([a], [b], [0 * b]) < {32: 1e-4, 16: 0.02, 8: 0.12}[self.bits]
            assert ("mine" in self.ours.state[a]) == ("mine" in self.theirs.state[b])

    def recover(self):
        """The cure that an error names."""
        self.ours.state.clear()
        self.ours.load_state_dict(self.theirs.state_dict())


EDITS = [Pair.reorder, Pair.prune, Pair.grow, Pair.damp]
OTHERS = [
    Pair.reset,
    Pair.reset_momentum,
    Pair.zero_rows,
    Pair.move_moments,
    Pair.move_all,
    Pair.assign_torchs,
]
OTHERS += [Pair.set_moments, Pair.add_key, Pair.change_option, Pair.change_option, Pair.change_width]
OTHERS += [Pair.save_and_load, Pair.export_and_load, Pair.duplicate]


@pytest.mark.parametrize("seed", range(10 * len(CLASSES)))
def test_the_same_result_or_an_error_with_nothing_changed(seed, monkeypatch):
    monkeypatch.setattr("leanstep.engine.step._takes_digests", lambda *_: seed // len(CLASSES) % 2 == 0)
    torch.manual_seed(seed)
    pair, history = Pair(seed), []
    for _ in range(4):
        pair.step()
    for _ in range(15):
        operations = pair.chooser.choices(EDITS + OTHERS, k=pair.chooser.choice([1, 1, 2, 3]))
        if set(operations) & set(EDITS):  # new scales hide an edit of the codes, as the docs say
            operations = [operation for operation in operations if operation is not Pair.move_all]
        history.append([operation.__name__ for operation in operations])
        try:
            for operation in operations:
                operation(pair)
            pair.step()
        except ValueError as error:
            assert pair.bits == 8 and set(operations) & set(EDITS), (history, error)
            pair.recover()
        except AssertionError as error:
            raise AssertionError(history) from error

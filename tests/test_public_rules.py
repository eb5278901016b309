"""Rules as users write them: the manual's two, rules that are edited, and random ones."""

import ast
import random
import re
import types
from pathlib import Path

import adabelief_pytorch
import adam_mini
import pytest
import torch
from helpers import clone, make_params, params_of, run_python, train, travel_error

import leanstep
from leanstep.rule import Flag, Fraction, Momentum, Square, Statistic, ops, rule
from leanstep.testing import check_optimizer


def optimizer_of(update, **declarations):
    class Custom(leanstep.Optimizer, rule=rule(**declarations)(update)):
        pass

    return Custom


@pytest.fixture(scope="module")
def manual():
    text = (Path(__file__).parents[1] / "docs" / "rules.md").read_text(encoding="utf-8")
    names = {"__name__": "page"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)[:2]), names)
    return types.SimpleNamespace(**names)


def test_the_manuals_adabelief_matches_the_package(manual):
    start = make_params()
    options = dict(lr=0.01, weight_decay=0.1)
    ours = manual.AdaBelief(clone(start), state_bits=32, **options)
    theirs = adabelief_pytorch.AdaBelief(clone(start), rectify=False, print_change_log=False, **options)
    assert travel_error(params_of(train(ours, 200)), params_of(train(theirs, 200)), start) < 1e-4


def test_the_manuals_adam_mini_matches_the_package(manual):
    start = make_params()
    named = zip(("embed", "mlp", "gain"), clone(start), strict=True)
    ours = manual.AdamMini(clone(start), lr=0.01, weight_decay=0.1, state_bits=32)
    theirs = adam_mini.Adam_mini(named, lr=0.01, weight_decay=0.1, verbose=False)
    assert travel_error(params_of(train(ours, 200)), params_of(train(theirs, 200)), start) < 1e-4


def test_built_in_rules_compute_with_the_public_operations_alone():
    package = Path(leanstep.__file__).parent
    for file in [*package.glob("optimizers/*.py"), package / "bnb" / "rules.py"]:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute):
                assert node.attr != "node", file.name
                assert getattr(node.value, "id", "") != "ops" or node.attr in ops.__all__, file.name
            if isinstance(node, ast.ImportFrom):
                assert not re.search(r"rule\.(graph|passes)|backends", node.module), file.name


SIZE = 1.0
SETTINGS = {"size": 1.0}
CONFIG = types.SimpleNamespace(size=1.0)


def scaled(x):
    return SIZE * x


EDITS = {
    "a global": (lambda p, g, state, hp: p - SIZE * g, lambda m: m.setitem(globals(), "SIZE", 3.0)),
    "a helper's global": (lambda p, g, state, hp: p - scaled(g), lambda m: m.setitem(globals(), "SIZE", 3.0)),
    "a helper": (
        lambda p, g, state, hp: p - scaled(g),
        lambda m: m.setitem(globals(), "scaled", lambda x: 3 * x),
    ),
    "an item": (lambda p, g, state, hp: p - SETTINGS["size"] * g, lambda m: m.setitem(SETTINGS, "size", 3.0)),
    "an attribute": (lambda p, g, state, hp: p - CONFIG.size * g, lambda m: m.setattr(CONFIG, "size", 3.0)),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_in_mid_run_never_runs_the_old_kernel(name, monkeypatch):
    update, edit = EDITS[name]
    cls = optimizer_of(update)
    params = [torch.nn.Parameter(torch.zeros(9)) for _ in range(2)]
    optimizers = [cls([param], 1) for param in params]
    for param, optimizer in zip(params, optimizers, strict=True):
        param.grad = torch.ones(9)
        optimizer.step()
    edit(monkeypatch)
    with pytest.warns(RuntimeWarning, match="make it a hyperparameter"):
        optimizers[0].step()
    optimizers[1].step()
    assert torch.cat(params).tolist() == [-4] * 18


NOTEBOOK = """
import pickle, torch, leanstep
from leanstep.rule import Momentum, ops, rule
for size in (1, 10):  # the cell is edited, and run again
    exec(f'''
@rule(state=dict(m=Momentum()))
def mine(p, g, state, hp):
    state.m += g
    return p - {size} * state.m
class Mine(leanstep.Optimizer, rule=mine): pass
''')
    param = torch.nn.Parameter(torch.zeros(9))
    param.grad = torch.ones(9)
    optimizer = Mine([param], 1, backend="numba")
    optimizer.step()
    twin = pickle.loads(pickle.dumps(optimizer))
    (copy,) = twin.param_groups[0]["params"]
    copy.grad = torch.ones(9)
    twin.step()
    print(copy[0].item())
"""


def test_a_rule_needs_no_source_file_and_pickles():
    assert run_python("-c", NOTEBOOK).stdout.split() == ["-3.0", "-30.0"]


def same(p, g, state, hp):
    return p


MISTAKES = {
    r"Write @rule\(\.\.\.\)": lambda: rule(same),
    "takes four arguments": lambda: rule()(lambda p, g: p),
    "is no rule": lambda: type("Mine", (leanstep.Optimizer,), {}, rule=same),
    "has no rule": lambda: leanstep.Optimizer(make_params(), 1),
    "state is a dict": lambda: rule(state=[Momentum()]),
    "has 'maximize' already": lambda: rule(hyperparams=dict(maximize=Flag(False))),
    "The default of beta must be": lambda: rule(hyperparams=dict(beta=Fraction(1.5))),
    r"Declare it as Flag\(True\)": lambda: rule(hyperparams=dict(on=True)),
    r"reads hp\.c": lambda: rule(hyperparams=dict(a=Flag(False), b=Flag(False)))(
        lambda p, g, state, hp: hp.c if hp.a and not hp.b else p
    ),
    "takes a subclass": lambda: check_optimizer(torch.optim.AdamW),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_a_declaration_names_the_cure(message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        MISTAKES[message]()


def test_check_optimizer_finds_a_rule_that_is_not_finite_or_forgets():
    with pytest.raises(AssertionError, match="were not finite"):
        check_optimizer(optimizer_of(lambda p, g, state, hp: p - hp.lr * ops.sqrt(g)), lr=0.1)
    noisy = optimizer_of(
        lambda p, g, state, hp: p - ops.on_matrix(lambda x: x + 1e-4 * torch.rand_like(x), g)
    )
    with pytest.raises(AssertionError, match="use no random numbers"):
        check_optimizer(noisy, lr=0.1)


OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a - 0.5 * b,
    lambda a, b: a * b / (1 + abs(b)),
    lambda a, b: a / (1 + b * b),
    lambda a, b: ops.sqrt(1 + a * a) - b,
    lambda a, b: ops.exp(-abs(a)) + ops.log(2 + b**2),
    lambda a, b: ops.minimum(a, b),
    lambda a, b: ops.maximum(a, -b),
    lambda a, b: ops.where(a > b, a - b, 2 * (b - a)),
    lambda a, b: (1 + abs(a)) ** 0.7 * ops.sign(b) * ops.minimum(abs(b), 1),
]


def random_optimizer(seed):
    """All operations are continuous, so that the last bit of a value cannot change the result by much."""
    per = random.Random(seed).choice(["row", "column", "matrix", "tensor", "optimizer"])

    def update(p, g, state, hp):
        draw = random.Random(seed)
        values = [p, g, state.m, state.v, hp.beta, 1 / state.step]

        def expression():
            for _ in range(3):
                values.append(draw.choice(OPERATIONS)(values[-1], draw.choice(values)))
            return values[-1] + g

        state.m = ops.ema(state.m, expression(), hp.beta)
        state.total = ops.ema(state.total, draw.choice([ops.mean, ops.rms])(expression(), per), hp.beta)
        values.append(state.total)
        state.v = ops.ema(state.v, abs(expression()), 0.5)
        return p - hp.lr * (expression() + state.m + state.total) / (1 + state.v)

    state = dict(m=Momentum(), v=Square(), total=Statistic(per))
    return optimizer_of(update, state=state, hyperparams=dict(beta=Fraction(0.7)))


@pytest.mark.parametrize("seed", range(10))
def test_the_back_ends_agree_on_a_random_rule(kernel, seed):
    if kernel.emulated and seed >= 3:
        pytest.skip("too slow")
    cls = random_optimizer(seed)
    bits = (32, 8, 16)[seed % 3]
    start = make_params([(2, 17, 130), (9, 5)], device=kernel.device, seed=seed)
    ours = train(cls(clone(start), 0.1, state_bits=bits, backend=kernel.backend), 3)
    theirs = train(cls(clone(start), 0.1, state_bits=bits, backend="torch"), 3)
    assert ours.memory()["backend"] == kernel.backend and ours.skipped() == 0
    assert travel_error(params_of(ours), params_of(theirs), start) < (1e-5 if bits == 32 else 2e-3)

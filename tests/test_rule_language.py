"""What a rule may be written with means the same on every back end, and a mistake shows at its definition."""

import math

import pytest
import torch
from helpers import clone, make_params, params_of, run_python, train, travel_error, unchanged

import leanstep
from leanstep.engine.optimizer import Optimizer
from leanstep.rule import Flag, Momentum, NonNegative, Square, Statistic, ops, rule


def optimizer_of(update, **declarations):
    class Custom(Optimizer, rule=rule(**declarations)(update)):
        pass

    return Custom


def helper(x, library):
    return library.sqrt(abs(x) + 1)


HALF = 0.5
EXPRESSIONS = {
    "a helper and abs": lambda p, g, x: helper(g, x) * abs(p),
    "a constant of the module": lambda p, g, x: HALF * g + 2,
    "powers": lambda p, g, x: g**2 + p**3 + (1 + g * g) ** -1 + (2 + p * p) ** 0.3 + 2**g,
    "a power of a negative number": lambda p, g, x: (-1 - g * g) ** 5 / 1000,
    "a negative divisor": lambda p, g, x: p / (-1 - g * g) + 3 / (g - 9),
    "a condition as a number": lambda p, g, x: (g > 0) * p + ((g < -1) | ~(p <= 1)),
    "exp and log": lambda p, g, x: x.exp(g) - x.log(1 + p * p),
    "a constant alone": lambda p, g, x: 3.0,
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_an_expression_means_what_it_does_in_torch(target, name):
    (param,) = make_params([(700,)], device=target.device)
    param.grad = make_params([(700,)], device=target.device, seed=1)[0].detach()
    expected = EXPRESSIONS[name](param.detach().double(), param.grad.double(), torch) + torch.zeros_like(
        param
    )
    optimizer = optimizer_of(lambda p, g, state, hp: EXPRESSIONS[name](p, g, ops))(
        [param], 1, backend=target.backend
    )
    optimizer.step()
    assert optimizer.skipped() == 0 and optimizer.memory()["backend"] == target.backend
    torch.testing.assert_close(param.detach(), expected.float(), rtol=2e-5, atol=2e-6)


TWO_STAGES = {
    "a condition on state that a quotient needs": lambda p, g, m, v: ops.where(m * g > 0, m, p) / ops.sqrt(v),
    "three slow operations in a row": lambda p, g, m, v: ops.sqrt(abs(m) / (1 + ops.sqrt(v))),
    "a root that needs no state": lambda p, g, m, v: (m + v) / ops.sqrt(1 + g * g),
    "a quotient under a root": lambda p, g, m, v: ops.sqrt(v / (1 + p * p)) + m,
}


@pytest.mark.parametrize("name", TWO_STAGES)
def test_slow_operations_that_wait_for_each_other_mean_what_they_do_in_torch(kernel, name):
    def update(p, g, state, hp):
        old = state.m
        state.v = 0.5 * state.v + g * g + 0.1
        state.m = 0.5 * old + TWO_STAGES[name](p, g, old + g, state.v)
        return p - state.m + old

    custom = optimizer_of(update, state=dict(m=Momentum(), v=Square()))
    params = make_params([(4200,)], device=kernel.device)
    theirs = train(custom(params, 1, backend="torch"), 2)
    ours = custom(clone(params), 1, backend=kernel.backend)
    ours.load_state_dict(theirs.state_dict())
    for optimizer in (ours, theirs):
        train(optimizer, 1, 2)
    assert ours.state[params_of(ours)[0]]["v"].dtype == torch.uint8 and ours.skipped() == 0
    torch.testing.assert_close(params_of(ours), params, rtol=1e-5, atol=1e-5)
    for key, expected in theirs.moments(params[0]).items():  # the last place may tip a rare one over
        assert (ours.moments(params_of(ours)[0])[key] != expected).sum() <= 4


def test_clamp_size_takes_any_extents_and_either_sign_of_the_limit(target):
    def update(p, g, state, hp):
        by_elements = ops.clamp_size(g, p) + ops.clamp_size(0.5, g)
        return by_elements + ops.clamp_size(g, -hp.lr) + ops.clamp_size(-3, hp.lr) + ops.clamp_size(p, 1)

    param, grad = make_params([(2500,)] * 2, device=target.device)
    p = param.detach().clone()
    param.grad = g = grad.detach()
    optimizer_of(update)([param], 0.25, backend=target.backend).step()
    expected = (
        g.clamp(-p.abs(), p.abs()) + g.abs().clamp(max=0.5) + g.clamp(-0.25, 0.25) - 0.25 + p.clamp(-1, 1)
    )
    torch.testing.assert_close(param.detach(), expected)


def adam_like(p, g, state, hp):
    state.m = ops.ema(state.m, g, 0.9)
    state.v = ops.ema(state.v, g * g, 0.99)
    state.a = ops.ema(state.a, g, 0.5)
    state.b = ops.ema(state.b, g * g, 0.7)
    state.c += g
    return p - hp.lr * (state.m / (ops.sqrt(state.v) + 1e-8) + state.a / (1 + state.b) + state.c / 9)


@pytest.mark.parametrize("order", ["mvabc", "vmcba", "muabcv"])
def test_state_has_any_count_and_any_order(target, order):
    kinds = dict(
        m=Momentum(relative_to="v"), v=Square(), a=Momentum(), b=Square(), c=Momentum(min_bits=16), u=Square()
    )
    cls = optimizer_of(adam_like, state={name: kinds[name] for name in order})
    start = make_params([(4200,)], device=target.device)
    ours = train(cls(clone(start), 0.1, backend=target.backend), 5)
    exact = train(cls(clone(start, torch.float64), 0.1, state_bits=32), 5)
    assert travel_error(params_of(ours), params_of(exact), start) < 0.02
    assert ours.moments(params_of(ours)[0]).keys() == set("mvabc")
    ours.load_state_dict(ours.state_dict())


CHANGED_CONSTANT = """
import sys, torch
from leanstep.engine.optimizer import Optimizer
from leanstep.rule import rule
SIZE = float(sys.argv[1])
class Custom(Optimizer, rule=rule()(lambda p, g, state, hp: p - SIZE * g)): pass
param = torch.nn.Parameter(torch.zeros(9))
param.grad = torch.ones(9)
Custom([param], 1, backend="numba").step()
print(param[0].item())
"""


def test_the_disk_cache_never_serves_a_rule_whose_constant_has_changed():
    assert [run_python("-c", CHANGED_CONSTANT, size).stdout.strip() for size in (1, 100)] == [
        "-1.0",
        "-100.0",
    ]


def assign(name, value):
    def update(p, g, state, hp):
        setattr(state, name, value(g))
        return p

    return update


MISTAKES = {
    r"Use ops\.where": (lambda p, g, state, hp: p if g > 0 else -p, {}),
    "make it a Flag": (lambda p, g, state, hp: p if hp.lr else -p, {}),
    r"ops\.minimum and ops\.maximum": (lambda p, g, state, hp: max(p, g), {}),
    "in place of torch's sqrt": (lambda p, g, state, hp: torch.sqrt(g), {}),
    "in place of math": (lambda p, g, state, hp: math.sqrt(g), {}),
    r"in place of x\.clamp": (lambda p, g, state, hp: g.clamp(0, 1), {}),
    "return the new weights": (lambda p, g, state, hp: None, {}),
    r"reads hp\.beta\. Declare it": (lambda p, g, state, hp: hp.beta * p, {}),
    r"uses state\.m\. Declare it": (lambda p, g, state, hp: state.m, {}),
    r"Declare it as NonNegative\(0\.9\)": (lambda p, g, state, hp: p, dict(hyperparams=dict(beta=0.9))),
    "Name a Square": (assign("m", abs), dict(state=dict(m=Momentum(relative_to="v"), v=Momentum()))),
    "which is not used": (assign("m", abs), dict(state=dict(m=Momentum(relative_to="v"), v=Square()))),
    'Reduce it with per="row"': (assign("r", abs), dict(state=dict(r=Statistic("row")))),
    "kept for the optimizer's own": (assign("m_scale", abs), dict(state=dict(m_scale=Square()))),
    "cannot hold a negative": (assign("v", lambda g: 0.1 * g), dict(state=dict(v=Square()))),
    "never assigns it": (
        lambda p, g, state, hp: p - ops.ema(state.m, g, 0.9),
        dict(state=dict(m=Momentum())),
    ),
    r"Declare it as Momentum\(\), Square": (assign("m", abs), dict(state=dict(m=Momentum))),
    "For the larger of two": (lambda p, g, state, hp: ops.max(g, p), {}),
    "flattens is a function": (lambda p, g, state, hp: p, dict(flattens=True)),
    "does not vary within": (lambda p, g, state, hp: ops.sum(ops.sum(g)), {}),
    "`if`, `and`": (lambda p, g, state, hp: g if hp.on and g else p, dict(hyperparams=dict(on=Flag(False)))),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_fails_at_definition_and_names_the_cure(message):
    update, declarations = MISTAKES[message]
    with pytest.raises((TypeError, ValueError, AttributeError, RuntimeError), match=message):
        rule(**declarations)(update)


def test_a_class_takes_the_declared_options_and_no_others():
    cls = optimizer_of(
        lambda p, g, state, hp: p - hp.lr * hp.size * g, hyperparams=dict(size=NonNegative(2.0))
    )
    assert cls(make_params(), "1e-3", size="3").param_groups[0]["size"] == 3
    with pytest.raises(TypeError, match="no default for lr"):
        cls(make_params())
    with pytest.raises(TypeError, match="Did you mean 'size'"):
        cls(make_params(), 1, sise=3)
    with pytest.raises(ValueError, match="size must be 0 or more"):
        cls(make_params(), 1, size=-1)


def test_a_rule_without_kernels_leaves_other_optimizers_fused(first_use):
    cls = optimizer_of(lambda p, g, state, hp: p - g / ops.max(abs(g), per="row"))
    params = make_params()
    start = clone(params)
    with pytest.warns(RuntimeWarning, match="has no kernel for ops.max"):
        assert train(cls(params, 1), 1).memory()["backend"] == "numba+torch"
    torch.testing.assert_close(
        params, [x - p.grad / p.grad.abs().amax(-1, True) for x, p in zip(start, params, strict=True)]
    )
    assert train(leanstep.AdamW(params), 1).memory()["backend"] == "numba"


def test_totals_that_only_some_tensors_make_are_refused():
    cls = optimizer_of(
        lambda p, g, state, hp: p - g / ops.norm(g, per="optimizer") if hp.is_matrix else p - g
    )
    optimizer = cls(make_params(), 1)
    with unchanged(optimizer), pytest.raises(RuntimeError, match='same reductions with per="optimizer"'):
        train(optimizer, 1)


def test_reductions_may_follow_one_another(target):
    def standardized(p, g, state, hp):
        centered = g - ops.mean(g)
        state.latest = ops.rms(centered)
        return centered / state.latest / ops.max(state.latest, per="optimizer")

    params = make_params([(300,), (20, 30)], device=target.device)
    cls = optimizer_of(standardized, state=dict(latest=Statistic("tensor")))
    optimizer = train(cls(params, 1, backend=target.backend), 1)
    spreads = [p.grad.std(correction=0) for p in params]
    torch.testing.assert_close([optimizer.state[p]["latest"] for p in params], spreads)
    torch.testing.assert_close(
        params, [(p.grad - p.grad.mean()) / x / max(spreads) for p, x in zip(params, spreads, strict=True)]
    )

"""Awkward tensors, and tensors that change between steps."""

import collections
import gc
import math
import random
import sys
import types
import weakref

import pytest
import torch
from helpers import (
    assert_identical,
    assert_same_run,
    clone,
    give_grads,
    make_params,
    params_of,
    train,
    unchanged,
)

import leanstep
from leanstep.backends import Tensors, load_tensor_digest
from leanstep.backends.base import KERNEL_DTYPES

VIEWS = {
    "transposed": lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "column slice": lambda x: torch.cat([x, x], -1)[..., :3],
    "negative view": lambda x: torch._neg_view(-x),
}


@pytest.mark.parametrize("view", VIEWS)
def test_strides_do_not_change_the_result(target, view):
    plain = make_params([(32, 16, 3, 3)] * 2, torch.bfloat16, target.device)
    params = [torch.nn.Parameter(VIEWS[view](plain[0].detach().clone())), *clone(plain[1:])]
    layout = params[0].data_ptr(), params[0].stride()
    expected = train(leanstep.AdamW(plain, 0.1, backend=target.backend), 2)
    optimizer = leanstep.AdamW(params, 0.1, backend=target.backend)
    for step in range(2):
        give_grads(params, step)
        if step:
            params[1].grad = VIEWS[view](params[1].grad)
        optimizer.step()
    assert_same_run(optimizer, expected)
    assert (params[0].data_ptr(), params[0].stride()) == layout
    assert optimizer.memory()["backend"] == target.backend


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last if x.dim() == 4 else torch.channels_last_3d)


CONVOLUTIONS = [
    (7, 3, 7, 7),
    (45, 131, 3, 3),
    (2, 9001, 5, 3),
    (3, 2, 300, 301),
    (5, 19, 3, 2, 4),
    (64, 64, 1, 1),
]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {"max_grad_norm": 1.0}), (torch.bfloat16, {"weight_rounding": "compensated"})],
)
def test_channels_last_weights_and_gradients_step_in_place_on_the_cpu(dtype, options, monkeypatch):
    plain = make_params(CONVOLUTIONS, dtype)
    params = [torch.nn.Parameter(channels_last(x.detach().clone())) for x in plain[:-2]] + clone(plain[-2:])
    expected, optimizer = (leanstep.AdamW(x, 0.1, backend="numba", **options) for x in (plain, params))
    for step in range(3):
        give_grads(plain, step)
        plain[1].grad[3, 5, 1, 2] = torch.inf if step == 1 and dtype == torch.bfloat16 else 1
        for k, (param, twin) in enumerate(zip(params, plain, strict=True)):
            param.grad = channels_last(twin.grad) if (k + step) % 3 else twin.grad
        expected.step()
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "contiguous", lambda *_: pytest.fail("a tensor was copied"))
            optimizer.step()
    assert_same_run(optimizer, expected)
    assert not params[0].is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pieces_may_cut_channels_last_filters_anywhere(dtype):
    generator = random.Random(0)
    filters = [[generator.randint(1, most) for most in (150, 9, 9)] for _ in range(60)]
    filters += [[channels, 3, 3] for channels in (7, 8, 16, 31, 32, 40, 64, 255, 256, 257, 1000, 4100)]
    plain = make_params([(50_000 // math.prod(shape) + 1, *shape) for shape in filters], dtype)
    params = [torch.nn.Parameter(channels_last(x.detach().clone())) for x in plain]
    expected, optimizer = (leanstep.AdamW(x, 0.1, backend="numba") for x in (plain, params))
    for step in range(2):
        give_grads(plain, step)
        for param, twin in zip(params, plain, strict=True):
            param.grad = channels_last(twin.grad)
        expected.step()
        optimizer.step()
    assert_same_run(optimizer, expected)


def test_empty_and_scalar_tensors_and_strides_on_an_axis_of_one(target):
    params = make_params([(0, 4), (), (2, 1, 2048), (0,)], device=target.device)
    theirs = train(torch.optim.AdamW(clone(params)), 1)
    give_grads(params, 0)
    params[2].grad = params[2].grad.as_strided((2, 1, 2048), (2048, 7, 1))
    optimizer = leanstep.AdamW(
        [{"params": params}, {"params": []}], max_grad_norm=1e9, backend=target.backend
    )
    optimizer.step()
    torch.testing.assert_close(params, params_of(theirs))
    optimizer.load_state_dict(optimizer.state_dict())


def test_each_parameter_steps_as_if_it_were_alone(target):
    params = make_params([(4100,), (4100,), (50,)], torch.bfloat16, target.device)
    alone = [leanstep.AdamW([param], 0.1, backend=target.backend) for param in clone(params)]
    together = leanstep.AdamW(params[:2], 0.1, backend=target.backend)
    for step, active in enumerate([[0], [0, 1], [1, 2], []]):
        if step == 2:
            together.add_param_group({"params": params[2]})
        together.zero_grad()
        for k in active:
            give_grads([params[k]], step)
            train(alone[k], 1, step)
        together.step()
    assert [int(together.state[param]["step"]) for param in params] == [2, 2, 1]
    for param, single in zip(params, alone, strict=True):
        assert_identical([param, together.state[param]], [*params_of(single), *single.state.values()])


def test_frozen_parameters_get_no_state():
    params = make_params()
    give_grads(params[:1], 0)
    optimizer = leanstep.AdamW(params)
    optimizer.step()
    assert not optimizer.moments(params[1])["exp_avg"].any()
    assert list(optimizer.state_dict()["state"]) == [0]


def test_a_parameter_listed_twice_steps_once():
    params = make_params()
    expected = train(leanstep.AdamW(clone(params)), 1)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = leanstep.AdamW([*params, params[0]])
    give_grads(params, 0)
    optimizer.step()
    assert_identical(params, params_of(expected))


def test_parameters_that_share_memory_both_act(compiled):
    memory = torch.zeros(400_000, device=compiled.device)
    params = [torch.nn.Parameter(memory), torch.nn.Parameter(memory[1000:])]
    for param in params:
        param.grad = torch.ones_like(param)
    leanstep.Adam(params, lr=1, backend=compiled.backend).step()
    torch.testing.assert_close(memory[1000:], torch.full_like(memory[1000:], -2))


def swap_data(optimizer, param):
    param.data = param.data.clone()


def swap_dtype(optimizer, param):
    param.grad, param.data = None, param.data.bfloat16()


def swap_entry(optimizer, param):
    (new,) = optimizer.param_groups[0]["params"][:1] = clone([param])
    optimizer.state[new] = optimizer.state.pop(param)


def swap_state(optimizer, param):
    optimizer.state[param] = {key: value.clone() for key, value in optimizer.state[param].items()}


def swap_state_in_place(optimizer, param):
    for value in optimizer.state[param].values():
        value.data = value.data.clone()


def stride_state(optimizer, param):
    state = optimizer.state[param]
    state["exp_avg"], state["step"] = state["exp_avg"].t().contiguous().t(), int(state["step"])


def change_width(optimizer, param):
    optimizer.param_groups[0]["state_bits"] = 16


@pytest.mark.parametrize(
    "swap", [swap_data, swap_dtype, swap_entry, swap_state, swap_state_in_place, stride_state, change_width]
)
def test_nothing_is_cached_between_steps(target, swap, either_check):
    optimizer = train(
        leanstep.AdamW(make_params([(64, 64)], device=target.device), backend=target.backend), 2
    )
    swap(optimizer, params_of(optimizer)[0])
    fresh = leanstep.AdamW(clone(params_of(optimizer)), backend=target.backend)
    fresh.param_groups[0]["state_bits"] = optimizer.param_groups[0]["state_bits"]
    (state,) = optimizer.state.values()
    fresh.state[params_of(fresh)[0]] = {key: torch.as_tensor(value).clone() for key, value in state.items()}
    assert_same_run(train(optimizer, 1, 2), train(fresh, 1, 2))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the digest may be missing")
def test_a_digest_sees_every_change_but_a_gradients_move():
    params = params_of(optimizer := train(leanstep.AdamW(make_params([(64, 64)])), 1))
    (param,), (state,), grad = params, optimizer.state.values(), params[0].grad

    def digest(param=param, grad=grad, **changes):
        found = load_tensor_digest()(Tensors([param], [grad], [{**state, **changes}]))
        return found and found.facts

    assert digest() == digest(grad=grad.clone()) is not None
    changed = [
        digest(param=x) for x in (param.clone(), param.t(), param.view(32, 128), param.view(torch.int32))
    ]
    changed += [digest(grad=x) for x in (grad.t(), grad[:9], grad.half(), grad.to("meta"), grad._neg_view())]
    deep = grad.view(2, 2, 2, 2, 2, 2, 64)
    changed += [digest(grad=x) for x in (deep, deep.transpose(4, 5), grad[1:10])]
    changed += [digest(exp_avg=x) for x in (state["exp_avg"].clone(), state["exp_avg"][:9])]
    assert len({digest(), None, digest(more=grad), *changed}) == 3 + len(changed)
    assert {digest(more=5), digest(grad=grad.to_sparse()), digest(grad=grad.to_mkldnn())} == {None}


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the digest may be missing")
def test_a_digest_finds_the_gradients_and_counts_the_writes_to_state():
    grads = [torch.empty(9, dtype=dtype)[3:] for dtype in KERNEL_DTYPES]
    states = [{"a": torch.ones(1).add_(1), "b": torch.ones(1).add_(1).add_(1)} for _ in grads]
    states[0]["c"] = torch.inference_mode()(torch.ones)(1)
    digest = load_tensor_digest()(Tensors(grads, grads, states))
    assert list(digest.grad_addresses) == [grad.data_ptr() for grad in grads]
    assert digest.writes == 3 * len(grads)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the digest may be missing")
def test_a_digest_keeps_states_of_any_length_apart_and_reads_no_other_object():
    params = [torch.ones(3) for _ in range(40)]
    states = [{key: torch.ones(2) for key in range(k % 7 * 5)} for k in range(40)]

    def digest(states):
        return load_tensor_digest()(Tensors(params[: len(states)], params[: len(states)], states))

    alone = [load_tensor_digest()(Tensors([p], [p], [x])).facts for p, x in zip(params, states, strict=True)]
    assert digest(states).facts == b"".join(alone)
    for other in (None, 5, object(), [], types.MappingProxyType({}), collections.OrderedDict()):
        assert digest([*states[:-1], other]) is None
        assert digest([*states[:-1], {"a": other}]) is None


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the digest may be missing")
def test_a_digest_of_tensors_anywhere_finds_state_that_shares_an_address():
    generator = random.Random(0)
    memory = torch.empty(1 << 16, dtype=torch.uint8)
    dtypes = torch.int8, torch.bfloat16, torch.float32, torch.int32, torch.int64, torch.complex64
    answers = set()
    for _ in range(300):
        starts = [8 * generator.randrange(2000) for _ in range(generator.randint(1, 90))]
        stored = [memory[start : start + 8].view(generator.choice(dtypes)) for start in starts]
        stored += [torch.empty(0), torch.empty(0)]
        count = generator.randint(1, 12)
        states = [dict(enumerate(stored[k::count])) for k in range(count)]
        params = [memory] * count
        is_unshared = load_tensor_digest()(Tensors(params, params, states), anywhere=True) is not None
        assert is_unshared == (len(set(starts)) == len(starts))
        answers.add(is_unshared)
    assert answers == {False, True}


@pytest.mark.parametrize("keeps", [False, True])
def test_a_step_leaves_a_copy_on_write_clone_alone(kernel, either_check, keeps):
    optimizer = leanstep.AdamW(params := make_params(device=kernel.device), backend=kernel.backend)
    train(optimizer, 3)
    for step in range(3, 7):
        tensors = [params[0].detach(), optimizer.state[params[0]]["exp_avg"]]
        expected = [x.clone() for x in tensors]
        lazy = [x._lazy_clone() for x in tensors]
        if not keeps and step % 2:
            lazy = expected
        train(optimizer, 1, step)
        assert_identical(lazy, expected)
    assert_same_run(
        optimizer, train(leanstep.AdamW(make_params(device=kernel.device), backend=kernel.backend), 7)
    )


def test_replaced_tensors_are_freed():
    optimizer = train(leanstep.AdamW(params := make_params()), 2)
    references = [weakref.ref(params[0].grad), weakref.ref(optimizer.state[params[0]]["exp_avg"])]
    optimizer.zero_grad(), optimizer.state.clear(), gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_wrappers_own_state_is_carried_along():
    expected = train(leanstep.AdamW(make_params()), 3)
    optimizer = train(leanstep.AdamW(params := make_params()), 1)
    optimizer.state[params[0]].update(slow=torch.ones(3), turns=5)
    train(optimizer, 1, 1).load_state_dict(optimizer.state_dict())
    assert_identical(params_of(train(optimizer, 1, 2)), params_of(expected))
    assert optimizer.state[params[0]]["turns"] == 5


DAMAGE = {
    "short codes": lambda state: state.update(exp_avg=state["exp_avg"][:5]),
    "short scales": lambda state: state.update(exp_avg_sq_scale=state["exp_avg_sq_scale"][:-1]),
    "resized": lambda state: state["exp_avg"].resize_(7),
    "cast codes": lambda state: state.update(exp_avg=state["exp_avg"].float()),
    "cast scales": lambda state: state.update(exp_avg_scale=state["exp_avg_scale"].half()),
    "missing": lambda state: state.pop("exp_avg_sq"),
    "no step": lambda state: state.pop("step"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_live_state_is_refused(damage, either_check):
    params = make_params()
    optimizer = train(leanstep.AdamW([{"params": params[:1]}, {"params": params[1:]}]), 2)
    DAMAGE[damage](optimizer.state[params[1]])
    with unchanged(optimizer), pytest.raises(ValueError, match="state of parameter 0 of group 1"):
        optimizer.step()


SPOIL = {
    "sparse": lambda p: setattr(p, "grad", p.grad.to_sparse()),
    r"gradient is \(5, 131\)": lambda p: setattr(p.grad, "data", p.grad[:5]),
    "its gradient has no memory": lambda p: p.grad.untyped_storage().resize_(0),
    "expanded": lambda p: setattr(p, "data", p.data[:1].expand(p.shape)),
    "float8": lambda p: setattr(p, "data", p.data.to(torch.float8_e4m3fn)),
}


@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize("message", SPOIL)
def test_unusable_tensors_are_refused_by_name(message, earlier_steps, either_check):
    params = make_params()
    groups = [{"params": [("a", params[0])]}, {"params": [("b", params[1])]}]
    optimizer = train(leanstep.AdamW(groups), earlier_steps)
    give_grads(params, 5)
    SPOIL[message](params[1])
    with unchanged(optimizer), pytest.raises(RuntimeError, match=f"parameter 'b' of group 1.*{message}"):
        optimizer.step()


def test_weights_without_memory_are_refused(either_check):
    optimizer = train(leanstep.AdamW(params := make_params()), 2)
    params[0].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="it has no memory"):
        optimizer.step()


def test_backward_through_a_graph_with_old_weights_raises(target):
    params = make_params([(8, 8)], device=target.device)
    loss = (params[0] @ params[0]).sum()
    train(leanstep.AdamW(params, backend=target.backend), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_state_is_a_quarter_and_a_step_makes_no_large_temporary(backend):
    optimizer = leanstep.AdamW(params := make_params([(2048, 2048)]), max_grad_norm=1, backend=backend)
    assert optimizer.memory() == {"total": 0, "places": {}, "backend": None}
    give_grads(params, 0)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= params[0].numel()
    held = sum(value.untyped_storage().nbytes() for value in optimizer.state[params[0]].values())
    assert optimizer.memory() == {"total": held, "places": {"cpu": held}, "backend": backend}
    assert held / params[0].numel() < 2.04

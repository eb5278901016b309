"""Batches span groups, and only what has changed is checked again."""

import gc
import math
import pickle
import random
import sys
import weakref
from unittest import mock

import pytest
import torch
from catalog import BY_TENSOR, ENTRIES
from helpers import assert_identical, clone, give_grads, make_params, train, unchanged

import leanstep
from leanstep.engine import validate
from leanstep.engine.batches import Batch, may_overlap
from leanstep.engine.hyperparams import HyperparamSpec
from leanstep.state import watch


def test_groups_share_a_batch_and_each_keeps_its_own_hyperparameters(target):
    def groups(params):
        return [
            dict(params=[p], lr=0.1 * k, betas=(0.1 * k, 0.9), eps=10.0**-k) for k, p in enumerate(params)
        ]

    params = make_params([(70,)] * 6, device=target.device)
    copies = clone(params)
    with mock.patch.object(Batch, "step", autospec=True, side_effect=Batch.step) as step:
        train(leanstep.AdamW(groups(params), backend=target.backend), 3)
    train(torch.optim.AdamW(groups(copies)), 3)
    assert step.call_count == 3
    torch.testing.assert_close(params, copies)


def swap(groups, k, key=None):
    if key:
        groups[k][key], groups[0][key] = groups[0][key], groups[k][key]
    else:
        groups[k], groups[0] = groups[0], groups[k]


GROUP_EDITS = [
    lambda groups, k, x: groups[k].update(lr=x),
    lambda groups, k, x: groups[k].update(lr=torch.tensor(x, dtype=torch.float64)),
    lambda groups, k, x: groups[k].update(eps=x),
    lambda groups, k, x: groups[k].update(weight_decay=x if x > 0.05 else 0.0),
    lambda groups, k, x: groups[k].update(betas=(x, 0.9)),
    lambda groups, k, x: setattr(groups[k]["params"][0], "grad", None),
    lambda groups, k, x: swap(groups, k, "params"),
    lambda groups, k, x: swap(groups, k),
    lambda groups, k, x: groups[k].update(lr=1),
    lambda groups, k, x: groups[k].update(maximize=True),
    lambda groups, k, x: groups[k].update(note=x),
    lambda groups, k, x: groups[k].update(eps=groups[k].pop("eps") * 1e6),
    lambda groups, k, x: groups[k]["params"].append(groups[0]["params"].pop()),
    lambda groups, k, x: groups[k].update(params=[]),
    lambda groups, k, x: groups.__setitem__(k, {**groups[k], "weight_decay": x}),
    lambda groups, k, x: groups.pop(),
]


def assert_edited_groups_step_as_torchs(params, backend):
    copies = clone(params)
    ours = leanstep.AdamW([{"params": [p]} for p in params], backend=backend)
    theirs = torch.optim.AdamW([{"params": [p]} for p in copies], foreach=False)
    choose = random.Random(0)
    for step in range(4 * len(GROUP_EDITS)):
        lrs = [choose.uniform(0, 0.1) for _ in params]
        place = choose.randrange(1, len(params))
        for optimizer, own in ((ours, params), (theirs, copies)):
            give_grads(own, step)
            for group, lr in zip(optimizer.param_groups, lrs, strict=True):
                group["lr"] = lr
            if step % 4 == 3:  # the steps between reuse the reading
                GROUP_EDITS[step // 4](optimizer.param_groups, place, lrs[0])
            optimizer.step()
        torch.testing.assert_close(params, copies)


def test_groups_that_are_scheduled_and_edited_at_random_step_as_torchs(target):
    assert_edited_groups_step_as_torchs(make_params([(70,)] * 4, device=target.device), target.backend)


def test_many_such_groups_step_as_torchs():
    assert_edited_groups_step_as_torchs(make_params([(70,)] * 40), "auto")


def many_groups():
    return train(leanstep.AdamW([{"params": [p]} for p in make_params([(70,)] * 40)]), 3)


@pytest.mark.parametrize(
    "edit", [{"lr": math.nan}, {"lr": math.inf}, {"eps": -1.0}, {"max_grad_norm": 1.0}, {"cautious": "maybe"}]
)
def test_a_bad_value_in_one_of_many_groups_is_refused_every_time(edit):
    optimizer = many_groups()
    optimizer.param_groups[-1].update(edit)
    for _ in range(3):
        with unchanged(optimizer), pytest.raises((TypeError, ValueError), match=next(iter(edit))):
            optimizer.step()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere Numba may be missing")
def test_many_groups_with_new_lrs_are_not_compared_in_python():
    optimizer = many_groups()
    optimizer.param_groups[5]["lr"] = 0.123
    with mock.patch.object(HyperparamSpec, "key", autospec=True, side_effect=HyperparamSpec.key) as key:
        optimizer.step()
    assert key.call_count == 1


def test_a_value_that_has_left_a_group_is_freed_by_the_next_step():
    optimizer = many_groups()
    optimizer.param_groups[0]["extra"] = torch.ones(1)
    extra = weakref.ref(train(optimizer, 5).param_groups[0].pop("extra"))
    optimizer.step()
    assert extra() is None


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere Numba may be missing")
def test_a_snapshot_of_groups_sees_every_change_but_a_new_lr():
    from leanstep._compat.group_snapshot import GroupSnapshot

    choose = random.Random(0)
    changes = [
        lambda groups, k: groups[k].update(lr=1),
        lambda groups, k: groups[k].update(eps=groups[k]["eps"] + 0.0),
        lambda groups, k: groups[k].update(dict.fromkeys(range(99))),
        lambda groups, k: groups[k].update(rate=groups[k].pop("lr")),
        lambda groups, k: groups[k].popitem(),
        lambda groups, k: groups[k].clear(),
        lambda groups, k: groups.insert(k, dict(groups.pop(k))),
        lambda groups, k: groups.__setitem__(k, None),
        lambda groups, k: groups.append({}),
        lambda groups, k: groups.pop(k),
    ]
    for change in changes * 5:
        count = choose.randint(1, 4)
        groups = [{"eps": 0.5, **dict.fromkeys("abc"[:k]), "lr": 1.0} for k in range(count)]
        groups = pickle.loads(pickle.dumps(groups))  # whose "lr" is not the interned string
        snapshot = GroupSnapshot(groups)
        for group in groups:
            group["lr"] = choose.random()
        assert list(snapshot.lrs_if_unchanged(groups)) == [group["lr"] for group in groups]
        change(groups, choose.randrange(count))
        assert snapshot.lrs_if_unchanged(groups) is None


def test_overlapping_weights_are_found_whatever_their_order():
    choose = random.Random(0)
    memory = torch.zeros(40)
    for _ in range(300):
        spans = [range(start, start + choose.randint(1, 9)) for start in choose.choices(range(30), k=3)]
        overlap = len(set().union(*spans)) < sum(map(len, spans))
        assert may_overlap([memory[span.start : span.stop] for span in spans]) == overlap


def test_options_are_parsed_again_only_when_they_change():
    optimizer = train(leanstep.AdamW([{"params": [p]} for p in make_params()]), 1)
    with mock.patch.object(HyperparamSpec, "parse", autospec=True, side_effect=HyperparamSpec.parse) as parse:
        optimizer.param_groups[0]["lr"] = 0.123
        train(optimizer, 1)
        assert parse.call_count == 0
        optimizer.param_groups[1]["eps"] = 0.0123
        train(optimizer, 2)
        assert parse.call_count == 1


@pytest.mark.parametrize("name", BY_TENSOR)
def test_a_changing_set_of_gradients_is_followed_without_checking_a_tensor_twice(name):
    params = make_params([(4100,), (64, 65), (9,)] * 3)
    copies = clone(params)
    whole = ENTRIES[name].build([{"params": params[:4]}, {"params": params[4:]}])
    singles = [ENTRIES[name].build([copy]) for copy in copies]
    choose = random.Random(0)
    with mock.patch.object(validate, "problem", wraps=validate.problem) as check:
        for step in range(10):
            give_grads(params, step)
            give_grads(copies, step)
            for k in choose.sample(range(9), choose.randrange(9) if step else 0):
                params[k].grad = None
                copies[k].grad = None
            for optimizer in (whole, *singles):
                optimizer.step()
    assert check.call_count == 2 * len(params)
    assert_identical(params, copies)


def test_state_that_two_parameters_share_is_found_when_they_first_step_together():
    params = make_params([(9,)] * 2)
    optimizer = leanstep.AdamW(params)
    for own in (params[:1], params[1:], params):
        optimizer.zero_grad()
        give_grads(own, 0)
        optimizer.step()
        if own[-1] is params[0]:
            optimizer.state[params[1]] = dict(optimizer.state[params[0]])
    assert (
        optimizer.state[params[0]]["exp_avg"].data_ptr() != optimizer.state[params[1]]["exp_avg"].data_ptr()
    )


def move(optimizer, weights=False):
    for param, state in optimizer.state.items():
        state.update({key: value.clone() for key, value in state.items()})
        if weights:
            param.data = param.data.clone()


def after_moves(name="AdamW", steps=3, weights=False):
    optimizer = getattr(leanstep, name)(make_params([(64, 65)] * 3))
    for step in range(steps):
        move(optimizer, weights)
        give_grads(optimizer.param_groups[0]["params"], step)
        optimizer.step()
    return optimizer


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the digest may be missing")
@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "Lion", "SM3", "Adafactor", "Muon", "Prodigy"])
def test_tensors_that_have_only_moved_are_not_checked_again(name, weights):
    with mock.patch.object(validate, "problem", wraps=validate.problem) as check:
        moved = after_moves(name, 6, weights)
    assert check.call_count == 2 * 3
    with mock.patch(f"{__name__}.move"):
        still = after_moves(name, 6)
    assert_identical(*(x.param_groups[0]["params"] for x in (moved, still)))
    assert_identical(*(x.state_dict()["state"] for x in (moved, still)))


@pytest.mark.parametrize("edited", range(3))
def test_states_that_moved_together_are_watched_each_on_its_own(edited):
    optimizer = after_moves(steps=4)
    states = list(optimizer.state.values())
    states[edited]["exp_avg_sq"].zero_()
    slots = optimizer._spec.rule.slots
    assert [watch.is_edited(state, slots) for state in states] == [k == edited for k in range(3)]
    with pytest.raises(ValueError, match=f"parameter {edited} of group 0"):
        optimizer.step()


@pytest.mark.parametrize("moves", [2, 3, 4, 5])
def test_edits_are_still_followed_or_refused_after_many_moves(moves):
    moved = after_moves(steps=moves)
    with mock.patch(f"{__name__}.move"):
        still = after_moves(steps=moves)
    for optimizer in (moved, still):
        first, second, _ = optimizer.state.values()
        first["exp_avg"] = first["exp_avg"] * (torch.arange(65) % 2 == 0)
        second["exp_avg_sq"] = torch.rand(64, 65, generator=torch.Generator().manual_seed(0))
        optimizer.step()
    assert_identical(*(x.param_groups[0]["params"] for x in (moved, still)))
    optimizer = after_moves(steps=moves)
    first, *_ = optimizer.state.values()
    first["exp_avg"] = first["exp_avg"].flip(0)
    with pytest.raises(ValueError, match="apart from their scales"):
        optimizer.step()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the digest may be missing")
@pytest.mark.parametrize("is_enabled", [False, True])
def test_following_moved_state_starts_few_collections_and_leaves_the_collector_as_it_was(is_enabled):
    optimizer = train(leanstep.AdamW(make_params([(4096,)] * 400)), 1)
    for _ in range(3):
        move(optimizer)
        gc.collect()
        before = sum(x["collections"] for x in gc.get_stats())
        (gc.enable if is_enabled else gc.disable)()
        try:
            optimizer.step()
            assert gc.isenabled() == is_enabled
        finally:
            gc.enable()
    assert sum(x["collections"] for x in gc.get_stats()) - before <= 4


def test_a_refused_edit_keeps_the_plan_and_checks_no_other_tensor():
    optimizer = train(leanstep.AdamW(make_params([(64, 65)] * 3)), 1)
    move(optimizer)
    optimizer.step()
    backend = optimizer.memory()["backend"]
    first, *_ = optimizer.state.values()
    codes = first["exp_avg"]
    first["exp_avg"] = codes.flip(0)
    with (
        mock.patch.object(validate, "problem", wraps=validate.problem) as check,
        pytest.raises(ValueError, match="apart from their scales"),
    ):
        optimizer.step()
    assert check.call_count == 1
    first["exp_avg"] = codes
    assert optimizer.memory()["backend"] == backend


SPOILERS = {
    "shorter": lambda a, b: a.update(exp_avg=a["exp_avg"][:9]),
    "freed": lambda a, b: a["exp_avg"].untyped_storage().resize_(0),
    "transposed": lambda a, b: a.update(exp_avg=a["exp_avg"].t().contiguous().t()),
    "negated": lambda a, b: a.update(exp_avg=a["exp_avg"]._neg_view()),
    "cast": lambda a, b: a.update(exp_avg=a["exp_avg"].view(torch.uint8)),
    "meta": lambda a, b: a.update(exp_avg=a["exp_avg"].to("meta")),
    "shared": lambda a, b: a.update(b),
    "inference": lambda a, b: a.update(step=torch.inference_mode()(torch.clone)(a["step"])),
}


@pytest.mark.parametrize("how", [*SPOILERS, "overlapping weights", "codes alone"])
def test_what_has_changed_beyond_a_move_is_checked(how):
    optimizer = after_moves()
    params = optimizer.param_groups[0]["params"]
    first, second, _ = optimizer.state.values()
    if how == "codes alone":
        first["exp_avg"] = first["exp_avg"].flip(0)
    else:
        move(optimizer)
    if how == "overlapping weights":
        params[0].data = params[1].data
    if how in SPOILERS:
        SPOILERS[how](first, second)
    with (
        mock.patch("leanstep.engine.step.Planner", side_effect=InterruptedError),
        pytest.raises(InterruptedError),
    ):
        optimizer.step()

"""State that a program edits by hand is followed or refused, and never misread."""

import copy
import gc
import weakref

import pytest
import torch
from catalog import ENTRIES
from helpers import (
    assert_identical,
    assert_same_run,
    clone,
    give_grads,
    make_params,
    params_of,
    through_file,
    train,
    travel_error,
    unchanged,
)

import leanstep

pytestmark = pytest.mark.usefixtures("either_check")

MOMENTS = "exp_avg", "exp_avg_sq"
BUILDERS = {
    "8 bits": (leanstep.AdamW, torch.optim.AdamW, {}, {}, 0.05),
    "4 bits": (leanstep.AdamW, torch.optim.AdamW, {}, {"state_bits": 4}, 0.4),
    "16 bits": (leanstep.AdamW, torch.optim.AdamW, {}, {"state_bits": 16}, 0.01),
    "amsgrad": (leanstep.AdamW, torch.optim.AdamW, {"amsgrad": True}, {}, 0.05),
    "SGD": (leanstep.SGD, torch.optim.SGD, {"momentum": 0.9}, {}, 0.05),
    "RMSprop": (leanstep.RMSprop, torch.optim.RMSprop, {"momentum": 0.9}, {}, 0.05),
}


def side_by_side(name, shape=(128, 64)):
    """Our optimizer and torch's after five steps from zero, and the error that the width may have."""
    ours, theirs, options, width, limit = BUILDERS[name]
    (a,), (b,) = (make_params([shape]) for _ in range(2))
    pair = ours([a], 0.01, **options, **width), theirs([b], 0.01, **options)
    return *(train(optimizer, 5, scale=1e-3) for optimizer in pair), limit


def state_of(optimizer):
    return optimizer.state[params_of(optimizer)[0]]


def slots_of(state):
    return [key for key in state if key != "step" and not key.endswith("_scale")]


def assert_go_on_alike(ours, theirs, limit):
    params_of(ours)[0].data.copy_(params_of(theirs)[0])
    start = clone(params_of(theirs))
    runs = [params_of(train(optimizer, 3, 5, scale=1e-3)) for optimizer in (ours, theirs)]
    assert travel_error(*runs, start) < limit


FLOATS = {
    "zeros": lambda x: torch.zeros_like(x),
    "ones": lambda x: torch.ones_like(x),
    "random": lambda x: 0.5 + torch.rand(x.shape, generator=torch.Generator().manual_seed(1)),
    "halved": lambda x: x / 2,
    "bfloat16": lambda x: x.bfloat16(),
    "expanded": lambda x: x.abs().mean().expand(x.shape),
}


@pytest.mark.parametrize("floats", FLOATS)
@pytest.mark.parametrize("name", BUILDERS)
def test_assigned_floats_are_quantized(name, floats):
    ours, theirs, limit = side_by_side(name)
    state, size = state_of(ours), ours.memory()["total"]
    for key in slots_of(state):
        state[key] = FLOATS[floats](state_of(theirs)[key])
        state_of(theirs)[key] = state[key].float().contiguous().clone()
    assert_go_on_alike(ours, theirs, limit)
    assert ours.memory()["total"] == size and state_of(ours) is state


@pytest.mark.parametrize("grads", ["constant", "on a grid"])
@pytest.mark.parametrize("name", ["AdamW", "AdamW 4-bit", "SGD", "Adagrad"])
def test_moments_with_few_distinct_values_are_not_taken_for_codes(name, grads):
    optimizer = ENTRIES[name].build(params := make_params([(128, 64)]), weight_decay=0)
    give_grads(params, 0)
    if grads == "constant":
        params[0].grad.fill_(0.3)
    optimizer.step()
    halved = {key: x / 2 for key, x in optimizer.moments(params[0]).items()}
    state_of(optimizer).update(halved)
    assert_identical(optimizer.moments(params[0]), halved)


@pytest.mark.parametrize("edit", ["zeros", "random", "halved"])
@pytest.mark.parametrize("key", MOMENTS)
@pytest.mark.parametrize("name", ["8 bits", "4 bits", "amsgrad"])
def test_one_moment_may_be_assigned_alone(name, key, edit):
    ours, _, _ = side_by_side(name)
    (param,) = params_of(ours)
    expected = ours.moments(param)
    expected[key] = FLOATS[edit](expected[key])
    state_of(ours)[key] = expected[key].clone()
    ours.load_state_dict(through_file(ours.state_dict()))
    torch.testing.assert_close(
        {
            name: float((x - expected[name]).norm() / expected[name].norm().clamp(min=1e-9))
            for name, x in ours.moments(param).items()
        },
        dict.fromkeys(expected, 0.0),
        rtol=0,
        atol=0.5 if name == "4 bits" else 0.07,
    )


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("way", ["in place", "rows in place", "zeros_like", "masked", "every tensor"])
def test_zeroing_acts_as_in_torch(name, way):
    ours, theirs, limit = side_by_side(name)
    keep = (torch.arange(128) % 3 > 0)[:, None]
    for state in map(state_of, (ours, theirs)):
        for key in list(state) if way == "every tensor" else slots_of(state):
            rows = state[key].view(128, -1) if key in slots_of(state) else None
            if way in ("in place", "every tensor"):
                state[key].zero_()
            elif way == "rows in place":
                rows.mul_(keep)
            else:
                state[key] = (rows * keep * (way == "masked")).view(state[key].shape)
            del rows
    assert_go_on_alike(ours, theirs, limit)


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("keys", ["all", "slots"])
@pytest.mark.parametrize("way", ["assigned", "data"])
def test_state_may_be_moved_away_and_back(name, keys, way):
    (ours, _, _), (expected, _, _) = (side_by_side(name) for _ in range(2))
    state = state_of(ours)
    for _ in ("away", "back"):
        for key in list(state) if keys == "all" else slots_of(state):
            if way == "data":
                state[key].data = state[key].data.clone()
            else:
                state[key] = state[key].clone()
    assert_same_run(train(ours, 2, 5), train(expected, 2, 5))


def test_moving_all_of_it_gives_the_memory_back_at_once():
    state = state_of(ours := side_by_side("8 bits")[0])
    storages = [weakref.ref(value.untyped_storage()) for value in state.values()]
    for key, value in state.items():
        state[key] = value.clone()
    del value
    assert not any(storage() for storage in storages)
    storages = [weakref.ref(value.untyped_storage()) for value in state_of(train(ours, 1)).values()]
    del ours, state
    gc.collect()
    assert not any(storage() for storage in storages)


def rows(codes):
    return codes.view(128, -1)


MISREAD = {
    "reordered": lambda x: rows(x).flip(0).view(x.shape),
    "two rows swapped": lambda x: rows(x)[[127, *range(1, 127), 0]].view(x.shape),
    "a row copied": lambda x: rows(x)[[99, *range(1, 128)]].view(x.shape),
    "cast": lambda x: x.float(),
    "cast to bfloat16": lambda x: x.bfloat16(),
    "halved": lambda x: x * 0.5,
    "damped": lambda x: x * 0.013,
    "blended": lambda x: 0.9 * x + 0.1 * torch.randn(x.shape),
    "masked with floats": lambda x: x * (torch.rand(x.shape) < 0.5).float(),
    "viewed as another dtype": lambda x: x.view(torch.uint8 if x.dtype == torch.int8 else torch.int8),
}


@pytest.mark.parametrize("edit", MISREAD)
@pytest.mark.parametrize("name", ["8 bits", "4 bits", "SGD", "RMSprop"])
@pytest.mark.parametrize("history", ["stepped", "loaded", "copied"])
def test_codes_edited_apart_from_their_scales_are_refused(name, edit, history):
    ours, _, _ = side_by_side(name)
    if history == "loaded":
        ours.load_state_dict(through_file(ours.state_dict()))
    if history == "copied":
        ours = copy.deepcopy(ours)
        give_grads(params_of(ours), 0)
    state = state_of(ours)
    for key in slots_of(state):
        state[key] = MISREAD[edit](state[key])
    for action in (ours.step, ours.state_dict, lambda: ours.moments(params_of(ours)[0])):
        with unchanged(ours), pytest.raises(ValueError, match=r"parameter 0 of group 0.*set_moments"):
            action()


@pytest.mark.parametrize("name", ["8 bits", "4 bits", "RMSprop"])
def test_rows_reordered_in_place_are_refused(name):
    ours, _, _ = side_by_side(name, (4096, 4))
    order = torch.randperm(4096)
    for key in slots_of(state_of(ours)):
        codes = state_of(ours)[key].view(4096, -1)
        codes.copy_(codes[order])
    with unchanged(ours), pytest.raises(ValueError, match="do not belong with"):
        ours.step()


@pytest.mark.parametrize("name", ["8 bits", "amsgrad"])
def test_zeroing_only_the_second_moment_in_place_is_refused(name):
    ours, _, _ = side_by_side(name)
    state_of(ours)["exp_avg_sq"].zero_()
    with unchanged(ours), pytest.raises(ValueError, match="relative to it"):
        ours.step()


def resized(optimizer, change):
    """As Gaussian splatting prunes and grows: a new parameter takes the old one's state."""
    (old,) = params_of(optimizer)
    new = optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(change(old.detach()))
    optimizer.state[new] = optimizer.state.pop(old)
    give_grads([new], 0)
    return new


RESIZES = {
    "pruned": lambda x: x[torch.arange(len(x)) % 500 > 0],
    "grown": lambda x: torch.cat([x, torch.zeros(5, 3)]),
    "grown alike": lambda x: torch.cat([x, torch.zeros_like(x[:5])]),
}


@pytest.mark.parametrize("resize", RESIZES)
@pytest.mark.parametrize("name", ["8 bits", "SGD"])
def test_codes_that_were_pruned_or_grown_are_refused_live_and_saved(name, resize):
    ours, _, _ = side_by_side(name, (2030, 3))  # the number of blocks stays
    saved = through_file(ours.state_dict())
    new = resized(ours, RESIZES[resize])
    for state in (ours.state[new], saved["state"][0]):
        state.update({key: RESIZES[resize](state[key]) for key in slots_of(state)})
    with unchanged(ours), pytest.raises(ValueError, match="set_moments"):
        ours.step()
    with pytest.raises(ValueError, match="Nothing was changed"):
        ours.load_state_dict(saved)


@pytest.mark.parametrize("resize", RESIZES)
@pytest.mark.parametrize("name", BUILDERS)
def test_set_moments_prunes_and_grows_as_torchs_state_does(name, resize):
    ours, theirs, limit = side_by_side(name, (2030, 3))
    moments = ours.moments(params_of(ours)[0])
    new = resized(ours, RESIZES[resize])
    ours.set_moments(new, **{key: RESIZES[resize](x) for key, x in moments.items()})
    state = theirs.state[resized(theirs, RESIZES[resize])]
    state.update({key: RESIZES[resize](state[key]) for key in slots_of(state)})
    assert ours.state[new]["step"] == 5
    assert_go_on_alike(ours, theirs, limit)


EVERY = {
    **{name: entry.build for name, entry in ENTRIES.items()},
    "SM3": lambda params, **options: leanstep.SM3(params, momentum=0.5, state_bits=8, **options),
}


@pytest.mark.parametrize("name", EVERY)
def test_set_moments_is_the_inverse_of_moments(name):
    source, edited = (
        train(EVERY[name](make_params(dtype=torch.bfloat16), weight_rounding="compensated"), 3)
        for _ in range(2)
    )
    fresh = EVERY[name](clone(params_of(source)))
    for param, same, other in zip(*map(params_of, (source, edited, fresh)), strict=True):
        moments = source.moments(param)
        edited.state[same]["slow"] = 7
        edited.set_moments(same, **dict([*moments.items()][:1]))
        fresh.set_moments(other, step=3, **moments)
        assert (
            edited.state[same].pop("slow") == 7
            and edited.state[same]["step"] == fresh.state[other]["step"] == 3
        )
        assert_identical(edited.full_weights(same), source.full_weights(param))
        compare = torch.testing.assert_close if "centered" in name else assert_identical
        for actual in (edited.moments(same), fresh.moments(other)):
            compare(actual, moments)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"momentum_buffer": torch.ones(128, 64)}, "no moment 'momentum_buffer'. It has exp_avg, exp_avg_sq"),
        ({"exp_avg": torch.ones(64, 128)}, r"shape \(64, 128\)"),
        ({"exp_avg": torch.ones(128, 64, dtype=torch.int8)}, "tensor of floats"),
        ({"exp_avg": 0.0}, "tensor of floats"),
        ({"exp_avg": torch.full((128, 64), torch.nan)}, "NaN"),
        ({"exp_avg_sq": -torch.ones(128, 64)}, "negative"),
        ({"exp_avg": torch.ones(128, 64, device="meta")}, "with data"),
        ({"step": -1}, "step count"),
    ],
)
def test_set_moments_refuses_with_nothing_changed(given, message):
    ours, _, _ = side_by_side("8 bits")
    with unchanged(ours), pytest.raises(ValueError, match=message):
        ours.set_moments(params_of(ours)[0], **given)


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
def test_state_for_another_shape_is_refused_alike_everywhere(bits):
    optimizer = train(leanstep.AdamW(make_params([(64, 256)]), state_bits=bits), 2)
    saved, (param,) = through_file(optimizer.state_dict()), params_of(optimizer)
    param.grad, param.data = None, param.data.view(256, 64)
    for action in (
        lambda: train(optimizer, 1),
        optimizer.state_dict,
        lambda: optimizer.load_state_dict(saved),
    ):
        with unchanged(optimizer), pytest.raises(ValueError, match=r"shape \(64, 256\)"):
            action()


def test_one_tensor_under_two_keys_is_copied_apart():
    expected, optimizer = (train(leanstep.AdamW(make_params([(99,)] * 2)), 1) for _ in range(2))
    zeros, step = torch.zeros(99), torch.tensor(1)
    for a, b in zip(optimizer.state.values(), expected.state.values(), strict=True):
        a.update(exp_avg=zeros, exp_avg_sq=zeros, step=step)
        b.update(exp_avg=zeros.clone(), exp_avg_sq=zeros.clone())
    assert_same_run(train(optimizer, 2), train(expected, 2))
    first, second = params_of(optimizer)
    optimizer.state[second] = optimizer.state[first]
    with unchanged(optimizer), pytest.raises(ValueError, match="same dict"):
        optimizer.step()


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("way", ["under our groups", "assigned", "decoded"])
def test_torchs_state_is_taken_without_its_groups(name, way):
    ours, theirs, limit = side_by_side(name)
    saved = through_file(theirs.state_dict())["state"]
    if way == "decoded":
        saved[0]["step"] = torch.tensor(5)
    ours.state.clear()
    if way == "assigned":
        ours.state[params_of(ours)[0]] = saved[0]
    else:
        ours.load_state_dict({**ours.state_dict(), "state": saved})
    assert_go_on_alike(ours, theirs, limit)

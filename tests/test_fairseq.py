"""FairseqAdam against funasr's recorded runs."""

import copy

import pytest
import torch
from helpers import (
    assert_matches_oracle,
    assert_same_run,
    clone,
    make_params,
    oracle,
    params_of,
    replay,
    start_of,
    through_file,
    train,
    travel_error,
)

import leanstep

CASES = oracle("fairseq_adam")["cases"]


@pytest.mark.parametrize("name", CASES)
def test_recorded_runs(target, name):
    case = CASES[name]
    optimizer = leanstep.FairseqAdam(start_of(case, target.device), backend=target.backend, **case["kwargs"])
    assert_matches_oracle(*replay(optimizer, case, range(12)))


@pytest.mark.parametrize("name", CASES)
def test_the_originals_checkpoints_load_in_fp32(name):
    case = CASES[name]
    optimizer, adamw = (
        cls(start_of(case, step=6), state_bits=32) for cls in (leanstep.FairseqAdam, leanstep.AdamW)
    )
    for loader in (optimizer, adamw):
        loader.load_state_dict(case["mid_state_dict"])
        for index, param in enumerate(params_of(loader)):
            for key, value in loader.moments(param).items():
                assert torch.equal(value, case["mid_state_dict"]["state"][index][key])
    assert_matches_oracle(*replay(optimizer, case, range(6, 12)))


def test_a_float16_resume_keeps_tiny_second_moments():
    unbroken = train(leanstep.FairseqAdam(params := make_params(dtype=torch.float16)), 3, scale=2**-14)
    resumed = leanstep.FairseqAdam(clone(params))
    resumed.load_state_dict(through_file(unbroken.state_dict()))
    assert_same_run(train(resumed, 2, 3, 2**-14), train(unbroken, 2, 3, 2**-14))


def test_8_bit_state(compiled):
    start = make_params(device=compiled.device)
    wide, narrow = (
        train(leanstep.FairseqAdam(clone(start), state_bits=bits, backend=compiled.backend), 30)
        for bits in (32, 8)
    )
    assert travel_error(params_of(narrow), params_of(wide), start) < 0.05
    assert narrow.memory()["total"] < 0.26 * wide.memory()["total"]


def test_attributes_follow_set_lr_and_survive_a_copy():
    optimizer = leanstep.FairseqAdam([{"params": make_params()}, {"params": make_params(), "lr": 1}], lr=0.5)
    assert optimizer.optimizer_lr == 0.5
    optimizer.set_lr(0.25)
    twin = copy.deepcopy(optimizer)
    assert [twin.optimizer_lr, *(group["lr"] for group in twin.param_groups)] == [0.25] * 3
    assert twin.supports_flat_params is twin.supports_memory_efficient_fp16 is True


def test_the_constructors_names_work_in_groups_and_defaults_rebuild_it():
    expected = train(leanstep.FairseqAdam(make_params(), adam_betas=(0.5, 0.6), adam_eps=0.1), 2)
    grouped = leanstep.FairseqAdam([{"params": make_params(), "adam_betas": "(0.5, 0.6)", "adam_eps": 0.1}])
    assert_same_run(train(grouped, 2), expected)
    assert_same_run(train(leanstep.FairseqAdam(make_params(), **expected.defaults), 2), expected)


@pytest.mark.parametrize("option", [{"lr": -1}, {"adam_betas": (0.9, 1.5)}, {"adam_eps": -1}], ids=str)
def test_bad_options(option):
    with pytest.raises(ValueError, match=next(iter(option)).removeprefix("adam_")):
        leanstep.FairseqAdam(make_params(), **option)

"""Checkpoints of torchao and flashoptim load."""

import contextlib
import copy

import pytest
import torch
from helpers import (
    DATA,
    assert_identical,
    clone,
    make_params,
    oracle,
    params_of,
    through_file,
    train,
    travel_error,
    unchanged,
)

import leanstep
from leanstep import bnb
from leanstep.checkpoint import torchao

FLASH = oracle("flashoptim")
SHAPES = [(160, 128), (33, 128), (5,)]


def torchao_samples():
    with torch.serialization.safe_globals(torchao.STAND_INS):
        return torch.load(DATA / "torchao.pt", weights_only=True)


def train_uncompiled(optimizer, steps, first=0):
    with torch.compiler.set_stance("force_eager"):
        return train(optimizer, steps, first)


def real_torchao(name, dtype=torch.float32, **options):
    cls = getattr(pytest.importorskip("torchao.optim"), name)
    return train_uncompiled(cls(make_params(SHAPES, dtype), lr=0.01, weight_decay=0.1, **options), 6)


def moments_of(optimizer):
    return [optimizer.moments(param) for param in params_of(optimizer)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW8bit", {}),
        ("AdamW8bit", {"block_size": 2048}),
        ("Adam8bit", {"block_size": 96}),
        ("AdamW4bit", {}),
        ("Adam4bit", {"block_size": 640}),
        ("AdamWFp8", {}),
    ],
)
def test_torchao_goes_on_with_the_same_moments_and_step(name, options):
    theirs = real_torchao(name, **options)
    start = clone(params_of(theirs))
    ours = (leanstep.AdamW if "AdamW" in name else leanstep.Adam)(clone(start), state_bits=32)
    ours.load_state_dict(through_file(theirs.state_dict()))

    states = [theirs.state[param] for param in params_of(theirs)]
    assert any(hasattr(state["exp_avg"], "codes") for state in states)
    assert_identical(
        moments_of(ours),
        [{k: x.dequantize() for k, x in state.items() if k != "step"} for state in states],
    )
    train_uncompiled(theirs, 1, first=6)
    train(ours, 1, first=6)
    assert travel_error(params_of(ours), params_of(theirs), start) < 1e-4


@pytest.mark.parametrize(
    ("name", "cls", "bits", "error"),
    [("AdamW8bit", bnb.optim.AdamW, 8, 0.05), ("AdamW4bit", leanstep.AdamW, 4, 0.3)],
)
def test_torchao_goes_on_at_its_own_width(name, cls, bits, error):
    theirs = real_torchao(name)
    start = clone(params_of(theirs))
    ours = cls(clone(start), state_bits=bits)
    ours.load_state_dict(theirs.state_dict())
    train_uncompiled(theirs, 4, first=6)
    train(ours, 4, first=6)
    assert travel_error(params_of(ours), params_of(theirs), start) < error
    assert ours.memory()["total"] < 1.1 * bits / 4 * sum(param.numel() for param in start)


def test_torchao_with_bf16_weights():
    theirs = real_torchao("AdamW8bit", torch.bfloat16)
    ours = leanstep.AdamW(clone(params_of(theirs)), state_bits=32, weight_rounding="compensated")
    ours.load_state_dict(theirs.state_dict())
    for moments, state in zip(moments_of(ours), theirs.state.values(), strict=True):
        assert_identical(moments["exp_avg_sq"], state["exp_avg_sq"].dequantize().float())


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit"])
def test_a_recorded_torchao_checkpoint(name):
    case = torchao_samples()[name]
    ours = leanstep.AdamW(make_params([x["exp_avg"].shape for x in case["moments"]]), state_bits=32)
    ours.load_state_dict(case["state_dict"])
    assert_identical(moments_of(ours), case["moments"])


def for_flashoptim(case, dtype=torch.float32, **options):
    cls = getattr(leanstep, case["class"].removeprefix("Flash"))
    return cls(clone(case["weights"], dtype), **{"state_bits": 32, **options})


def expecting_residuals(case):
    is_there = "error_bits" in case["state_dict"]["state"][0]
    return pytest.warns(UserWarning, match="load_full_weights") if is_there else contextlib.nullcontext()


@pytest.mark.parametrize("name", FLASH)
def test_flashoptim_goes_on_with_the_same_moments_and_step(name):
    case = FLASH[name]
    ours = for_flashoptim(case)
    with expecting_residuals(case):
        ours.load_state_dict(case["state_dict"])
    torch.testing.assert_close(moments_of(ours), case["moments"], rtol=1e-6, atol=0)
    assert not any("::" in key or key == "error_bits" for state in ours.state.values() for key in state)
    train(ours, 1, first=6)
    tolerance = 3e-3 if "bf16" in name else 1e-4  # there the recorded weights have 16 bits of mantissa
    assert travel_error(params_of(ours), case["next_weights"], case["weights"]) < tolerance


def test_flashoptims_master_weights_are_kept_as_the_warning_says():
    case = FLASH["AdamW bf16"]
    ours = for_flashoptim(
        case, torch.bfloat16, state_bits=8, min_quantized_numel=0, weight_rounding="compensated"
    )
    with expecting_residuals(case):
        ours.load_state_dict(case["state_dict"])
    for param, full in zip(params_of(ours), case["weights"], strict=True):
        ours.load_full_weights(param, full)
    train(ours, 1, first=6)
    stepped = [ours.full_weights(param) for param in params_of(ours)]
    assert travel_error(stepped, case["next_weights"], case["weights"]) < 0.03

    again = for_flashoptim(case, torch.bfloat16)
    again.load_state_dict(through_file(ours.state_dict()))
    assert_identical(moments_of(again), moments_of(ours))


def test_flashoptims_state_loads_under_our_own_groups():
    case = FLASH["Lion"]
    ours = for_flashoptim(case, lr=0.5)
    ours.load_state_dict({**ours.state_dict(), "state": case["state_dict"]["state"]})
    assert ours.param_groups[0]["lr"] == 0.5
    torch.testing.assert_close(moments_of(ours), case["moments"], rtol=1e-6, atol=0)


def assert_refused(optimizer, saved, message):
    with unchanged(train(optimizer, 1)), pytest.raises(ValueError, match=f"parameter 0 of group 0 {message}"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("exp_avg::quantized", torch.t, r"has shape \(67, 9\)"),
        ("exp_avg::quantized", torch.Tensor.float, "has torch.float32 codes .* were cast"),
        ("exp_avg_sq::scales", torch.Tensor.float, "has torch.uint8 codes and torch.float32 scales"),
        ("exp_avg::scales", lambda x: x[1:], r"has shape \(18,\)"),
        ("exp_avg::scales", lambda x: x * torch.inf, "has NaN or infinity in 'exp_avg'"),
        ("exp_avg::scales", torch.neg, "has codes in 'exp_avg' that do not belong"),
        ("exp_avg_sq::scales", torch.neg, "has negative values in 'exp_avg_sq'"),
        ("step", lambda _: None, "needs one number for 'step'"),
    ],
)
def test_damaged_flashoptim_state_is_refused(key, change, message):
    saved = copy.deepcopy(FLASH["AdamW"]["state_dict"])
    saved["state"][0][key] = change(saved["state"][0][key])
    assert_refused(for_flashoptim(FLASH["AdamW"]), saved, message)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("codes", lambda x: x[1:], "has shape .* for 'codes'"),
        ("codes", torch.Tensor.float, "has codes and scales in 'exp_avg' that do not make blocks"),
        ("scale", lambda x: x[2:], "has codes and scales in 'exp_avg' that do not make blocks"),
        ("scale", lambda x: x[:0], "has codes and scales in 'exp_avg' that do not make blocks"),
        ("scale", lambda x: x * torch.nan, "has NaN or infinity in 'exp_avg'"),
        ("qmap", lambda x: x[1:], "has shape .* for 'qmap'"),
    ],
)
def test_damaged_torchao_state_is_refused(part, change, message):
    saved = torchao_samples()["AdamW4bit"]["state_dict"]
    moment = saved["state"][0]["exp_avg"]
    setattr(moment, part, change(getattr(moment, part)))
    assert_refused(leanstep.AdamW(make_params([(33, 128), (5,)])), saved, message)


def test_another_algorithm_or_model_is_refused():
    four_bit = torchao_samples()["AdamW4bit"]["state_dict"]
    assert_refused(leanstep.Lion(make_params([(33, 128), (5,)])), four_bit, "has 'exp_avg_sq', which")
    assert_refused(leanstep.AdamW(make_params([(128, 33), (5,)])), four_bit, r"has shape \(33, 128\)")
    assert_refused(for_flashoptim(FLASH["Lion"]), FLASH["AdamW"]["state_dict"], "has 'exp_avg_sq', which")
    assert_refused(for_flashoptim(FLASH["AdamW"]), FLASH["Lion"]["state_dict"], "lacks 'exp_avg_sq'")


def test_a_stand_in_for_torchao_refuses_arithmetic():
    stand_in = next(cls for cls, name in torchao.STAND_INS if name.endswith("8bit"))
    moment = torch.Tensor._make_wrapper_subclass(stand_in, (2, 3))
    assert repr(moment) == "OptimState8bit(shape=(2, 3))"
    with pytest.raises(NotImplementedError, match="needs the library that defines OptimState8bit"):
        moment + 1

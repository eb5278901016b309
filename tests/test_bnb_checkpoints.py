"""Checkpoints from and for bitsandbytes."""

import copy
import math
from functools import partial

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
    unchanged,
)
from test_bnb_optim import CASES, widths

import leanstep
import leanstep.bnb as bnb
from leanstep.codecs.core_window import CORE_WINDOW
from leanstep.codecs.relative import RELATIVE
from leanstep.state.layout import to_blocks

WRAPPER = "__bnb_optimizer_quant_state__"


def decode(state, k, block=256):
    """A moment, as bitsandbytes reads it."""
    codes = state[f"state{k}"]
    if codes.dtype != torch.uint8:
        return codes
    scales = (
        state[f"max{k}"] if f"max{k}" in state else state[f"absmax{k}"][torch.arange(codes.numel()) // block]
    )
    return (state[f"qmap{k}"][codes.flatten().long()] * scales).view(codes.shape)


def assert_within_one_code(optimizer, param, m, v):
    state, moments = optimizer.state[param], optimizer.moments(param)
    reference = to_blocks(moments["exp_avg_sq"].flatten())
    for name, codec, wanted in (("exp_avg", RELATIVE, m), ("exp_avg_sq", CORE_WINDOW, v)):
        codes = to_blocks(state[name].flatten()).int()
        below, above = (
            codec.decode(codes + k, state[f"{name}_scale"][:, None], reference).flatten()[: param.numel()]
            for k in (-1, 1)
        )
        assert ((below < wanted.flatten()) | (wanted.flatten() == 0)).all()
        assert (wanted.flatten() < above).all()


@pytest.mark.parametrize("name", CASES)
def test_recorded_checkpoints_continue(name):
    case = CASES[name]
    family = case["class"].removeprefix("Paged").removesuffix("8bit").removesuffix("32bit")
    cls = (
        partial(getattr(bnb.optim, family), **case["kwargs"])
        if family[:2] == "LA"
        else getattr(leanstep, family)
    )
    exact = cls(start_of(case, step=6), state_bits=32, weight_rounding="nearest")
    exact.load_state_dict(case["mid_state_dict"])
    assert_matches_oracle(*replay(exact, case, [6]))

    optimizer = getattr(bnb.optim, case["class"])(params := start_of(case, step=6), **case["kwargs"])
    optimizer.load_state_dict(case["mid_state_dict"], move_to_device=True)
    if widths(optimizer)[0] == 8 and "Adam" in family:
        saved = case["mid_state_dict"]["state"][0][WRAPPER]
        assert_within_one_code(optimizer, params[0], decode(saved, 1), decode(saved, 2))
    assert travel_error(*replay(optimizer, case, range(6, 12)), start_of(case, step=6)) < 0.14


def old_checkpoint(name):
    """A layout of release 0.41, filled with moments."""
    layout = oracle("bnb_041_static")["layouts"][name]
    saved, params = copy.deepcopy(layout["state_dict"]), make_params(layout["shapes"])
    state, g = saved["state"][0], torch.randn(params[0].shape)
    for k, moment in ((1, 0.3 * g), (2, 0.1 + g * g)):
        if f"max{k}" in state:
            state[f"state{k}"], (peak, _) = bnb.functional.quantize(moment, state[f"qmap{k}"])
            state[f"max{k}"] = peak.view(1)
        else:
            state[f"state{k}"], _ = bnb.functional.quantize_blockwise(
                moment, state[f"qmap{k}"], state[f"absmax{k}"], blocksize=2048
            )
    state["step"] = 50
    return layout, saved, params


@pytest.mark.parametrize("long_book", [False, True])
@pytest.mark.parametrize("name", ["Adam8bit", "Adam8bit_whole_tensor", "Adam8bit_clipping"])
def test_older_generations_load(name, long_book):
    layout, saved, params = old_checkpoint(name)
    state = saved["state"][0]
    if long_book:
        state["qmap2"] = torch.cat([state["qmap2"] * 0.093, torch.linspace(0.1, 1, 268)])
    if "gnorm_vec" in state:
        state["gnorm_vec"].fill_(4.0)
    m, v = decode(state, 1, 2048), decode(state, 2, 2048)
    optimizer = leanstep.AdamW(params)
    optimizer.load_state_dict(saved)
    assert_within_one_code(optimizer, params[0], m, v)
    assert optimizer.state[params[0]]["step"] == 50 and "gnorm_vec" not in optimizer.state[params[0]]

    adapter = bnb.optim.Adam8bit(params, amsgrad=False, **layout["kwargs"])
    adapter.load_state_dict(saved)
    assert (adapter.moments(params[0])["exp_avg"] - m).norm() < 0.02 * m.norm()
    assert train(adapter, 1).state[params[0]].get("gnorm_vec", [4.0])[0] == 4.0


def test_saved_widths_are_kept_by_the_adapters_and_converted_by_adamw():
    case = CASES["Adam32bit"]
    adapter, adamw = bnb.optim.Adam8bit(start_of(case)), leanstep.AdamW(start_of(case), amsgrad=True)
    for optimizer in (adapter, adamw):
        optimizer.load_state_dict(case["mid_state_dict"])
        optimizer.load_state_dict(through_file(train(optimizer, 1).state_dict()))
    assert (widths(adapter), widths(adamw)) == ([32, 32], [8, 32])


def test_conversion_holds_only_a_part_in_fp32():
    source = train(leanstep.AdamW(params := make_params([(2048, 2048)])), 1)
    with torch.profiler.profile(profile_memory=True) as profile:
        source.load_state_dict(source.export_state_dict("bitsandbytes"))
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= params[0].numel()


DAMAGE = {
    "blocks of 2048": lambda state: state.update(absmax1=state["absmax1"][:-1]),
    "lacks 'absmax2'": lambda state: state.pop("absmax2"),
    "lacks 'state2'": lambda state: state.pop("state2"),
    "a code book": lambda state: state.update(qmap1=state["qmap1"][:16]),
    r"shape \(99, 43\)": lambda state: state.update(state1=state["state1"].t()),
    "float32 for 'state1', not uint8": lambda state: state.update(state1=state["state1"].float()),
    "bfloat16 for 'absmax1'": lambda state: state.update(absmax1=state["absmax1"].bfloat16()),
    "negative scales": lambda state: state["absmax1"].neg_(),
    "NaN or infinity": lambda state: state["absmax2"][3].fill_(math.inf),
    "negative values": lambda state: state.update(qmap2=state["qmap1"]),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_an_inconsistent_layout_is_refused(message):
    saved = copy.deepcopy(CASES["Adam8bit"]["state_dict"])
    DAMAGE[message](saved["state"][0][WRAPPER])
    optimizer = train(bnb.optim.Adam8bit(start_of(CASES["Adam8bit"])), 1)
    with unchanged(optimizer), pytest.raises(ValueError, match=f"parameter 0 of group 0.*{message}"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("name", ["Lion8bit", "AdEMAMix8bit"])
def test_another_familys_state_is_refused(name):
    case = oracle("bnb_main")["cases"][name]
    for optimizer in (leanstep.AdamW(start_of(case)), leanstep.SM3(start_of(case))):
        with unchanged(optimizer), pytest.raises(ValueError, match="Nothing was changed"):
            optimizer.load_state_dict(case["state_dict"])


def test_torch_checkpoints_pass_through_the_adapters():
    theirs = train(torch.optim.AdamW(params := make_params(), maximize=True, weight_decay=0.5), 3)
    adapter = bnb.optim.Adam(clone(params))
    adapter.load_state_dict(theirs.state_dict())
    back = torch.optim.Adam(clone(params_of(train(adapter, 1, 3))))
    back.load_state_dict(adapter.export_state_dict("torch"))
    torch.testing.assert_close(params_of(train(back, 1, 4)), params_of(train(theirs, 2, 3)))


@pytest.mark.parametrize(("bits", "limit"), [(32, 1e-4), (16, 0.01), (8, 0.03)])
def test_the_real_bitsandbytes_steps_from_an_export_and_back(bits, limit):
    real = pytest.importorskip("bitsandbytes")
    ours = train(leanstep.AdamW(params := make_params(), lr=0.01, weight_decay=0.1, state_bits=bits), 10)
    start, theirs = clone(params), real.optim.AdamW8bit(clone(params))
    theirs.load_state_dict(through_file(ours.export_state_dict("bitsandbytes")))
    assert theirs.state[params_of(theirs)[0]]["state1"].itemsize == (1 if bits == 8 else 4)
    assert travel_error(params_of(train(theirs, 1, 10)), params_of(train(ours, 1, 10)), start) < limit

    start, back = clone(params_of(theirs)), bnb.optim.AdamW8bit(clone(params_of(theirs)))
    back.load_state_dict(through_file(theirs.state_dict()))
    assert travel_error(params_of(train(back, 1, 11)), params_of(train(theirs, 1, 11)), start) < limit
    assert_same_run(copy.deepcopy(back), back)


@pytest.mark.parametrize("name", ["Lion", "AdEMAMix", "SGD", "RMSprop", "Adagrad"])
def test_the_real_bitsandbytes_steps_from_an_export_of_each_family(name):
    real, options = (
        pytest.importorskip("bitsandbytes"),
        {"lr": 0.01, **({"momentum": 0.8} if name == "SGD" else {})},
    )
    for library, width in ((leanstep, "state_bits"), (bnb.optim, "optim_bits")):
        ours = train(getattr(library, name)(params := make_params(), **options, **{width: 8}), 10)
        start, theirs = clone(params), getattr(real.optim, f"{name}8bit")(clone(params), **options)
        theirs.load_state_dict(through_file(ours.export_state_dict("bitsandbytes")))
        error = travel_error(params_of(train(theirs, 1, 10)), params_of(train(ours, 1, 10)), start)
        assert error < (0.15 if name == "Lion" else 0.03)


def test_ademamix_scales_that_cuda_shifted_are_put_back():
    case, moments = CASES["AdEMAMix8bit"], []
    for shifted in (False, True):
        saved = copy.deepcopy(case["state_dict"])
        scales = saved["state"][0][WRAPPER]["absmax1"]
        scales[0, -1] = scales[1, 0]  # the two shared a place
        if shifted:
            scales[1] = torch.cat([scales[1, 1:], torch.zeros(1)])
        optimizer = leanstep.AdEMAMix(params := start_of(case))
        optimizer.load_state_dict(saved)
        moments.append(optimizer.moments(params[0]))
    torch.testing.assert_close(*moments, rtol=0, atol=0)


def test_the_papers_lamb_and_lars_refuse_bitsandbytes():
    for name in ("LAMB", "LARS"):
        optimizer = getattr(leanstep, name)(start_of(CASES[f"{name}32bit"]))
        with unchanged(optimizer), pytest.raises(ValueError, match="formulas differ"):
            optimizer.load_state_dict(CASES[f"{name}32bit"]["state_dict"])
        with pytest.raises(ValueError, match="no such optimizer"):
            optimizer.export_state_dict("bitsandbytes")


@pytest.mark.parametrize("option", [{"amsgrad": True}, {"maximize": True}, {"weight_decay": 0.1}], ids=str)
def test_an_export_that_would_change_the_algorithm_is_refused(option):
    with pytest.raises(ValueError, match="bitsandbytes would go on without"):
        leanstep.Adam(make_params(), **option).export_state_dict("bitsandbytes")

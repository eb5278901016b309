"""Saving, loading, importing and exporting."""

import math

import pytest
import torch
from catalog import ENTRIES
from helpers import (
    DATA,
    DTYPES,
    assert_identical,
    assert_same_run,
    clone,
    make_params,
    oracle,
    params_of,
    run_python,
    through_file,
    train,
    travel_error,
    unchanged,
)

import leanstep
import leanstep.bnb as bnb


@pytest.mark.parametrize("options", [{}, {"state_bits": 16}, {"state_bits": 32}, {"amsgrad": True}], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_resume_is_bit_exact(compiled, dtype, options):
    params = make_params(dtype=dtype, device=compiled.device)
    unbroken = train(leanstep.AdamW(params, 0.01, max_grad_norm=9, backend=compiled.backend, **options), 5)
    resumed = leanstep.AdamW(clone(params), backend=compiled.backend)
    resumed.load_state_dict(through_file(unbroken.state_dict(), map_location=lambda storage, _: storage))
    assert_same_run(resumed, unbroken)
    assert_same_run(train(resumed, 5, 5), train(unbroken, 5, 5))


@pytest.mark.parametrize(("bits", "dtype"), [(8, torch.bfloat16), (16, torch.bfloat16), (32, torch.float32)])
def test_the_decoded_form_resumes_exactly_too(bits, dtype):
    unbroken = train(leanstep.AdamW(params := make_params(), state_bits=bits, checkpoint_form="decoded"), 5)
    saved = through_file(unbroken.state_dict())
    assert {key: value.dtype for key, value in saved["state"][0].items()} == {
        "step": torch.int64,
        "exp_avg": dtype,
        "exp_avg_sq": dtype,
    }
    resumed = leanstep.AdamW(clone(params))
    resumed.load_state_dict(saved)
    assert_same_run(train(resumed, 5, 5), train(unbroken, 5, 5))
    assert resumed.state_dict()["param_groups"][0]["leanstep_form"].split()[0] == "packed"


def test_loading_copies_and_leaves_machine_options_alone():
    source = train(leanstep.AdamW(params := make_params(), backend="numba"), 2)
    loaded = leanstep.AdamW(clone(params), backend="torch")
    loaded.load_state_dict(source.state_dict())
    with unchanged(source):
        assert train(loaded, 1).memory()["backend"] == "torch"


def test_a_file_opens_without_leanstep(tmp_path):
    torch.save(train(leanstep.AdamW(make_params()), 1).state_dict(), tmp_path / "state.pt")
    code = """import sys, torch
print(torch.load(sys.argv[1], weights_only=True)["param_groups"][0]["leanstep_format"])
print("leanstep" in sys.modules)"""
    assert run_python("-c", code, tmp_path / "state.pt").stdout.split() == ["4", "False"]


def test_the_saved_sample_of_format_1_opens_whole(target):
    sample = torch.load(DATA / "format_1.pt", weights_only=True)
    params = [torch.nn.Parameter(weights.to(target.device)) for weights in sample["weights"]]
    optimizer = leanstep.AdamW([{"params": [param]} for param in params], backend=target.backend)
    optimizer.load_state_dict(sample["state_dict"])
    assert_identical([optimizer.moments(param) for param in params], sample["moments"])
    for ours, saved in zip(
        optimizer.state_dict()["param_groups"], sample["state_dict"]["param_groups"], strict=True
    ):
        assert {**saved, "leanstep_format": 4}.items() <= ours.items()
    for param, grad in zip(params, sample["grads"], strict=True):
        param.grad = grad.to(target.device)
    optimizer.step()
    torch.testing.assert_close(params, sample["next_weights"], check_device=False)


@pytest.mark.parametrize("name", ["SM3", "adapter", "decoded"])
def test_the_other_saved_samples_of_format_1_open_whole(name):
    sample = torch.load(DATA / "format_1_others.pt", weights_only=True)[name]
    params = [torch.nn.Parameter(weights) for weights in sample["weights"]]
    cls = {"SM3": leanstep.SM3, "adapter": bnb.optim.Adam, "decoded": leanstep.AdamW}[name]
    optimizer = cls([{"params": [param]} for param in params])
    optimizer.load_state_dict(sample["state_dict"])
    assert_identical([optimizer.moments(param) for param in params], sample["moments"])
    for param, grad in zip(params, sample["grads"], strict=True):
        param.grad = grad
    optimizer.step()
    torch.testing.assert_close(params, sample["next_weights"])


FILES = "format_2", "format_3", "format_4", "format_4_cores"
SAMPLES = {(file, name): x for file in FILES for name, x in oracle(file).items()}


@pytest.mark.parametrize(("file", "name"), SAMPLES)
def test_the_saved_samples_of_later_formats_open_whole(file, name):
    sample = SAMPLES[file, name]
    optimizer = ENTRIES[name].cls([param := torch.nn.Parameter(sample["weights"].clone())])
    optimizer.load_state_dict(sample["state_dict"])
    assert_identical([optimizer.moments(param), optimizer.full_weights(param)], sample["decoded"])
    param.grad = sample["grad"]
    optimizer.step()
    torch.testing.assert_close(optimizer.full_weights(param), sample["next"], rtol=1e-4, atol=1e-6)
    code = sample["state_dict"]["param_groups"][0].get("leanstep_code")
    assert optimizer.state_dict()["param_groups"][0].get("leanstep_code") == code


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ("packed adam exp_avg=relative9 exp_avg_sq=window8", r"codec 'relative9'.*Upgrade"),
        (
            "packed other exp_avg=window8 exp_avg_sq=window8",
            "'exp_avg' in core_window8, as the rule 'other' keeps",
        ),
        ("packed adam exp_avg", "unknown form"),
        (4, "unknown form"),
    ],
)
def test_a_checkpoint_that_names_other_codecs_is_refused(form, message):
    optimizer = train(leanstep.AdamW(make_params([(4096,)])), 1)
    saved = optimizer.state_dict()
    assert (
        saved["param_groups"][0]["leanstep_form"]
        == "packed adam exp_avg=smooth_relative8 exp_avg_sq=core_window8"
    )
    saved["param_groups"][0]["leanstep_form"] = form
    with unchanged(optimizer), pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)


def test_a_dummy_step_changes_no_weight_and_a_load_replaces_its_state():
    source = train(leanstep.AdamW(params := make_params(dtype=torch.bfloat16)), 3)
    loaded = train(leanstep.AdamW(clone(params), lr=0), 1, scale=0)
    loaded.load_state_dict(source.state_dict())
    assert_same_run(train(loaded, 2), train(source, 2))


def test_saving_right_after_a_change_of_width():
    source = train(leanstep.AdamW(params := make_params()), 2)
    source.param_groups[0]["state_bits"] = 32
    loaded = leanstep.AdamW(clone(params))
    loaded.load_state_dict(source.state_dict())
    assert_same_run(train(loaded, 2), train(source, 2))


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize(("bits", "limit"), [(32, 1e-5), (8, 0.03)])
def test_torch_checkpoints_load_and_export(bits, limit, amsgrad):
    theirs = train(torch.optim.AdamW(params := make_params(), 0.01, amsgrad=amsgrad), 5)
    start = clone(params)
    ours = leanstep.AdamW(clone(params), state_bits=bits)
    saved = through_file(theirs.state_dict())
    del saved["param_groups"][0]["maximize"], saved["param_groups"][0]["decoupled_weight_decay"]
    saved["state"][0]["step"] = 5  # as older releases of torch wrote them
    ours.load_state_dict(saved)
    assert ours.state[params_of(ours)[0]]["exp_avg"].itemsize * 8 == bits
    assert travel_error(params_of(train(ours, 3, 5)), params_of(train(theirs, 3, 5)), start) < limit

    back = torch.optim.AdamW(clone(params_of(ours)))
    exported = through_file(ours.export_state_dict("Torch"))
    assert exported["param_groups"] == theirs.state_dict()["param_groups"]
    back.load_state_dict(exported)
    assert travel_error(params_of(train(back, 3, 8)), params_of(train(theirs, 3, 8)), start) < limit


def test_an_export_loses_nothing():
    ours = train(leanstep.AdamW(params := make_params()), 5)
    again = leanstep.AdamW(clone(params))
    again.load_state_dict(ours.export_state_dict("torch"))
    assert_identical(params_of(train(again, 3, 5)), params_of(train(ours, 3, 5)))
    with pytest.raises(ValueError, match="format must be one of"):
        ours.export_state_dict("jax")


def test_a_second_moment_that_underflowed_in_float16_does_not_erase_momentum():
    saved = train(torch.optim.AdamW(params := make_params([(4096,)])), 3).state_dict()
    state = saved["state"][0]
    state.update(exp_avg=state["exp_avg"].half(), exp_avg_sq=state["exp_avg_sq"].half())
    state["exp_avg_sq"][::100] = 0
    ours = leanstep.AdamW(params)
    ours.load_state_dict(saved)
    assert (ours.moments(params[0])["exp_avg"] - state["exp_avg"]).norm() < 0.05 * state["exp_avg"].norm()


def edit(key, change):
    return lambda saved: saved["state"][1].update({key: change(saved["state"][1][key])})


def edit_group(**options):
    return lambda saved: saved["param_groups"][0].update(options)


def cast_by_a_template(saved):
    state = saved["state"][1]
    saved["state"][1] = {key: state[key].float().abs() for key in ("step", "exp_avg", "exp_avg_sq")}


DAMAGE = {
    r"parameter 1 .* shape \(131, 67\)": edit("exp_avg", lambda x: x.t()),
    r"parameter 1 .* shape \(134, 131\)": edit("exp_avg", lambda x: x.repeat(2, 1)),
    r"parameter 1 .* shape \(66, 131\)": edit("exp_avg_sq", lambda x: x[:-1]),
    "blocks have 256 elements": edit("exp_avg_scale", lambda x: x[::8]),
    "torch.int32 is needed": edit("exp_avg_sq_scale", lambda x: x.long()),
    "codes were cast": edit("exp_avg", lambda x: x.bfloat16()),
    "unknown dtype": edit("exp_avg", lambda x: x.long()),
    "NaN or infinity in 'exp_avg'": edit("exp_avg_scale", lambda x: x * math.nan),
    "list for 'exp_avg'": edit("exp_avg", lambda x: x.tolist()),
    "not a plain tensor with data": edit("exp_avg", lambda x: x.to("meta")),
    "step count -1": edit("step", lambda x: -1),
    "step count 1.5": edit("step", lambda x: 1.5),
    "one number for 'step'": edit("step", lambda x: "3"),
    "negative values": lambda saved: saved["state"][2]["exp_avg_sq"].neg_(),
    "lacks 'exp_avg_sq_scale'": lambda saved: saved["state"][1].pop("exp_avg_sq_scale"),
    "lacks 'exp_avg'": lambda saved: saved["state"].update({1: {"momentum_buffer": torch.ones(67, 131)}}),
    "lacks 'max_exp_avg_sq'": edit_group(amsgrad=True),
    "its group says smooth_relative8": cast_by_a_template,
    "its group says bfloat16": edit_group(state_bits=16),
    "saved decoded": edit_group(leanstep_form="decoded"),
    "unknown form": edit_group(leanstep_form="zipped"),
    "format version 5": edit_group(leanstep_format=5),
    "no 'leanstep_format'": lambda saved: saved["param_groups"][0].pop("leanstep_format"),
    "group 0 of the checkpoint, eps": edit_group(eps=-1),
    "2 parameters in the checkpoint and 3 here": edit_group(params=[0, 1]),
    "another order": edit_group(param_names=["b", "a", "c"]),
    "state for 7": lambda saved: saved["state"].update({7: {}}),
    "0 parameter groups": lambda saved: saved["param_groups"].clear(),
    "not an optimizer's state dict": lambda saved: saved.pop("state"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_refused_with_nothing_changed(message):
    saved = through_file(train(leanstep.AdamW(make_params(), lr=0.5), 3).state_dict())
    DAMAGE[message](saved)
    named = "order" in message
    optimizer = train(leanstep.AdamW(zip("abc", make_params(), strict=True) if named else make_params()), 1)
    with unchanged(optimizer), pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)

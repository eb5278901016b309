"""4-bit state. The catalog's suites cover it too."""

import pytest
import torch
from helpers import assert_identical, clone, make_params, params_of, train, travel_error, unchanged
from test_codes import noise, random_moments, round_trip

import leanstep
from leanstep.codes.quad import QUAD_RELATIVE, QUAD_WINDOW


def test_stored_values_are_bfloat16_numbers_and_encode_to_themselves():
    m, v = random_moments()
    v = round_trip(QUAD_WINDOW, v)
    m = round_trip(QUAD_RELATIVE, m, anchor=v)
    for step in (2, 10**9):
        assert_identical(round_trip(QUAD_WINDOW, v.bfloat16().float(), step), v)
        assert_identical(round_trip(QUAD_RELATIVE, m.bfloat16().float(), step, v), m)


def test_the_stored_format_is_pinned():
    v, m = torch.zeros(2, 1, 256)
    v[0, :8], m[0, :4] = torch.tensor([0.5, 1.5, 0.25, 1.75, 4, 0, 0, 0]), torch.tensor([31, -1, 2, -22]) / 16
    codes, scales = QUAD_WINDOW.encode(v, noise(v), None)
    assert QUAD_WINDOW.decode(codes, scales, None)[0, :9].tolist() == [1] * 4 + [4] * 4 + [0]
    assert codes.view(torch.uint8)[0, :3].tolist() == [127, 255, 0]
    codes, scales = QUAD_RELATIVE.encode(m, noise(m), torch.ones_like(m))
    assert codes[0, ::64].tolist() == [0b011111_10, 0b111111_10, 0b000010_10]
    assert scales.view(torch.float32).item() == 2**-6


@pytest.mark.parametrize("size", [4096, 4097, 4098, 4099, 4351])
def test_every_tail_steps_like_the_rest_in_at_most_1_1_bytes(target, size):
    param = torch.nn.Parameter(torch.zeros(size, device=target.device))
    optimizer, param.grad = (
        leanstep.Adam([param], 1, state_bits=4, backend=target.backend),
        torch.ones_like(param),
    )
    for _ in range(3):
        optimizer.step()
    assert ((param + 3).abs() < 0.1).all() and optimizer.memory()["total"] <= 1.1 * size


@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
def test_no_step_passes_adams_own_bound(compiled, scale):
    param = torch.nn.Parameter(torch.zeros(4096, device=compiled.device))
    optimizer = leanstep.Adam([param], 1, eps=0, state_bits=4, backend=compiled.backend)
    sizes = torch.full_like(param, 1e-3 * scale)
    sizes[::256], longest = scale, 0
    for step in range(260):
        if step == 200:  # a late step count leaves no bias correction to hide behind
            optimizer.state[param]["step"] += 10**5
        # Gradients that grow by β₂/β₁ reach the bound, and alone in a quad they would double it.
        sizes[8::256] *= 1.11 if step >= 150 else 1
        param.data.zero_()
        param.grad = sizes * torch.randn_like(param)
        param.grad[8::256] = sizes[8::256]
        optimizer.step()
        longest = max(longest, param.abs().max().item())
    assert 7 < longest < 7.28


@pytest.mark.parametrize("option", [{"amsgrad": True}, {"betas": (0.95, 0.9)}], ids=str)
def test_options_without_a_code_are_refused(option):
    with pytest.raises(ValueError, match="state_bits=4 has no code"):
        leanstep.AdamW(make_params(), state_bits=4, **option)


def test_a_checkpoint_names_its_code():
    optimizer = train(leanstep.AdamW(make_params(), state_bits=4), 1)
    saved = optimizer.state_dict()
    assert saved["param_groups"][0]["leanstep_code"] == "quad4"
    saved["param_groups"][0]["leanstep_code"] = "better4"
    with unchanged(optimizer), pytest.raises(ValueError, match=r"'better4'.*Upgrade"):
        optimizer.load_state_dict(saved)


def test_state_passes_between_widths_and_libraries():
    theirs = train(torch.optim.AdamW(make_params()), 20)
    start, ours = clone(params_of(theirs)), leanstep.AdamW(clone(params_of(theirs)), state_bits=4)
    ours.load_state_dict(theirs.state_dict())
    for step, bits in enumerate((4, 8, 4), 20):
        ours.param_groups[0]["state_bits"] = bits
        train(ours, 1, step)
    back = torch.optim.AdamW(clone(params_of(ours)))
    back.load_state_dict(ours.export_state_dict("torch"))
    assert travel_error(params_of(train(back, 1, 23)), params_of(train(theirs, 4, 20)), start) < 0.2

"""4-bit state. The catalog's suites cover it too."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import (
    assert_identical,
    assert_same_run,
    clone,
    make_params,
    oracle,
    params_of,
    train,
    travel_error,
    unchanged,
)
from test_codes import noise, random_moments, round_trip

import leanstep
from leanstep.codecs.nibble import NIBBLE_RELATIVE, NIBBLE_WINDOW
from leanstep.codecs.quad import QUAD_RELATIVE, QUAD_WINDOW
from leanstep.codecs.ratios import root

pytestmark = pytest.mark.filterwarnings("ignore:leanstep has no kernel for the old format")
each_code = pytest.mark.parametrize("code", ["nibble4", "quad4"])


def adam(param, code, **options):
    return leanstep.Adam([{"params": [param], "leanstep_code": code}], 1, state_bits=4, **options)


def test_nibbles_are_bfloat16_numbers_and_load_as_themselves():
    m, v = random_moments()
    v[0], m[0] = 3e38, 1e19
    v = round_trip(NIBBLE_WINDOW, v)
    m = round_trip(NIBBLE_RELATIVE, m, anchor=v)
    for stored in (m, v):
        assert_identical(stored.bfloat16().float(), stored)
        assert stored.isfinite().all() and not ((stored != 0) & (stored.abs() < 2.0**-126)).any()
    for bits in (0, 2**32 - 1, *torch.randint(2**32, (2, *m.shape))):
        dither = torch.as_tensor(bits).expand(m.shape)
        assert_identical(NIBBLE_WINDOW.decode(*NIBBLE_WINDOW.encode(v, dither, None), None), v)
        assert_identical(NIBBLE_RELATIVE.decode(*NIBBLE_RELATIVE.restore(m, dither, v), v), m)


def test_nibbles_keep_zeros_and_signs_and_are_unbiased():
    m, v = random_moments(40)
    stored_v, usable = round_trip(NIBBLE_WINDOW, v), v.amax(1) > 1e-30
    assert torch.equal(stored_v > 0, v >= 2.0**-126)
    stored = torch.stack([round_trip(NIBBLE_RELATIVE, m, step, stored_v) for step in range(200)])
    assert (stored.sign() * m.sign() >= 0).all() and not stored[:, m == 0].any()
    ratio, error = ((x / root(stored_v))[usable].view(-1, 64).abs() for x in (m, stored.mean(0) - m))
    assert (error <= 0.005 * ratio.amax(1, keepdim=True) + 2.0**-62).all()


def test_the_nibble_format_is_pinned():
    v, m = torch.zeros(2, 1, 256)
    v[0, :4], v[0, 64], m[0, :4] = torch.tensor([1, 1.5, 0.25, 4]), 2, torch.tensor([6, -0.5, 1.5, -4]) * 1.25
    codes, scales = NIBBLE_WINDOW.encode(v, noise(v), None)
    # Four binades leave two codes to a binade, and the peak is code 15.
    assert (codes[0, :3].tolist(), codes[0, 32].item()) == ([0xCB, 0xF7, 0], 0x0F)
    assert scales.view(torch.int16).tolist() == [[0x4080 - (15 << 6) + 3, 0x4000 - (15 << 3), 0, 0]]
    codes, scales = NIBBLE_RELATIVE.encode(m, noise(m), torch.ones_like(m))
    assert codes[0, :3].tolist() == [0xF7, 0xA3, 0]
    assert scales.view(torch.bfloat16).tolist() == [[1.25, 2**-62, 2**-62, 2**-62]]


@each_code
def test_a_steady_gradient_keeps_its_pace_and_one_that_ends_comes_to_rest(code):
    params = [torch.nn.Parameter(torch.zeros(4096, dtype=torch.float32)) for _ in range(2)]
    runs = adam(params[0], code), torch.optim.Adam(params[1:], 1)
    steady = torch.linspace(1, 3, 4096)
    steady[5::16] = 0
    # A fifth of the moving elements share their quad's second moment with a zero.
    excess = ((4 / 3) ** 0.5 - 1) / 5 if code == "quad4" else 0
    for step in range(1000):
        if step == 600:
            assert (params[0].sum() / params[1].sum() - 1 - excess).abs() < 0.003
            steady[::2] = 0
        if step == 800:
            resting = params[0][::2].clone()
        for param, optimizer in zip(params, runs, strict=True):
            param.grad = steady
            optimizer.step()
    assert (params[0][::2] - resting).abs().max() < 1 and not params[0][5::16].any()


def test_a_rare_row_beside_busy_ones_travels_within_a_factor_of_two():
    params = [torch.nn.Parameter(torch.zeros(100, 48)) for _ in range(2)]
    runs = adam(params[0], "nibble4"), torch.optim.Adam(params[1:], 1)
    for step in range(500):
        grad = torch.zeros(100, 48)
        grad[:10], grad[10] = 1 + 0.1 * torch.randn(10, 48), 1e-3 * (step % 100 == 0)
        for param, optimizer in zip(params, runs, strict=True):
            param.grad = grad
            optimizer.step()
    assert 0.5 < params[0][10, :32].mean() / params[1][10, :32].mean() < 2


def test_quads_are_bfloat16_numbers_and_encode_to_themselves():
    m, v = random_moments()
    v = round_trip(QUAD_WINDOW, v)
    m = round_trip(QUAD_RELATIVE, m, anchor=v)
    for step in (2, 10**9):
        assert_identical(round_trip(QUAD_WINDOW, v.bfloat16().float(), step), v)
        assert_identical(round_trip(QUAD_RELATIVE, m.bfloat16().float(), step, v), m)


def test_the_quad_format_is_pinned():
    v, m = torch.zeros(2, 1, 256)
    v[0, :8], m[0, :4] = torch.tensor([0.5, 1.5, 0.25, 1.75, 4, 0, 0, 0]), torch.tensor([31, -1, 2, -22]) / 16
    codes, scales = QUAD_WINDOW.encode(v, noise(v), None)
    assert QUAD_WINDOW.decode(codes, scales, None)[0, :9].tolist() == [1] * 4 + [4] * 4 + [0]
    assert codes.view(torch.uint8)[0, :3].tolist() == [127, 255, 0]
    codes, scales = QUAD_RELATIVE.encode(m, noise(m), torch.ones_like(m))
    assert codes[0, ::64].tolist() == [0b011111_10, 0b111111_10, 0b000010_10]
    assert scales.view(torch.float32).item() == 2**-6


@each_code
@pytest.mark.parametrize("size", [4096, 4097, 4098, 4099, 4351])
def test_every_tail_steps_like_the_rest_in_at_most_1_1_bytes(target, size, code):
    params = [torch.nn.Parameter(torch.zeros(n, device=target.device)) for n in (4352, size)]
    for param, backend in zip(params, ("torch", target.backend), strict=True):
        optimizer, param.grad = adam(param, code, backend=backend), torch.ones_like(param)
        for _ in range(3):
            optimizer.step()
    torch.testing.assert_close(param, params[0][:size])
    assert (param.mean() + 3).abs() < 0.1 and optimizer.memory()["total"] <= 1.1 * size


@each_code
@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
def test_no_step_passes_adams_own_bound(compiled, scale, code):
    param = torch.nn.Parameter(torch.zeros(4096, device=compiled.device))
    optimizer = adam(param, code, eps=0, backend=compiled.backend)
    sizes = torch.full_like(param, 1e-3 * scale)
    sizes[::256], longest = scale, 0
    for step in range(260):
        if step == 200:  # a late step count leaves no bias correction to hide behind
            optimizer.state[param]["step"] += 10**5
        # Gradients that grow by β₂/β₁ reach the bound, and rounding would take them past it.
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


def test_quads_step_on_the_torch_back_end_and_the_warning_names_the_cure(first_use):
    optimizer = adam(*make_params([(4096,)]), "quad4", backend="numba")
    with pytest.warns(RuntimeWarning, match=r'group\["leanstep_code"\] = "nibble4"'):
        assert train(optimizer, 1).memory()["backend"] == "torch"
    optimizer.param_groups[0]["leanstep_code"] = "nibble4"
    assert train(optimizer, 1).memory()["backend"] == "numba"


def test_a_checkpoint_names_its_code():
    optimizer = train(leanstep.AdamW(make_params(), state_bits=4), 1)
    saved = optimizer.state_dict()
    assert saved["param_groups"][0]["leanstep_code"] == "nibble4"
    saved["param_groups"][0]["leanstep_code"] = "better4"
    with unchanged(optimizer), pytest.raises(ValueError, match=r"'better4'.*Upgrade"):
        optimizer.load_state_dict(saved)
    with pytest.raises(ValueError, match="leanstep_code must be one of"):
        adam(*make_params([(9,)]), "better4")


def test_decoded_state_loads_whatever_code_it_came_from():
    source = train(leanstep.AdamW(params := make_params(), state_bits=4, checkpoint_form="decoded"), 3)
    saved, loaded = source.state_dict(), leanstep.AdamW(clone(params))
    saved["param_groups"][0]["leanstep_code"] = "better4"
    loaded.load_state_dict(saved)
    assert_same_run(train(loaded, 2, 3), train(source, 2, 3))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_of_quads_opens_in_a_group_that_names_them(tmp_path):
    sample = oracle("format_2")["AdamW 4-bit"]
    dcp.save(sample["state_dict"], checkpoint_id=tmp_path)
    param = torch.nn.Parameter(sample["weights"].clone())
    group = {"params": [param], "leanstep_code": "quad4"}
    optimizer = leanstep.AdamW([group], state_bits=4, min_quantized_numel=0, weight_rounding="compensated")
    dcp.load(template := train(optimizer, 1).state_dict(), checkpoint_id=tmp_path)
    optimizer.load_state_dict(template)
    assert_identical(before := optimizer.moments(param), sample["decoded"][0])

    optimizer.param_groups[0]["leanstep_code"] = "nibble4"
    assert optimizer.state_dict()["state"][0]["exp_avg_scale"].dtype == torch.int64
    old, new = (x["exp_avg"] / x["exp_avg_sq"].sqrt() for x in (before, optimizer.moments(param)))
    assert (new - old).norm() < 0.4 * old.norm()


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

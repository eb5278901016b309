"""The codes' definitions."""

import pytest
import torch
from helpers import assert_identical

from leanstep.codecs import dither
from leanstep.codecs.core_window import CORE_WINDOW as WINDOW
from leanstep.codecs.floats import BFLOAT16
from leanstep.codecs.minifloat import MINIFLOAT
from leanstep.codecs.ratios import root
from leanstep.codecs.relative import NESTED, RELATIVE, SMOOTH, UNBIASED
from leanstep.codecs.window import Window


def noise(like, step=1, slot=0):
    return dither.noise(like, 0, torch.tensor(step), dither.Stream.of_slot(slot, signed=False))


def round_trip(code, values, step=1, anchor=None):
    return code.decode(*code.encode(values, noise(values, step), anchor), anchor)


def random_moments(blocks=600):
    """Blocks from 1e-44 to 1e30, narrow and wide. Half of them have zeros, and a third outliers."""
    centre = torch.empty(blocks, 1, dtype=torch.float64).uniform_(-44, 30)
    spread = torch.rand(blocks, 1) ** 3 * 25
    zeros = torch.arange(blocks)[:, None] % 2 * 0.05
    is_outlier = torch.rand(blocks, 256) < (torch.arange(blocks)[:, None] % 3 == 0) * 0.008
    outliers = is_outlier * torch.randn(blocks, 1) * 20 * torch.rand(blocks, 256)
    exponents = (centre - spread * torch.rand(blocks, 256) + outliers).clamp(max=37)
    v = (10**exponents * (torch.rand(blocks, 256) >= zeros)).float()
    return v.sqrt() * torch.randn(blocks, 256) * 10 ** -(4 * torch.rand(blocks, 1)), v


def test_stored_values_are_bfloat16_numbers_and_encode_to_themselves():
    m, v = random_moments()
    for code in (WINDOW, BFLOAT16):
        stored_v = round_trip(code, v)
        stored_m = round_trip(RELATIVE, m, anchor=stored_v)
        for stored in (stored_m, stored_v):
            assert_identical(stored.bfloat16().float(), stored)
            assert not ((stored != 0) & (stored.abs() < 2.0**-126)).any()
        for step in (2, 77, 10**9):
            for own, stored in ((code, stored_v), (RELATIVE, stored_m)):
                codes, scales = own.restore(stored, noise(v, step), stored_v)
                assert_identical(own.decode(codes, scales, stored_v), stored)
                assert scales is None or own.are_possible(codes, scales).all()


def test_the_minifloat_restores_its_own_values_and_is_close_on_others():
    m, _ = random_moments()
    m[0], m[1], m[2] = m[0] * 1e-20, 3e38, torch.randn(256)
    codes, scales = MINIFLOAT.encode(m, noise(m), None)
    stored = MINIFLOAT.decode(codes, scales, None)
    assert_identical(stored.bfloat16().float(), stored)
    assert_identical(MINIFLOAT.decode(*MINIFLOAT.restore(stored, noise(m, 5), None), None), stored)
    width = 2 + (scales + 2) % 4
    assert width[2] == 5 and width.unique().tolist() == [2, 3, 4, 5]
    smallest = 2.0 ** (3 - (128 >> width)) * m.abs().amax(1, keepdim=True) + 2.0**-120
    assert ((stored - m).abs() <= (m.abs() + smallest) / 2**width)[2:].all()
    pinned = torch.tensor([124, -1, 1 / 16, 0, 17.0]).repeat(52)[None, :256]
    codes, scales = MINIFLOAT.encode(pinned, noise(pinned), None)
    assert (codes[0, :5].tolist(), scales.view(torch.float32).item()) == ([127, -16, 1, 0, 81], 1)


def test_zero_stays_zero_and_a_positive_value_stays_positive():
    _, v = random_moments()
    assert torch.equal(round_trip(WINDOW, v) > 0, v >= 2.0**-126)
    assert not round_trip(RELATIVE, torch.zeros_like(v), anchor=v).any()


def test_a_logarithmic_sweep_comes_back_within_one_code():
    v = torch.logspace(-12, 0, 256).view(1, -1)
    m = v.sqrt() * torch.tensor([1.0, -1.0]).repeat(128)
    stored_v = round_trip(WINDOW, v)
    codes, scales = RELATIVE.encode(m, noise(m), stored_v)
    stored_m = RELATIVE.decode(codes, scales, stored_v)
    assert ((stored_v / v - 1).abs() < 0.25).all()  # 40 binades need four codes to a binade
    below, above = (RELATIVE.decode(codes.int() + k, scales, stored_v) for k in (-1, 1))
    assert ((below < m) & (m < above)).all() and ((stored_m / m - 1).abs() < 0.02).all()
    assert torch.equal(stored_m.sign(), m.sign())


def test_the_stored_format_is_pinned():
    v, m = torch.zeros(2, 1, 256)
    v[0, :4] = torch.tensor([1.0, 1.5, 0.25, 4.0])
    m[0, :4] = torch.tensor([1.0, -0.5, 0.25, 0.0])
    codes, scales = WINDOW.encode(v, noise(v), None)
    # Four binades fill half of the codes at 32 to a binade, so all but the two outermost gaps are halved.
    assert codes[0, :5].tolist() == [128, 160, 1, 255, 0]
    assert scales.tolist() == [[0x3E800000 - (1 << 18) + (2 << 8) + (1 << 5) + 17]]
    codes, scales = RELATIVE.encode(m, noise(m), v)
    # In patterns, the unit is 1 over 127, and over the root of 1, which counts as 1.5.
    assert (codes[0, :5].tolist(), scales.view(torch.int32).item()) == (
        [127, -55, 63, 0, 0],
        0x3F800000 - (0x42FE0000 - 0x3F800000) - 0x400000 + 128,
    )
    assert noise(v, step=3)[0, 2] == dither.RATES[34] * (3 + 0x354CDA56) % 2**32


def test_the_format_of_a_deep_core_is_pinned():
    v = torch.ones(1, 256)
    v[0, :3] = torch.tensor([2.0**-12, 1.5, 1 + 1 / 64])
    codes, scales = WINDOW.encode(v, noise(v), None)
    # The coarse gap is a quarter of a binade. The core has 64 codes to a binade, and ends at 1.5.
    assert codes[0, :4].tolist() == [25, 255, 224, 223]
    assert scales.item() == (0x3FC0 - 192 * 2 - 63 * 32 << 16) + (63 << 8) + (4 << 5) + 17
    assert_identical(WINDOW.decode(codes, scales, None), v)


def test_blocks_from_before_the_cores_decode_as_they_did():
    codes = torch.arange(256)[None]
    v = WINDOW.decode(codes.to(torch.uint8), torch.tensor([[0x30000000 + 21]], dtype=torch.int32), None)
    assert v.view(torch.int32).tolist() == [[0, *(0x30000000 + (code << 21) for code in range(1, 256))]]
    m = RELATIVE.decode((codes - 128).to(torch.int8), torch.tensor([[0.25]]), torch.ones(1, 256))
    assert torch.equal(m, (codes - 128) / 4)


def test_a_momentum_under_nested_units_is_restored_exactly():
    m, v = random_moments()
    stored_v = round_trip(WINDOW, v)
    codes, scales = RELATIVE.encode_ratio(m, noise(m), v, NESTED)
    assert (scales.view(torch.int32) % NESTED.grain == SMOOTH).all()
    assert RELATIVE.are_possible(codes, scales).all()
    stored = RELATIVE.decode(codes, scales, stored_v)
    assert_identical(RELATIVE.decode(*RELATIVE.restore(stored, noise(m, 5), stored_v), stored_v), stored)


def test_rounding_by_value_is_right_on_average_between_the_smallest_codes():
    v = torch.linspace(1, 4, 256).bfloat16().float().expand(4096, 256)
    m = v.sqrt() * torch.linspace(-4, 4, 256)
    m[:, 0] = 127
    m[:, 1:3] = torch.tensor([0.0, -0.0])
    every_noise = torch.linspace(0, 2**32 - 1, 4096, dtype=torch.float64).long()[:, None].expand(4096, 256)
    stored = RELATIVE.decode(*RELATIVE.encode(m, every_noise, v, UNBIASED), v)
    assert (stored.mean(0) - m[0]).abs().max() < 0.001 and not stored[:, 1:3].any()


def test_blocks_from_before_the_cores_are_restored_exactly():
    m, v = random_moments()
    stored_v = round_trip(Window(bits=8, finest=16, coarsest=23), v)
    ratio = m / root(stored_v)
    unit = (ratio.abs().amax(1, keepdim=True) / 127).log2().ceil().clamp(min=-30).exp2()
    stored_m = (ratio / unit).round() * unit * root(stored_v) + 0.0
    for code, stored in ((WINDOW, stored_v), (RELATIVE, stored_m)):
        codes, scales = code.restore(stored, noise(v, 5), stored_v)
        assert_identical(code.decode(codes, scales, stored_v), stored)
        assert code.are_possible(codes, scales).all()


@pytest.mark.parametrize("binades", [0.5, 3.9, 4.1, 6, 7.8, 13, 100, 250])
def test_a_window_leaves_no_code_over_unless_its_gaps_are_the_finest(binades):
    v = torch.linspace(-binades / 2, binades / 2, 256).exp2()[None]
    codes, scales = WINDOW.encode(v, noise(v), None)
    points = WINDOW.decode(torch.arange(1, 256).int()[None], scales, None).view(torch.int32)[0]
    gaps = points.diff()
    assert points[-2] < v.view(torch.int32).max() <= points[-1]
    assert gaps.min() >= 1 << 17 and gaps.max() <= 2 * gaps.min() and torch.equal(gaps, gaps.flip(0))
    assert gaps.max() == 1 << 17 or points[0] <= v.view(torch.int32).min() < points[1]
    assert WINDOW.are_possible(codes, scales).all()


def test_a_step_keeps_the_ratio_of_the_moments_however_coarse_the_second_is():
    v = torch.logspace(-30, 30, 256)[None]
    m = v.sqrt() * torch.linspace(0.5, 1, 256)
    stored_v = round_trip(WINDOW, v)
    stored_m = RELATIVE.decode(*RELATIVE.encode_ratio(m, noise(m), v), stored_v)
    assert (stored_v / v).log2().abs().max() > 0.7
    assert (stored_m / stored_v.sqrt() / (m / v.sqrt())).log2().abs().max() < 0.15


def test_huge_values_stay_finite():
    v = torch.tensor([3.4e38, 1e30, 1.0, 0.0]).repeat(1, 64)
    stored = round_trip(WINDOW, v)
    assert stored.isfinite().all() and round_trip(BFLOAT16, v).isfinite().all()
    assert round_trip(RELATIVE, v.flip(1), anchor=stored).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dither_keeps_every_finite_half_and_is_unbiased_between_them(dtype):
    halves = torch.arange(-(2**15), 2**15).short().view(dtype)
    halves = halves[halves.isfinite()]
    assert_identical(dither.round_dithered(halves.float(), noise(halves), dtype), halves)

    low = torch.tensor([0, 1, 700, 1023, 1024, 15000]).short()[:, None] + (dtype == torch.bfloat16) * 128
    low, high = (bits.view(dtype).float() for bits in (low, low + 1))
    for sign in (1, -1):
        values = (sign * (low + 0.3125 * (high - low))).repeat(1, 4096)
        rounded = sign * dither.round_dithered(values, noise(values), dtype).float()
        assert ((rounded == low) | (rounded == high)).all()
        assert ((rounded == high).float().mean(1) - 0.3125).abs().max() < 0.005

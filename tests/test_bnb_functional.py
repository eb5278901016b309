"""leanstep.bnb.functional."""

import math

import pytest
import torch
from helpers import assert_identical, oracle

from leanstep.bnb import functional as F

STATIC = oracle("bnb_050_static")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.mark.parametrize("file", ["bnb_041_static", "bnb_050_static"])
@pytest.mark.parametrize("name", STATIC["code_books"])
def test_code_books_are_bit_for_bit(file, name):
    recorded = oracle(file)["code_books"][name]
    create, expected = getattr(F, recorded["function"]), recorded["code"]
    if expected is None:
        with pytest.raises(ValueError, match="max_exponent_bits"):
            create(**recorded["kwargs"])
        return
    if name.startswith("linear") and "_b4_" in name:  # bitsandbytes leaves these out of order
        expected = expected.sort().values
    assert torch.equal(create(**recorded["kwargs"]).view(torch.int32), expected.view(torch.int32))


@pytest.mark.parametrize("name", STATIC["blockwise"])
def test_blockwise_picks_the_nearest_entry(device, name):
    case = STATIC["blockwise"][name]
    values, book = case["input"].to(device), case["code"].clone()
    codes, state = F.quantize_blockwise(values, book, blocksize=256)
    assert_identical([state.absmax, book], [case["absmax"], case["code"]])
    decoded = F.dequantize_blockwise(codes, state).cpu()
    assert ((decoded - case["input"]).abs() <= (case["output"] - case["input"]).abs() * (1 + 1e-5)).all()
    assert not decoded[case["input"] == 0].any()
    assert_identical(
        F.dequantize_blockwise(case["codes"], absmax=case["absmax"], code=book, blocksize=256), case["output"]
    )


@pytest.mark.parametrize("nested", [False, True])
def test_blockwise_keeps_shape_and_dtype_and_contains_an_infinity(device, nested):
    values = torch.randn(70, 131, device=device).half().t()
    values[0, 0], out = math.inf, torch.empty(131, 70, dtype=torch.uint8, device=device)
    codes, state = F.quantize_blockwise(values, out=out, blocksize=64, nested=nested)
    decoded = F.dequantize_blockwise(codes, state)
    assert codes is out and state.nested == nested and state.absmax.itemsize == (1 if nested else 4)
    assert decoded.dtype == torch.float16 and (decoded - values).flatten()[1:].abs().max() < 0.06


def test_whole_tensor_and_unscaled_forms(device):
    book, values = F.create_linear_map(), torch.randn(1000, device=device) * 2
    expected = (values.cpu()[:, None] - book).abs().min(1).values
    decoded = F.dequantize_no_absmax(F.quantize_no_absmax(values, book), book)
    torch.testing.assert_close((decoded - values).abs().cpu(), expected)
    codes, (absmax, code) = F.quantize(values)
    assert absmax == values.abs().max()
    assert_identical(F.dequantize(codes, (absmax, code)), F.dequantize(codes, absmax=absmax))
    assert (F.dequantize(codes, (absmax, code)) - values).abs().max() < 0.008 * absmax
    assert F.dequantize(*F.quantize(torch.zeros(5, device=device))).tolist() == [0] * 5


def test_quantiles_average_whole_chunks(device):
    values = (
        torch.cat([torch.randperm(4096), torch.randperm(4096) + 100, torch.full((50,), 10**6)])
        .float()
        .to(device)
    )
    expected = [math.floor((1 / 512 + j * (1 - 1 / 256) / 255) * 4095 + 0.5) + 50 for j in range(256)]
    assert F.estimate_quantiles(values).tolist() == expected
    assert F.estimate_quantiles(values[:4096].half().float(), num_quantiles=2).tolist() == [1024, 3072]
    with pytest.raises(NotImplementedError, match="at least 256"):
        F.estimate_quantiles(values[:255])


def test_percentile_clipping(device):
    record = torch.zeros(100, device=device)
    for step, size, expected in [
        (1, 2.0, (4, 4, 1)),
        (2, 1.0, (2, 4, 1)),
        (3, 1.5, (3, 3, 1)),
        (4, 6.0, (12, 3, 0.25)),
    ]:
        grad = torch.full((4,), size, dtype=torch.bfloat16, device=device)
        assert tuple(map(float, F.percentile_clipping(grad, record, step, percentile=1))) == expected
    assert record[:6].tolist() == [16, 16, 4, 9, 144, 16]


def test_a_histogram_need_not_be_square(device):
    histogram = torch.zeros(2, 3, device=device)
    rows, columns = torch.tensor([[1, 1, 0], [2, 2, 1]], dtype=torch.int32, device=device)
    assert (
        F.histogram_scatter_add_2d(histogram, rows, columns, torch.tensor([1.0, 2, 4], device=device)) is None
    )
    with pytest.raises(IndexError, match="outside"):
        F.histogram_scatter_add_2d(histogram, columns, rows, torch.ones(3, device=device))
    assert histogram.tolist() == [[0, 4, 0], [0, 0, 3]]


def test_mismatched_arguments_are_refused():
    codes, state = F.quantize_blockwise(torch.randn(1000), blocksize=256)
    with pytest.raises(ValueError, match="need 1 float scales"):
        F.dequantize_blockwise(codes, absmax=state.absmax)
    with pytest.raises(ValueError, match="256 numbers"):
        F.quantize(torch.randn(5), torch.ones(16))
    with pytest.raises(ValueError, match="out must hold 5"):
        F.quantize(torch.randn(5), out=torch.empty(4, dtype=torch.uint8))

"""The quantizer finds good scales for every grid, the same ones on every instruction set."""

import math
import zlib

import pytest
import torch
from kernel_oracles import dense, using

from torch_tiers.errors import FormatError
from torch_tiers.kernels import PACKED_FORMATS, Matrix, quantize
from torch_tiers.quant.codecs import FORMATS

each_grid = pytest.mark.parametrize("format", PACKED_FORMATS)
RELEASED_CHECKSUMS = {"int8": 375325331, "q4": 1377299640, "q4_min": 3846742552}


def misses(weight, format, **options):
    data = quantize(weight, format, **options).data
    return Matrix(data, format, *weight.shape).dequantize(torch.float32) - weight


@pytest.mark.parametrize("format", RELEASED_CHECKSUMS)
def test_the_first_formats_keep_the_bytes_of_their_release(native_kernel, format):
    weight = (torch.arange(40 * 100) ** 3 % 2003 - 1001).view(40, 100) ** 3 / 2**30
    assert zlib.crc32(quantize(weight, format).data.numpy()) == RELEASED_CHECKSUMS[format]


@each_grid
def test_a_format_has_the_noise_by_which_auto_chooses(format):
    weight = torch.randn(128, 512)
    noise = float(misses(weight, format).square().sum() / weight.square().sum())
    assert noise == pytest.approx(FORMATS[format].noise, rel=0.05)


@each_grid
@pytest.mark.parametrize("cols", [15, 305])
def test_the_twins_agree_and_report_their_error(format, cols):
    weight = torch.randn(35, cols)
    for prices in None, torch.rand(cols):
        packed = quantize(weight, format, prices=prices)
        with using("reference"):
            twin = quantize(weight, format, prices=prices)
        for each in packed, twin:
            error = (dense(Matrix(each.data, format, 35, cols)) - weight).square().sum()
            assert each.squared_error == pytest.approx(float(error), rel=1e-4)
        assert packed.squared_error == pytest.approx(twin.squared_error, rel=0.02)


@each_grid
def test_every_instruction_set_packs_the_same_bytes(native_kernel, format):
    weight = torch.randn(70, 333) * torch.logspace(-9, 4, 70)[:, None]
    weight[3], weight[4] = 0, -0.0
    for prices in None, torch.rand(333):
        with using("scalar"):
            expected = quantize(weight, format, prices=prices)
        packed = quantize(weight, format, prices=prices)
        assert torch.equal(packed.data, expected.data)
        assert packed[1:] == expected[1:]


@each_grid
def test_a_column_with_a_high_price_is_rounded_more_closely(format):
    weight, prices = torch.randn(64, 256), torch.ones(256)
    prices[::16] = 100
    plain, priced = (misses(weight, format, prices=p).square() @ prices for p in (None, prices))
    # A power of two leaves little to choose.
    assert priced.sum() < (0.99 if format == "mxfp4" else 0.6) * plain.sum()


@each_grid
def test_awkward_rows_stay_close(kernel, format):
    weight = torch.randn(16, 300)
    weight[0], weight[1], weight[2], weight[3, 5] = 0, 0.37, -0.37, 1e4
    weight[4], weight[5], weight[6] = weight[4].abs() + 5, weight[5] * 1e-4, weight[6] * 1e4
    errors = misses(weight, format).norm(dim=1)
    assert (errors <= 2 * math.sqrt(FORMATS[format].noise) * weight.norm(dim=1)).all()
    assert misses(weight * 1e-42, format).abs().max() < 1e-30


@each_grid
@pytest.mark.parametrize(
    "value, message",
    [
        (math.nan, r"nan at \[20, 69\]"),
        (math.inf, r"inf at \[20, 69\]"),
        (-math.inf, r"-inf at \[20, 69\]"),
        (1e8, r"size 1e\+08"),
        (-3e38, r"size 3e\+38"),
    ],
)
def test_a_value_that_the_format_cannot_hold_is_named(kernel, format, value, message):
    weight = torch.randn(21, 70)
    weight[20, 69] = value
    with pytest.raises(FormatError, match=message):
        quantize(weight, format)

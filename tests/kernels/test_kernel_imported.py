"""The formats without a quantizer hold their source's values, and the kernels compute on them."""

import pytest
import torch
from imported_blocks import GGML_FORMATS, ggml_blocks, source_rows
from kernel_oracles import (
    DTYPES,
    assert_product,
    assert_transposed_product,
    relative_error,
    transposed_product,
    using,
)

from torch_tiers import kernels
from torch_tiers.errors import FormatError
from torch_tiers.kernels.layout import IMPORTED_GRIDS
from torch_tiers.quant.codecs import STORED_FORMATS, Loss, find_format

each_format = pytest.mark.parametrize("format", IMPORTED_GRIDS)


def matrix_and_values(format, rows, cols):
    source, values = source_rows(format, rows, cols)
    return kernels.Matrix(
        STORED_FORMATS[format].from_source(source, cols), format, rows, cols
    ), values


@pytest.mark.parametrize("format", GGML_FORMATS)
def test_blocks_of_ggml_come_back_as_they_were_from_hardly_more_bytes(format):
    codec, (blocks, _) = STORED_FORMATS[format], ggml_blocks(format, 32, 512)
    assert codec.from_ggml(blocks, 512).numel() <= 1.04 * blocks.numel()
    assert torch.equal(codec.to_ggml(codec.from_ggml(blocks[:19], 512), 19, 512), blocks[:19])


@each_format
def test_rows_unpack_and_gather_to_the_values_of_their_source(kernel, format):
    (matrix, values), indices = matrix_and_values(format, 35, 768), torch.randint(35, (5, 4))
    for dtype in DTYPES[:2]:
        assert torch.equal(matrix.dequantize(dtype), values.to(dtype))
        assert torch.equal(matrix.gather(indices, dtype), values.to(dtype)[indices])


@pytest.mark.parametrize(
    "format, cols", [("fp8", 1), ("fp8", 200), ("nvfp4", 320), ("nvfp4_scaled", 64), ("q2_0", 192)]
)
def test_a_row_may_end_within_a_span(kernel, format, cols):
    (matrix, values), x = matrix_and_values(format, 19, cols), torch.randn(7, cols)
    assert torch.equal(matrix.dequantize(torch.float32), values)
    assert relative_error(matrix.linear(x), x @ values.T) < 0.01


@each_format
def test_products_match_plain_torch_and_have_the_same_bits_in_any_company(format):
    (matrix, values), bias, x = (
        matrix_and_values(format, 50, 1280),
        torch.randn(50),
        torch.randn(14, 1280),
    )
    shifted, results = torch.nn.functional.pad(matrix.data, (1, 0))[1:], []
    for kernel in kernels.available_kernels()[1:]:
        with using(kernel):
            own = kernels.Matrix(shifted, format, 50, 1280)
        results.append(y := own.linear(x, bias))
        assert relative_error(y, x @ values.T + bias) < 0.01
        if format != "fp8":  # Its small weights are rounded too.
            assert_product(y, own, x, bias, rounds=True)
        assert all(torch.equal(own.linear(x[:n], bias), y[:n]) for n in range(1, 14))
    assert all(torch.equal(y, results[-1]) for y in results[1:])


@each_format
def test_the_transposed_product_matches_plain_torch(native_kernel, format):
    (matrix, _), x = matrix_and_values(format, 50, 256), torch.randn(7, 50)
    assert_transposed_product(transposed_product(matrix, x), matrix, x)


@each_format
def test_no_code_saturates_a_dot_product(native_kernel, format):
    """Each token has the signs of one row, so all of that row's products add up."""
    matrix, values = matrix_and_values(format, 64, 256)
    x = values.sign()
    for tokens in x[:1], x:
        found = matrix.linear(tokens).diagonal()
        torch.testing.assert_close(found, values.abs().sum(1)[: len(found)], rtol=0.01, atol=0)


def test_a_product_in_fp8_errs_by_under_a_128th_of_the_largest_of_each_32_weights(native_kernel):
    """Each row has its own largest code, subnormals included, beside every smaller one."""
    peaks, others = torch.arange(127)[:, None], torch.arange(256) % 128
    codes = torch.where(torch.arange(256) % 32 == 5, peaks, torch.minimum(others, peaks))
    codes = (codes + 128 * (torch.arange(256) >= 128)).to(torch.uint8)
    source = torch.cat([torch.ones(127, 2).view(torch.uint8), codes], 1)
    matrix = kernels.Matrix(STORED_FORMATS["fp8"].from_source(source, 256), "fp8", 127, 256)
    values = codes.view(torch.float8_e4m3fn).float()
    errors = matrix.linear(torch.eye(256)).T - values
    assert (errors.abs() <= values.abs().amax(1, keepdim=True) * (1.001 / 128)).all()


def test_an_infinite_scale_is_refused():
    blocks, _ = ggml_blocks("iq2_xxs", 3, 512)
    blocks[2, 66:68] = torch.tensor([torch.inf]).half().view(torch.uint8)
    with pytest.raises(FormatError, match=r"IQ2_XXS cannot hold the scale inf at \[2, 256\]"):
        STORED_FORMATS["iq2_xxs"].from_ggml(blocks, 512)


def test_nothing_is_rounded_to_them():
    with pytest.raises(FormatError, match="only kept from a checkpoint"):
        find_format("IQ2_XXS")
    with pytest.raises(FormatError, match="has no quantizer"):
        kernels.quantize(torch.ones(16, 256), "iq2_xxs")
    with pytest.raises(FormatError, match="format='q6_k'"):
        STORED_FORMATS["iq2_xxs"].encode(torch.ones(16, 256), Loss())

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from kernel_oracles import (
    DTYPES,
    FORMATS,
    SHAPES,
    TOKENS,
    assert_product,
    dense,
    matrix_of,
    relative_error,
    using,
)

from torch_tiers import kernels
from torch_tiers.kernels import Matrix

pytestmark = pytest.mark.parametrize("format", FORMATS)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_products_of_odd_shapes_match_plain_torch(kernel, format, dtype):
    for rows, cols in SHAPES:
        matrix = matrix_of(torch.randn(rows, cols), format)
        for tokens, bias_dtype in zip(TOKENS[:-1], itertools.cycle((None, *DTYPES))):
            x = torch.randn(tokens, cols, dtype=dtype)
            bias = bias_dtype and torch.randn(rows, dtype=bias_dtype)
            assert_product(matrix.linear(x, bias), matrix, x, bias, rounds=kernel != "reference")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_error_on_gaussian_input_is_under_one_percent(kernel, format, dtype):
    matrix = matrix_of(torch.randn(200, 576), format)
    for tokens in 1, 8, 301:
        x = torch.randn(tokens, 576, dtype=dtype)
        assert relative_error(matrix.linear(x), F.linear(x.float(), dense(matrix))) < 0.01


def test_the_largest_codes_do_not_saturate(kernel, format):
    weight = torch.ones(32, 64)
    weight[::2] = -1
    weight[16:, ::32] *= -1.14  # Sends the rest of the block to the far end of a 4-bit grid.
    matrix = matrix_of(weight, format)
    for tokens in 2, 8, 20:
        x = torch.ones(tokens, 64)
        x[::2] = -1
        assert_product(matrix.linear(x), matrix, x, rounds=kernel != "reference")


def test_inputs_may_have_any_strides(kernel, format):
    matrix, bias = matrix_of(torch.randn(19, 70), format), torch.randn(38)[::2]
    for x in (
        torch.randn(70),
        torch.randn(70, 5).T,
        torch.randn(6, 141)[::2, 1::2],
        torch.randn(70).expand(2, 3, 70),
        torch.randn(4, 1).expand(4, 70),
        torch.randn(3, 4, 70).transpose(0, 1),
        torch.randn(2, 2, 2000, 70).transpose(1, 2),  # Too large to be copied whole.
        torch.randn(3, 70, dtype=torch.complex64).conj().imag,  # Negated lazily.
    ):
        rounds = kernel != "reference" and not x.is_neg()
        assert_product(matrix.linear(x, bias), matrix, x, bias, rounds=rounds)


@pytest.mark.parametrize("rows, cols, tokens", [(0, 40, 3), (5, 0, 3), (5, 40, 0)])
def test_empty_products_are_as_in_torch(kernel, format, rows, cols, tokens):
    weight, x, bias = torch.randn(rows, cols), torch.randn(2, tokens, cols), torch.randn(rows)
    assert torch.equal(matrix_of(weight, format).linear(x, bias), F.linear(x, weight, bias))


def test_float64_input_is_not_rounded(format):
    matrix, x = matrix_of(torch.randn(9, 50), format), torch.randn(3, 50, dtype=torch.float64)
    assert relative_error(matrix.linear(x), x @ dense(matrix).double().T) < 1e-14


def test_autograd_and_autocast_leave_a_product_alone(kernel, format):
    matrix, x = matrix_of(torch.randn(9, 50), format), torch.randn(3, 50, requires_grad=True)
    bias = torch.nn.Parameter(torch.randn(9))
    with torch.autocast("cpu"):
        y = matrix.linear(x, bias)
    assert not y.requires_grad
    assert torch.equal(y, matrix.linear(x.detach(), bias.detach()))


@pytest.mark.parametrize("tokens", [1, 7, 20])
def test_out_is_written_within_its_columns_only(kernel, format, tokens):
    matrix, x = matrix_of(torch.randn(21, 50), format), torch.randn(tokens, 50)
    wide = torch.full((tokens + 1, 60), 7.0)
    expected = wide.clone()
    expected[:tokens, 3:24] = matrix.linear(x)
    matrix.linear(x, out=wide[:tokens, 3:24])
    assert torch.equal(wide, expected)


def test_data_may_have_any_alignment(kernel, format):
    matrix, x = matrix_of(torch.randn(21, 50), format), torch.randn(20, 50)
    shifted = Matrix(F.pad(matrix.data, (1, 0))[1:], format, 21, 50)
    assert torch.equal(shifted.linear(x), matrix.linear(x))
    assert torch.equal(shifted.linear(x[0]), matrix.linear(x[0]))
    assert torch.equal(shifted.dequantize(torch.float32), dense(matrix))


@pytest.mark.parametrize("size", [1e-30, 1e5, 1e30])
def test_bf16_activations_keep_their_range(kernel, format, size):
    matrix = matrix_of(torch.randn(40, 96), format)
    x = (torch.randn(14, 96) * size).bfloat16()
    assert relative_error(matrix.linear(x), x.double() @ dense(matrix).double().T) < 0.01


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [3, 20])
def test_nan_and_infinity_reach_their_own_token_only(kernel, format, dtype, tokens):
    matrix, x = matrix_of(torch.randn(20, 70), format), torch.randn(tokens, 70, dtype=dtype)
    clean = matrix.linear(x)
    x[0, 69], x[1, 5] = torch.nan, torch.inf
    y = matrix.linear(x)
    assert y[0].isnan().all()
    assert not y[1].isfinite().any()
    assert torch.equal(y[2:], clean[2:])


def test_zero_input_gives_the_bias(kernel, format):
    matrix, bias = matrix_of(torch.randn(20, 70), format), torch.randn(20)
    assert torch.equal(matrix.linear(torch.zeros(2, 70), bias), bias.expand(2, 20))


def test_bits_do_not_depend_on_the_other_tokens(native_kernel, format):
    matrix, x = matrix_of(torch.randn(83, 1093), format), torch.randn(max(TOKENS), 1093)
    alone = torch.stack([matrix.linear(token) for token in x])
    for tokens in TOKENS:
        assert torch.equal(matrix.linear(x[-tokens:]), alone[-tokens:])


def test_bits_do_not_depend_on_where_rows_are_cut(native_kernel, format):
    matrix, bias = matrix_of(torch.randn(150, 200), format), torch.randn(150)
    for tokens, panels in itertools.product((1, 7, 40), (1, 2, 3, 7)):
        x = torch.randn(tokens, 200)
        pieces = matrix.data.split(panels * kernels.panel_bytes(format, 200))
        parts = [
            Matrix(piece, format, len(offset), 200).linear(x, offset)
            for piece, offset in zip(pieces, bias.split(panels * 16), strict=True)
        ]
        assert torch.equal(torch.cat(parts, 1), matrix.linear(x, bias))


def test_bits_do_not_depend_on_the_thread_count(native_kernel, format, set_threads):
    weight, x = torch.randn(1000, 600), torch.randn(70, 600)

    def results(threads):
        set_threads(threads)
        matrix = matrix_of(weight, format)
        return matrix.data, matrix.dequantize(x.dtype), matrix.linear(x), matrix.linear(x[:2])

    serial = results(1)
    for threads in 2, 3, 5:
        assert all(map(torch.equal, results(threads), serial))


def test_python_threads_may_share_a_matrix(format, set_threads):
    set_threads(2)
    matrix = matrix_of(torch.randn(1000, 600), format)
    inputs = [torch.randn(tokens, 600) for tokens in TOKENS]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(matrix.linear, inputs), map(matrix.linear, inputs)))


def test_vector_instruction_sets_agree(format):
    matrix, x = matrix_of(torch.randn(50, 300), format), torch.randn(20, 300)
    best = matrix.linear(x)
    for kernel in kernels.available_kernels()[1:]:
        with using(kernel):
            y = Matrix(matrix.data, format, 50, 300).linear(x)
        assert relative_error(y, best) < 1e-6
        if format in kernels.PACKED_FORMATS and kernel != "scalar":
            assert torch.equal(y, best)

"""`x @ W` on packed rows, which rounds both to int8 down the columns."""

import itertools

import pytest
import torch
from kernel_oracles import (
    DTYPES,
    assert_transposed_product,
    dense,
    matrix_of,
    random_matrix,
    relative_error,
    transposed_product,
    using,
)

from torch_tiers import kernels
from torch_tiers.errors import TiersError
from torch_tiers.kernels import Matrix
from torch_tiers.quant.codecs import FORMATS

each_grid = pytest.mark.parametrize("format", kernels.PACKED_FORMATS)


@each_grid
def test_any_shape_matches_the_values_of_gguf(native_kernel, format):
    sizes = (1, 1, 1), (17, 15, 2), (33, 305, 7), (530, 40, 13)
    for (rows, cols, tokens), dtype in zip(sizes, itertools.cycle(DTYPES)):
        matrix, x = random_matrix(format, rows, cols)[0], torch.randn(tokens, rows, dtype=dtype)
        assert_transposed_product(transposed_product(matrix, x), matrix, x)


@each_grid
def test_error_on_gaussian_input_is_under_one_percent(format):
    matrix, x = matrix_of(torch.randn(256, 256), format), torch.randn(301, 256)
    assert relative_error(transposed_product(matrix, x), x @ dense(matrix)) < 0.01


def test_inputs_that_match_a_column_do_not_overflow_the_sums(native_kernel):
    """The greatest dot product that two norms allow is that of parallel vectors."""
    signs = torch.randint(2, (32, 256)) * 2 - 1
    shares = torch.linspace(0.03, 1, 256)
    levels = 127 * (torch.rand(32, 256) < shares) * torch.where(torch.arange(256) % 2 > 0, signs, 1)
    data = FORMATS["int8"].pack(levels.to(torch.int8).view(torch.uint8), torch.ones(32, 8))
    matrix, x = Matrix(data, "int8", 32, 256), torch.cat([levels.T, -levels.T]).float()
    assert_transposed_product(transposed_product(matrix, x), matrix, x)


@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_inputs_keep_their_range(native_kernel, size):
    matrix, x = matrix_of(torch.randn(70, 96), "q4"), torch.randn(5, 70) * size
    assert_transposed_product(transposed_product(matrix, x), matrix, x)


def test_nan_and_infinity_reach_their_own_token_only(native_kernel):
    matrix, x = matrix_of(torch.randn(70, 50), "q4"), torch.randn(6, 70)
    clean = transposed_product(matrix, x)
    x[0, 69], x[1, 4] = torch.nan, -torch.inf
    y = transposed_product(matrix, x)
    assert y[:2].isnan().all()
    assert torch.equal(y[2:], clean[2:])


def test_bits_depend_on_no_cut_stride_thread_or_other_token(native_kernel, set_threads):
    matrix, x = random_matrix("q4_k", 600, 300)[0], torch.randn(40, 600)
    whole = transposed_product(matrix, x)
    assert torch.equal(transposed_product(matrix, x.T.contiguous().T[5:12]), whole[5:12])
    set_threads(3)
    out, pieces = torch.zeros(40, 300), matrix.data.split(6 * kernels.panel_bytes("q4_k", 300))
    for piece, part in zip(pieces, x.split(96, 1), strict=True):
        Matrix(piece, "q4_k", part.shape[1], 300).add_transposed(part, out)
    assert torch.equal(out, whole)


def test_vector_instruction_sets_give_the_same_bits():
    matrix, x = random_matrix("q6_k", 100, 300)[0], torch.randn(9, 100)
    for kernel in kernels.available_kernels()[2:]:
        with using(kernel):
            y = transposed_product(Matrix(matrix.data, "q6_k", 100, 300), x)
        assert torch.equal(y, transposed_product(matrix, x))


@pytest.mark.parametrize(
    "format, x, out, message",
    [
        ("q4", torch.ones(2, 21), torch.zeros(2, 40), r"\[tokens, 20\]"),
        ("q4", torch.ones(2, 20), torch.zeros(3, 40), "out must be"),
        ("q4", torch.ones(2, 20), torch.zeros(2, 40).half(), "out must be"),
        ("q4", torch.ones(2, 20).double(), torch.zeros(2, 40), "dequantized"),
        ("bf16", torch.ones(2, 20), torch.zeros(2, 40), "dequantized"),
    ],
)
def test_what_the_kernel_cannot_take_is_refused(format, x, out, message):
    with pytest.raises(TiersError, match=message):
        matrix_of(torch.randn(20, 40), format).add_transposed(x, out)

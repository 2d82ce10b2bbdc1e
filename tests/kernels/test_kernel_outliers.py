"""A few very large activations are multiplied as they are, and spare their neighbours."""

import pytest
import torch
from kernel_oracles import assert_product, dense, matrix_of, relative_error, using

from torch_tiers import kernels

OUTLIERS = {5: 150.0, 6: -90.0, 299: 200.0}


def with_outliers(tokens):
    x = torch.randn(tokens, 300)
    x[::2, list(OUTLIERS)] = torch.tensor(list(OUTLIERS.values()))
    return x


@pytest.mark.parametrize("format", ["int8", "q4_k", "q6_k"])
def test_outliers_leave_the_error_of_the_other_activations_as_it_was(native_kernel, format):
    matrix, x = matrix_of(torch.randn(50, 300), format), with_outliers(14)
    weight, large = dense(matrix), x * (x.abs() > 50)
    assert relative_error(matrix.linear(x) - large @ weight.T, (x - large) @ weight.T) < 0.01


def test_a_token_with_outliers_has_the_same_bits_in_any_company_and_on_any_vector_set():
    data, x, results = matrix_of(torch.randn(50, 300), "q4_k").data, with_outliers(14), []
    for kernel in kernels.available_kernels()[1:]:
        with using(kernel):
            matrix = kernels.Matrix(data, "q4_k", 50, 300)
        results.append(y := matrix.linear(x))
        assert all(torch.equal(matrix.linear(x[first:]), y[first:]) for first in range(1, 14))
    assert all(torch.equal(y, results[-1]) for y in results[1:])


def test_outliers_past_the_eighth_are_rounded_as_usual(native_kernel):
    matrix, x = matrix_of(torch.randn(20, 1024), "int8"), torch.randn(2, 1024)
    x[0, 32:64] = 1000
    large = torch.zeros_like(x)
    large[0, 32:40] = 1000
    rest = matrix.linear(x) - large @ dense(matrix).T
    assert relative_error(rest, (x - large) @ dense(matrix).T) < 1e-3
    assert_product(rest[1:], matrix, x[1:], rounds=True)

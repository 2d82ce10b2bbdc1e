"""Expected values that owe nothing to the native library."""

import os
from unittest import mock

import torch
import torch.nn.functional as F

from torch_tiers import kernels

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PLAIN = {"fp16": torch.float16, "bf16": torch.bfloat16}
FORMATS = (*kernels.PACKED_FORMATS, *PLAIN)
SHAPES = ((1, 1), (7, 33), (16, 32), (17, 31), (35, 100), (50, 1093), (3, 4304))
# Either side of each register tile, and more than one slab.
TOKENS = (*range(1, 15), 17, 25, 301)


def using(kernel):
    return mock.patch.dict(os.environ, TORCH_TIERS_KERNEL=kernel)


def stored(weight, format):
    if format in PLAIN:
        return weight.to(PLAIN[format]).contiguous().view(-1).view(torch.uint8)
    return kernels.quantize(weight, format).data


def matrix_of(weight, format):
    return kernels.Matrix(stored(weight, format), format, *weight.shape)


def by_reference(matrix):
    with using("reference"):
        return kernels.Matrix(matrix.data, matrix.format, matrix.rows, matrix.cols)


def dense(matrix, dtype=torch.float32):
    return by_reference(matrix).dequantize(dtype)


def rounded_to_int8(x):
    blocks = F.pad(x.float(), (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    peak = blocks.abs().amax(-1, keepdim=True)
    codes = (blocks * (torch.full_like(peak, 127) / peak)).nan_to_num(0).round()
    return (codes.double() * peak.double() / 127).flatten(-2)[..., : x.shape[-1]]


def assert_product(actual, matrix, x, bias=None, *, rounds):
    """Holds each output to float rounding, which is far tighter than the 1% of the whole."""
    weight = dense(matrix).double()
    inputs = rounded_to_int8(x) if rounds and matrix.format not in PLAIN else x.double()
    offset = torch.zeros(matrix.rows).double() if bias is None else bias.double()
    expected = F.linear(inputs, weight, offset)
    assert (actual.shape, actual.dtype) == (expected.shape, x.dtype)
    terms = F.linear(inputs.abs(), weight.abs(), offset.abs())
    info = torch.finfo(x.dtype)
    allowed = 2e-6 * terms + info.eps * (expected.abs() + info.smallest_normal)
    assert ((actual.double() - expected).abs() <= allowed).all()


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())

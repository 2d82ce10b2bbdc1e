"""Expected values that owe nothing to the native library."""

import os
from unittest import mock

import gguf
import torch
import torch.nn.functional as F

from torch_tiers import kernels
from torch_tiers.kernels import ggml, tiles
from torch_tiers.kernels.layout import FIRST_FORMATS, GRIDS

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PLAIN = {"fp16": torch.float16, "bf16": torch.bfloat16}
FORMATS = (*FIRST_FORMATS, *PLAIN)
GGML_TYPES = {name: name.upper() for name in kernels.PACKED_FORMATS}
GGML_TYPES |= {"int8": "Q8_0", "q4": "Q4_0", "q4_min": "Q4_1", "q5": "Q5_0", "q5_min": "Q5_1"}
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


def transposed_product(matrix, x):
    out = torch.zeros(len(x), matrix.cols)
    matrix.add_transposed(x, out)
    return out


def assert_transposed_product(actual, matrix, x):
    """Each factor of a term is off by at most a hundredth of the peak of its 32 rows."""
    weight, x = (F.pad(t.double(), (0, -matrix.rows % 32)) for t in (dense(matrix).T, x))
    weight_off, x_off = (
        t.abs().unflatten(1, (-1, 32)).amax(-1).repeat_interleave(32, 1) / 100 for t in (weight, x)
    )
    allowed = x_off @ weight.abs().T + (x.abs() + x_off) @ weight_off.T
    assert ((actual - x @ weight.T).abs() <= allowed).all()


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def random_blocks(format, rows, cols):
    """Blocks of ggml's with any bits at all, but scales near 1, and their values by `gguf`."""
    kind = gguf.GGMLQuantizationType[GGML_TYPES[format]]
    size, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (rows, -(-cols // size), nbytes), dtype=torch.uint8)
    count = 2 if format in ("q4_min", "q5_min", "q2_k", "q4_k", "q5_k") else 1
    halves = torch.randn(*blocks.shape[:2], count).half().view(torch.uint8)
    if format == "mxfp4":
        blocks[..., 0] = blocks[..., 0] % 8 + 122
    elif format in ("q2_k", "q3_k", "q6_k"):
        blocks[..., -2 * count :] = halves
    else:
        blocks[..., : 2 * count] = halves
    blocks = blocks.flatten(1)
    return blocks, torch.from_numpy(gguf.quants.dequantize(blocks.numpy(), kind))


def random_matrix(format, rows, cols):
    """A matrix of any width, cut from such blocks, and its values by `gguf`."""
    grid, (blocks, values) = GRIDS[format], random_blocks(format, rows, cols)
    codes, (scales, minimums, *subs) = ggml.read_blocks(blocks, grid, values.shape[1])
    subs = [None if sub is None else sub[:, : -(-cols // grid.block)] for sub in subs]
    data = tiles.pack(codes[:, :cols], tiles.Scales(scales, minimums, *subs), grid)
    return kernels.Matrix(data, format, rows, cols), values[:, :cols]

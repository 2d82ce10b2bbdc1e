"""Every grid holds the values of its ggml type, as the `gguf` package reads them."""

import dataclasses

import pytest
import torch
from kernel_oracles import (
    DTYPES,
    GGML_TYPES,
    assert_product,
    dense,
    random_blocks,
    random_matrix,
    using,
)

from torch_tiers import kernels
from torch_tiers.errors import FormatError
from torch_tiers.kernels import tiles
from torch_tiers.kernels.layout import GRIDS
from torch_tiers.quant.codecs import FORMATS

each_grid = pytest.mark.parametrize("format", kernels.PACKED_FORMATS)
# Either side of half a tile, a tile and a super-block.
SHAPES = ((1, 1), (17, 15), (5, 33), (16, 256), (35, 305), (50, 1093))


@each_grid
def test_blocks_of_ggml_keep_their_values_their_size_and_their_bytes(format):
    codec, (blocks, values) = FORMATS[format], random_blocks(format, 48, 512)
    assert codec.ggml_type == GGML_TYPES[format]
    data = codec.from_ggml(blocks, 512)
    assert data.numel() == blocks.numel()
    assert torch.equal(kernels.Matrix(data, format, 48, 512).dequantize(torch.float32), values)
    assert torch.equal(codec.to_ggml(codec.from_ggml(blocks[:19], 512), 19, 512), blocks[:19])


@each_grid
def test_any_width_unpacks_and_gathers_to_the_values_of_gguf(kernel, format):
    for index, (rows, cols) in enumerate(SHAPES):
        (matrix, values), dtype = random_matrix(format, rows, cols), DTYPES[index % 3]
        expected = (values.clamp(-65504, 65504) if dtype is torch.float16 else values).to(dtype)
        room = torch.full((rows + 2, cols), 7, dtype=dtype)
        assert torch.equal(matrix.dequantize(dtype, out=room[1:-1]), expected)
        assert (room[[0, -1]] == 7).all()
        indices = torch.randint(rows, (5, 4))
        assert torch.equal(matrix.gather(indices, dtype), expected[indices])


def test_mxfp4_has_every_power_of_two(kernel):
    blocks = torch.full((256, 17), 0x91, dtype=torch.uint8)
    blocks[:, 0] = torch.arange(256)
    data = FORMATS["mxfp4"].from_ggml(blocks, 32)
    values = kernels.Matrix(data, "mxfp4", 256, 32).dequantize(torch.float32)
    assert values[:, 0].tolist() == [2.0 ** (e - 128) for e in range(256)]
    assert torch.equal(FORMATS["mxfp4"].to_ggml(data, 256, 32), blocks)


def test_given_codes_and_scales_are_packed_exactly():
    codes = torch.randint(32, (19, 70), dtype=torch.uint8)
    scales, minimums = torch.randn(2, 19, 3).half()
    data = FORMATS["q5_min"].pack(codes, scales, minimums)
    scales, minimums = (n.float().repeat_interleave(32, 1)[:, :70] for n in (scales, minimums))
    values = kernels.Matrix(data, "q5_min", 19, 70).dequantize(torch.float32)
    assert torch.equal(values, codes * scales + minimums)


@pytest.mark.parametrize(
    "format, code, scale, minimum, message",
    [
        ("q4", 16, 1, 0, "below 16"),
        ("q4", 0, 0.1, 0, r"scale 0.1.* at \[0, 0\]"),
        ("q4", 0, torch.inf, 0, "scale inf"),
        ("q4", 0, 1, 1, "minimum 1"),
        ("q4_min", 0, 1, 0.1, "minimum 0.1"),
        ("mxfp4", 0, 3, 0, "scale 3"),
        ("q4_k", 0, 1, 0, "sub-scales"),
    ],
)
def test_what_a_grid_cannot_hold_exactly_is_refused(format, code, scale, minimum, message):
    codes = torch.full((2, 32), code, dtype=torch.uint8)
    with pytest.raises(FormatError, match=message):
        FORMATS[format].pack(codes, torch.full((2, 1), scale), torch.full((2, 1), minimum))


def test_rows_that_are_not_whole_blocks_of_ggml_are_refused():
    codec, (matrix, _) = FORMATS["q4_k"], random_matrix("q4_k", 16, 576)
    with pytest.raises(FormatError, match="multiple of 256, not 576"):
        codec.to_ggml(matrix.data, 16, 576)
    with pytest.raises(FormatError, match=r"\[rows, 144\]"):
        codec.from_ggml(torch.zeros(16, 143, dtype=torch.uint8), 256)


@pytest.mark.parametrize("change", [{"bits": 7}, {"signed_codes": True}, {"block": 12}])
def test_a_grid_that_the_kernels_cannot_store_is_refused(change):
    with pytest.raises(FormatError, match="codes"):
        dataclasses.replace(GRIDS["q4"], **change)


@each_grid
def test_products_of_any_width_match_plain_torch(kernel, format):
    for rows, cols in SHAPES:
        matrix, bias = random_matrix(format, rows, cols)[0], torch.randn(rows)
        x = torch.randn(25, cols)
        y = matrix.linear(x, bias)
        assert_product(y, matrix, x, bias, rounds=kernel != "reference")
        for tokens in range(1, 15) if kernel != "reference" else ():
            assert torch.equal(matrix.linear(x[:tokens], bias), y[:tokens])


@each_grid
def test_no_code_saturates_a_dot_product(native_kernel, format):
    grid = GRIDS[format]
    levels = torch.tensor([grid.lowest, grid.highest]).float().repeat(8)[:, None].expand(16, 64)
    ones, subs = torch.ones(16, -(-64 // grid.span)), torch.ones(16, 64 // grid.block)
    scales = tiles.Scales(ones, 0 * ones, *([subs, 0 * subs] if grid.sub_bits else []))
    matrix = kernels.Matrix(tiles.pack(grid.codes_of(levels), scales, grid), format, 16, 64)
    for tokens in 2, 20:
        x = torch.tensor([1.0, -1.0]).repeat(tokens // 2)[:, None].expand(tokens, 64)
        assert_product(matrix.linear(x), matrix, x, rounds=True)


@each_grid
def test_vector_instruction_sets_give_the_same_bits_at_any_alignment(format):
    matrix, x = random_matrix(format, 50, 600)[0], torch.randn(20, 600)
    shifted = torch.nn.functional.pad(matrix.data, (1, 0))[1:]
    assert torch.equal(dense(kernels.Matrix(shifted, format, 50, 600)), dense(matrix))
    for kernel in kernels.available_kernels()[2:]:
        with using(kernel):
            assert torch.equal(kernels.Matrix(shifted, format, 50, 600).linear(x), matrix.linear(x))


@each_grid
def test_nan_reaches_its_own_token_only(native_kernel, format):
    matrix, x = random_matrix(format, 20, 70)[0], torch.randn(3, 70)
    clean = matrix.linear(x)
    x[0, 69], x[1, 5] = torch.nan, torch.inf
    y = matrix.linear(x)
    assert y[:2].isnan().all()
    assert torch.equal(y[2], clean[2])

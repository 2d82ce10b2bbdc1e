"""Every grid holds the values of its ggml type, as the `gguf` package reads them."""

import dataclasses

import pytest
import torch
from kernel_oracles import DTYPES, GGML_TYPES, random_blocks, random_matrix

from torch_tiers import kernels
from torch_tiers.errors import FormatError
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

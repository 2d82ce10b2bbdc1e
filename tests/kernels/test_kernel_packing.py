import math
import struct

import gguf
import pytest
import torch
from huggingface_hub import hf_hub_download
from kernel_oracles import DTYPES, SHAPES, dense, matrix_of, using
from safetensors import safe_open

from torch_tiers.kernels import Matrix, quantize
from torch_tiers.kernels.layout import FIRST_FORMATS

pytestmark = pytest.mark.parametrize("format", FIRST_FORMATS)

GGML = {"int8": "Q8_0", "q4": "Q4_0", "q4_min": "Q4_1"}
BITS = {"int8": 8.5, "q4": 4.5, "q4_min": 5}
# The widest gap between levels, as a share of a block's largest magnitude.
STEP = {"int8": 1 / 127, "q4": 1 / 8, "q4_min": 2 / 15}


def squared_error(a, b):
    return float((a.double() - b.double()).square().sum())


def through_gguf(weight, format):
    kind = gguf.GGMLQuantizationType[GGML[format]]
    data = gguf.quants.quantize(weight.float().numpy(), kind)
    return torch.from_numpy(gguf.quants.dequantize(data, kind)), data.nbytes


def read_as_documented(data, format, cols, row, col):
    tile_bytes, lines_at = {"int8": (544, 32), "q4": (288, 32), "q4_min": (320, 64)}[format]
    tile = (row // 16 * math.ceil(cols / 32) + col // 32) * tile_bytes
    r, c = row % 16, col % 32
    scale = struct.unpack_from("<e", data, tile + 2 * r)[0]
    if format == "int8":
        return scale * struct.unpack_from("b", data, tile + 32 + c // 4 * 64 + 4 * r + c % 4)[0]
    code = data[tile + lines_at + c % 16 // 4 * 64 + 4 * r + c % 4] >> (c // 16 * 4) & 15
    if format == "q4":
        return scale * (code - 8)
    return scale * code + struct.unpack_from("<e", data, tile + 32 + 2 * r)[0]


def test_bytes_are_where_the_documentation_says(kernel, format):
    matrix = matrix_of(torch.randn(19, 70), format)
    data = matrix.data.numpy().tobytes()
    values = [[read_as_documented(data, format, 70, r, c) for c in range(96)] for r in range(32)]
    assert torch.equal(matrix.dequantize(torch.float32), torch.tensor(values)[:19, :70])
    assert not torch.tensor(values)[19:].any()
    assert len(data) * 8 == 32 * 96 * BITS[format]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_packing_is_as_good_as_the_reference_and_reports_its_error(native_kernel, format, dtype):
    for shape in SHAPES:
        weight = torch.randn(shape, dtype=dtype)
        packed = quantize(weight, format)
        with using("reference"):
            twin = quantize(weight, format)
        error = squared_error(dense(Matrix(packed.data, format, *shape)), weight)
        assert packed.squared_error == pytest.approx(error, rel=1e-4)
        assert packed.squared_error == pytest.approx(twin.squared_error, rel=5e-3)
        assert packed.squared_norm == pytest.approx(float(weight.double().square().sum()))


def test_strides_and_row_cuts_do_not_change_the_bytes(kernel, format):
    weight = torch.randn(140, 100)[::2, 1::2].T
    expected = quantize(weight.contiguous(), format).data
    assert torch.equal(quantize(weight, format).data, expected)
    assert torch.equal(torch.cat([quantize(w, format).data for w in weight.split(16)]), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_unpacking_and_gathering_equal_the_reference(kernel, format, dtype):
    for rows, cols in (*SHAPES, (300, 500)):
        matrix = matrix_of(torch.randn(rows, cols) * torch.logspace(-6, 3, rows)[:, None], format)
        expected = dense(matrix).to(dtype)
        room = torch.full((rows + 2, cols), 7, dtype=dtype)
        matrix.dequantize(dtype, out=room[1:-1])
        assert torch.equal(room[1:-1], expected)
        assert (room[[0, -1]] == 7).all()
        for indices in torch.randint(rows, (50, 3)).T, torch.tensor(rows - 1).int():
            assert torch.equal(matrix.gather(indices, dtype), expected[indices])
        assert matrix.gather(torch.zeros(0, 2, dtype=torch.int64), dtype).shape == (0, 2, cols)


@pytest.mark.parametrize("case", ["zeros", "1e-6", "repeated", "outlier", "tiny", "subnormal"])
def test_awkward_blocks_stay_within_the_bound_of_the_format(kernel, format, case):
    weight = {
        "zeros": torch.zeros(16, 64),
        "1e-6": torch.full((16, 64), 1e-6),
        "repeated": torch.linspace(-3, 3, 16)[:, None].expand(16, 64),
        "outlier": torch.randn(16, 64).index_fill(1, torch.tensor(5), 1e4),
        "tiny": torch.randn(16, 64) * 1e-6,
        "subnormal": torch.randn(16, 64) * 1e-42,
    }[case]
    values = matrix_of(weight, format).dequantize(torch.float32)
    blocks, misses = weight.reshape(-1, 32).double(), (values - weight).reshape(-1, 32).double()
    half_step = (blocks.abs().amax(1) * STEP[format] + 2**-24) / 2
    assert (misses.square().mean(1).sqrt() <= half_step).all()
    assert case != "zeros" or not values.any()


def test_the_largest_fp16_weights_stay_finite(kernel, format):
    weight = (torch.rand(16, 64) * 65504).half()
    weight[:, 0], weight[:, 33] = 65504, -65504
    assert matrix_of(weight, format).dequantize(torch.float16).isfinite().all()


def test_no_block_is_worse_than_in_gguf(kernel, format):
    weight = torch.randn(64, 512) ** 3
    theirs, _ = through_gguf(weight, format)
    ours = matrix_of(weight, format).dequantize(torch.float32)
    ours, theirs = ((w - weight).view(-1, 32).double().square().sum(1) for w in (ours, theirs))
    assert (ours <= theirs * (1 + 1e-5)).all()


def test_error_on_real_weights_is_no_higher_than_in_gguf(format):
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    with safe_open(path, "pt") as file:
        parts = "embed_tokens", "layers.0.", "layers.11.", "layers.29."
        names = [name for name in file.offset_keys() if any(part in name for part in parts)]
        weights = [w[:4096] for w in map(file.get_tensor, names) if w.dim() == 2]
    assert len(weights) == 22
    for weight in weights:
        matrix = matrix_of(weight, format)
        theirs, their_bytes = through_gguf(weight, format)
        assert matrix.data.numel() == their_bytes
        assert squared_error(dense(matrix), weight) <= squared_error(theirs, weight)

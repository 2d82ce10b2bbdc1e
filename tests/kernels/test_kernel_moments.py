"""Moments in a byte each."""

import pytest
import torch

import torch_tiers as tt
from torch_tiers.kernels.moments import NEAREST, Dither, pack, row_bytes, unpack


def packed(values, is_signed, dither=NEAREST):
    data = torch.empty(len(values) * row_bytes(values.shape[1]), dtype=torch.uint8)
    pack(values, data, is_signed, dither)
    return data


def rounded(values, is_signed, dither=NEAREST):
    unpack(packed(values, is_signed, dither), out := torch.empty_like(values), is_signed)
    return out


def spread(rows, cols, is_signed):
    """Rows of every size that a float has, some with zeros and a wide range in each block."""
    values = torch.randn(rows, cols) * 2 ** (torch.randn(rows, cols) * torch.rand(rows, 1) * 8)
    values *= 2 ** torch.linspace(-149, 120, rows)[:, None]
    values = values.nan_to_num().masked_fill(torch.rand(rows, cols) < 0.1, 0)
    return values if is_signed else values.abs()


def test_the_bytes_are_those_of_the_manual(kernel):
    # 2.0 is 0x40000000. 0.5 is 128 levels below it on the finest grid, and so 64 on the next.
    values = torch.tensor([[2.0, 0.5, 0.0]])
    assert packed(values, False).view(torch.int8).tolist() == [0, -128, 127, -1, -128]
    assert packed(-values, True).view(torch.int8).tolist() == [1, -128, -127, -63, 0]


@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize("cols", [1, 31, 32, 77])
def test_every_instruction_set_gives_the_references_bits(
    native_kernel, monkeypatch, cols, is_signed
):
    arguments = spread(300, cols, is_signed), is_signed, Dither.of_step(12345, 2**33 + 7)
    ours = packed(*arguments), rounded(*arguments)
    monkeypatch.setenv("TORCH_TIERS_KERNEL", "reference")
    assert torch.equal(ours[0], packed(*arguments)) and torch.equal(ours[1], rounded(*arguments))
    assert ours[1].isfinite().all()


@pytest.mark.parametrize(
    ("is_signed", "octaves", "error"),
    [
        (False, 3, 2**-7),
        (False, 15, 2**-5),
        (False, 31, 2**-4),
        (True, 7, 2**-5),
        (True, 15, 2**-4),
    ],
)
def test_a_narrower_block_is_rounded_more_finely(kernel, is_signed, octaves, error):
    values = 1e-12 * 2 ** (torch.rand(64, 64) * octaves)
    assert ((rounded(values, is_signed) - values).abs() <= error * values).all()


def test_a_square_far_below_its_neighbour_is_overstated_and_a_mean_is_dropped(kernel):
    values = torch.tensor([[1.0, 1e-20, 0.0]])
    assert rounded(values, True).tolist() == [[1, 0, 0]]
    large, small, zero = rounded(values, False)[0].tolist()
    assert (large, zero) == (1, 0) and 1e-20 < small < 2**-31


@pytest.mark.parametrize("is_signed", [False, True])
def test_a_value_on_the_grid_stays_there_whatever_the_dither(kernel, is_signed):
    values = rounded(spread(300, 64, is_signed), is_signed)
    assert torch.equal(rounded(values, is_signed, Dither.of_step(3, 0)), values)


@pytest.mark.parametrize("square", [0.0, 4.0])
def test_changes_of_less_than_a_level_add_up(square):
    start = 2 ** (torch.rand(16, 256) * 12 - 12)
    values, target = start, start * square
    for step in range(1000):
        values = rounded(values.lerp(target, 0.001), False, Dither.of_step(step, 0))
    ratios = values / target.lerp(start, 0.999**1000)
    # Rounding to the nearest level would leave the values where they began: 65% off or more.
    assert (ratios - 1).square().mean().sqrt() < 0.1


def test_bytes_of_another_size_are_refused():
    with pytest.raises(tt.FormatError, match="not 2 by 32"):
        unpack(torch.zeros(67, dtype=torch.uint8), torch.empty(2, 32), True)

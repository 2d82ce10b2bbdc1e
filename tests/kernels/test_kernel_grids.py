"""The kernels in torch take a grid's bits and block from the grid."""

import dataclasses

import pytest
import torch

from torch_tiers import kernels
from torch_tiers.errors import FormatError
from torch_tiers.kernels.layout import GRIDS


@pytest.mark.parametrize(("bits", "block"), [(2, 16), (2, 64), (4, 64), (8, 16)])
def test_another_grid_holds_its_own_levels_exactly(bits, block, monkeypatch):
    top = 2**bits - 1
    grid = dataclasses.replace(
        GRIDS["q4_min"], bits=bits, block=block, highest=top, trials=((top, 0),)
    )
    monkeypatch.setitem(GRIDS, "other", grid)
    monkeypatch.setenv("TORCH_TIERS_KERNEL", "reference")
    levels = torch.randint(top + 1, (19, 3, block))
    levels[..., 0], levels[..., 1] = 0, top
    weight = (levels * torch.tensor([[0.5], [2.0], [0.125]]) - 1).flatten(1)

    data = kernels.quantize(weight, "other").data
    assert data.numel() == 32 * 3 * (4 + block * bits // 8)
    matrix = kernels.Matrix(data, "other", *weight.shape)
    assert torch.equal(matrix.dequantize(torch.float32), weight)
    assert torch.equal(matrix.gather(torch.tensor([18, 2]), torch.float32), weight[[18, 2]])


@pytest.mark.parametrize("change", [{"bits": 3}, {"signed_codes": True}, {"block": 12}])
def test_a_grid_that_the_kernels_cannot_store_is_refused(change):
    with pytest.raises(FormatError, match="codes"):
        dataclasses.replace(GRIDS["q4"], **change)

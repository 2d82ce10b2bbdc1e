"""The native decoder block, against plain torch."""

import dataclasses

import pytest
import torch
from block_oracle import BLOCK_CASES, FORMATS, BlockCase

from torch_tiers import kernels
from torch_tiers.errors import TiersError
from torch_tiers.kernels import library
from torch_tiers.kernels.decoder import PRODUCT_STEPS, STEPS, BlockKernel


def test_a_block_matches_torch(native_kernel):
    for settings in BLOCK_CASES:
        case = BlockCase(*settings)
        structs = case.structs(torch.Tensor.data_ptr)
        case.kernel.run(*structs)
        case.assert_result(case.out)


@pytest.mark.parametrize("settings", BLOCK_CASES[5::7], ids=str)
def test_pieces_and_threads_change_no_bit(native_kernel, settings, set_threads):
    case = BlockCase(*settings)
    structs = case.structs(torch.Tensor.data_ptr)
    case.kernel.run(*structs)
    expected, matrices = case.out.clone(), dict(zip(PRODUCT_STEPS, case.matrices, strict=True))
    case.out.zero_()
    case.workspace.zero_()
    set_threads(3)
    for step in range(STEPS):
        if (matrix := matrices.get(step)) is None:
            case.kernel.run_steps(*structs, step, step + 1)
            continue
        panels = matrix.data.split(kernels.panel_bytes(matrix.format, matrix.cols))
        for row, data in zip(range(0, matrix.rows, kernels.PANEL), panels, strict=True):
            case.kernel.run_piece(*structs, step, row, min(row + kernels.PANEL, matrix.rows), data)
    assert torch.equal(case.out, expected)


def test_steps_and_pieces_out_of_range_are_refused(native_kernel):
    case = BlockCase(*BLOCK_CASES[0])
    structs = case.structs(torch.Tensor.data_ptr)
    data, rows = case.matrices[0].data, case.matrices[0].rows
    for piece in (0, 0, rows, data), (1, 16, rows + 16, data), (1, 0, rows, data[1:]):
        with pytest.raises(TiersError, match="refused"):
            case.kernel.run_piece(*structs, *piece)
    for steps in (-1, 1), (0, STEPS + 1):
        with pytest.raises(TiersError, match="refused"):
            case.kernel.run_steps(*structs, *steps)


@pytest.mark.parametrize(
    "change", [{"head_width": 258}, {"head_width": 7}, {"kv_heads": 3}, {"width": 1 << 62}], ids=str
)
def test_impossible_sizes_have_no_workspace(native_kernel, change):
    shape = dataclasses.replace(BlockCase(*BLOCK_CASES[0]).shape, **change)
    assert BlockKernel(library.load(), shape, FORMATS).workspace_bytes(torch.float32, 1) < 0

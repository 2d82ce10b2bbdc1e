"""ggml's codebooks, which are learnt by having the `gguf` package decode every index."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiers.errors import FormatError
from torch_tiers.kernels import codebook_blocks
from torch_tiers.kernels.codebook_tiles import SIGN_GROUP, Picks, join_numbers
from torch_tiers.kernels.layout import TILE, CodebookGrid, Signs

_TABLE_LEVELS = 16


class Codebook(NamedTuple):
    codes: Tensor
    """int32 [entries, width]"""
    levels: Tensor
    """float32, for a code with its sign bit on top."""


def levels_of(picks: Picks, grid: CodebookGrid) -> Tensor:
    """float32 [rows, cols]"""
    codes, levels = _codebook(grid, picks.indices.device)
    found = codes[picks.indices].view(*picks.indices.shape[:2], -1, SIGN_GROUP)
    signs = picks.signs[..., None].to(torch.uint8)
    if grid.has_sign_line:
        signs = signs >> torch.arange(SIGN_GROUP, dtype=torch.uint8, device=signs.device) & 1
    if grid.signs is not Signs.NONE:
        found |= signs << _code_bits(grid)
    return levels[found].flatten(1)


def signed_levels(grid: CodebookGrid) -> Tensor:
    """float32 [entries, width, 2]: each level without and with its sign bit."""
    codes, levels = _codebook(grid, torch.device("cpu"))
    return torch.stack([levels[codes], levels[codes | 1 << _code_bits(grid)]], -1)


def native_bytes(grid: CodebookGrid) -> bytes:
    """The codebook as `tt_set_codebook` takes it."""
    codes, levels = _codebook(grid, torch.device("cpu"))
    entries = join_numbers(torch.cat([codes[:, 0::2], codes[:, 1::2]], 1), 16 // grid.width)
    return levels.to(torch.int8).numpy().tobytes() + entries.to(torch.uint16).numpy().tobytes()


def _code_bits(grid: CodebookGrid) -> int:
    return 2 if grid.width == 8 else 3


@functools.cache
def _codebook(grid: CodebookGrid, device: torch.device) -> Codebook:
    if device.type != "cpu":
        return Codebook(*(part.to(device) for part in _codebook(grid, torch.device("cpu"))))
    with torch.device("cpu"):
        entries = _decoded_entries(grid)
        plain, codes = entries.unique(return_inverse=True)
        half = 1 << _code_bits(grid)
        if len(plain) > half or plain.abs().max() != grid.highest or plain.frac().any():
            raise FormatError(
                f"The gguf package gives {grid.ggml_type} the levels {plain.tolist()}, which are "
                "not those that torch_tiers stores. Install gguf 0.19."
            )
        levels = torch.zeros(_TABLE_LEVELS)
        levels[: len(plain)] = plain
        # In the IQ1 types the bit is the sign of a small shift, which is 1 in our levels.
        levels[half : half + len(plain)] = -plain if grid.has_sign_line else plain - 2
        return Codebook(codes.int(), levels.float())


def _decoded_entries(grid: CodebookGrid) -> Tensor:
    """The levels [entries, width] where no sign bit is set."""
    import gguf  # It takes a while, and most models have no codebook.

    indices = torch.arange(1 << grid.index_bits, dtype=torch.int32).view(1, -1, TILE // grid.width)
    cols, (_, (signs, _), (blocks, _)) = indices.numel() * grid.width, grid.rest
    signs = TILE // SIGN_GROUP if grid.has_sign_line else signs
    zeros = (indices.new_zeros(1, cols // TILE, count) for count in (signs, blocks))
    picks = Picks(torch.full((1, cols // grid.span), float(grid.divisor)), indices, *zeros)
    row = codebook_blocks.write_blocks(picks, grid, cols)
    values = gguf.dequantize(row.numpy(), gguf.GGMLQuantizationType[grid.ggml_type])
    return torch.from_numpy(values).view(-1, grid.width)

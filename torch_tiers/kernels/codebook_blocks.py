"""Between a codebook format's indices, signs and scales and the blocks of a GGUF file."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from torch_tiers.kernels.codebook_tiles import Picks, join_numbers, split_number
from torch_tiers.kernels.ggml import block_count, split_rows
from torch_tiers.kernels.layout import SUPER_BLOCK, TILE, CodebookGrid, Signs
from torch_tiers.kernels.tiles import scale_values

# A block is a little-endian stream of fields, each a kind and a count of bits. Those of one kind
# are in the order of their columns, and the fp16 scale is four nibbles.
_NIBBLE, _LOW = ("scale", 4), ("low", 8)
_SCALE = [_NIBBLE] * 4
_SIGNS_AND_SUB = [("signs", 7)] * 4 + [("subs", 4)]
_BLOCKS = {
    "IQ1_S": _SCALE + [_LOW] * 32 + ([("high", 3)] * 4 + [("subs", 3), ("signs", 1)]) * 8,
    "IQ1_M": [_LOW] * 32 + [("high", 3), ("signs", 1)] * 32 + ([("subs", 3)] * 4 + [_NIBBLE]) * 4,
    "IQ2_XXS": _SCALE + ([_LOW] * 4 + _SIGNS_AND_SUB) * 8,
    "IQ2_XS": _SCALE + [_LOW, ("high", 1), ("signs", 7)] * 32 + [("subs", 4)] * 16,
    "IQ2_S": _SCALE + [_LOW] * 32 + [("signs", 8)] * 32 + [("high", 2)] * 32 + [("subs", 4)] * 16,
    "IQ3_XXS": _SCALE + [_LOW] * 64 + _SIGNS_AND_SUB * 8,
    "IQ3_S": _SCALE + [_LOW] * 64 + [("high", 1)] * 64 + [("signs", 8)] * 32 + [("subs", 4)] * 8,
    "TQ1_0": [("trits", 8)] * 52 + _SCALE,
}
# TQ1_0's bytes are fractions in base 3. These are its runs of bytes, and the digits of each byte.
_TRIT_RUNS = (32, 5), (16, 5), (4, 4)
_TILES = SUPER_BLOCK // TILE


def read_blocks(rows: Tensor, grid: CodebookGrid, cols: int) -> Picks:
    """From uint8 [rows, row_bytes]."""
    fields = _BLOCKS[grid.ggml_type]
    blocks = split_rows(rows, grid, cols, block_bytes(grid))
    # With the blocks last, a field is picked by copying runs of memory.
    stream, found = blocks.flatten(0, 1).t().contiguous().int(), {}
    for kind, bits in dict(fields).items():
        starts = _starts(grid, kind, rows.device)
        values = stream[starts // 8]
        if ((starts % 8 + bits) > 8).any():
            values |= stream[(starts + bits - 1) // 8] << 8
        found[kind] = (values >> starts[:, None] % 8 & (1 << bits) - 1).t()

    def by_tile(values: Tensor) -> Tensor:
        return values.reshape(len(rows), cols // TILE, values.shape[1] // _TILES)

    none = stream.new_zeros(stream.shape[1], _TILES)
    if "trits" in found:
        indices = _indices_of_trits(found["trits"], grid)
    else:
        indices = found["low"] | found["high"] << 8 if "high" in found else found["low"]
    signs = found.get("signs", none[:, :0])
    if grid.signs is Signs.EVEN:
        signs = signs | _parity(signs) << 7
    halves = split_number(join_numbers(found["scale"], 4), 2, 8).to(torch.uint8)
    scales = scale_values(halves, torch.float16).view(blocks.shape[:2])
    return Picks(scales, *map(by_tile, (indices, signs, found.get("subs", none))))


def write_blocks(picks: Picks, grid: CodebookGrid, cols: int) -> Tensor:
    """The inverse of `read_blocks`."""
    fields, count = _BLOCKS[grid.ggml_type], len(picks.scales) * block_count(grid, cols)
    indices, signs, subs = (values.reshape(count, values.shape[2] * _TILES) for values in picks[1:])
    given = {"low": indices, "high": indices >> 8, "signs": signs, "subs": subs}
    given["scale"] = split_number(picks.scales.half().view(torch.int16).flatten().int(), 4, 4)
    if "trits" in dict(fields):
        given["trits"] = _trits_of_indices(indices, grid)
    stream = indices.new_zeros(block_bytes(grid) + 1, count)
    for kind, bits in dict(fields).items():
        starts = _starts(grid, kind, stream.device)
        values = (given[kind].t() & (1 << bits) - 1) << starts[:, None] % 8
        stream.index_add_(0, starts // 8, values & 0xFF).index_add_(0, starts // 8 + 1, values >> 8)
    return stream[:-1].t().to(torch.uint8).reshape(len(picks.scales), -1)


def block_bytes(grid: CodebookGrid) -> int:
    return sum(bits for _, bits in _BLOCKS[grid.ggml_type]) // 8


def _starts(grid: CodebookGrid, kind: str, device: torch.device) -> Tensor:
    """The first bit of each field of a kind."""
    fields = _BLOCKS[grid.ggml_type]
    ends = itertools.accumulate(bits for _, bits in fields)
    starts = [end - bits for (own, bits), end in zip(fields, ends, strict=True) if own == kind]
    return torch.tensor(starts, dtype=torch.int32, device=device)


def _parity(values: Tensor) -> Tensor:
    for shift in 4, 2, 1:
        values = values ^ values >> shift
    return values & 1


def _powers_of_3(count: int, like: Tensor) -> Tensor:
    return like.new_tensor([3**digit for digit in range(count)])


def _indices_of_trits(fractions: Tensor, grid: CodebookGrid) -> Tensor:
    """An index has the trits of its columns as its digits in base 3, lowest first."""
    runs = fractions.split([size for size, _ in _TRIT_RUNS], -1)
    trits = [
        ((run[:, None] * _powers_of_3(digits, run)[:, None] & 0xFF) * 3 >> 8).flatten(1)
        for run, (_, digits) in zip(runs, _TRIT_RUNS, strict=True)
    ]
    entries = torch.cat(trits, -1).unflatten(-1, (-1, grid.width))
    return (entries * _powers_of_3(grid.width, entries)).sum(-1, dtype=torch.int32)


def _trits_of_indices(indices: Tensor, grid: CodebookGrid) -> Tensor:
    trits = (indices[..., None] // _powers_of_3(grid.width, indices) % 3).flatten(1)
    runs, fractions = trits.split([size * digits for size, digits in _TRIT_RUNS], -1), []
    for run, (size, digits) in zip(runs, _TRIT_RUNS, strict=True):
        weights = _powers_of_3(5, run).flip(0)[:digits, None]
        whole = (run.unflatten(-1, (digits, size)) * weights).sum(1, dtype=torch.int32)
        fractions.append((whole * 256 + 242) // 243)
    return torch.cat(fractions, -1)

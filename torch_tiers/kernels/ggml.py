"""Between a grid's codes and scales and the blocks of a GGUF file.

The order of the fields is that of ggml's types, as the `gguf` package reads them.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiers.errors import FormatError
from torch_tiers.kernels.layout import CodebookGrid, Grid
from torch_tiers.kernels.tiles import Scales, join_bits, scale_bytes, scale_values, split_bits


class _Field(NamedTuple):
    """`bits` bits, from bit `shift` on, of each of a block's `kind`, joined in runs of `run`."""

    kind: str
    bits: int = 8
    run: int = 1
    shift: int = 0


# A header is the bytes of the scale, then of any minimum. Sub-minimums follow the sub-scales.
_HEADER, _CODES, _SUBS = "header", "codes", "subs"
_SCALES = _Field(_HEADER)
_NIBBLES = _Field(_CODES, 4, 16)
_FIFTH_BITS = _Field(_CODES, 1, 1, 4)
_TWELVE_BYTES = _Field(_SUBS, 6)

_BLOCKS = {
    "Q8_0": (_SCALES, _Field(_CODES)),
    "Q4_0": (_SCALES, _NIBBLES),
    "Q4_1": (_SCALES, _NIBBLES),
    "Q5_0": (_SCALES, _FIFTH_BITS, _NIBBLES),
    "Q5_1": (_SCALES, _FIFTH_BITS, _NIBBLES),
    "Q2_K": (_Field(_SUBS, 4, 16), _Field(_CODES, 2, 32), _SCALES),
    "Q3_K": (
        *(_Field(_CODES, 1, 32, 2), _Field(_CODES, 2, 32)),
        *(_Field(_SUBS, 4, 8), _Field(_SUBS, 2, 4, 4), _SCALES),
    ),
    "Q4_K": (_SCALES, _TWELVE_BYTES, _Field(_CODES, 4, 32)),
    "Q5_K": (_SCALES, _TWELVE_BYTES, _Field(_CODES, 1, 32, 4), _Field(_CODES, 4, 32)),
    "Q6_K": (_Field(_CODES, 4, 64), _Field(_CODES, 2, 32, 4), _Field(_SUBS), _SCALES),
    "IQ4_NL": (_SCALES, _NIBBLES),
    "IQ4_XS": (_SCALES, _Field(_SUBS, 2, 1, 4), _Field(_SUBS, 4, 1), _NIBBLES),
    "MXFP4": (_SCALES, _NIBBLES),
    "Q1_0": (_SCALES, _Field(_CODES, 1)),
    "Q2_0": (_SCALES, _Field(_CODES, 2)),
    "TQ2_0": (_Field(_CODES, 2, 32), _SCALES),
    "NVFP4": (_Field(_SUBS), _Field(_CODES, 4, 8)),
}
NVFP4_COLS = 64
"""In one of its blocks, which have no scale above their sub-scales."""
NVFP4_SCALE = 0.5
"""Levels are twice the E2M1 numbers."""


def read_blocks(blocks: Tensor, grid: Grid, cols: int) -> tuple[Tensor, Scales]:
    """The codes and scales of uint8 [rows, row_bytes]."""
    fields, sizes = _BLOCKS[grid.ggml_type], _field_bytes(grid)
    found: dict[str, Tensor] = {}
    parts = split_rows(blocks, grid, cols, sum(sizes)).split(sizes, -1)
    for field, part in zip(fields, parts, strict=True):
        kind, bits, run, shift = field
        values = _read_twelve(part) if field == _TWELVE_BYTES else split_bits(part, bits, run)
        values = values << shift if shift else values
        found[kind] = found[kind] | values if kind in found else values

    if _HEADER in found:
        header = scale_values(found[_HEADER], grid.scale_dtype)
    else:
        shape = len(blocks), -(-cols // grid.span), 1
        header = blocks.new_full(shape, NVFP4_SCALE, dtype=torch.float32)
    scales = header[..., 0]
    minimums = header[..., 1] if grid.has_minimum else torch.zeros_like(scales)
    codes = found[_CODES].flatten(1)
    if not grid.sub_bits:
        return codes, Scales(scales, minimums)
    subs = found[_SUBS]
    subs = subs.view(torch.int8).float() if _is_signed(grid) else subs.float() + grid.sub_lowest
    if not grid.has_minimum:
        return codes, Scales(scales, minimums, subs.flatten(1), torch.zeros_like(subs).flatten(1))
    # ggml subtracts the minimums of its K types.
    return codes, Scales(scales, -minimums, *(half.flatten(1) for half in subs.chunk(2, -1)))


def write_blocks(codes: Tensor, numbers: Scales, grid: Grid, cols: int) -> Tensor:
    """The inverse of `read_blocks`."""
    spans, kinds = block_count(grid, cols), 1 + grid.has_minimum
    minimums = -numbers.minimums if grid.sub_bits else numbers.minimums
    header = torch.stack([numbers.scales, minimums][:kinds], -1)
    given = {_HEADER: scale_bytes(header, grid), _CODES: codes.unflatten(1, (spans, -1))}
    if numbers.sub_scales is not None and numbers.sub_minimums is not None:
        both = numbers.sub_scales, numbers.sub_minimums
        subs = torch.cat([values.unflatten(1, (spans, -1)) for values in both[:kinds]], -1)
        subs = subs if _is_signed(grid) else subs - grid.sub_lowest
        given[_SUBS] = subs.int().to(torch.uint8)
    parts = [
        _write_twelve(given[_SUBS])
        if field == _TWELVE_BYTES
        else join_bits(given[field.kind] >> field.shift, field.bits, field.run)
        for field in _BLOCKS[grid.ggml_type]
    ]
    return torch.cat(parts, -1).flatten(1)


def block_count(grid: Grid | CodebookGrid, cols: int) -> int:
    """How many of ggml's blocks make a row."""
    size = _block_cols(grid)
    if cols <= 0 or cols % size:
        raise FormatError(f"A row of {grid.ggml_type} is a multiple of {size}, not {cols}.")
    return cols // size


def block_bytes(grid: Grid) -> int:
    return sum(_field_bytes(grid))


def split_rows(rows: Tensor, grid: Grid | CodebookGrid, cols: int, nbytes: int) -> Tensor:
    """From uint8 [rows, row_bytes] to [rows, blocks, nbytes]."""
    count = block_count(grid, cols)
    if rows.dtype is not torch.uint8 or rows.shape[1:] != (count * nbytes,):
        raise FormatError(
            f"Rows of {cols} in {grid.ggml_type} are uint8 of shape [rows, {count * nbytes}], "
            f"not {rows.dtype} of shape {list(rows.shape)}."
        )
    return rows.unflatten(1, (count, nbytes))


def _block_cols(grid: Grid | CodebookGrid) -> int:
    return NVFP4_COLS if grid.ggml_type == "NVFP4" else grid.span


def _is_signed(grid: Grid) -> bool:
    """Whether ggml has the sub-scales in two's complement, and not counted from the lowest."""
    return grid.sub_lowest == -128


def _field_bytes(grid: Grid) -> list[int]:
    kinds, cols = 1 + grid.has_minimum, _block_cols(grid)
    counts = {
        _HEADER: kinds * grid.scale_dtype.itemsize,
        _CODES: cols,
        _SUBS: kinds * cols // grid.block,
    }
    return [counts[field.kind] * field.bits // 8 for field in _BLOCKS[grid.ggml_type]]


def _read_twelve(packed: Tensor) -> Tensor:
    """Eight bytes hold the first four numbers of each kind, under the top bits of the last four."""
    first, nibbles = packed[..., :8], split_bits(packed[..., 8:], 4, 4)
    halves = first & 63, nibbles | (first >> 6 << 4)
    return torch.stack([half.unflatten(-1, (2, 4)) for half in halves], -2).flatten(-3)


def _write_twelve(subs: Tensor) -> Tensor:
    first, last = (half.flatten(-2) for half in subs.unflatten(-1, (2, 2, 4)).unbind(-2))
    return torch.cat([first | (last >> 4 << 6), join_bits(last, 4, 4)], -1)

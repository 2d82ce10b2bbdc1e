"""Between a codebook format's indices, signs and scales and its stored bytes, on any device."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tiers.errors import FormatError
from torch_tiers.kernels.layout import PANEL, TILE, WORD, CodebookGrid, Signs
from torch_tiers.kernels.tiles import (
    join_bits,
    join_spans,
    rows_of,
    scale_values,
    split_bits,
    split_spans,
)

SIGN_GROUP = 8
"""Columns whose signs make a byte."""
_LINE_MASK, _PARITY_MASK = 0xFFFFFFFF, 0x0FFFFFFF


class Picks(NamedTuple):
    """What some rows pick from the codebook. All but `scales` are integers [rows, tiles, n]."""

    scales: Tensor
    """float32 [rows, spans]"""
    indices: Tensor
    signs: Tensor
    """A byte for each eight columns, lowest bit first, or else a bit for each entry or tile."""
    sub_scales: Tensor


def pack(picks: Picks, grid: CodebookGrid) -> Tensor:
    """The bytes of whole panels. Raises FormatError for a scale that is not finite."""
    rows, count, _ = picks.indices.shape
    if len(faults := (~picks.scales.isfinite()).nonzero()):
        row, span = faults[0].tolist()
        raise FormatError(
            f"{grid.ggml_type} cannot hold the scale {float(picks.scales[row, span])} at "
            f"[{row}, {span * grid.span}]."
        )

    def by_lane(values: Tensor) -> Tensor:
        """From the bytes [rows, m, n] to [panels, m, 16 * n]."""
        padded = F.pad(values.to(torch.uint8), (0, 0, 0, 0, 0, -rows % PANEL))
        return padded.unflatten(0, (-1, PANEL)).transpose(1, 2).flatten(2)

    rest, at = torch.zeros_like(picks.indices[..., 0]), 0
    numbers = picks.indices >> 8, picks.signs, picks.sub_scales
    for values, (amount, bits) in zip(numbers, grid.rest, strict=True):
        if amount * bits:
            rest, at = rest | join_numbers(values, bits) << at, at + amount * bits

    parts = []
    for bits, shift in _fields(grid):
        field = by_lane(split_number(rest >> shift, -(-bits // 8), min(bits, 8)))
        parts.append(join_bits(field, 4, 1) if bits == 4 else field)
    parts += [by_lane(_middle_swapped(line)) for line in picks.indices.split(WORD, -1)]
    if grid.has_sign_line:
        line = _sign_line(picks.signs)
        if grid.signs is Signs.EVEN:
            for shift in 4, 8, 16:
                line = line ^ line << shift & _LINE_MASK
            line = line & _PARITY_MASK | (rest >> grid.field_bits).long() << 28
        parts.append(by_lane(line[..., None].view(torch.uint8)[..., :WORD]))
    headers = by_lane(picks.scales.half().contiguous()[..., None].view(torch.uint8))
    return join_spans(headers, torch.cat(parts, -1).flatten(1), grid, count * TILE)


def unpack(data: Tensor, grid: CodebookGrid, cols: int, indices: Tensor | None = None) -> Picks:
    """The inverse of `pack`, padding included: every row, or those at `indices`."""
    found = [_read_spans(spans, grid, indices) for spans in split_spans(data, grid, cols)]
    return Picks(*(torch.cat(parts, 1) for parts in zip(*found, strict=True)))


def join_numbers(values: Tensor, bits: int) -> Tensor:
    """One integer from the last dimension's, which have `bits` bits each. The first is lowest."""
    shifts = torch.arange(values.shape[-1], dtype=values.dtype, device=values.device) * bits
    return (values << shifts).sum(-1, dtype=values.dtype)


def split_number(number: Tensor, count: int, bits: int) -> Tensor:
    """The inverse of `join_numbers`. Higher bits are dropped."""
    shifts = torch.arange(count, dtype=number.dtype, device=number.device) * bits
    return number[..., None] >> shifts & (1 << bits) - 1


def _read_spans(spans: Tensor, grid: CodebookGrid, rows: Tensor | None) -> Picks:
    header = rows_of(spans[..., : grid.header_bytes].unflatten(-1, (PANEL, -1)), rows)
    tiles = spans[..., grid.header_bytes :].unflatten(-1, (-1, grid.tile_bytes))
    at = 0

    def take(bits: int) -> Tensor:
        """The tiles' next bits of each row, as int32 [rows, tiles, bytes]."""
        nonlocal at
        field = tiles[..., at : (at := at + PANEL * bits // 8)]
        lanes = (split_bits(field, 4, 1) if bits == 4 else field).unflatten(-1, (PANEL, -1))
        return rows_of(lanes, rows).unflatten(1, (-1, lanes.shape[-1])).int()

    fields = [join_numbers(take(bits), 8) << shift for bits, shift in _fields(grid)]
    lines = [_middle_swapped(take(32)) for _ in range(TILE // grid.width // WORD)]
    rest = sum(fields, torch.zeros_like(lines[0][..., 0]))
    line = join_numbers(take(32), 8) if grid.has_sign_line else None
    if line is not None and grid.signs is Signs.EVEN:
        rest = rest | (line >> 28 & 15) << grid.field_bits
        line = line & _PARITY_MASK ^ line << 4
    numbers = []
    for count, bits in grid.rest:
        numbers.append(split_number(rest, count, bits))
        rest = rest >> count * bits
    high, signs, subs = numbers
    if line is not None:
        signs = _signs_in(line)
    return Picks(scale_values(header, torch.float16), torch.cat(lines, -1) | high << 8, signs, subs)


def _fields(grid: CodebookGrid) -> list[tuple[int, int]]:
    """The bits of each field of the rest in their stored order, and the lowest that it holds."""
    return [(bits, grid.field_bits & -2 * bits) for bits in (4, 8, 16) if grid.field_bits & bits]


def _middle_swapped(four: Tensor) -> Tensor:
    """Each half of a word then has one index of both pairs."""
    return four.unflatten(-1, (2, 2)).mT.flatten(-2)


def _sign_bit(col: int) -> int:
    """Where a line has the sign of a column of the first eight. Each next eight is one bit up."""
    return col % WORD * 8 + col // WORD * 4


def _sign_line(signs: Tensor) -> Tensor:
    every = torch.arange(1 << SIGN_GROUP, device=signs.device)
    spread = torch.stack([(every >> col & 1) << _sign_bit(col) for col in range(SIGN_GROUP)]).sum(0)
    return join_numbers(spread.index_select(0, signs.flatten()).view(signs.shape), 1)


def _signs_in(line: Tensor) -> Tensor:
    groups = line[..., None] >> torch.arange(TILE // SIGN_GROUP, device=line.device).int()
    signs = torch.zeros_like(groups)
    for col in range(SIGN_GROUP):
        signs |= (groups >> _sign_bit(col) & 1) << col
    return signs

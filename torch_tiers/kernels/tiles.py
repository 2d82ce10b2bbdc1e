"""Between a grid's codes and scales and its stored bytes, in plain torch, on any device."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tiers.errors import FormatError
from torch_tiers.kernels.layout import PANEL, TILE, WORD, CodebookGrid, Grid, e4m3_values

_LEAST_POWER = 2.0**-128


class Scales(NamedTuple):
    """The numbers of some rows as they are stored, in float32.

    `scales` and `minimums` are [rows, spans]. The others are integers [rows, blocks], if the grid
    has them. Minimums are zeros where it has none.
    """

    scales: Tensor
    minimums: Tensor
    sub_scales: Tensor | None = None
    sub_minimums: Tensor | None = None

    def of_blocks(self, grid: Grid) -> tuple[Tensor, Tensor]:
        """Each block's scale and minimum as decoding sees them, [rows, blocks, 1]."""
        scales, minimums = (n.repeat_interleave(grid.span // grid.block, 1) for n in self[:2])
        if (subs := self.sub_scales) is not None and self.sub_minimums is not None:
            if grid.wide_scales:  # ggml ignores the sign, and takes NaN for zero.
                subs = e4m3_values(subs).abs() * (subs != 0x7F)
            count = subs.shape[1]
            scales, minimums = scales[:, :count] * subs, minimums[:, :count] * self.sub_minimums
        return scales[..., None], minimums[..., None]


def pack(codes: Tensor, numbers: Scales, grid: Grid) -> Tensor:
    """The bytes of whole panels, from uint8 codes [rows, cols]. Rows and columns are padded.

    Raises FormatError for a code or a number that the grid cannot hold exactly.
    """
    rows, cols = codes.shape
    panels, count, spans = -(-rows // PANEL), -(-cols // TILE), -(-cols // grid.span)
    _check(codes, numbers, grid)
    if not codes.numel():
        return codes.new_empty(0)
    if rows % PANEL or cols % TILE:
        codes = F.pad(codes, (0, -cols % TILE, 0, -rows % PANEL), value=grid.code_offset)
    codes = codes.reshape(panels, PANEL, count, TILE)

    def by_lane(values: Tensor, size: int) -> Tensor:
        padded = F.pad(values, (0, size - values.shape[1], 0, -rows % PANEL))
        return padded.reshape(panels, PANEL, size).transpose(1, 2)

    parts = []
    for subs in numbers[2 : 3 + grid.has_minimum] if grid.sub_bits else ():
        assert subs is not None
        lanes = by_lane(subs, count * TILE // grid.block) - grid.sub_lowest
        parts.append(_to_stream(lanes.int(), grid.sub_bits).reshape(panels, count, -1))
    for bits in grid.planes:
        words = join_bits(codes, bits, TILE * bits // 8).contiguous().view(torch.int32)
        parts.append(words.permute(0, 2, 3, 1).contiguous().view(torch.uint8).flatten(2))
        codes = codes >> bits
    body = torch.cat(parts, -1).flatten(1)

    wanted = (numbers.scales, numbers.minimums)[: 1 + grid.has_minimum]
    header = torch.cat([by_lane(values, spans) for values in wanted], -1).contiguous()
    return join_spans(scale_bytes(header, grid), body, grid, cols)


def join_spans(headers: Tensor, tiles: Tensor, grid: Grid | CodebookGrid, cols: int) -> Tensor:
    """Whole panels from bytes: `headers` [panels, spans, bytes] and `tiles` [panels, bytes]."""
    (panels, spans, _), whole_bytes = headers.shape, grid.span // TILE * grid.tile_bytes
    body = F.pad(tiles, (0, spans * whole_bytes - tiles.shape[1])).view(panels, spans, whole_bytes)
    return torch.cat([headers, body], -1).flatten(1)[:, : grid.panel_bytes(cols)].flatten()


def split_spans(data: Tensor, grid: Grid | CodebookGrid, cols: int) -> list[Tensor]:
    """Views [panels, spans, bytes]: of the whole spans, and of a short last one."""
    panels = data.view(-1, grid.panel_bytes(cols))
    size = grid.panel_bytes(grid.span)
    whole, short = panels.tensor_split([panels.shape[1] // size * size], 1)
    runs = whole.unflatten(1, (-1, size)), short[:, None]
    return [spans for spans in runs if spans.shape[1:].numel()]


def rows_of(values: Tensor, indices: Tensor | None) -> Tensor:
    """From [panels, ..., 16, n] to [rows, all else]: every row, or those at `indices`."""
    values = values.movedim(-2, 1)
    if indices is None:
        return values.flatten(2).flatten(0, 1)
    return values[indices // PANEL, indices % PANEL].flatten(1)


def scale_bytes(scales: Tensor, grid: Grid) -> Tensor:
    """The numbers of headers as they are stored."""
    if grid.exponent_scales:
        return exponents_of(scales)
    return scales.to(grid.scale_dtype)[..., None].view(torch.uint8).flatten(-2)


def scale_values(stored: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `scale_bytes`, for a grid's `scale_dtype`."""
    if dtype is torch.uint8:
        return powers_of(stored)
    # The copy is aligned, which the data need not be.
    return stored.clone(memory_format=torch.contiguous_format).view(dtype).float()


def unpack(
    data: Tensor, grid: Grid, cols: int, indices: Tensor | None = None
) -> tuple[Tensor, Scales]:
    """The inverse of `pack`, padding included: every row, or those at `indices`."""
    found = [_read_spans(spans, grid, indices) for spans in split_spans(data, grid, cols)]
    codes, *numbers = found[0] if len(found) == 1 else map(_joined, *found)
    return codes, Scales(*numbers)


def split_bits(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes become a run of their lowest `bits` bits, a run of the next, and so on."""
    if bits == 8:
        return packed
    runs = packed.unflatten(-1, (-1, run))
    parts = [(runs >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return torch.stack(parts, -2).flatten(-3)


def join_bits(values: Tensor, bits: int, run: int) -> Tensor:
    """The inverse of `split_bits`. It keeps the lowest `bits` bits of each value."""
    packed, *others = (values & ((1 << bits) - 1)).unflatten(-1, (-1, 8 // bits, run)).unbind(-2)
    for index, part in enumerate(others, start=1):
        packed = packed | (part << index * bits)
    return packed.flatten(-2)


def powers_of(exponents: Tensor) -> Tensor:
    """`2 ** (e - 128)` for each byte `e`. The two least are subnormal."""
    wide = exponents.int()
    return torch.where(wide < 2, (wide + 1) << 21, (wide - 1) << 23).view(torch.float32)


def exponents_of(scales: Tensor) -> Tensor:
    """The byte of the greatest such power that is at most the scale, or of the least there is."""
    return (torch.frexp(scales.clamp(min=_LEAST_POWER))[1] + 127).to(torch.uint8)


def _read_spans(spans: Tensor, grid: Grid, indices: Tensor | None) -> list[Tensor]:
    """Codes, then the fields of `Scales`, from bytes [panels, spans, bytes]."""

    def both(values: Tensor) -> list[Tensor]:
        """Scales and minimums from [rows, n, 1 or 2, m]."""
        scales = values[:, :, 0].flatten(1)
        return [
            scales,
            values[:, :, 1].flatten(1) if grid.has_minimum else torch.zeros_like(scales),
        ]

    kinds = 1 + grid.has_minimum
    header = rows_of(spans[..., : grid.header_bytes].unflatten(-1, (kinds, PANEL, -1)), indices)
    header = scale_values(header, grid.scale_dtype)
    numbers = both(header.unflatten(1, (-1, kinds, 1)))

    tiles = spans[..., grid.header_bytes :].unflatten(-1, (-1, grid.tile_bytes))
    if grid.sub_bits:
        streams = tiles[..., : grid.sub_bytes].unflatten(-1, (-1, PANEL * grid.sub_bits // 8))
        subs = _from_stream(streams, grid.sub_bits, indices).flatten(1) + grid.sub_lowest
        numbers += both(subs.float().unflatten(1, (-1, kinds, TILE // grid.block)))

    lines = rows_of(tiles[..., grid.sub_bytes :].unflatten(-1, (-1, PANEL, WORD)), indices)
    sizes = [TILE * bits // 8 for bits in grid.planes]
    planes = lines.unflatten(1, (-1, sum(sizes))).split(sizes, -1)
    codes, *high = map(split_bits, planes, grid.planes, sizes)
    return [(codes | (high[0] << grid.planes[0]) if high else codes).flatten(1), *numbers]


def _to_stream(values: Tensor, bits: int) -> Tensor:
    """Each 16 integers as a little-endian stream of `bits` bits each. Four fill whole bytes."""
    shifts = torch.arange(4, device=values.device)
    fours = (values.unflatten(-1, (-1, 4)) << shifts * bits).sum(-1, keepdim=True)
    return (fours >> shifts[: bits // 2] * 8 & 0xFF).to(torch.uint8).flatten(-2)


def _from_stream(streams: Tensor, bits: int, indices: Tensor | None) -> Tensor:
    """From [panels, spans, tiles, streams, bytes] to [rows, spans, tiles, streams]."""
    device = streams.device
    rows = torch.arange(len(streams) * PANEL, device=device) if indices is None else indices
    panel, start = rows // PANEL, rows % PANEL * bits
    low, high = (streams[panel, :, :, :, at // 8].int() for at in (start, start + bits - 1))
    return (low | high << 8) >> (start % 8).int().view(-1, 1, 1, 1) & ((1 << bits) - 1)


def _joined(whole: Tensor, short: Tensor) -> Tensor:
    return torch.cat([whole, short], 1)


def _check(codes: Tensor, numbers: Scales, grid: Grid) -> None:
    (rows, cols), name = codes.shape, grid.ggml_type
    if codes.dtype is not torch.uint8 or (codes.numel() and int(codes.max()) >> grid.bits):
        raise FormatError(f"The codes of {name} are uint8 and below {1 << grid.bits}.")
    shape = rows, -(-cols // grid.span)
    if numbers.scales.shape != shape or numbers.minimums.shape != shape:
        raise FormatError(f"{rows} by {cols} codes of {name} take scales of shape {list(shape)}.")
    scales, minimums, *subs = numbers
    stored = scale_values(scale_bytes(scales, grid), grid.scale_dtype)
    is_exact = scales.isfinite() & (stored == scales) & minimums.isfinite()
    is_exact &= minimums == (minimums.half().float() if grid.has_minimum else 0)
    if not is_exact.all():
        row, span = (~is_exact).nonzero()[0].tolist()
        raise FormatError(
            f"{name} cannot hold the scale {float(scales[row, span])} with the minimum "
            f"{float(minimums[row, span])} at [{row}, {span * grid.span}]."
        )
    for values in subs[: 1 + grid.has_minimum] if grid.sub_bits else ():
        if values is None or (values != values.clamp(grid.sub_lowest, grid.sub_highest)).any():
            raise FormatError(
                f"{name} takes sub-scales from {grid.sub_lowest} to {grid.sub_highest}."
            )

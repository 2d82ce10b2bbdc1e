"""The kernels in plain torch, for any device. Callers have checked the sizes.

Its products take the activations as they are, where the native ones round them to int8.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tiers.kernels import codebook_tiles, codebooks, tiles
from torch_tiers.kernels.layout import (
    ALL_GRIDS,
    PANEL,
    PLAIN_FORMATS,
    CodebookGrid,
    Grid,
    panel_bytes,
)

FP16_MAX = 65504.0
# Weights handled at once. This bounds the temporaries; an accelerator needs more to keep busy.
_CPU_RUN = 1 << 17
_ACCELERATOR_RUN = 1 << 22

Fields = tuple[Tensor, Tensor, Tensor]
"""Levels [rows, blocks, block], then scales and minimums [rows, blocks, 1]; all float32."""


def runs(rows: int, cols: int, device: torch.device) -> Iterator[tuple[int, int]]:
    """Ranges of rows that start on a panel."""
    step = max(1, _run_size(device) // max(1, cols * PANEL)) * PANEL
    for start in range(0, rows, step):
        yield start, min(start + step, rows)


def byte_range(format: str, cols: int, start: int, stop: int) -> slice:
    """Where a range from `runs` is stored."""
    size = panel_bytes(format, cols)
    return slice(start // PANEL * size, -(-stop // PANEL) * size)


def unpack(
    data: Tensor, grid: Grid | CodebookGrid, cols: int, indices: Tensor | None = None
) -> Fields:
    """The rows at `indices`, or every row of whole panels."""
    if isinstance(grid, CodebookGrid):
        picks = codebook_tiles.unpack(data, grid, cols, indices)
        subs, levels = picks.sub_scales.flatten(1), codebooks.levels_of(picks, grid)
        units = picks.scales.repeat_interleave(grid.span // grid.block, 1) / grid.divisor
        scales = (units[:, : subs.shape[1]] * (2 * subs + 1))[..., None]
        return levels.unflatten(1, (-1, grid.block)), scales, torch.zeros_like(scales)
    codes, numbers = tiles.unpack(data, grid, cols, indices)
    levels = grid.levels_of(codes).unflatten(1, (-1, grid.block))
    scales, minimums = (n[:, : levels.shape[1]] for n in numbers.of_blocks(grid))
    return levels, scales, minimums


def narrow(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Unpacked weights in `dtype`. Rounding must not carry a finite fp16 weight to infinity."""
    return (values.clamp(-FP16_MAX, FP16_MAX) if dtype is torch.float16 else values).to(dtype)


@torch.no_grad()
def dequantize(data: Tensor, format: str, out: Tensor) -> None:
    rows, cols = out.shape
    for start, stop in runs(rows, cols, data.device):
        out[start:stop] = _rows(data, format, cols, start, stop, out.dtype)


@torch.no_grad()
def gather(data: Tensor, format: str, indices: Tensor, out: Tensor) -> None:
    count, cols = out.shape
    for start, stop in runs(count, cols, data.device):
        wanted = indices[start:stop]
        if format in PLAIN_FORMATS:
            out[start:stop] = data.view(-1, cols * 2)[wanted].view(PLAIN_FORMATS[format])
            continue
        fields = unpack(data, ALL_GRIDS[format], cols, wanted)
        out[start:stop] = narrow(_values(fields, cols), out.dtype)


@torch.no_grad()
def linear(data: Tensor, format: str, x: Tensor, bias: Tensor | None, out: Tensor) -> None:
    (tokens, cols), rows, device = x.shape, out.shape[1], x.device
    dtype = torch.promote_types(x.dtype, torch.float32) if x.is_cpu else x.dtype
    slab = max(64, 4 * _run_size(device) // cols)
    # Autocast would round the product to a type that the caller did not ask for.
    casts = torch.amp.is_autocast_available(device.type)
    with torch.autocast(device.type, enabled=False) if casts else contextlib.nullcontext():
        for first in range(0, tokens, slab):
            inputs = x[first : first + slab].to(dtype)
            for start, stop in runs(rows, max(cols, len(inputs)), device):
                weight = _rows(data, format, cols, start, stop, dtype)
                offset = None if bias is None else bias[start:stop].to(dtype)
                out[first : first + slab, start:stop] = F.linear(inputs, weight, offset)


def _run_size(device: torch.device) -> int:
    return _CPU_RUN if device.type == "cpu" else _ACCELERATOR_RUN


def _rows(
    data: Tensor, format: str, cols: int, start: int, stop: int, dtype: torch.dtype
) -> Tensor:
    run = data[byte_range(format, cols, start, stop)]
    if format in PLAIN_FORMATS:
        # The copy is aligned, which `data` need not be.
        return run.clone().view(PLAIN_FORMATS[format]).view(-1, cols).to(dtype)
    return narrow(_values(unpack(run, ALL_GRIDS[format], cols), cols)[: stop - start], dtype)


def _values(fields: Fields, cols: int) -> Tensor:
    levels, scales, minimums = fields
    return (levels * scales + minimums).flatten(1)[:, :cols]

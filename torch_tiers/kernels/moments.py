"""An optimizer's moments in a byte each, on a grid whose steps are a share of the value.

A level is a float32 with its last 17 to 20 bits zero. Each block of 32 values in a row takes the
finest of these four grids on which its levels, counted down from its largest, reach its smallest.
The grids are nested and have no scale, so a value that has not changed keeps its level when its
neighbours change. docs/file-format.md gives the bytes.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tiers.errors import FormatError
from torch_tiers.kernels import library

BLOCK = 32
_FINEST_SHIFT = 17
_LARGEST, _MAGNITUDE_BITS = 0x7F700000, 0x7FFFFFFF
_TURN = 1 << 32
# Multiples of these fractions of a turn, from the golden and the plastic ratio, spread evenly.
_STEP_STRIDE, _VALUE_STRIDE = 0x9E3779B9, 0xC13FA9A9


@dataclass(frozen=True)
class Dither:
    """Value `i` is raised by `(phase + i * stride) % 2**32 / 2**32` levels, and rounded down."""

    phase: int = _TURN // 2
    stride: int = 0

    @classmethod
    def of_step(cls, step: int, first_index: int) -> Dither:
        """Spread evenly over the steps, so that changes of less than a level add up."""
        return cls((step * _STEP_STRIDE + first_index * _VALUE_STRIDE) % _TURN, _VALUE_STRIDE)


NEAREST = Dither()


def row_bytes(cols: int) -> int:
    return cols + 2 * -(-cols // BLOCK)


def pack(values: Tensor, data: Tensor, is_signed: bool, dither: Dither = NEAREST) -> None:
    """Fills `data` from finite float32 rows.

    What lies below a block's levels becomes 0 if it is signed, and otherwise the lowest level:
    a second moment divides the update, so it must not be understated.
    """
    if not _ran_natively(values, data, is_signed, dither):
        data.copy_(_packed(values, is_signed, dither).view(-1))


def unpack(data: Tensor, out: Tensor, is_signed: bool) -> None:
    """Fills float32 rows from `data`."""
    if not _ran_natively(out, data, is_signed, None):
        out.copy_(_unpacked(data.view(len(out), -1), out.shape[1], is_signed))


def _ran_natively(values: Tensor, data: Tensor, is_signed: bool, dither: Dither | None) -> bool:
    rows, cols = values.shape
    if (values.dtype, data.dtype, data.shape, data.device) != (
        *(torch.float32, torch.uint8),
        *((rows * row_bytes(cols),), values.device),
    ):
        raise FormatError(f"{data.numel()} bytes are not {rows} by {cols} float32 moments.")
    is_at_hand = values.is_cpu and values.is_contiguous() and data.is_contiguous()
    if not is_at_hand or (native := library.load()) is None:
        return False
    fields = None if dither is None else (dither.phase, dither.stride)
    native.convert_moments(data, values, is_signed, fields)
    return True


def _blocks(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, -rows.shape[1] % BLOCK)).view(len(rows), -1, BLOCK)


def _packed(values: Tensor, is_signed: bool, dither: Dither) -> Tensor:
    levels, words = 127 if is_signed else 255, _blocks(values.contiguous().view(torch.int32))
    sizes = (words & _MAGNITUDE_BITS).clamp_(max=_LARGEST)
    greatest, is_zero = sizes.amax(2, keepdim=True), sizes == 0
    smallest = sizes.masked_fill(is_zero, _MAGNITUDE_BITS).amin(2, keepdim=True)
    coarseness = torch.zeros_like(greatest)
    for tried in range(_FINEST_SHIFT, _FINEST_SHIFT + 3):
        coarseness += -(-greatest >> tried) - (smallest >> tried) >= levels
    shift = coarseness + _FINEST_SHIFT
    top = -(-greatest >> shift)
    noise = torch.arange(values.numel(), device=values.device).view(values.shape)
    noise = noise.mul_(dither.stride).add_(dither.phase).bitwise_and_(_TURN - 1)
    sizes += _blocks(noise.bitwise_right_shift_(1).int()) >> (31 - shift)
    codes = sizes.bitwise_right_shift_(shift).add_(levels - top).clamp_(min=0 if is_signed else 1)
    codes.masked_fill_(is_zero, 0)
    codes = torch.where(words < 0, -codes, codes) if is_signed else codes - 128
    headers = top << (coarseness + 2) | coarseness
    headers = torch.cat([headers, headers >> 8], 2).flatten(1)
    parts = headers, codes.flatten(1)[:, : values.shape[1]]
    return torch.cat([(part & 0xFF).to(torch.uint8) for part in parts], 1)


def _unpacked(rows: Tensor, cols: int, is_signed: bool) -> Tensor:
    pairs, codes = rows[:, :-cols].int(), _blocks(rows[:, -cols:].view(torch.int8).int())
    headers = (pairs[:, 0::2] | pairs[:, 1::2] << 8)[..., None]
    coarseness, level = headers & 3, codes.abs() if is_signed else codes + 128
    base = (headers >> (coarseness + 2)) - (127 if is_signed else 255)
    words = ((level + base) << (coarseness + _FINEST_SHIFT)).masked_fill_(level == 0, 0)
    values = words.view(torch.float32)
    return (torch.where(codes < 0, -values, values) if is_signed else values).flatten(1)[:, :cols]

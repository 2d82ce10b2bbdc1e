"""The program's two ops on a KV cache, run by themselves on torch's tensors."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from torch_tiers._base.units import round_up
from torch_tiers.kernels import library
from torch_tiers.kernels.chunks import Reading
from torch_tiers.kernels.decoder import (
    ABSENT,
    Buffer,
    Cache,
    Code,
    Context,
    Mask,
    MaskKind,
    NativeProgram,
    Op,
    Span,
)
from torch_tiers.kernels.native import Native


def carried_floats(width: int) -> int:
    """What a query keeps between two parts of the keys."""
    return round_up(width, 32) + 32


def store(keys: Tensor, values: Tensor, cache: Cache) -> None:
    """Writes `[batch, heads, tokens, width]` keys and values where the `tt_cache` says."""
    _, heads, _, width = keys.shape
    rows = torch.cat((keys.transpose(1, 2), values.transpose(1, 2)), 2).contiguous().flatten(2)
    first = Span(Buffer.X, 0, heads, width, width)
    op = Op(Code.STORE, ABSENT, first, first._replace(col=heads * width))
    _run(op, rows, rows, Context(cache=cache), None)


def attend(
    query: Tensor,
    kv_heads: int,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
    cache: Cache,
    reading: Reading | None,
) -> Tensor:
    """`mask` has all four dimensions of the scores."""
    _, heads, _, width = query.shape
    rows = query.transpose(1, 2).contiguous().flatten(2)
    out, plain = torch.empty_like(rows), MaskKind.SEE_EARLIER if is_causal else MaskKind.SEE_ALL
    context = Context(mask=Mask(plain) if mask is None else Mask.of(mask), cache=cache)
    result, own = (Span(buffer, 0, heads, width, width) for buffer in (Buffer.OUT, Buffer.X))
    _run(Op(Code.ATTEND, result, own, count=kv_heads, scale=scale), rows, out, context, reading)
    return out.unflatten(2, (heads, width)).transpose(1, 2)


def _run(op: Op, x: Tensor, out: Tensor, context: Context, reading: Reading | None) -> None:
    native = library.load()
    assert native is not None
    # These ops keep nothing in a workspace, but the library wants one to align.
    workspace = torch.empty(256, dtype=torch.uint8, device="cpu")
    native.run(_program(native, op, x.shape[2]).over_rectangle(x, out, context, workspace), reading)


@functools.lru_cache(maxsize=64)
def _program(native: Native, op: Op, cols: int) -> NativeProgram:
    widths = [cols * (buffer in (Buffer.X, Buffer.OUT)) for buffer in Buffer]
    return NativeProgram(native, [bytes(op)], [], widths)

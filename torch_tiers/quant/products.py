"""Products and lookups on a weight's stored bytes. Autograd sees none of it."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import torch
import torch.nn.functional as F

from torch_tiers import hardware
from torch_tiers._base.torch_private import in_backward
from torch_tiers._base.units import KiB
from torch_tiers.kernels import gpu
from torch_tiers.memory import events
from torch_tiers.quant import both_sides, float_gradients, input_gradient
from torch_tiers.quant.blob import Use
from torch_tiers.quant.codecs.base import FEW_TOKENS, Codec, Product
from torch_tiers.quant.geometry import Run
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.weight import Weight

# Reading so many bytes that nobody wants takes less time than one more read does.
_GAP_BYTES = 64 * KiB
_LARGEST_READ_BYTES = 512 * KiB
_TERM_ELEMENTS = 1 << 20
_P = ParamSpec("_P")


def _retried(product: Callable[_P, torch.Tensor]) -> Callable[_P, torch.Tensor]:
    """Runs it once more if the GPU runs out of memory and weights give way. It changes nothing."""

    @functools.wraps(product)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> torch.Tensor:
        try:
            return product(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            traceback.clear_frames(error.__traceback__)  # They hold the weight's memory.
            weight = next(each for each in args if isinstance(each, Weight))
            if not weight.blob.recover():
                raise
        return product(*args, **kwargs)

    return run


@_retried
def linear(
    x: torch.Tensor,
    weight: Weight,
    run: Run,
    bias: torch.Tensor | None = None,
    *,
    is_forward: bool = False,
) -> torch.Tensor:
    """`F.linear` with a run of the weight's rows, in the dtype of `x`.

    `is_forward` says that `x` is no gradient, though the call may be a recomputation in backward.
    """
    layout, blob = weight.layout, weight.blob
    start, stop, flipped = run
    features, width = (layout.cols, stop - start) if flipped else (stop - start, layout.cols)
    tokens = x.numel() // width
    if tokens > FEW_TOKENS:
        blob.make_room(tokens * features * x.element_size())
    if not flipped and stop - start == layout.rows and _has_product(x, layout.format, tokens):
        matrix = blob.bound or _bind(weight)
        if matrix is not None and not events.tracing():
            return matrix.linear(x, bias)
        if not (x.is_cpu or tokens <= blob.cpu_tokens or events.tracing()):
            return _as_it_arrives(x, weight, bias)
    if not flipped and not layout.format.has_product and not in_backward():
        weight.record.slow_ops["linear, tile by tile"] += 1
    flat = x.reshape(tokens, width)
    if tokens and not flipped and both_sides.is_faster(weight, tokens):
        out = both_sides.multiply(flat, weight, [(slice(None), run)], features)
        out = out if bias is None else out.add_(bias)
    elif flipped and not is_forward and input_gradient.may_round(flat, weight):
        out = input_gradient.times_rows(flat, weight, start, stop, bias)
    else:
        out = (_by_columns if flipped else _by_rows)(flat, weight, start, stop, bias)
    return out.view(*x.shape[:-1], features).detach()


@_retried
def grouped(
    x: torch.Tensor, weight: Weight, groups: Sequence[tuple[slice, Run]], features: int
) -> torch.Tensor:
    """`linear` of each group of tokens with a run of its own. Tokens in no group give zeros."""
    layout, blob = weight.layout, weight.blob
    jobs = [(layout.byte_range(run.start, run.stop), tokens, run) for tokens, run in groups]
    # Runs that are at hand go first, and the others arrive meanwhile.
    jobs.sort(key=lambda job: not blob.holds(*job[0]))
    spans = [span for span, _, _ in jobs]
    is_shared = bool(jobs) and not jobs[0][2].flipped and not blob.holds(*spans[-1])
    is_shared = is_shared and both_sides.is_faster(weight, len(x) / len(jobs))
    blob.announce(spans, in_place=is_shared)
    if len(x) > len(jobs):
        blob.make_room(len(x) * features * x.element_size())
    if is_shared:
        return both_sides.multiply(x, weight, [job[1:] for job in jobs], features)
    out = x.new_zeros(len(x), features)
    format = layout.format
    is_direct = format.packed and format.multiplies(x.dtype, len(x))
    for _, tokens, run in jobs:
        start, stop, flipped = run
        if is_direct and not flipped and layout.whole_panels(start, stop) == (start, stop):
            _by_codec(x[tokens], weight, start, stop, None, out[tokens])
        elif flipped or not format.has_product:
            out[tokens] = linear(x[tokens], weight, run)
        else:
            out[tokens] = _by_rows(x[tokens], weight, start, stop, None)
    return out


@_retried
def grouped_on_gpu(x: torch.Tensor, weight: Weight, ends: torch.Tensor) -> Any:
    """`grouped` with each slice of a stack in turn, in one launch and with no wait for `ends`.

    It is NotImplemented unless all of the stack is on a GPU that has the kernel.
    """
    blob, count = weight.blob, len(ends)
    if len(x) > count:
        blob.make_room(len(x) * weight.layout.rows // count * x.element_size())
    matrix = blob.bound or (_bind(weight) if weight.layout.format.has_product else None)
    if not isinstance(matrix, gpu.PackedMatrix) or (out := matrix.grouped(x, ends)) is None:
        return NotImplemented
    blob.note_even_use(min(len(x) / count, 1.0))
    return out


@_retried
def gather(weight: Weight, run: Run, indices: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`F.embedding` with a run of the weight's rows. Only the panels near them are fetched."""
    layout, blob = weight.layout, weight.blob
    rows, height = indices.reshape(-1).long(), run.stop - run.start
    if len(rows) > FEW_TOKENS:
        blob.make_room(len(rows) * layout.cols * dtype.itemsize)
    if (resident := blob.resident) is None:
        rows = rows.cpu()
    if resident is not None and not rows.is_cpu:
        # torch checks these indices as it does a plain table's: on the device, with no wait.
        resident[:1].expand(height).index_select(0, rows)
    elif len(rows) and not 0 <= int(rows.min()) <= int(rows.max()) < height:
        raise IndexError(
            f"An index is out of range for {weight.record.name}, which has {height} rows."
        )
    rows = rows + run.start if run.start else rows
    if resident is not None:
        out = layout.format.gather(resident, layout.rows, layout.cols, rows, dtype)
        return out.view(*indices.shape, layout.cols)
    # The rows are picked in RAM, so that they cross to a GPU in one copy.
    out = torch.empty((len(rows), layout.cols), dtype=dtype, device="cpu")
    rows, order = rows.sort()
    done = 0
    for start, stop, count in _neighbours(rows.tolist(), layout):
        start, stop = layout.whole_panels(start, stop)
        data = blob.read_into_ram(*layout.byte_range(start, stop))
        part = slice(done, done + count)
        wanted = rows[part] - start
        out[order[part]] = layout.format.gather(data, stop - start, layout.cols, wanted, dtype)
        done += count
    return out.to(blob.device).view(*indices.shape, layout.cols)


def _neighbours(rows: list[int], layout: Layout) -> list[tuple[int, int, int]]:
    """Sorted rows in runs worth one read each: first row, end row, and how many fall in it."""
    gap_rows, most_rows = (
        max(nbytes // layout.panel_bytes, 1) * layout.panel_rows
        for nbytes in (_GAP_BYTES, _LARGEST_READ_BYTES)
    )
    runs: list[tuple[int, int, int]] = []
    for row in rows:
        if runs and row < min(runs[-1][1] + gap_rows, runs[-1][0] + most_rows):
            runs[-1] = runs[-1][0], row + 1, runs[-1][2] + 1
        else:
            runs.append((row, row + 1, 1))
    return runs


def _has_product(x: torch.Tensor, format: Codec, tokens: int) -> bool:
    return format.multiplies(x.dtype, tokens) or not (format.packed or x.is_cpu)


def _bind(weight: Weight) -> Product | None:
    layout, blob = weight.layout, weight.blob
    if (resident := blob.resident) is None:
        return None
    matrix = blob.bound = layout.format.product(resident, layout.rows, layout.cols)
    if blob.resident is not resident:  # Another thread has just made the weight give way.
        blob.bound = None
    return matrix


def _as_it_arrives(x: torch.Tensor, weight: Weight, bias: torch.Tensor | None) -> torch.Tensor:
    """`_by_rows` for all rows on a GPU, whose bus moves a chunk as fast as Python queues it."""
    layout, out = weight.layout, None
    for offset, data in weight.blob.pieces(0, layout.nbytes, Use.COMPUTE):
        if (nbytes := data.numel()) == layout.nbytes:
            return layout.format.product(data, layout.rows, layout.cols).linear(x, bias)
        if out is None:
            x, out = x.contiguous(), x.new_empty(*x.shape[:-1], layout.rows)
            flat = out.view(-1, layout.rows)
        row, end = layout.row_range(offset, nbytes)
        matrix = layout.format.product(data, end - row, layout.cols)
        matrix.linear(x, None if bias is None else bias[row:end], flat[:, row:end])
    assert out is not None
    return out


def _by_rows(
    x: torch.Tensor, weight: Weight, start: int, stop: int, bias: torch.Tensor | None
) -> torch.Tensor:
    """`x @ rows.T`: each piece of the weight gives some columns of the result."""
    layout, name = weight.layout, weight.record.name
    x = x.contiguous()
    if _has_product(x, layout.format, len(x)):
        first, last = layout.whole_panels(start, stop)
        if bias is not None and (first, last) != (start, stop):
            bias = F.pad(bias, (start - first, last - stop))
        out = x.new_empty(len(x), last - first)
        _by_codec(x, weight, first, last, bias, out)
        return out[:, start - first : stop - first].contiguous()
    out = x.new_empty(len(x), stop - start)
    for row, tile in weight.floats(start, stop, x.dtype, Use.COMPUTE):
        part = slice(row - start, row - start + len(tile))
        with events.span("compute", name):
            if bias is None:
                torch.mm(x, tile.t(), out=out[:, part])
            else:
                torch.addmm(bias[part], x, tile.t(), out=out[:, part])
    return out


def _by_codec(
    x: torch.Tensor,
    weight: Weight,
    start: int,
    stop: int,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """`out = x @ rows.T`, for rows that are whole panels."""
    layout = weight.layout
    for row, end, data in weight.pieces(start, stop, Use.COMPUTE):
        part = slice(row - start, end - start)
        target = out if (row, end) == (start, stop) else out[:, part]
        with events.span("compute", weight.record.name):
            matrix = layout.format.product(data, end - row, layout.cols)
            matrix.linear(x, None if bias is None else bias[part], out=target)


def _by_columns(
    x: torch.Tensor, weight: Weight, start: int, stop: int, bias: torch.Tensor | None
) -> torch.Tensor:
    """`x @ rows`: each tile adds a term, so the sum is kept in fp32 at least."""
    use = Use.GRADIENT if in_backward() else Use.COMPUTE
    if weight.layout.format.packed and use is Use.COMPUTE:
        weight.record.slow_ops["mm, tile by tile"] += 1
    dtype = torch.promote_types(x.dtype, torch.float32)
    layout, is_narrow = weight.layout, _is_fast_half(x)
    if len(x) > FEW_TOKENS and dtype != x.dtype:
        weight.blob.make_room(len(x) * layout.cols * dtype.itemsize)
    if is_narrow and layout.format.dtype != x.dtype:
        tiles = weight.tiles(start, stop, x.dtype, use, 2 * layout.tile_rows * x.is_cpu)
    else:
        tiles = weight.floats(start, stop, x.dtype if is_narrow else dtype, use)
    out = torch.zeros((len(x), layout.cols), dtype=dtype, device=x.device)
    for row, tile in tiles:
        with events.span("compute", weight.record.name):
            columns = x[:, row - start : row - start + len(tile)]
            if is_narrow:
                _add_product(out, columns, tile)
            else:
                float_gradients.add_product(out, columns.to(dtype), tile)
    return (out if bias is None else out.add_(bias)).to(x.dtype)


def _add_product(out: torch.Tensor, x: torch.Tensor, tile: torch.Tensor) -> None:
    """`out += x @ tile`, where `out` is wider. Few tokens at a time keep the term in cache."""
    step = max(_TERM_ELEMENTS // out.shape[1], 1) if x.is_cpu else len(x)
    for total, tokens in zip(out.split(step), x.split(step), strict=True):
        total.add_(tokens @ tile)


def _is_fast_half(x: torch.Tensor) -> bool:
    """Whether terms are multiplied in the half dtype of `x`.

    A float16 term could overflow where no sum does. A GPU takes that risk: its tiles are so large
    that most sums have one term, and fp32 is many times slower there.
    """
    if not x.is_cpu:
        return x.itemsize == 2
    return len(x) > FEW_TOKENS and x.dtype == torch.bfloat16 and x.dtype in _fast_half_dtypes()


_fast_half_dtypes = functools.cache(hardware.fast_half_dtypes)

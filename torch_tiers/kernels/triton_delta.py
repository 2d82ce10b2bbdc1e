"""Short convolutions, and the gated delta rule. Importing this module imports Triton.

A pass leaves both states alone, and notes what each row would do to them. A row replays its
ancestors from those notes, and so does the launch that commits a path. So a row's bits are the same
alone, in a prompt and in a tree.

A layer's row of the page table has the addresses of its window, its memory and its notes. A row's
notes are the convolution's inputs and results, and each head's strength and decay, in float32.
"""

from __future__ import annotations

import triton
import triton.language as tl

from torch_tiers.kernels.gpu_ops import MOST_ROWS, Field
from torch_tiers.kernels.triton_pages import ROWS, layer_table
from torch_tiers.kernels.triton_tiles import kernel

_POSITION, _SLOT, _PAST, _KNOWN, _ENDS, _TREE_START, _PATHS = (
    tl.constexpr(Field[name] * MOST_ROWS)
    for name in ("POSITION", "SLOT", "PAST", "KNOWN", "ENDS", "TREE_START", "PATHS")
)


@triton.jit
def _depth(inputs: tl.tensor, token: tl.tensor) -> tl.tensor:
    return tl.load(inputs + _POSITION + token) - tl.load(inputs + _PAST + token)


@triton.jit
def _on_path(inputs: tl.tensor, token: tl.tensor, step: tl.tensor) -> tl.tensor:
    """The row of its sequence that a token has at this depth. A negative one stays as it is."""
    past = tl.load(inputs + _PAST + token)
    is_guess = tl.minimum(step, past - tl.load(inputs + _TREE_START + token)) >= 0
    found = tl.load(inputs + _PATHS + token * ROWS + step, mask=is_guess, other=0)
    return tl.where(is_guess, found - past, step)


@triton.jit
def _last_inputs(
    inputs: tl.tensor, token: tl.tensor, col: tl.tensor, inside: tl.tensor, NET: tl.constexpr
) -> tl.tuple:
    """For [columns, 4] taps: which are real, their rows, and their places in the window."""
    tap = tl.arange(0, 4)[None, :]
    step = tl.where(tap < NET.taps, _depth(inputs, token) - (NET.taps - 1) + tap, -1)
    return inside & (tap < NET.taps), _on_path(inputs, token, step), (col + 1) * NET.taps + step


@kernel
def convolve_kernel(
    row: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    log_rates: tl.tensor,
    gate_bias: tl.tensor,
    layer: tl.tensor,
    NET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program notes `BLOCK` columns of one token, and the gates of as many heads."""
    NOTED: tl.constexpr = 2 * (NET.cols + NET.heads)
    token, table = tl.program_id(1), layer_table(inputs, tl.program_id(1), layer)
    window = tl.load(table).to(tl.pointer_type(row.dtype.element_ty))
    notes = tl.load(table + 2).to(tl.pointer_type(tl.float32))
    own = tl.load(inputs + _SLOT + token) - tl.load(inputs + _PAST + token)
    col = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    inside, row = col < NET.cols, row + token * NET.row_cols
    is_real, node, place = _last_inputs(inputs, token, col, inside, NET)
    is_new = node >= tl.load(inputs + _KNOWN + token)  # Its notes are being written.
    new = row + (node - own) * NET.row_cols + NET.x_col + col
    x = tl.load(new, mask=is_real & is_new, other=0).to(tl.float32)
    x += tl.load(notes + node * NOTED + col, mask=is_real & (node >= 0) & ~is_new, other=0)
    x += tl.load(window + place, mask=is_real & (node < 0), other=0).to(tl.float32)
    taps = tl.load(weight + col * NET.taps + tl.arange(0, 4)[None, :], mask=is_real, other=0)
    total = tl.sum(x * taps.to(tl.float32), 1, keep_dims=True)
    if bias is not None:
        total += tl.load(bias + col, mask=inside, other=0).to(tl.float32)
    noted = notes + own * NOTED + col
    tl.store(noted, tl.load(row + NET.x_col + col, mask=inside).to(tl.float32), mask=inside)
    if NET.heads == 0:
        tl.store(row + NET.gates_col + col, total.to(row.dtype.element_ty), mask=inside)
    else:
        tl.store(noted + NET.cols, total * tl.sigmoid(total), mask=inside)
        _note_gates(row, noted, log_rates, gate_bias, col, NET)


@triton.jit
def _note_gates(
    row: tl.tensor,
    noted: tl.tensor,
    log_rates: tl.tensor,
    gate_bias: tl.tensor,
    col: tl.tensor,
    NET: tl.constexpr,
) -> None:
    is_head = col < NET.heads
    writes = tl.load(row + NET.gates_col + col, mask=is_head, other=0).to(tl.float32)
    gate = tl.load(row + NET.gates_col + NET.heads + col, mask=is_head, other=0).to(tl.float32)
    gate += tl.load(gate_bias + col, mask=is_head, other=0).to(tl.float32)
    rate = tl.exp(tl.load(log_rates + col, mask=is_head, other=0).to(tl.float32))
    softplus = tl.where(gate > 20, gate, tl.log(1 + tl.exp(gate)))
    tl.store(noted + 2 * NET.cols, tl.sigmoid(writes), mask=is_head)
    tl.store(noted + 2 * NET.cols + NET.heads, tl.exp(-rate * softplus), mask=is_head)


@triton.jit
def _commit_window(
    inputs: tl.tensor, table: tl.tensor, col: tl.tensor, NET: tl.constexpr, DTYPE: tl.constexpr
) -> None:
    """The barrier also stands between the caller's loads and its stores."""
    NOTED: tl.constexpr = 2 * (NET.cols + NET.heads)
    window = tl.load(table).to(tl.pointer_type(DTYPE))
    notes = tl.load(table + 2).to(tl.pointer_type(tl.float32))
    is_real, node, place = _last_inputs(inputs, tl.program_id(1), col, col < NET.cols, NET)
    x = tl.load(notes + node * NOTED + col, mask=is_real & (node >= 0), other=0)
    x += tl.load(window + place, mask=is_real & (node < 0), other=0).to(tl.float32)
    tl.debug_barrier()
    tl.store(window + col * NET.taps + tl.arange(0, 4)[None, :], x.to(DTYPE), mask=is_real)


@kernel
def window_kernel(
    row: tl.tensor, inputs: tl.tensor, layers: tl.tensor, NET: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """One program commits a path to `BLOCK` columns of a bare convolution in one of `layers`."""
    PARTS: tl.constexpr = (NET.cols + BLOCK - 1) // BLOCK
    token, col = tl.program_id(1), tl.program_id(0) % PARTS * BLOCK + tl.arange(0, BLOCK)
    if tl.load(inputs + _ENDS + token) != 0:
        table = layer_table(inputs, token, tl.load(layers + tl.program_id(0) // PARTS))
        _commit_window(inputs, table, col[:, None], NET, row.dtype.element_ty)


@triton.jit
def _unit(at: tl.tensor, inside: tl.tensor, NET: tl.constexpr) -> tl.tensor:
    x = tl.load(at, mask=inside, other=0)
    return x / tl.sqrt(tl.sum(x * x, 0, keep_dims=True) + NET.epsilon)


@kernel
def delta_kernel(
    row: tl.tensor,
    inputs: tl.tensor,
    layers: tl.tensor,
    commits: tl.tensor,
    NET: tl.constexpr,
    LINES: tl.constexpr,
    PART: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    """One program has `PART` columns of one head's memory in one of `layers`, for one token.

    It writes the token's result to `row`. Or it `commits` the path of a token that ends one: to its
    part of the memory, and to `SHARE` columns of the window.
    """
    NOTED: tl.constexpr = 2 * (NET.cols + NET.heads)
    PARTS: tl.constexpr = (NET.value_width + PART - 1) // PART
    KEY_COLS: tl.constexpr = NET.key_heads * NET.key_width
    token, own = tl.program_id(1), tl.program_id(0) % (NET.heads * PARTS)
    if (commits == 0) | (tl.load(inputs + _ENDS + token) != 0):
        layer = tl.load(layers + tl.program_id(0) // (NET.heads * PARTS))
        table, head = layer_table(inputs, token, layer), own // PARTS
        notes = tl.load(table + 2).to(tl.pointer_type(tl.float32))
        line, col = tl.arange(0, LINES)[:, None], (own % PARTS * PART + tl.arange(0, PART))[None, :]
        is_line, is_col = line < NET.key_width, col < NET.value_width
        stored = tl.load(table + 1).to(tl.pointer_type(tl.float32))
        stored += (head * NET.key_width + line) * NET.value_width + col
        memory = tl.load(stored, mask=is_line & is_col, other=0)
        query_at = NET.cols + head // (NET.heads // NET.key_heads) * NET.key_width + line
        value_at = 2 * KEY_COLS + head * NET.value_width + col
        depth = _depth(inputs, token)
        step = depth * 0
        while step <= depth:
            noted = notes + _on_path(inputs, token, step) * NOTED
            key = _unit(noted + query_at + KEY_COLS, is_line, NET)
            value = tl.load(noted + NET.cols + value_at, mask=is_col, other=0)
            memory *= tl.load(noted + 2 * NET.cols + NET.heads + head)
            recalled = tl.sum(memory * key, 0, keep_dims=True)
            memory += key * ((value - recalled) * tl.load(noted + 2 * NET.cols + head))
            step += 1
        if commits == 0:
            query = _unit(notes + _on_path(inputs, token, depth) * NOTED + query_at, is_line, NET)
            out = tl.sum(memory * query, 0, keep_dims=True) * NET.scale
            target = row + token * NET.row_cols + NET.x_col + value_at
            tl.store(target, out.to(row.dtype.element_ty), mask=is_col)
        else:
            share = (own * SHARE + tl.arange(0, SHARE))[:, None]
            _commit_window(inputs, table, share, NET, row.dtype.element_ty)
            tl.store(stored, memory, mask=is_line & is_col)
